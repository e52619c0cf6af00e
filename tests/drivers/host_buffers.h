#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

namespace jaxsparse::driver {

class HostBuffers {
 public:
  // With `contents`, or uninitialized if that is null.
  char* Add(size_t bytes, const void* contents = nullptr) {
    char* memory = held_.emplace_back(static_cast<char*>(operator new(bytes, kAlignment))).get();
    if (contents) std::copy_n(static_cast<const char*>(contents), bytes, memory);
    return memory;
  }

  void Clear() { held_.clear(); }

 private:
  static constexpr std::align_val_t kAlignment{16};  // all that XLA promises
  struct Free {
    void operator()(char* memory) const { operator delete(memory, kAlignment); }
  };
  std::vector<std::unique_ptr<char, Free>> held_;
};

}  // namespace jaxsparse::driver
