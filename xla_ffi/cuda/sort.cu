// One launch per digit. A block owns a span of the keys, and finds where they go from every
// block's digit counts, which the pass before gathered as it moved them. Passes over bits that the
// keys do not use return at once.
#include "cuda/sort.cuh"

namespace jaxsparse::cuda {
namespace {

constexpr int kDigits = 1 << kDigitBits;
constexpr int kKeysPerThread = 8;
constexpr int kTileKeys = kThreads * kKeysPerThread;
constexpr int kMaxBlocks = 256;
static_assert(kDigits == kThreads, "each thread keeps the books of one digit");

struct Pass {
  Sorter sorter;
  int index;
};

struct PassMemory {
  int32_t places[kWarps][kDigits];
  int32_t totals[kWarps];
};

constexpr int Digit(uint64_t key, int pass) { return (key >> (pass * kDigitBits)) % kDigits; }

constexpr uint32_t KeysPerBlock(uint32_t size, uint32_t blocks) {
  return Max(RoundUp(CeilDiv(size, blocks), uint32_t{kTileKeys}), uint32_t{kTileKeys});
}

__device__ inline void CountKey(const Sorter& s, int pass, uint32_t block, uint64_t key) {
  AtomicAdd(s.counts + (pass * s.blocks + block) * kDigits + Digit(key, pass), 1);
}

__global__ void __launch_bounds__(kThreads, 2) SortPassKernel(const Pass pass) {
  const Sorter& s = pass.sorter;
  const SortExtent extent = Load(s.extent);
  const uint32_t span = KeysPerBlock(extent.size, s.blocks);
  const int64_t begin = int64_t{span} * Block(), end = Min(begin + span, extent.size);
  if (pass.index >= extent.passes() || begin >= end) return;
  const int64_t from = pass.index % 2 * s.capacity, to = s.capacity - from;
  PassMemory& shared = *SharedMemory<PassMemory>();

  // Where this block's next key with this thread's digit goes.
  int32_t next = 0, all = 0;
  const int32_t* counts = s.counts + pass.index * s.blocks * kDigits + Thread();
  const int live_blocks = static_cast<int>(CeilDiv(static_cast<uint32_t>(extent.size), span));
#pragma unroll 16
  for (int block = 0; block < live_blocks; ++block) {
    const int32_t count = Load(counts + block * kDigits);
    all += count;
    next += block < Block() ? count : 0;
  }
  next += ScanThreads(all, shared.totals).before;

  int32_t* places = shared.places[Warp()];
  for (int64_t tile : Stride{begin, end, kTileKeys}) {
    const int64_t first = tile + Warp() * kWarpSize * kKeysPerThread + Lane();
    uint64_t keys[kKeysPerThread];
    int32_t order[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
    for (int k = 0; k < kKeysPerThread; ++k) {
      const int64_t i = first + k * kWarpSize;
      const bool moved = s.order && pass.index > 0 && i < end;
      keys[k] = i < end ? Load(s.keys + from + i) : 0;
      order[k] = moved ? Load(s.order + from + i) : static_cast<int32_t>(i);
    }

    // Rank each key among the keys of its warp that share its digit.
    for (int digit = Lane(); digit < kDigits; digit += kWarpSize) Store(places + digit, 0);
#pragma unroll
    for (int k = 0; k < kKeysPerThread; ++k) {
      const bool live = first + k * kWarpSize < end;
      const int digit = Digit(keys[k], pass.index);
      const uint32_t peers = MatchAny(live ? digit : kDigits);
      SyncWarp();
      ranks[k] = Load(places + digit) + RankIn(peers);
      SyncWarp();
      if (live && RankIn(peers) == 0) Store(places + digit, ranks[k] + PopCount(peers));
    }
    SyncThreads();

#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int32_t count = Load(&shared.places[warp][Thread()]);
      Store(&shared.places[warp][Thread()], next);
      next += count;
    }
    SyncThreads();

#pragma unroll
    for (int k = 0; k < kKeysPerThread; ++k) {
      if (first + k * kWarpSize >= end) continue;
      const uint32_t place = Load(places + Digit(keys[k], pass.index)) + ranks[k];
      Store(s.keys + to + place, keys[k]);
      if (s.order) Store(s.order + to + place, order[k]);
      if (pass.index + 1 < extent.passes()) CountKey(s, pass.index + 1, place / span, keys[k]);
    }
    SyncWarp();
  }
}

void CountFirstDigits(const Context& context, const Sorter& s) {
  Parallel(context, s.capacity, [=] __device__() {
    const int size = Load(s.extent).size;
    const uint32_t span = KeysPerBlock(size, s.blocks);
    for (int64_t i : GridStride(0, size)) {
      CountKey(s, 0, static_cast<uint32_t>(i) / span, Load(s.keys + i));
    }
  });
}

}  // namespace

Sorter::Sorter(Context& context, int64_t capacity, int max_bits, bool keep_order)
    : capacity(capacity),
      blocks(static_cast<int>(Clamp(CeilDiv(capacity, kTileKeys), 1,
                                    Min(2 * context.card.multiprocessors, kMaxBlocks)))),
      passes(SortExtent{0, max_bits}.passes()),
      keys(context.scratch.Take<uint64_t>(2 * capacity)),
      order(keep_order ? context.scratch.Take<int32_t>(2 * capacity) : nullptr) {
  // The extent follows the counts, so that one node of a graph clears both.
  const int size = passes * blocks * kDigits;
  counts = context.scratch.Take<int32_t>(size + sizeof(SortExtent) / sizeof(int32_t));
  extent = reinterpret_cast<SortExtent*>(counts + size);
  Zero(context.stream, counts, size * sizeof(int32_t) + sizeof(SortExtent));
}

void Sorter::Sort(const Context& context) const {
  CountFirstDigits(context, *this);
  for (int pass = 0; pass < passes; ++pass) {
    Launch(context, SortPassKernel, blocks, kThreads, sizeof(PassMemory), Pass{*this, pass});
  }
}

}  // namespace jaxsparse::cuda
