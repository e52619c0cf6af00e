#include "cpu/group_cells.h"

#include "cpu/box.h"
#include "cpu/radix_sort.h"

namespace jaxsparse::cpu {
namespace {

// A word is a cell's key above its index, so that one array is sorted.
template <class Word>
Groups Group(const Cells cells, const Box& box, int index_bits, int key_bits, int32_t* group_of,
             const Threads& threads) {
  Scratch<Word> words(cells.size);
  const int64_t size = WithAxes(cells.ndim, [&](auto axes) {
    const KeyOrder<uint64_t> key(box);
    int64_t kept = 0;
    for (int64_t i = 0; i < cells.size; ++i) {
      words[kept] = Word{key(cells.batch[i], cells.coords + i * axes, axes)} << index_bits | i;
      kept += cells.valid[i] != 0;
    }
    return kept;
  });
  RadixSort(words, size, index_bits, index_bits + key_bits, threads);

  Scratch<int32_t> order(size), starts(size + 1);
  int64_t count = 0;
  Word previous = ~Word{0};
  for (int64_t i = 0; i < size; ++i) {
    const Word key = words[i] >> index_bits;
    const auto input = static_cast<int32_t>(words[i] - (key << index_bits));
    order[i] = input;
    starts[count] = static_cast<int32_t>(i);
    count += key != previous;
    if (group_of) group_of[input] = static_cast<int32_t>(count - 1);
    previous = key;
  }
  starts[count] = static_cast<int32_t>(size);
  return {std::move(order), std::move(starts), count, false};
}

}  // namespace

Groups GroupCells(const Cells& cells, int32_t* group_of, const Threads& threads) {
  if (group_of) std::fill_n(group_of, cells.size, kMissing);
  const Box box = BoundingBox(cells.coords, cells.batch, cells.size, cells.ndim, cells.valid);
  const int64_t volume = box.Volume();
  if (volume == 0 || volume == kMaxCells) {
    Groups none{Scratch<int32_t>(0), Scratch<int32_t>(1), 0, volume != 0};
    none.starts[0] = 0;
    return none;
  }
  const int index_bits = BitWidth(cells.size - 1), key_bits = BitWidth(volume - 1);
  const auto group = index_bits + key_bits <= 64 ? Group<uint64_t> : Group<Wide>;
  return group(cells, box, index_bits, key_bits, group_of, threads);
}

}  // namespace jaxsparse::cpu
