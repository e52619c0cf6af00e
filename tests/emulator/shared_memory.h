// A block's shared memory, which notices races and counts bank conflicts.
#pragma once

#include <array>
#include <vector>

#include "emulator/machine.h"
#include "emulator/session.h"

namespace jaxsparse::emulator {

std::string NameOf(Site site);

class SharedMemory {
 public:
  static constexpr size_t kMaxBytes = 228 * 1024;

  enum class Use { kRead, kWrite, kStartCopy, kLandCopy };

  void* base() { return bytes_; }
  bool Holds(const void* memory) const { return OffsetOf(memory) < kMaxBytes; }

  void StartBlock(size_t size);
  void Barrier() { block_synced_ = ++clock_; }
  void WarpBarrier(int warp) { warp_synced_[warp] = ++clock_; }

  // Why the access is wrong, or null. Two accesses to a word race if they come from different
  // threads with no barrier between them, and one writes: the order that they ran in is irrelevant.
  const char* Touch(int thread, const void* memory, size_t bytes, Use use);

  // Notes an access of the running warp. The n-th ones that its lanes make at a site are taken for
  // one instruction.
  void Note(int lane, const void* memory, size_t bytes, Site site);
  void CountNoted(Counts& counts);

 private:
  // Who used a word, and when. Several lanes of a warp, or several warps, have no one thread.
  struct Visit {
    uint32_t time;
    int16_t thread, warp;
  };
  static constexpr int16_t kSeveral = -1;

  struct Word {
    Visit write, read;
    bool in_flight;
  };

  struct Instruction {
    Site site;
    size_t bytes;
    uint32_t lanes;
    std::array<uint32_t, 32> words;
  };

  size_t OffsetOf(const void* memory) const {
    return reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(bytes_);
  }
  bool Precedes(const Visit& earlier, const Visit& now) const;

  alignas(128) char bytes_[kMaxBytes];
  Word words_[kMaxBytes / 4] = {};
  size_t size_ = 0;
  // The clock ticks at every barrier, and runs on from block to block, so nothing needs clearing.
  uint32_t clock_ = 0, block_started_ = 0, block_synced_ = 0, warp_synced_[32] = {};
  std::vector<Instruction> noted_;
};

}  // namespace jaxsparse::emulator
