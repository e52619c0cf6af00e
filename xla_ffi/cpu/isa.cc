#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <stdexcept>

namespace jaxsparse::cpu {
namespace {

constexpr const char* kNames[] = {"avx512", "avx2", "portable", "portable512"};

// A processor that runs one path runs all the later ones.
Isa Fastest() {
#ifdef JAXSPARSE_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  // Every processor with these two also has F16C and POPCNT.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

std::atomic<Isa> in_use{Fastest()};

}  // namespace

Isa IsaInUse() { return in_use; }

std::string IsaNameInUse() { return kNames[static_cast<int>(IsaInUse())]; }

std::vector<std::string> IsaNames() {
  return {kNames + static_cast<int>(Fastest()), std::end(kNames)};
}

void UseIsa(const std::string& name) {
  const auto found = std::find(kNames + static_cast<int>(Fastest()), std::end(kNames), name);
  if (found == std::end(kNames)) {
    throw std::invalid_argument("'" + name + "' is not one of this processor's instruction_sets()");
  }
  in_use = static_cast<Isa>(found - kNames);
}

}  // namespace jaxsparse::cpu
