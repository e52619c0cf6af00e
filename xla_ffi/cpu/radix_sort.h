#pragma once

#include <algorithm>
#include <utility>

#include "cpu/box.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace jaxsparse::cpu {

// Sorts the first `size` words stably by their bits [low, high). Higher bits must be zero.
template <class Word>
void RadixSort(Scratch<Word>& words, int64_t size, int low, int high, const Threads& threads) {
  constexpr int64_t kWordsPerThread = 1 << 17;  // fewer sort faster in one core's cache
  if (high == low || std::is_sorted(words.data(), words.data() + size)) return;
  const int passes = CeilDiv(high - low, std::clamp(BitWidth(size), 4, 11));
  const int bits = CeilDiv(high - low, passes);
  const int64_t digits = int64_t{1} << bits;
  const int64_t step = CeilDiv(size, threads.Workers(size / kWordsPerThread));
  const int64_t parts = CeilDiv(size, step);
  Scratch<Word> sorted(size);
  Scratch<int64_t> places(parts * digits);

  for (int shift = low; shift < high; shift += bits) {
    const auto each_word = [&](auto visit) {
      threads.ForRanges(size, step, [&](int64_t begin, int64_t end) {
        int64_t* const place = &places[begin / step * digits];
        const Word* const in = words.data();
        const Word mask = digits - 1;
        const int right = shift;
        for (int64_t i = begin; i < end; ++i) visit(place[(in[i] >> right) & mask], in[i]);
      });
    };
    std::fill_n(places.data(), parts * digits, 0);
    each_word([](int64_t& count, Word) { ++count; });
    int64_t total = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t part = 0; part < parts; ++part) {
        total += std::exchange(places[part * digits + digit], total);
      }
    }
    each_word([out = sorted.data()](int64_t& place, Word word) { out[place++] = word; });
    std::swap(words, sorted);
  }
}

}  // namespace jaxsparse::cpu
