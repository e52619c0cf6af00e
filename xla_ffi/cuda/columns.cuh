// Kernels in which a thread keeps N adjacent columns and walks down the rows.
#pragma once

#include "cuda/device.cuh"

namespace jaxsparse::cuda {

// A block is `lanes` rows of `width` threads. `slabs` blocks side by side cover all columns.
template <int N>
struct Columns {
  int64_t size;
  int width, lanes, slabs;

  explicit Columns(int64_t size, int max_width = 32)
      : size(size),
        width(static_cast<int>(Clamp(size / N, 1, max_width))),
        lanes(kThreads / width),
        slabs(static_cast<int>(CeilDiv(size / N, width))) {}

  __device__ int lane() const { return Thread() / width; }
  __device__ int part() const { return Block() / slabs; }
  __device__ int parts() const { return static_cast<int>(gridDim.x) / slabs; }
  __device__ int64_t first() const {
    return (int64_t{Block() % slabs} * width + Thread() % width) * N;
  }
  __device__ bool active() const { return lane() < lanes && first() < size; }
  __device__ bool leads() const { return lane() == 0 && first() < size; }

  // This thread's rows, when its block has all of `span`.
  __device__ Stride RowsOf(const Span& span) const {
    return {int64_t{span.begin} + lane(), active() ? span.end : 0, lanes};
  }

  // This thread's rows, when the grid has all of them.
  __device__ Stride RowsBelow(int64_t rows) const {
    return {int64_t{part()} * lanes + lane(), active() ? rows : 0, int64_t{parts()} * lanes};
  }

  // Blocks for `RowsBelow`.
  int64_t Blocks(const Context& context, int64_t rows) const {
    return ResidentBlocks(context, CeilDiv(rows, lanes)) * slabs;
  }

  template <class Acc>
  static constexpr int kSumBytes = (kThreads + 32) * N * sizeof(Acc);

  // Sums over the lanes of the block, in their order. Every thread gets its columns' sums.
  template <class Acc>
  __device__ __forceinline__ Values<Acc, N> Sum(const Values<Acc, N>& mine) const {
    Acc* terms = SharedMemory<Acc>();
    Acc* sums = terms + kThreads * N;
    StoreNarrow(terms + Thread() * N, mine);
    SyncThreads();
    if (Thread() < width * N) {
      Acc sum = 0;
#pragma unroll 8
      for (int row = 0; row < lanes; ++row) sum += Load(terms + row * width * N + Thread());
      Store(sums + Thread(), sum);
    }
    SyncThreads();
    return LoadWide<N>(sums + Thread() % width * N);
  }
};

// Into how many parts a sum over `rows` is cut. It comes from the count, so the order of the sum
// does not depend on the capacity.
constexpr int SumParts(int64_t rows) { return static_cast<int>(Clamp(rows / 64, 1, 512)); }

// The columns of a second kernel, which adds up the parts: few columns a block, and many lanes.
inline Columns<1> PartColumns(int64_t size) { return Columns<1>(size, 8); }

}  // namespace jaxsparse::cuda
