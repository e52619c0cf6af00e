#include "cpu/box.h"
#include "cpu/group_cells.h"
#include "cpu/kernels.h"

namespace jaxsparse::cpu {

void Run(const UniqueSitesArgs& a, const Threads& threads) {
  const Groups groups = GroupCells(a.cells, threads);
  const int64_t capacity = a.sites.capacity, count = std::min(groups.count, capacity);
  std::fill_n(a.rows, a.cells.size, kMissing);
  WithAxes(a.cells.ndim, [&](auto axes) {
    threads.ForRanges(count, 1 << 15, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        CopyCell(a.cells, groups.First(row), a.sites, row, axes);
        a.first[row] = groups.First(row);
        a.sizes[row] = groups.Size(row);
      }
      // One flat loop: a loop per group would be mispredicted at most of its ends.
      for (int64_t row = begin, i = groups.starts[begin]; row < end;) {
        a.rows[groups.order[i++]] = static_cast<int32_t>(row);
        row += i == groups.starts[row + 1];
      }
    });
  });
  ClearPadding(a.sites, count, a.cells.ndim);
  std::fill(a.first + count, a.first + capacity, kMissing);
  std::fill(a.sizes + count, a.sizes + capacity, 0);
  a.info[0] = static_cast<int32_t>(groups.count);
  a.info[1] = groups.too_wide;
}

}  // namespace jaxsparse::cpu
