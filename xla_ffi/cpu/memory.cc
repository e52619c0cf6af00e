#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

namespace jaxsparse::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;

}  // namespace

void WillWrite([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), lead = address % page;
  madvise(reinterpret_cast<void*>(address - lead), lead + bytes, MADV_HUGEPAGE);  // only a hint
#endif
}

void FillBytes(void* data, int64_t begin, int64_t end, int value, const Threads& threads) {
  threads.ForRanges(end - begin, kHugePage, [&](int64_t from, int64_t to) {
    std::memset(static_cast<char*>(data) + begin + from, value, to - from);
  });
}

void* Allocate(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kCacheLine, bytes + kCacheLine) != 0) {
    throw std::runtime_error("jaxsparse: out of memory for " + std::to_string(bytes) +
                             " bytes of scratch space");
  }
  WillWrite(data, bytes);
  return data;
}

void Release(void* data) { std::free(data); }

}  // namespace jaxsparse::cpu
