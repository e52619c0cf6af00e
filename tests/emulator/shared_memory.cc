#include "emulator/shared_memory.h"

#include <algorithm>
#include <cstring>

namespace jaxsparse::emulator {

std::string NameOf(Site site) {
  const char* slash = std::strrchr(site.file, '/');
  return (slash ? slash + 1 : site.file) + (":" + std::to_string(site.line));
}

void SharedMemory::StartBlock(size_t size) {
  if (clock_ > UINT32_MAX / 2) {
    std::fill(std::begin(words_), std::end(words_), Word{});
    std::fill(std::begin(warp_synced_), std::end(warp_synced_), 0);
    clock_ = 0;
  }
  size_ = size;
  noted_.clear();
  block_started_ = block_synced_ = ++clock_;
}

bool SharedMemory::Precedes(const Visit& earlier, const Visit& now) const {
  return earlier.time < block_synced_ || earlier.thread == now.thread ||
         (earlier.warp == now.warp && earlier.time < warp_synced_[now.warp]);
}

const char* SharedMemory::Touch(int thread, const void* memory, size_t bytes, Use use) {
  const size_t at = OffsetOf(memory);
  if (at + bytes > size_) return "shared memory out of bounds";
  const Visit now{clock_, static_cast<int16_t>(thread), static_cast<int16_t>(thread / 32)};
  for (Word *word = words_ + at / 4, *end = words_ + (at + bytes + 3) / 4; word != end; ++word) {
    const bool written = word->write.time >= block_started_;
    if (written && word->in_flight && use != Use::kLandCopy) {
      return "use of shared memory that cp.async is still filling";
    }
    if (!Precedes(word->write, now)) return "race in shared memory, after a write";
    if (use != Use::kRead) {
      if (!Precedes(word->read, now)) return "race in shared memory, after a read";
      word->write = now;
      word->in_flight = use == Use::kStartCopy;
    } else if (!written) {
      return "read of unwritten shared memory";
    } else if (word->read.time < block_synced_) {
      word->read = now;
    } else if (word->read.warp != now.warp) {
      word->read = {clock_, kSeveral, kSeveral};
    } else {
      word->read = {clock_, Precedes(word->read, now) ? now.thread : kSeveral, now.warp};
    }
  }
  return nullptr;
}

void SharedMemory::Note(int lane, const void* memory, size_t bytes, Site site) {
  auto open = std::find_if(noted_.begin(), noted_.end(), [&](const Instruction& other) {
    return !(other.lanes >> lane & 1) && other.site.line == site.line &&
           other.site.file == site.file && other.bytes == bytes;
  });
  if (open == noted_.end()) open = noted_.insert(open, {site, bytes, 0, {}});
  open->lanes |= 1u << lane;
  open->words[lane] = static_cast<uint32_t>(OffsetOf(memory) / 4);
}

// The 32 banks serve 128 bytes a pass: a warp's 4-byte accesses, half a warp's 8-byte ones, or a
// quarter's 16-byte ones. Different words of one bank take a pass each.
void SharedMemory::CountNoted(Counts& counts) {
  for (const Instruction& instruction : noted_) {
    const int together = 128 / std::clamp<int>(static_cast<int>(instruction.bytes), 4, 16);
    for (int first = 0; first < 32; first += together) {
      // Accesses are aligned, so two of them share either all of their banks or none.
      uint32_t seen[32];
      int distinct = 0, passes = 0, in_bank[32] = {};
      for (int lane = first; lane < first + together; ++lane) {
        const uint32_t word = instruction.words[lane];
        if (!(instruction.lanes >> lane & 1) || std::count(seen, seen + distinct, word)) continue;
        seen[distinct++] = word;
        passes = std::max(passes, ++in_bank[word % 32]);
      }
      counts.shared_passes += passes;
      if (passes > 1) counts.conflicts[NameOf(instruction.site)] += passes - 1;
    }
  }
  noted_.clear();
}

}  // namespace jaxsparse::emulator
