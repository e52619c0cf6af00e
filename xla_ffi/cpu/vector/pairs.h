// From a table to each tap's list of pairs.
#pragma once

#include <utility>

#include "cpu/vector/simd.h"

namespace jaxsparse::cpu {
namespace {

// Pair i reads input row from[i] for row to[i] of a tile. For prefetching, the kLookAhead pairs
// past the end can be read too: they are those of the taps that come next, or zeros.
struct Pairs {
  static constexpr int kLookAhead = 96;

  Pairs Slice(int64_t begin, int64_t most) const {
    return {from + begin, to + begin, Min(most, size - begin)};
  }

  const uint32_t *from, *to;
  int64_t size;
};

// Keeps some lanes of a vector, and stores them side by side. What follows them is overwritten.
#ifdef JAXSPARSE_AVX512
struct Selection {
  // The lanes where `bits` and `wanted` overlap and `value` is at most `limit`.
  Selection(Words bits, uint32_t wanted, Words value, uint32_t limit)
      : mask(_mm512_mask_cmple_epu32_mask(
            _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(wanted)), (__m512i)value,
            _mm512_set1_epi32(limit))) {}
  int Size() const { return __builtin_popcount(mask); }
  void Pack(uint32_t* to, Words values) const {
    _mm512_storeu_si512(to, _mm512_mask_compress_epi32((__m512i)values, mask, (__m512i)values));
  }
  __mmask16 mask;
};
#elif defined(JAXSPARSE_AVX2)
struct Selection {
  struct Orders {
    constexpr Orders() : lanes() {
      for (int mask = 0; mask < 256; ++mask) {
        for (int lane = 0, kept = 0; lane < 8; ++lane) {
          if (mask >> lane & 1) lanes[mask][kept++] = lane;
        }
      }
    }
    uint8_t lanes[256][8];
  };

  Selection(Words bits, uint32_t wanted, Words value, uint32_t limit)
      : mask(_mm256_movemask_ps((__m256)(((bits & wanted) != 0) & (value <= limit)))) {}
  int Size() const { return __builtin_popcount(mask); }
  void Pack(uint32_t* to, Words values) const {
    static constexpr Orders kOrders;
    const __m256i order = _mm256_cvtepu8_epi32(_mm_loadu_si64(kOrders.lanes[mask]));
    StoreBits(to, (Words)_mm256_permutevar8x32_epi32((__m256i)values, order));
  }
  int mask;
};
#else
struct Selection {
  Selection(Words bits, uint32_t wanted, Words value, uint32_t limit)
      : kept((Words)(((bits & wanted) != 0) & (value <= limit)) & 1) {}
  int Size() const {
    int size = 0;
    for (int lane = 0; lane < kLanes<uint32_t>; ++lane) size += kept[lane];
    return size;
  }
  void Pack(uint32_t* to, Words values) const {
    for (int lane = 0; lane < kLanes<uint32_t>; to += kept[lane++]) *to = values[lane];
  }
  Words kept;
};
#endif

// Lists the pairs of a tile of rows, tap by tap. It works in memory that it is lent.
class PairLister {
 public:
  static constexpr int64_t WordsFor(int64_t tile_rows) {
    return 3 * RowRoom(tile_rows) + 2 * PairRoom(tile_rows);
  }

  PairLister(const ConvShape& shape, int64_t tile_rows, uint32_t* words)
      : table_(shape.table),
        in_rows_(static_cast<uint32_t>(shape.in_rows)),
        next_(words),
        bits_(next_ + RowRoom(tile_rows)),
        rows_(bits_ + RowRoom(tile_rows)),
        from_(rows_ + RowRoom(tile_rows)),
        to_(from_ + PairRoom(tile_rows)) {}

  // Calls `visit(tap, pairs)` in order, for each tap of runs [first_run, last_run) that has pairs
  // in rows [begin, end).
  template <class Visit>
  void ForTaps(int64_t first_run, int64_t last_run, int64_t begin, int64_t end,
               const Visit& visit) const {
    if (in_rows_ == 0) return;
    int64_t taps[kMostTaps], starts[kMostTaps + 1] = {}, listed = 0;
    const auto flush = [&] {
      std::memset(from_ + starts[listed], 0, Pairs::kLookAhead * sizeof *from_);
      std::memset(to_ + starts[listed], 0, Pairs::kLookAhead * sizeof *to_);
      for (int64_t i = 0; i < listed; ++i) {
        visit(taps[i], Pairs{from_ + starts[i], to_ + starts[i], starts[i + 1] - starts[i]});
      }
      listed = 0;
    };
    for (int64_t run = first_run; run < last_run; ++run) {
      const int64_t rows = ListRows(table_.entries + run * table_.capacity + begin, end - begin);
      for (int bit = 0; rows > 0 && bit < table_.width; ++bit) {
        taps[listed] = run * table_.width + bit;
        starts[listed + 1] = ListPairs(rows, uint32_t{1} << bit, starts[listed]);
        listed += starts[listed + 1] > starts[listed];
        if (listed == kMostTaps || starts[listed] > kPairsPerRow * (end - begin)) flush();
      }
    }
    flush();
  }

 private:
  static constexpr int kStep = kLanes<uint32_t>;
  static constexpr int kMostTaps = 64, kPairsPerRow = 7;  // that wait in the lists

  static constexpr int64_t RowRoom(int64_t tile_rows) {
    return Padded<uint32_t>(tile_rows) + kStep;
  }
  static constexpr int64_t PairRoom(int64_t tile_rows) {
    return (kPairsPerRow + 1) * RowRoom(tile_rows) + Pairs::kLookAhead;
  }

  template <int... kLane>
  JAXSPARSE_INLINE static void Unzip(const jaxsparse::Run* entries, Words& first, Words& bits,
                                     Words& lanes, std::integer_sequence<int, kLane...>) {
    const Words low = LoadBits<Words>(entries), high = LoadBits<Words>(entries + kStep / 2);
    lanes = Words{kLane...};
#ifdef __clang__
    first = __builtin_shufflevector(low, high, 2 * kLane...);
    bits = __builtin_shufflevector(low, high, 2 * kLane + 1 ...);
#else
    first = __builtin_shuffle(low, high, 2 * lanes);
    bits = __builtin_shuffle(low, high, 2 * lanes + 1);
#endif
  }

  // Most rows have nothing in a given run, so the taps look only at those that have.
  [[gnu::noinline]] int64_t ListRows(const jaxsparse::Run* entries, int64_t rows) const {
    const PairLister self = *this;
    int64_t size = 0;
    const auto list = [&](const jaxsparse::Run* some, uint32_t row) {
      Prefetch(some, self.table_.capacity);  // the next run
      Prefetch(some, self.table_.capacity + kStep / 2);
      Words first, bits, lanes;
      Unzip(some, first, bits, lanes, std::make_integer_sequence<int, kStep>{});
      const Selection occupied(bits, ~0u, bits, ~0u);
      occupied.Pack(self.next_ + size, first);
      occupied.Pack(self.bits_ + size, bits);
      occupied.Pack(self.rows_ + size, lanes + row);
      size += occupied.Size();
    };
    int64_t row = 0;
    for (; row + kStep <= rows; row += kStep) list(entries + row, row);
    if (row < rows) {
      jaxsparse::Run last[kStep] = {};
      std::memcpy(last, entries + row, (rows - row) * sizeof *last);
      list(last, row);
    }
    StoreBits(bits_ + size, Words{});
    return size;
  }

  // Appends one tap's pairs to the `size` that are listed, and returns the new size.
  [[gnu::noinline]] int64_t ListPairs(int64_t rows, uint32_t tap_bit, int64_t size) const {
    const PairLister self = *this;
    for (int64_t i = 0; i < rows; i += kStep) {
      const Words next = LoadBits<Words>(self.next_ + i), bits = LoadBits<Words>(self.bits_ + i);
      const Selection present(bits, tap_bit, next, self.in_rows_ - 1);
      present.Pack(self.from_ + size, next);
      present.Pack(self.to_ + size, LoadBits<Words>(self.rows_ + i));
      size += present.Size();
      StoreBits(self.next_ + i, next - (Words)((bits & tap_bit) != 0));
    }
    return size;
  }

  Table table_;
  uint32_t in_rows_;
  uint32_t *next_, *bits_, *rows_;  // of each occupied row; `next_` is what its next tap reads
  uint32_t *from_, *to_;
};

}  // namespace
}  // namespace jaxsparse::cpu
