#include "cpu/box.h"
#include "cpu/group_cells.h"
#include "cpu/kernels.h"

namespace jaxsparse::cpu {
namespace {

Groups GroupKnownSamples(const HardVoxelizeArgs& a, const Threads& threads) {
  Cells cells = a.cells;
  const Scratch<uint8_t> valid(cells.size);
  const uint32_t samples = static_cast<uint32_t>(a.batch_size);
  std::transform(cells.valid, cells.valid + cells.size, cells.batch, valid.data(),
                 [=](uint8_t flag, uint32_t sample) { return (flag != 0) & (sample < samples); });
  cells.valid = valid.data();
  return GroupCells(cells, nullptr, threads);
}

// Lists, in row order, the first `max_voxels` groups of each sample to appear. Returns how many.
int64_t Admit(const HardVoxelizeArgs& a, const Groups& groups, int32_t* admitted) {
  const Scratch<int32_t> firsts(groups.count);
  for (int64_t group = 0; group < groups.count; ++group) firsts[group] = groups.First(group);
  int64_t count = 0;
  for (int32_t *begin = firsts.data(), *last = begin + groups.count, *end; begin < last;
       begin = end) {
    const int32_t sample = a.cells.batch[*begin];
    end = std::partition_point(begin, last, [&](int32_t i) { return a.cells.batch[i] == sample; });
    int32_t too_late = kMissing;
    if (end - begin > a.max_voxels) {
      std::nth_element(begin, begin + a.max_voxels, end);
      too_late = begin[a.max_voxels];
    }
    for (int64_t group = begin - firsts.data(); group < end - firsts.data(); ++group) {
      admitted[count] = static_cast<int32_t>(group);
      count += groups.First(group) < too_late;
    }
  }
  return count;
}

}  // namespace

void Run(const HardVoxelizeArgs& a, const Threads& threads) {
  const Groups groups = GroupKnownSamples(a, threads);
  const Scratch<int32_t> admitted(groups.count);
  const int64_t needed = Admit(a, groups, admitted.data());
  const int64_t capacity = a.sites.capacity, count = std::min(needed, capacity);

  int64_t dropped_points = groups.starts[groups.count];
  std::fill_n(a.slots, capacity * a.max_points, kMissing);
  WithAxes(a.cells.ndim, [&](auto axes) {
    for (int64_t row = 0; row < count; ++row) {
      const int64_t group = admitted[row];
      const int64_t size = std::min<int64_t>(groups.Size(group), a.max_points);
      const int32_t* const inputs = &groups.order[groups.starts[group]];
      CopyCell(a.cells, inputs[0], a.sites, row, axes);
      for (int64_t slot = 0; slot < size; ++slot) a.slots[row * a.max_points + slot] = inputs[slot];
      a.sizes[row] = static_cast<int32_t>(size);
      dropped_points -= size;
    }
  });
  ClearPadding(a.sites, count, a.cells.ndim);
  std::fill(a.sizes + count, a.sizes + capacity, 0);
  a.info[0] = static_cast<int32_t>(needed);
  a.info[1] = groups.too_wide;
  a.info[2] = static_cast<int32_t>(dropped_points);
  a.info[3] = static_cast<int32_t>(groups.count - needed);
}

}  // namespace jaxsparse::cpu
