// The convolution: an output-stationary gather, multiply and scatter.
//
// A block owns a tile of output rows and columns. It walks the tile's steps, each the pairs of one
// tap, through a ring of stages that cp.async fills ahead of the multiplies. A tap touches a row at
// most once, so adding a step's products to the tile needs a barrier but no atomics.
#pragma once

#include "cuda/conv_prepare.cuh"

namespace jaxsparse::cuda {

template <class T, bool kTensorCores, int kTile>
struct Conv {
  using Acc = Accumulator<T>;
  using Piece = Vec<Acc, kPerChunk<Acc>>;

  static constexpr bool kCompact = kConvTiles[kTile].compact;
  static constexpr int kBlockThreads = kConvTiles[kTile].threads();
  static constexpr int kPairs = kConvTiles[kTile].pairs();
  static constexpr int kPairWarps = kConvTiles[kTile].pair_warps;
  static constexpr int kColumnWarps = kConvTiles[kTile].column_warps;
  static constexpr int kGroups = kConvTiles[kTile].groups_per_warp;
  static constexpr int kDepth = kConvTiles[kTile].depth;
  static constexpr int kStages = kConvTiles[kTile].stages;
  static constexpr int kDepthChunks = kDepth / kChunkBytes;
  static constexpr int kWarpColumns = kWarpBytes / sizeof(Acc);
  static constexpr int kColumns = kColumnWarps * kWarpColumns;
  static constexpr int kRowPieces = kColumnWarps * kWarpBytes / kChunkBytes;
  static constexpr int kMmas = kWarpColumns / 8;  // side by side in a warp

  struct Stage {
    SharedTile<kPairs, kDepth> features;
    SharedTile<kColumns, kDepth> weights;
    int32_t targets[kPairs];  // kNone in the slots that hold no pair
    uint32_t groups;
  };

  static constexpr int kRingBytes = kStages * sizeof(Stage);
  static constexpr int kRowBytes = kColumns * sizeof(Acc);

  static constexpr int TileRows(const Card& card) {
    if (!kCompact) return kPairs;
    // A card with less shared memory than sm_80 holds one block.
    const int budget = SharedForTwoBlocks(Max(card.shared_bytes, kSm80SharedBytes));
    return Min((budget - kRingBytes) / kRowBytes / kGroupPairs * kGroupPairs, kMaxTileRows);
  }

  // The sums follow the ring or, if they were in registers until the end, replace it.
  static constexpr int SharedBytes(int rows) {
    return kCompact ? kRingBytes + rows * kRowBytes : Max(kRingBytes, rows * kRowBytes);
  }

  __device__ static Stage* Ring() { return SharedMemory<Stage>(); }
  __device__ static Piece* Sums() {
    return reinterpret_cast<Piece*>(Ring() + (kCompact ? kStages : 0));
  }

  // A warp takes every kPairWarps-th group, so that a short step is still shared.
  __device__ static int Group(int i) { return i * kPairWarps + Warp() / kColumnWarps; }
  __device__ static int FirstColumn() { return Warp() % kColumnWarps * kWarpColumns; }

  // Fills stages. It reads each step two steps early and its pairs one step early, so that no copy
  // waits for its own address.
  class Loader {
   public:
    __device__ __forceinline__ Loader(const ConvJob& job, int tile, int column_tile, Span steps)
        : job_(job),
          steps_(job.plan.steps + tile * job.plan.max_steps),
          pairs_(job.plan.pairs + tile * job.a.taps * job.plan.rows),
          features_(job.features.At(0, column_tile / job.weights.tiles_per_group)),
          weights_(job.weights.chunks +
                   column_tile * job.a.taps * job.weights.stages_per_tap * kWeightChunks),
          index_(steps.begin),
          end_(steps.end) {
      next_ = StepAt(index_);
      after_ = StepAt(index_ + 1);
      FetchPairs();
      Advance();
    }

    __device__ __forceinline__ void Fill(Stage& stage) {
      if (step_.groups != 0) {
        const int chunk = Thread() % kDepthChunks, at = depth_ * kDepthChunks + chunk;
        const bool last = depth_ + 1 == job_.weights.stages_per_tap;
#pragma unroll
        for (int i = 0; i < kPairsPerThread; ++i) {
          if (!Has(step_, i)) continue;
          const Pair pair = mine_[i];
          const bool read = pair.source != kNone && at < job_.features.group_chunks;
          const Chunk* from = features_ + (read ? pair.source * job_.features.row_chunks + at : 0);
          CopyAsync(stage.features.At(Slot(i), chunk), from, read);
          if (last && chunk == 0) {
            Store(stage.targets + Slot(i), pair.source == kNone ? int32_t{kNone} : pair.target);
          }
        }
        const Chunk* from =
            weights_ + (int64_t{step_.tap} * job_.weights.stages_per_tap + depth_) * kWeightChunks;
#pragma unroll
        for (int i = 0; i < CeilDiv(kWeightChunks, kBlockThreads); ++i) {
          if (kWeightChunks % kBlockThreads != 0 && Slot(i) >= kColumns) continue;
          CopyAsync(stage.weights.At(Slot(i), chunk), from + i * kBlockThreads + Thread(), true);
        }
        if (Thread() == 0) Store(&stage.groups, step_.groups);
        depth_ = last ? 0 : depth_ + 1;
        if (last) Advance();
      }
      CommitCopies();
    }

   private:
    static constexpr int kWeightChunks = kColumns * kDepthChunks;
    static constexpr int kPairsPerThread = CeilDiv(kPairs * kDepthChunks, kBlockThreads);

    __device__ static int Slot(int i) {
      return i * (kBlockThreads / kDepthChunks) + Thread() / kDepthChunks;
    }
    __device__ static bool Has(Step step, int i) {
      return step.groups >> (Slot(i) / kGroupPairs) & 1;
    }

    __device__ Step StepAt(int index) const { return index < end_ ? Load(steps_ + index) : Step{}; }

    __device__ __forceinline__ void FetchPairs() {
      const Pair* pairs = pairs_ + int64_t{next_.tap} * job_.plan.rows + next_.first;
#pragma unroll
      for (int i = 0; i < kPairsPerThread; ++i) {
        if (Has(next_, i)) fetched_[i] = Load(pairs + Slot(i));
      }
    }

    __device__ __forceinline__ void Advance() {
#pragma unroll
      for (int i = 0; i < kPairsPerThread; ++i) mine_[i] = fetched_[i];
      step_ = next_;
      next_ = after_;
      FetchPairs();
      after_ = StepAt(++index_ + 1);
    }

    const ConvJob& job_;
    const Step* steps_;
    const Pair* pairs_;
    const Chunk *features_, *weights_;
    int index_, end_, depth_ = 0;
    Step step_, next_, after_;
    Pair mine_[kPairsPerThread], fetched_[kPairsPerThread] = {};
  };

  // A warp's products, as mma results.
  struct Products {
    Acc at[kGroups][kMmas][4];

    // A row's sums are two halves of 64 bytes, and a lane holds one piece of each.
    __device__ __forceinline__ Piece Get(int group, int lower, int half) const {
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPerChunk<Acc>; ++i) {
        piece[i] = at[group][half * kMmas / 2 + i / 2][2 * lower + i % 2];
      }
      return piece;
    }
  };

  // `chunks` and `columns` say how much of the stage, and of the warp's columns, is not padding.
  __device__ __forceinline__ static void MultiplyMma(Products& c, Stage& stage, uint32_t groups,
                                                     int chunks, int columns) {
    const MatrixLane a_lane = MatrixLane::DownFirst(), b_lane = MatrixLane::AcrossFirst();
#pragma unroll
    for (int first = 0; first < kDepthChunks; first += 4) {
      uint32_t b[2][kMmas / 2][4];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
#pragma unroll
        for (int n = 0; n < kMmas / 2; ++n) {
          if (first + 2 * k >= chunks || 16 * n >= columns) continue;
          LoadMatrices<false>(b[k][n], stage.weights.At(FirstColumn() + 16 * n + b_lane.row,
                                                        first + 2 * k + b_lane.chunk));
        }
      }
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        if (!(groups >> Group(i) & 1)) continue;
        uint32_t a[2][4];
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          if (first + 2 * k >= chunks) continue;
          LoadMatrices<false>(a[k], stage.features.At(Group(i) * kGroupPairs + a_lane.row,
                                                      first + 2 * k + a_lane.chunk));
        }
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          if (first + 2 * k >= chunks) continue;
          if constexpr (sizeof(T) == 4) {
#pragma unroll
            for (int r = 0; r < 4; ++r) a[k][r] = RoundToTf32(a[k][r]);
          }
#pragma unroll
          for (int n = 0; n < kMmas / 2; ++n) {
            if (16 * n >= columns) continue;
            Mma<T>(c.at[i][2 * n], a[k], b[k][n][0], b[k][n][1]);
            Mma<T>(c.at[i][2 * n + 1], a[k], b[k][n][2], b[k][n][3]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ static void MultiplyFma(Products& c, Stage& stage, uint32_t groups,
                                                     int chunks) {
    const auto load = [](const Chunk* from) { return Load(reinterpret_cast<const Piece*>(from)); };
#pragma unroll 1
    for (int chunk = 0; chunk < Min(chunks, kDepthChunks); ++chunk) {
      Piece b[kMmas][2];
#pragma unroll
      for (int n = 0; n < 2 * kMmas; ++n) {
        const int column = FirstColumn() + n / 2 * 8 + 2 * FragmentColumn() + n % 2;
        b[n / 2][n % 2] = load(stage.weights.At(column, chunk));
      }
#pragma unroll
      for (int m = 0; m < 2 * kGroups; ++m) {
        if (!(groups >> Group(m / 2) & 1)) continue;
        const int slot = Group(m / 2) * kGroupPairs + m % 2 * 8 + FragmentRow();
        const Piece a = load(stage.features.At(slot, chunk));
#pragma unroll
        for (int n = 0; n < 2 * kMmas; ++n) {
#pragma unroll
          for (int k = 0; k < kPerChunk<Acc>; ++k) {
            c.at[m / 2][n / 2][m % 2 * 2 + n % 2] += a[k] * b[n / 2][n % 2][k];
          }
        }
      }
    }
  }

  __device__ __forceinline__ static void Multiply(Products& c, Stage& stage, uint32_t groups,
                                                  int chunks, int columns) {
    if constexpr (!kTensorCores) {
      MultiplyFma(c, stage, groups, chunks);
    } else if (chunks >= kDepthChunks && columns >= kWarpColumns) {
      MultiplyMma(c, stage, groups, kDepthChunks, kWarpColumns);  // a copy without the tests
    } else {
      MultiplyMma(c, stage, groups, chunks, columns);
    }
  }

  __device__ static int32_t Target(Stage& stage, int group, int lower) {
    return Load(stage.targets + Group(group) * kGroupPairs + 8 * lower + FragmentRow());
  }

  // Eight lanes share an access, and they hold two arbitrary rows. One row starts with its first
  // half and the other with its second, so that they never meet in a bank.
  __device__ static Piece* SumsOf(int row, int turn) {
    const int half = turn ^ (FragmentRow() & 1);
    return Sums() + row * kRowPieces + Warp() % kColumnWarps * 8 + half * 4 + FragmentColumn();
  }

  __device__ __forceinline__ static Piece PieceOf(const Products& c, int group, int lower,
                                                  int turn) {
    const Piece even = c.Get(group, lower, turn), odd = c.Get(group, lower, 1 - turn);
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPerChunk<Acc>; ++i) piece[i] = FragmentRow() & 1 ? odd[i] : even[i];
    return piece;
  }

  __device__ __forceinline__ static void AddToSums(Products& c, Stage& stage, uint32_t groups) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      if (!(groups >> Group(i) & 1)) continue;
      const int32_t rows[2] = {Target(stage, i, 0), Target(stage, i, 1)};
      Piece sums[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (rows[j / 2] != kNone) sums[j] = Load(SumsOf(rows[j / 2], j % 2));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Piece piece = PieceOf(c, i, j / 2, j % 2);
#pragma unroll
        for (int k = 0; k < kPerChunk<Acc>; ++k) sums[j][k] += piece[k];
        if (rows[j / 2] != kNone) Store(SumsOf(rows[j / 2], j % 2), sums[j]);
      }
#pragma unroll
      for (int j = 0; j < 4 * kMmas; ++j) c.at[i][j / 4][j % 4] = 0;
    }
  }

  // A bit for each of this lane's rows that has a pair in the stage.
  __device__ __forceinline__ static uint32_t PairedRows(Stage& stage, uint32_t groups) {
    uint32_t rows = 0;
#pragma unroll
    for (int m = 0; m < 2 * kGroups; ++m) {
      if (groups >> Group(m / 2) & 1) rows |= (Target(stage, m / 2, m % 2) != kNone) << m;
    }
    return rows;
  }

  __device__ __forceinline__ static void StoreSums(const Products& c, uint32_t paired) {
#pragma unroll
    for (int j = 0; j < 4 * kGroups; ++j) {
      const int group = j / 4, lower = j / 2 % 2;
      Store(SumsOf(Group(group) * kGroupPairs + 8 * lower + FragmentRow(), j % 2),
            paired >> j / 2 & 1 ? PieceOf(c, group, lower, j % 2) : Piece{});
    }
  }

  // Leaves the sums of `steps` in shared memory.
  __device__ __forceinline__ static void Accumulate(const ConvJob& job, int tile, int column_tile,
                                                    Span steps, int rows, int columns) {
    Loader loader(job, tile, column_tile, steps);
    if constexpr (kCompact) {
      for (int i = Thread(); i < rows * kRowPieces; i += kBlockThreads) Store(Sums() + i, {});
    }
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) loader.Fill(Ring()[stage]);

    const int warp_columns = columns - FirstColumn();
    Products products{};
    uint32_t paired = 0;
    int ready = 0, spent = kStages - 1;
    for (int step = steps.begin; step < steps.end; ++step) {
#pragma unroll 1
      for (int chunks = job.features.group_chunks; chunks > 0; chunks -= kDepthChunks) {
        WaitCopies<kStages - 2>();
        SyncThreads();
        Stage& stage = Ring()[ready];
        const uint32_t groups = Load(&stage.groups);
        loader.Fill(Ring()[spent]);
        spent = ready;
        ready = ready + 1 == kStages ? 0 : ready + 1;
        if (warp_columns <= 0 || groups >> Group(0) == 0) continue;
        Multiply(products, stage, groups, chunks, warp_columns);
        if (chunks > kDepthChunks) continue;
        if constexpr (kCompact) {
          AddToSums(products, stage, groups);
        } else {
          paired |= PairedRows(stage, groups);
        }
      }
    }
    if constexpr (!kCompact) {
      SyncThreads();
      StoreSums(products, paired);
    }
    SyncThreads();
  }

  template <int N, class Out>
  __device__ __forceinline__ static void WriteTile(Out* out, int64_t channels, int rows,
                                                   int columns) {
    const Acc* sums = reinterpret_cast<const Acc*>(Sums());
    for (unsigned i = Thread() * N; i < unsigned(rows) * kColumns; i += kBlockThreads * N) {
      const int row = i / kColumns, column = i % kColumns;
      if (column < columns) StoreNarrow(out + row * channels + column, LoadWide<N>(sums + i));
    }
  }

  template <class Out>
  __device__ __forceinline__ static void WriteTile(const ConvArgs& a, Out* out, int rows,
                                                   int columns) {
    const int64_t channels = a.groups * a.group_out;
    if (a.group_out % kPerChunk<Acc> != 0) return WriteTile<1>(out, channels, rows, columns);
    WriteTile<kPerChunk<Acc>>(out, channels, rows, columns);
  }

  __device__ __forceinline__ static void RunBlock(const ConvJob& job) {
    const ConvArgs& a = job.a;
    const Plan& plan = job.plan;
    const int count = LiveRows(a.table.count, a.table.capacity);
    const int live_tiles = CeilDiv(static_cast<unsigned>(count), plan.rows);
    const int splits = job.split.Splits(live_tiles);
    const int per_group = job.weights.tiles_per_group;
    const int column_tiles = static_cast<int>(a.groups) * per_group;
    const int column_tile = Block() % column_tiles, item = Block() / column_tiles;
    const int tile = item / splits, split = item % splits;
    if (tile >= Min(plan.tiles, live_tiles - plan.first_tile)) return;

    const int first_row = (plan.first_tile + tile) * plan.rows;
    const int first_column = column_tile % per_group * kColumns;
    const int rows = Min(count - first_row, plan.rows);
    const int columns = Min(static_cast<int>(a.group_out) - first_column, kColumns);
    const Span steps(Load(plan.lengths + tile), split, splits);
    Accumulate(job, tile, column_tile, steps, rows, columns);

    const int64_t at =
        ((int64_t{split} * count + first_row) * a.groups + column_tile / per_group) * a.group_out +
        first_column;
    if (splits == 1) return WriteTile(a, static_cast<T*>(a.out) + at, rows, columns);
    WriteTile(a, static_cast<Acc*>(job.partial) + at, rows, columns);
  }
};

template <class T, bool kTensorCores, int kTile>
__global__ void __launch_bounds__((Conv<T, kTensorCores, kTile>::kBlockThreads), 2)
    ConvKernel(const __grid_constant__ ConvJob job) {
  Conv<T, kTensorCores, kTile>::RunBlock(job);
}

}  // namespace jaxsparse::cuda
