#pragma once

#include <utility>
#include <vector>

namespace jaxsparse::cpu {

// Each op's name and its XLA FFI handler.
std::vector<std::pair<const char*, void*>> Handlers();

}  // namespace jaxsparse::cpu
