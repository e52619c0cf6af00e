#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

namespace jaxsparse::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;

// Scratch blocks start with their size. The latest few wait here for the next kernel, because
// malloc returns such blocks to the system, and faulting them in again can cost more than a sort.
class Shelf {
 public:
  int64_t* Take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(blocks_.rbegin(), blocks_.rend(), [=](const int64_t* block) {
      return block && bytes <= *block && *block <= 2 * bytes;
    });
    return found == blocks_.rend() ? nullptr : std::exchange(*found, nullptr);
  }

  void Put(int64_t* block) {
    const std::lock_guard lock(mutex_);
    // Shifts the older blocks into the last gap, or else pushes the oldest out.
    const auto gap = std::find(blocks_.rbegin(), blocks_.rend() - 1, nullptr).base() - 1;
    std::free(std::exchange(*gap, block));
    std::rotate(gap, gap + 1, blocks_.end());
    int64_t held = 0;
    for (auto kept = blocks_.rbegin(); kept != blocks_.rend(); ++kept) {
      if (*kept && (held += **kept) > kMostBytes) std::free(std::exchange(*kept, nullptr));
    }
  }

  static constexpr int64_t kLeastBytes = 64 << 10, kMostBytes = 24 << 20;

 private:
  std::mutex mutex_;
  std::array<int64_t*, 16> blocks_{};  // oldest first, with gaps
} shelf;

}  // namespace

void WillWrite([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage) return;
  // Rounded outwards, or the small pages at both ends would cost as much as all the huge ones.
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), lead = address % kHugePage;
  const int64_t length = (lead + bytes + kHugePage - 1) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(address - lead), length, MADV_HUGEPAGE);  // only a hint
#endif
}

// Padding is often fresh from the system, and so already zero. Reading it to find that out is
// quicker than writing it, and takes no physical memory.
void FillBytes(void* data, int64_t begin, int64_t end, int value, const Threads& threads) {
  static const char zeros[4096] = {};
  if (end - begin < kHugePage / 4) {
    if (begin < end) std::memset(static_cast<char*>(data) + begin, value, end - begin);
    return;
  }
  const int64_t lead = (reinterpret_cast<uintptr_t>(data) + begin) % kHugePage;
  threads.ForRanges(lead + end - begin, kHugePage, [&](int64_t from, int64_t to) {
    char* next = static_cast<char*>(data) + begin + std::max<int64_t>(from - lead, 0);
    char* const last = static_cast<char*>(data) + begin + to - lead;
    if (value == 0 && last - next == kHugePage) {
      while (next < last && std::memcmp(next, zeros, sizeof zeros) == 0) next += sizeof zeros;
    }
    std::memset(next, value, last - next);
  });
}

void* Allocate(int64_t bytes) {
  void* block = bytes < Shelf::kLeastBytes ? nullptr : shelf.Take(bytes);
  if (!block) {
    if (posix_memalign(&block, kCacheLine, kCacheLine + bytes) != 0) {
      throw std::runtime_error("jaxsparse: out of memory for " + std::to_string(bytes) +
                               " bytes of scratch space");
    }
    WillWrite(block, bytes);
    *static_cast<int64_t*>(block) = bytes;
  }
  return static_cast<char*>(block) + kCacheLine;
}

void Release(void* data) {
  if (!data) return;
  const auto block = reinterpret_cast<int64_t*>(static_cast<char*>(data) - kCacheLine);
  if (*block < Shelf::kLeastBytes || *block > Shelf::kMostBytes) return std::free(block);
  shelf.Put(block);
}

}  // namespace jaxsparse::cpu
