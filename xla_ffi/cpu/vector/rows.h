// Passes over the live rows of features, shared by the ops of batch norm.
#pragma once

#include "cpu/vector/simd.h"

namespace jaxsparse::cpu {
namespace {

inline int64_t TaskRows(const RowsShape& shape) {
  return CeilDiv(kTaskBytes, sizeof(float) * Max(shape.channels, 1));
}

// Calls `body(index, channel, lanes)` on each vector of the live rows.
template <class S, class Body>
void MapRows(const RowsShape& shape, const Threads& threads, const Body& body) {
  const int64_t count = LiveRows(shape.count, shape.capacity);
  threads.ForRanges(count, TaskRows(shape), [&](int64_t begin, int64_t end) {
    const Body local = body;  // keeps its captures in registers
    const int64_t channels = shape.channels;
    for (int64_t index = begin * channels; index < end * channels; index += channels) {
      ForVectors<Sum<S>>(channels, [&](int64_t c, auto lanes) { local(index + c, c, lanes); });
    }
  });
}

// Readies a result for MapRows, and zeroes its padding rows.
template <class S>
S* StartRows(const RowsShape& shape, void* out, const Threads& threads) {
  const int64_t row_bytes = shape.channels * sizeof(S), bytes = shape.capacity * row_bytes;
  if (out) {
    WillWrite(out, bytes);
    FillBytes(out, LiveRows(shape.count, shape.capacity) * row_bytes, bytes, 0, threads);
  }
  return static_cast<S*>(out);
}

// Two sums per channel, over each block of live rows. The blocks depend on the count alone.
template <class S>
class BlockSums {
  using T = Sum<S>;

 public:
  static constexpr int64_t kRows = 128;

  // `add(index, index in the block's first row, channel, lanes, first sum, second sum)`
  template <class Add>
  BlockSums(const RowsShape& shape, const Threads& threads, const Add& add)
      : count_(LiveRows(shape.count, shape.capacity)),
        padded_(Padded<T>(shape.channels)),
        sums_(Blocks() * 2 * padded_) {
    threads.ForRanges(Blocks(), CeilDiv(TaskRows(shape), kRows), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) SumBlock(block, shape.channels, add);
    });
  }

  int64_t Blocks() const { return CeilDiv(count_, kRows); }
  int64_t Rows(int64_t block) const { return Min(kRows, count_ - block * kRows); }
  T* First(int64_t block) const { return &sums_[block * 2 * padded_]; }
  T* Second(int64_t block) const { return First(block) + padded_; }

 private:
  template <class Add>
  void SumBlock(int64_t block, int64_t channels, const Add add) const {
    constexpr int64_t kStrip = 4;  // rows whose sums stay in registers
    T *const firsts = First(block), *const seconds = Second(block);
    std::memset(firsts, 0, 2 * padded_ * sizeof(T));
    const int64_t top = block * kRows * channels, rows = Rows(block);
    for (int64_t strip = 0; strip < rows; strip += kStrip) {
      ForVectors<T>(channels, [&](int64_t c, auto lanes) {
        Vector<T> first = Load(firsts + c), second = Load(seconds + c);
        for (int64_t row = strip; row < Min(strip + kStrip, rows); ++row) {
          add(top + row * channels + c, top + c, c, lanes, first, second);
        }
        Store(firsts + c, first);
        Store(seconds + c, second);
      });
    }
  }

  int64_t count_, padded_;
  Scratch<T> sums_;
};

// The cotangent where the gate is positive. No gate is an open one.
template <class S, class Lanes>
JAXSPARSE_INLINE Vector<Sum<S>> Gated(const S* cotangent, const S* gate, int64_t index,
                                      Lanes lanes) {
  const Vector<Sum<S>> value = Load(cotangent + index, lanes), zero{};
  if (!gate) return value;
  return Load(gate + index, lanes) > zero ? value : zero;
}

}  // namespace
}  // namespace jaxsparse::cpu
