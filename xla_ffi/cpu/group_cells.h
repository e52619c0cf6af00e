// Sorting cells and finding their repeats.
#pragma once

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

// Of the valid cells.
Groups GroupCells(const Cells& cells, const Threads& threads);

// Makes the cell of `input` the site in `row`.
template <class Axes>
void CopyCell(const Cells& cells, int64_t input, const SitesOut& sites, int64_t row, Axes axes) {
  for (int axis = 0; axis < axes; ++axis) {
    sites.coords[row * axes + axis] = cells.coords[input * axes + axis];
  }
  sites.batch[row] = cells.batch[input];
}

}  // namespace jaxsparse::cpu
