// Bounding boxes of cells. Column 0 is the sample, and column 1 + i is axis i.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "common/args.h"

namespace jaxsparse::cpu {

using Wide = unsigned __int128;  // for the keys of boxes that 64 bits cannot number
using Columns = std::array<int64_t, kMaxAxes + 1>;

// Calls `body` with `ndim` as a constant, so that loops over the axes unroll.
template <class Body>
auto WithAxes(int ndim, const Body& body) {
  if (ndim == 1) return body(std::integral_constant<int, 1>{});
  if (ndim == 2) return body(std::integral_constant<int, 2>{});
  if (ndim == 3) return body(std::integral_constant<int, 3>{});
  return body(std::integral_constant<int, 4>{});
}

// How many bits hold every value up to `largest`.
inline int BitWidth(uint64_t largest) { return largest ? 64 - __builtin_clzll(largest) : 0; }

// Columns past the last axis span the one value 0.
struct Box {
  Columns low{}, high{};

  int64_t Extent(int column) const { return high[column] - low[column] + 1; }

  bool Holds(int column, int64_t at) const { return (low[column] <= at) & (at <= high[column]); }

  bool Empty() const {
    for (int column = 0; column <= kMaxAxes; ++column) {
      if (Extent(column) <= 0) return true;
    }
    return false;
  }

  // How many cells it holds, or kMaxCells if that is fewer.
  int64_t Volume() const {
    if (Empty()) return 0;
    Wide volume = 1;
    for (int column = 0; column <= kMaxAxes; ++column) {
      volume = std::min<Wide>(volume * Extent(column), kMaxCells);
    }
    return static_cast<int64_t>(volume);
  }
};

// Of the rows whose flag is set, or of all if `valid` is null.
inline Box BoundingBox(const int32_t* coords, const int32_t* batch, int64_t size, int ndim,
                       const uint8_t* valid) {
  return WithAxes(ndim, [&](auto axes) {
    constexpr int kColumns = axes + 1;
    int32_t low[kColumns], high[kColumns];
    std::fill_n(low, kColumns, INT32_MAX);
    std::fill_n(high, kColumns, INT32_MIN);
    for (int64_t row = 0; row < size; ++row) {
      if (valid && !valid[row]) continue;
      for (int column = 0; column < kColumns; ++column) {
        const int32_t value = column ? coords[row * axes + column - 1] : batch[row];
        low[column] = std::min(low[column], value);
        high[column] = std::max(high[column], value);
      }
    }
    Box box;
    std::copy_n(low, kColumns, box.low.begin());
    std::copy_n(high, kColumns, box.high.begin());
    return box;
  });
}

inline Box BoundingBox(const SitesIn& sites, int64_t count, int ndim) {
  return BoundingBox(sites.coords, sites.batch, count, ndim, nullptr);
}

// Keys that sort in row order: a bit field for each column, counted from a box's low corner.
struct Fields {
  // Room for the cells of `box`, above `spare` low bits.
  Fields(const Box& box, int spare) : total(spare) {
    for (int column = kMaxAxes; column >= 0; --column) {
      shift[column] = total;
      total += BitWidth(box.Extent(column) - 1);
      mask[column] = (int64_t{1} << (total - shift[column])) - 1;
    }
  }

  template <class Key>
  int64_t Get(Key key, int column) const {
    return static_cast<int64_t>(key >> shift[column]) & mask[column];
  }

  template <class Key, class Axes>
  Key Pack(const int32_t* coords, const int32_t* batch, int64_t row, const Columns& low,
           Axes axes) const {
    Key key = static_cast<Key>(batch[row] - low[0]) << shift[0];
#pragma GCC unroll 4
    for (int axis = 0; axis < Axes::value; ++axis) {
      key |= static_cast<Key>(coords[row * axes + axis] - low[1 + axis]) << shift[1 + axis];
    }
    return key;
  }

  template <class Key, class Axes>
  void Unpack(Key key, const Columns& low, const SitesOut& sites, int64_t row, Axes axes) const {
    sites.batch[row] = static_cast<int32_t>(Get(key, 0) + low[0]);
#pragma GCC unroll 4
    for (int axis = 0; axis < Axes::value; ++axis) {
      sites.coords[row * axes + axis] = static_cast<int32_t>(Get(key, 1 + axis) + low[1 + axis]);
    }
  }

  int64_t shift[kMaxAxes + 1], mask[kMaxAxes + 1], total;
};

// Zeroes the rows of `sites` from `count` on.
inline void ClearPadding(const SitesOut& sites, int64_t count, int ndim) {
  std::fill(sites.coords + count * ndim, sites.coords + sites.capacity * ndim, 0);
  std::fill(sites.batch + count, sites.batch + sites.capacity, 0);
}

}  // namespace jaxsparse::cpu
