#pragma once

#include <utility>
#include <vector>

namespace jaxsparse::cuda {

// Each op's name and XLA FFI handler.
using HandlerList = std::vector<std::pair<const char*, void*>>;

HandlerList Handlers();

}  // namespace jaxsparse::cuda
