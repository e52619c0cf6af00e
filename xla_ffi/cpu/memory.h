// Scratch memory, and the first touch of large results.
#pragma once

#include <cstdint>

#include "cpu/threads.h"

namespace jaxsparse::cpu {

inline constexpr int64_t kCacheLine = 64;

// Asks for huge pages under a large buffer that is about to be written. XLA's buffers are often
// fresh from the system, and faulting them in by small pages can cost more than the kernel.
void WillWrite(void* data, int64_t bytes);

// Sets bytes [begin, end) of `data` to `value`.
void FillBytes(void* data, int64_t begin, int64_t end, int value, const Threads& threads);

// Aligned to a cache line. Throws std::runtime_error when memory runs out.
void* Allocate(int64_t bytes);
void Release(void* data);

// An array that is not initialized. Its members are always inlined, because the linker would
// otherwise be free to keep a copy that was compiled for AVX.
template <class T>
class Scratch {
 public:
  [[gnu::always_inline]] explicit Scratch(int64_t size)
      : data_(static_cast<T*>(Allocate(size * sizeof(T)))) {}
  [[gnu::always_inline]] Scratch(Scratch&& other) : data_(other.data_) { other.data_ = nullptr; }
  [[gnu::always_inline]] ~Scratch() { Release(data_); }

  [[gnu::always_inline]] Scratch& operator=(Scratch&& other) {
    T* const old = data_;
    data_ = other.data_;
    other.data_ = old;
    return *this;
  }

  [[gnu::always_inline]] T* data() const { return data_; }
  [[gnu::always_inline]] T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_;
};

}  // namespace jaxsparse::cpu
