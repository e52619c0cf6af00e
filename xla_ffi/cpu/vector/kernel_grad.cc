// The live rows are cut into chunks, each with its own sums, which are added in order at the end.
// The cuts depend on the count and the kernel's shape alone, and so do the bits of the result.
#include "cpu/vector/blocks.h"
#include "cpu/vector/pairs.h"

namespace jaxsparse::cpu {
namespace {

// A batch of gathered input rows, transposed, times one panel of their gathered cotangents.
template <class T>
struct Product {
  const T* inputs;
  int64_t input_stride, channels;
  const T* panel;
  int64_t pairs;
  T* sums;
  int64_t sum_stride;
};

template <class T, int kVectors>
[[gnu::noinline]] void Multiply(const Product<T> p) {
  ForBlocks<BlockRows(kVectors)>(p.channels, [&](int64_t first, auto rows) {
    const T* const inputs = p.inputs + first;
    MultiplyBlock<T, rows, kVectors>(
        [&](int row, int64_t pair) { return inputs[pair * p.input_stride + row]; }, p.panel,
        p.pairs, [&](int row) { return p.sums + (first + row) * p.sum_stride; });
  });
}

template <class S>
class KernelGradient {
  using T = Sum<S>;
  static constexpr int64_t kTileRows = 1024;  // whose pairs are listed at once
  static constexpr int64_t kBatch = 96;       // pairs that are gathered at once

 public:
  KernelGradient(const KernelGradArgs& a, int64_t count, const Threads& threads)
      : a_(a),
        c_(a),
        count_(count),
        chunks_(Chunks()),
        bands_(Bands(threads)),
        workers_(threads.Workers(chunks_ * bands_)),
        // An odd number of vectors keeps a column of the batch out of the same cache sets.
        input_stride_(Padded<T>(c_.depth) | kLanes<T>),
        sums_(chunks_ * a.taps * c_.TapSize()),
        inputs_(workers_, kBatch * input_stride_),
        panels_(workers_, kBatch * kMostVectors * kLanes<T>),
        lists_(workers_, PairLister::WordsFor(kTileRows)) {}

  void Run(const Threads& threads) const {
    threads.For(chunks_ * bands_, [&](int64_t task, int worker) {
      // The middle of a window has the most pairs, so it starts first.
      const int64_t turn = task / chunks_;
      SumBand(task % chunks_, bands_ / 2 + (turn % 2 ? -(turn + 1) / 2 : turn / 2), worker);
    });
    const int64_t step = CeilDiv(1 << 16, chunks_ * c_.TapSize());
    threads.ForRanges(a_.taps, step, [&](int64_t begin, int64_t end) {
      for (int64_t tap = begin; tap < end; ++tap) AddChunks(tap);
    });
  }

 private:
  int64_t KernelBytes() const { return a_.taps * c_.TapSize() * sizeof(T); }

  int64_t Chunks() const { return Clamp(Min(count_ / 2048, (8 << 20) / KernelBytes()), 1, 32); }

  // A task sums one chunk for a band of runs, whose sums fit in the cache.
  int64_t Bands(const Threads& threads) const {
    const int64_t workers = threads.Workers(count_ * Min(a_.taps, 8) * c_.TapSize() >> 21);
    const int64_t to_share = workers > 1 ? CeilDiv(4 * workers, chunks_) : 1;
    return Min(Max(CeilDiv(KernelBytes(), 512 << 10), to_share), a_.table.runs);
  }

  // [chunk, tap, group, input channel, padded output channel]
  T* Sums(int64_t chunk, int64_t tap) const {
    return &sums_[(chunk * a_.taps + tap) * c_.TapSize()];
  }

  void SumBand(int64_t chunk, int64_t band, int worker) const {
    const int64_t runs = a_.table.runs, width = a_.table.width;
    const int64_t first_run = runs * band / bands_, last_run = runs * (band + 1) / bands_;
    std::memset(Sums(chunk, first_run * width), 0,
                (last_run - first_run) * width * c_.TapSize() * sizeof(T));
    const PairLister lister(a_, kTileRows, lists_[worker]);
    const int64_t end = count_ * (chunk + 1) / chunks_;
    for (int64_t begin = count_ * chunk / chunks_; begin < end; begin += kTileRows) {
      const S* const cotangent = static_cast<const S*>(a_.cotangent) + begin * c_.out;
      for (int64_t run = first_run; run < last_run; ++run) {
        lister.ForTaps(run, begin, Min(begin + kTileRows, end), [&](int64_t tap, Pairs pairs) {
          if (c_.depthwise) return AddDepthwise(pairs, cotangent, Sums(chunk, tap));
          const int64_t batch = CeilDiv(pairs.size, CeilDiv(pairs.size, kBatch));
          for (int64_t first = 0; first < pairs.size; first += batch) {
            AddBatch(pairs.Slice(first, batch), cotangent, Sums(chunk, tap), worker);
          }
        });
      }
    }
  }

  void AddBatch(Pairs pairs, const S* cotangent, T* sums, int worker) const {
    const Channels<T> c = c_;
    const int64_t stride = input_stride_;
    T *const inputs = inputs_[worker], *const panel = panels_[worker];
    for (int64_t group = 0; group < c.groups; ++group) {
      const S* const features = static_cast<const S*>(a_.features) + group * c.depth;
      for (int64_t i = 0; i < pairs.size; ++i) {
        WidenRow(features + pairs.from[i] * c.in, c.depth, inputs + i * stride);
      }
      ForPanels<T>(c.padded, [&](int64_t column, int64_t vectors) {
        const int64_t size = vectors * kLanes<T>;
        for (int64_t i = 0; i < pairs.size; ++i) {
          WidenRow(cotangent + pairs.to[i] * c.out + group * c.width + column,
                   Min(size, c.width - column), panel + i * size);
        }
        T* const corner = sums + group * c.depth * c.padded + column;
        const Product<T> product{inputs, stride, c.depth, panel, pairs.size, corner, c.padded};
        WithConstant<kMostVectors>(vectors, [&](auto v) { Multiply<T, v>(product); });
      });
    }
  }

  void AddDepthwise(Pairs pairs, const S* cotangent, T* sums) const {
    const S* const features = static_cast<const S*>(a_.features);
    const int64_t channels = c_.in;
    ForVectors<T>(channels, [=](int64_t c, auto lanes) {
      Vector<T> sum{};
      for (int64_t i = 0; i < pairs.size; ++i) {
        sum = MulAdd(Load(features + pairs.from[i] * channels + c, lanes),
                     Load(cotangent + pairs.to[i] * channels + c, lanes), sum);
      }
      Store(sums + c, Load(sums + c) + sum);
    });
  }

  void AddChunks(int64_t tap) const {
    const Channels<T> c = c_;
    const int64_t chunks = chunks_, chunk_size = a_.taps * c.TapSize();
    for (int64_t group = 0; group < c.groups; ++group) {
      for (int64_t k = 0; k < c.depth; ++k) {
        const T* const sums = Sums(0, tap) + (group * c.depth + k) * c.padded;
        S* const out = static_cast<S*>(a_.out) + (tap * c.depth + k) * c.out + group * c.width;
        ForVectors<T>(c.width, [=](int64_t column, auto lanes) {
          Vector<T> total = Load(sums + column);
          for (int64_t i = 1; i < chunks; ++i) total += Load(sums + i * chunk_size + column);
          Store(out + column, total, lanes);
        });
      }
    }
  }

  const KernelGradArgs& a_;
  const Channels<T> c_;
  const int64_t count_, chunks_, bands_;
  const int workers_;
  const int64_t input_stride_;
  const Scratch<T> sums_;
  const PerWorker<T> inputs_, panels_;
  const PerWorker<uint32_t> lists_;
};

}  // namespace

template <>
void RunOn<kIsa>(const KernelGradArgs& a, const Threads& threads) {
  WithType(a.dtype, [&](auto stored) {
    using S = decltype(stored);
    WillWrite(a.out, a.taps * a.group_in * a.groups * a.group_out * sizeof(S));
    KernelGradient<S>(a, LiveRows(a.table.count, a.table.capacity), threads).Run(threads);
  });
}

}  // namespace jaxsparse::cpu
