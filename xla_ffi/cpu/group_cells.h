// Sorting cells and finding their repeats.
#pragma once

#include <cstring>

#include "common/args.h"
#include "cpu/memory.h"

namespace jaxsparse::cpu {

// Group g holds the inputs order[starts[g]] to order[starts[g + 1] - 1], which ascend. Groups are
// in row order. A box that is too wide gives none.
struct Groups {
  Scratch<int32_t> order, starts;
  int64_t count;
  bool too_wide;

  int32_t First(int64_t group) const { return order[starts[group]]; }
  int32_t Size(int64_t group) const { return starts[group + 1] - starts[group]; }
};

// Of the valid cells. `group_of`, unless it is null, gets each one's group, and kMissing for
// others.
Groups GroupCells(const Cells& cells, int32_t* group_of, const Threads& threads);

// Makes the cell of `input` the site in `row`.
template <class Axes>
void CopyCell(const Cells& cells, int64_t input, const SitesOut& sites, int64_t row, Axes axes) {
  std::memcpy(sites.coords + row * axes, cells.coords + input * axes, axes * sizeof(int32_t));
  sites.batch[row] = cells.batch[input];
}

}  // namespace jaxsparse::cpu
