// The plain types and arithmetic that kernels, launches and the emulator share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace jaxsparse::cuda {

inline constexpr int kWarpSize = 32;

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Values that move in one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vec {
  T at[N];
  constexpr T& operator[](int i) { return at[i]; }
  constexpr const T& operator[](int i) const { return at[i]; }
};

// The widest access: the unit of cp.async, and a row of ldmatrix.
using Chunk = Vec<uint32_t, 4>;
inline constexpr int kChunkBytes = sizeof(Chunk);
template <class T>
inline constexpr int kPerChunk = kChunkBytes / sizeof(T);

struct Card {
  int multiprocessors;
  int shared_bytes;  // of one multiprocessor
};

// The most shared memory that leaves room for a second block. The system keeps 1 KiB of each.
constexpr int SharedForTwoBlocks(int shared_bytes) { return shared_bytes / 2 - 1024; }
inline constexpr int kSm80SharedBytes = 164 * 1024;

// By value, unlike std::min: device code cannot take the address of a host constant.
template <class A, class B>
constexpr std::common_type_t<A, B> Min(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
constexpr std::common_type_t<A, B> Max(A a, B b) {
  return a < b ? b : a;
}

template <class A, class B, class C>
constexpr auto Clamp(A value, B low, C high) {
  return Max(Min(value, high), low);
}

// For a >= 0.
template <class A, class B>
constexpr auto CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr auto RoundUp(A a, B b) {
  return CeilDiv(a, b) * b;
}

// For any a, and b > 0.
constexpr int64_t FloorDiv(int64_t a, int64_t b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }

constexpr int BitLength(uint64_t value) {
  int bits = 0;
  for (; value != 0; value >>= 1) ++bits;
  return bits;
}

}  // namespace jaxsparse::cuda
