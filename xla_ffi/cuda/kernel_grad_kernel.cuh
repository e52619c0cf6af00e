// The kernel gradient. A block owns one tap, one part of the rows and one tile of channels.
//
// It compacts the tap's pairs into a list in shared memory, in the order of rows. Whenever the list
// fills, it multiplies the listed features, transposed, by the listed cotangents, through a ring of
// stages that cp.async fills. The sums stay in registers throughout.
#pragma once

#include "cuda/matrix.cuh"

namespace jaxsparse::cuda {

struct GradJob {
  KernelGradArgs a;
  ChunkedRows features, cotangent;
  int in_tiles, out_tiles;  // of a group
  RowSplit split;
  void* partial;  // [splits, taps, group_in, channels] of sums, if there are several splits
};

// Which tap and part of the rows an item is. The centre tap goes first, as it has the most pairs.
// The others go part by part, so that blocks running together read the same rows.
struct GradItem {
  int tap, part;

  constexpr GradItem(int item, int taps, int parts) : tap(taps / 2), part(item) {
    if (item < parts || taps == 1) return;
    const int other = (item - parts) % (taps - 1);
    tap = other + (other >= taps / 2);
    part = (item - parts) / (taps - 1);
  }
};

template <class T, bool kTensorCores, int kTile>
struct Grad {
  using Acc = Accumulator<T>;
  using Rows = Vec<int32_t, 2>;  // of the features and the cotangent

  static constexpr int kBlockThreads = kGradTiles[kTile].threads();
  static constexpr int kIn = kGradTiles[kTile].in, kOut = kGradTiles[kTile].out;
  static constexpr int kInWarps = kGradTiles[kTile].in_warps;
  static constexpr int kOutWarps = kGradTiles[kTile].out_warps;
  static constexpr int kPairWarps = kGradTiles[kTile].pair_warps;
  static constexpr int kStages = kGradTiles[kTile].stages;
  static constexpr int kPairs = kGradTiles[kTile].depth / sizeof(T);
  static constexpr int kMmaPairs = kMmaBytes / sizeof(T);
  static constexpr int kWarpIn = kIn / kInWarps, kWarpOut = kOut / kOutWarps;
  static constexpr int kDown = kWarpIn / 16, kAcross = kWarpOut / 8;  // mmas of a warp
  static constexpr int kSlabRows = 1024;                              // compacted at a time
  static constexpr int kListSize = 2 * kSlabRows;

  struct Stage {
    SharedTile<kPairs, kIn * sizeof(T)> features;
    SharedTile<kPairs, kOut * sizeof(T)> cotangent;
  };

  struct Memory {
    Stage ring[kStages];
    Rows list[kListSize];
    int32_t totals[kBlockThreads / kWarpSize];
  };
  static_assert(sizeof(Memory) <= SharedForTwoBlocks(kSm80SharedBytes));

  struct Sums {
    Acc at[kDown][kAcross][4];
  };

  // The block's channels of one operand.
  struct Operand {
    const Chunk* first;
    int64_t row_chunks;
    int chunks;  // that exist, from `first` on

    __device__ Operand(const ChunkedRows& rows, int group, int channel)
        : first(rows.At(0, group) + channel / kPerChunk<T>),
          row_chunks(rows.row_chunks),
          chunks(rows.group_chunks - channel / kPerChunk<T>) {}
  };

  __device__ static Memory& Shared() { return *SharedMemory<Memory>(); }
  __device__ static int FirstIn() { return Warp() % kInWarps * kWarpIn; }
  __device__ static int FirstOut() { return Warp() / kInWarps % kOutWarps * kWarpOut; }
  __device__ static int PairWarp() { return Warp() / (kInWarps * kOutWarps); }

  // Appends the pairs of the slab that starts at row `first`. Returns the new size of the list.
  __device__ __forceinline__ static int ListSlab(const KernelGradArgs& a, int tap, int64_t first,
                                                 int end, int size) {
    constexpr int kSlices = kSlabRows / kBlockThreads;
    first += Warp() * kSlices * kWarpSize + Lane();
    int32_t sources[kSlices], found = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int64_t row = first + slice * kWarpSize;
      const Run run = row < end ? LoadRun(a.table, tap / a.table.width, row) : Run{};
      sources[slice] = Neighbour(run, tap % a.table.width, a.in_rows);
      found += sources[slice] != kNone;
    }
    const Prefix warps = ScanWarps<kBlockThreads / kWarpSize>(WarpSum(found), Shared().totals);
    Rows* next = Shared().list + size + warps.before;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint32_t lanes = Ballot(sources[slice] != kNone);
      const auto row = static_cast<int32_t>(first + slice * kWarpSize);
      if (sources[slice] != kNone) Store(next + RankIn(lanes), {{sources[slice], row}});
      next += PopCount(lanes);
    }
    return size + warps.total;
  }

  template <class Tile>
  __device__ __forceinline__ static void Gather(Tile& tile, const Operand& from, int side,
                                                int first, int size) {
    constexpr int kCopies = Tile::kChunks / kBlockThreads;
    constexpr int kRowsAtOnce = kBlockThreads / Tile::kRowChunks;
    static_assert(kCopies * kRowsAtOnce == kPairs);
    const int slot = Thread() / Tile::kRowChunks, chunk = Thread() % Tile::kRowChunks;
    int32_t rows[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int pair = first + slot + i * kRowsAtOnce;
      const bool read = pair < size && chunk < from.chunks;
      rows[i] = read ? Load(&Shared().list[pair][side]) : int32_t{kNone};
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const bool read = rows[i] != kNone;
      CopyAsync(tile.At(slot + i * kRowsAtOnce, chunk),
                from.first + (read ? rows[i] * from.row_chunks + chunk : 0), read);
    }
  }

  // One mma's depth, from pair `k` of the stage. `ins` and `outs` are the warp's real channels.
  __device__ __forceinline__ static void MultiplyMma(Sums& c, Stage& stage, int k, int ins,
                                                     int outs) {
    uint32_t a[kDown][4], b[kAcross / 2][4];
#pragma unroll
    for (int n = 0; n < kAcross / 2; ++n) {
      if (16 * n < outs) LoadBlock<false>(b[n], stage.cotangent, k, FirstOut() + 16 * n);
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      if (16 * m < ins) LoadBlock<true>(a[m], stage.features, k, FirstIn() + 16 * m);
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int n = 0; n < kAcross / 2; ++n) {
        if (16 * m >= ins || 16 * n >= outs) continue;
        Mma<T>(c.at[m][2 * n], a[m], b[n][0], b[n][1]);
        Mma<T>(c.at[m][2 * n + 1], a[m], b[n][2], b[n][3]);
      }
    }
  }

  // 16 channels of one mma's pairs, in quarters, transposed. An mma's first operand takes the
  // quarters across the channels first, and its second operand down the pairs first.
  template <bool kAcrossFirst, class Tile>
  __device__ __forceinline__ static void LoadBlock(uint32_t (&to)[4], Tile& tile, int k,
                                                   int channel) {
    if constexpr (sizeof(T) == 2) {
      const MatrixLane lane = kAcrossFirst ? MatrixLane::AcrossFirst() : MatrixLane::DownFirst();
      LoadMatrices<true>(to, tile.At(k + lane.row, channel / kPerChunk<T> + lane.chunk));
    } else {  // ldmatrix cannot transpose 32-bit values
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int down = kAcrossFirst ? i / 2 : i % 2, across = kAcrossFirst ? i % 2 : i / 2;
        to[i] = RoundToTf32(Load(tile.template Value<uint32_t>(
            k + 4 * down + FragmentColumn(), channel + 8 * across + FragmentRow())));
      }
    }
  }

  __device__ __forceinline__ static void MultiplyFma(Sums& c, Stage& stage, int first) {
#pragma unroll 2
    for (int k = first; k < first + kMmaPairs; ++k) {
      Values<Acc, 2> b[kAcross];
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        const int column = FirstOut() + 8 * n + 2 * FragmentColumn();
        b[n] = LoadWide<2>(stage.cotangent.template Value<T>(k, column));
      }
#pragma unroll
      for (int m = 0; m < 2 * kDown; ++m) {
        const Acc a = Load(stage.features.template Value<T>(k, FirstIn() + 8 * m + FragmentRow()));
#pragma unroll
        for (int n = 0; n < 2 * kAcross; ++n) {
          c.at[m / 2][n / 2][m % 2 * 2 + n % 2] += a * b[n / 2][n % 2];
        }
      }
    }
  }

  __device__ __forceinline__ static void MultiplyStage(Sums& c, Stage& stage, int pairs, int ins,
                                                       int outs) {
#pragma unroll
    for (int i = 0; i < kPairs / kMmaPairs / kPairWarps; ++i) {
      const int k = (i * kPairWarps + PairWarp()) * kMmaPairs;
      if (k >= pairs) continue;
      if constexpr (kTensorCores) {
        MultiplyMma(c, stage, k, ins, outs);
      } else {
        MultiplyFma(c, stage, k);
      }
    }
  }

  __device__ __forceinline__ static void MultiplyList(Sums& c, const Operand& features,
                                                      const Operand& cotangent, int size, int ins,
                                                      int outs) {
    const auto fill = [&](Stage& stage, int first) {
      if (first < size) {
        Gather(stage.features, features, 0, first, size);
        Gather(stage.cotangent, cotangent, 1, first, size);
      }
      CommitCopies();
    };
    Stage* ring = Shared().ring;
    SyncThreads();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fill(ring[stage], stage * kPairs);
    int ready = 0, spent = kStages - 1;
#pragma unroll 1
    for (int first = 0; first < size; first += kPairs) {
      WaitCopies<kStages - 2>();
      SyncThreads();
      fill(ring[spent], first + (kStages - 1) * kPairs);
      if (kTensorCores && size - first >= kPairs && ins >= kWarpIn && outs >= kWarpOut) {
        MultiplyStage(c, ring[ready], kPairs, kWarpIn, kWarpOut);  // a copy without the tests
      } else if (ins > 0 && outs > 0) {
        MultiplyStage(c, ring[ready], size - first, ins, outs);
      }
      spent = ready;
      ready = ready + 1 == kStages ? 0 : ready + 1;
    }
  }

  // Warps that shared the pairs hand their sums to the first of them.
  __device__ __forceinline__ static void MergeWarps(Sums& c) {
    constexpr int kOwners = kBlockThreads / kPairWarps, kValues = kDown * kAcross * 4;
    static_assert((kPairWarps - 1) * kOwners * sizeof(Sums) <= sizeof(Memory));
    const auto slot = [](int warp, int i) {
      return SharedMemory<Acc>() + ((warp - 1) * kValues + i) * kOwners + Thread() % kOwners;
    };
    const auto value = [&](int i) -> Acc& { return c.at[i / 4 / kAcross][i / 4 % kAcross][i % 4]; };
    SyncThreads();
    if (PairWarp() > 0) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) Store(slot(PairWarp(), i), value(i));
    }
    SyncThreads();
#pragma unroll 1
    for (int warp = 1; PairWarp() == 0 && warp < kPairWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) value(i) += Load(slot(warp, i));
    }
  }

  // `out` is the warp's corner. If `even`, two adjacent sums are aligned for one store.
  template <class Out>
  __device__ __forceinline__ static void Write(const Sums& c, Out* out, int64_t channels, int ins,
                                               int outs, bool even) {
#pragma unroll
    for (int m = 0; m < 2 * kDown; ++m) {
      const int in = 8 * m + FragmentRow();
      if (in >= ins) continue;
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        const int column = 8 * n + 2 * FragmentColumn();
        const Values<Acc, 2> two{{c.at[m / 2][n][m % 2 * 2], c.at[m / 2][n][m % 2 * 2 + 1]}};
        Out* to = out + in * channels + column;
        if (even) {
          if (column < outs) StoreNarrow(to, two);
        } else {
          if (column < outs) Store(to, Convert<Out>(two[0]));
          if (column + 1 < outs) Store(to + 1, Convert<Out>(two[1]));
        }
      }
    }
  }

  __device__ __forceinline__ static void RunBlock(const GradJob& job) {
    const KernelGradArgs& a = job.a;
    const int count = LiveRows(a.table.count, a.table.capacity), parts = job.split.Splits(count);
    const int per_group = job.in_tiles * job.out_tiles;
    const int tiles = static_cast<int>(a.groups) * per_group, tile = Block() % tiles;
    const GradItem item(Block() / tiles, static_cast<int>(a.taps), parts);
    if (item.part >= parts) return;

    const int group = tile / per_group;
    const int first_in = tile % job.in_tiles * kIn;
    const int first_out = tile % per_group / job.in_tiles * kOut;
    const Operand features(job.features, group, first_in);
    const Operand cotangent(job.cotangent, group, first_out);
    const int ins = static_cast<int>(a.group_in) - first_in - FirstIn();
    const int outs = static_cast<int>(a.group_out) - first_out - FirstOut();

    Sums sums{};
    const Span rows(count, item.part, parts);
    for (int64_t next = rows.begin; next < rows.end;) {
      int size = 0;
      for (; next < rows.end && size + kSlabRows <= kListSize; next += kSlabRows) {
        size = ListSlab(a, item.tap, next, rows.end, size);
      }
      MultiplyList(sums, features, cotangent, size, ins, outs);
    }
    if constexpr (kPairWarps > 1) {
      MergeWarps(sums);
      if (PairWarp() > 0) return;
    }

    const int64_t channels = a.groups * a.group_out;
    const int64_t row = (item.part * a.taps + item.tap) * a.group_in + first_in + FirstIn();
    const int64_t at = row * channels + group * a.group_out + first_out + FirstOut();
    const bool even = a.group_out % 2 == 0;
    if (parts == 1) return Write(sums, static_cast<T*>(a.out) + at, channels, ins, outs, even);
    Write(sums, static_cast<Acc*>(job.partial) + at, channels, ins, outs, even);
  }
};

template <class T, bool kTensorCores, int kTile>
__global__ void __launch_bounds__((Grad<T, kTensorCores, kTile>::kBlockThreads), 2)
    GradKernel(const __grid_constant__ GradJob job) {
  Grad<T, kTensorCores, kTile>::RunBlock(job);
}

}  // namespace jaxsparse::cuda
