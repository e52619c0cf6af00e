// A tile of output rows belongs to one thread and stays in its cache. Each tap in turn multiplies
// its pairs' input rows by its packed weights and adds into the tile. A row's sum has the same
// order in any tile, so tiles may be cut to suit the threads.
#include "cpu/vector/blocks.h"
#include "cpu/vector/pairs.h"

namespace jaxsparse::cpu {
namespace {

// One tap's pairs, times one panel of its weights.
template <class T>
struct Product {
  const T* features;
  int64_t feature_stride;
  const T* panel;
  int64_t depth;
  T* tile;
  int64_t tile_stride;
  int64_t prefetch;  // how many values of each coming input row
};

template <class T, int kVectors>
[[gnu::noinline, gnu::flatten]] void Multiply(const Product<T> p, const Pairs pairs) {
  constexpr int kAhead = BlockRows(kVectors) * (kVectors > 2 ? 2 : 4);
  ForBlocks<BlockRows(kVectors)>(pairs.size, [&](int64_t first, auto rows) {
    constexpr int kRows = rows;
    const T* inputs[kRows];
    JAXSPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      inputs[row] = p.features + pairs.from[first + row] * p.feature_stride;
    }
    for (int64_t k = 0; k < p.prefetch; k += kPerLine<T>) {
      JAXSPARSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Prefetch(p.features, pairs.from[first + kAhead + row] * p.feature_stride + k);
      }
    }
    MultiplyBlock<T, kRows, kVectors>(
        [&](int row, int64_t k) { return inputs[row][k]; },
        [&](int64_t k) { return p.panel + k * kVectors * kLanes<T>; }, p.depth,
        [&](int row) { return p.tile + pairs.to[first + row] * p.tile_stride; });
  });
}

template <class S>
class Convolution {
  using T = Sum<S>;
  static constexpr bool kWidens = !std::is_same_v<S, T>;
  static constexpr int64_t kBatch = 48;  // pairs whose half-type inputs are widened at once

 public:
  Convolution(const ConvArgs& a, int64_t count, const Threads& threads)
      : a_(a),
        c_(a),
        count_(count),
        tile_rows_(TileRows(threads)),
        workers_(threads.Workers(CeilDiv(count, tile_rows_))),
        weights_(a.taps * c_.TapSize()),
        tiles_(workers_, tile_rows_ * c_.RowSize()),
        widened_(workers_, kWidens ? kBatch * Padded<T>(c_.depth) : 0),
        lists_(workers_, PairLister::WordsFor(tile_rows_)) {}

  void Run(const Threads& threads) const {
    threads.ForRanges(a_.taps, CeilDiv(1 << 16, c_.TapSize()), [&](int64_t begin, int64_t end) {
      for (int64_t tap = begin; tap < end; ++tap) PackWeights(tap);
    });
    threads.For(CeilDiv(count_, tile_rows_), [&](int64_t tile, int worker) {
      RunTile(tile * tile_rows_, Min((tile + 1) * tile_rows_, count_), worker);
    });
  }

 private:
  // Tall enough to give each tap many pairs, and as many for each thread.
  int64_t TileRows(const Threads& threads) const {
    const int64_t most = Clamp((256 << 10) / (c_.RowSize() * sizeof(T)), 256, 1024);
    const int64_t work = count_ * Min(a_.taps, 8) * c_.TapSize();
    const int64_t workers = threads.Workers(Min(count_ / 64, work >> 21));
    return CeilDiv(count_, CeilDiv(count_, most * workers) * workers);
  }

  // [tap, group, panel, depth, the panel's columns]
  T* Weights(int64_t tap, int64_t group, int64_t column) const {
    return &weights_[tap * c_.TapSize() + (group * c_.padded + column) * c_.depth];
  }

  void PackWeights(int64_t tap) const {
    const S* const kernel = static_cast<const S*>(a_.kernel) + tap * c_.depth * c_.out;
    for (int64_t group = 0; group < c_.groups; ++group) {
      ForPanels<T>(c_.padded, [&](int64_t column, int64_t vectors) {
        const int64_t size = vectors * kLanes<T>;
        for (int64_t k = 0; k < c_.depth; ++k) {
          WidenRow(kernel + k * c_.out + group * c_.width + column, Min(size, c_.width - column),
                   Weights(tap, group, column) + k * size);
        }
      });
    }
  }

  void RunTile(int64_t begin, int64_t end, int worker) const {
    T* const tile = tiles_[worker];
    std::memset(tile, 0, (end - begin) * c_.RowSize() * sizeof(T));
    const PairLister lister(a_, tile_rows_, lists_[worker]);
    lister.ForTaps(0, a_.table.runs, begin, end, [&](int64_t tap, Pairs pairs) {
      if (c_.depthwise) return AddDepthwise(tap, pairs, tile);
      for (int64_t group = 0; group < c_.groups; ++group) AddGroup(tap, group, pairs, worker);
    });
    const Channels<T> c = c_;
    S* const out = static_cast<S*>(a_.out) + begin * c.out;
    for (int64_t i = 0; i < (end - begin) * c.groups; ++i) {
      NarrowRow(tile + i * c.padded, c.width, out + i * c.width);
    }
  }

  void AddGroup(int64_t tap, int64_t group, Pairs pairs, int worker) const {
    const auto multiply = [&](const T* features, int64_t stride, Pairs some) {
      ForPanels<T>(c_.padded, [&](int64_t column, int64_t vectors) {
        T* const tile = tiles_[worker] + group * c_.padded + column;
        const Product<T> product{features, stride, Weights(tap, group, column),
                                 c_.depth, tile,   c_.RowSize(), kWidens || column ? 0 : c_.depth};
        WithConstant<kMostVectors>(vectors, [&](auto v) { Multiply<T, v>(product, some); });
      });
    };
    const S* const features = static_cast<const S*>(a_.features) + group * c_.depth;
    if constexpr (kWidens) {
      const int64_t depth = c_.depth, in = c_.in, stride = Padded<T>(depth);
      T* const widened = widened_[worker];
      uint32_t in_order[kBatch];
      for (int64_t begin = 0; begin < pairs.size; begin += kBatch) {
        const Pairs some = pairs.Slice(begin, kBatch);
        for (int64_t i = 0; i < some.size; ++i) {
          WidenRow(features + some.from[i] * in, depth, widened + i * stride);
          in_order[i] = i;
        }
        multiply(widened, stride, {in_order, some.to, some.size});
      }
    } else {
      multiply(features, c_.in, pairs);
    }
  }

  void AddDepthwise(int64_t tap, Pairs pairs, T* tile) const {
    const T* const weights = Weights(tap, 0, 0);
    for (int64_t i = 0; i < pairs.size; ++i) {
      const S* const x = static_cast<const S*>(a_.features) + pairs.from[i] * c_.in;
      T* const sums = tile + pairs.to[i] * c_.padded;
      ForVectors<T>(c_.in, [=](int64_t c, auto lanes) {
        Store(sums + c, MulAdd(Load(x + c, lanes), Load(weights + c), Load(sums + c)));
      });
    }
  }

  const ConvArgs& a_;
  const Channels<T> c_;
  const int64_t count_, tile_rows_;
  const int workers_;
  const Scratch<T> weights_;
  const PerWorker<T> tiles_, widened_;
  const PerWorker<uint32_t> lists_;
};

}  // namespace

template <>
void RunOn<kIsa>(const ConvArgs& a, const Threads& threads) {
  WithType(a.dtype, [&](auto stored) {
    using S = decltype(stored);
    const int64_t count = LiveRows(a.table.count, a.table.capacity);
    const int64_t row_bytes = a.groups * a.group_out * sizeof(S);
    WillWrite(a.out, a.table.capacity * row_bytes);
    if (count) Convolution<S>(a, count, threads).Run(threads);
    const int padding = *a.table.count < 0 ? 0xff : 0;  // all ones is NaN in every float type
    FillBytes(a.out, count * row_bytes, a.table.capacity * row_bytes, padding, threads);
  });
}

}  // namespace jaxsparse::cpu
