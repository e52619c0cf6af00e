#include "cpu/box.h"
#include "cpu/group_cells.h"
#include "cpu/kernels.h"
#include "cpu/radix_sort.h"

namespace jaxsparse::cpu {

void Run(const UniqueSitesArgs& a, const Threads& threads) {
  const Groups groups = GroupCells(a.cells, a.rows, threads);
  const int64_t capacity = a.sites.capacity, count = std::min(groups.count, capacity);
  for (int64_t i = groups.starts[count]; i < groups.starts[groups.count]; ++i) {
    a.rows[groups.order[i]] = kMissing;
  }
  WithAxes(a.cells.ndim, [&](auto axes) {
    threads.ForRanges(count, kWordsPerThread, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int32_t first = groups.First(row);
        a.sizes[row] = groups.Size(row);
        a.first[row] = first;
        CopyCell(a.cells, first, a.sites, row, axes);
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
