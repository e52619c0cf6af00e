// All that the handlers ask of the CUDA runtime. runtime.cu and the emulator each define it.
#pragma once

#include "cuda/types.h"

namespace jaxsparse::cuda {

using Stream = void*;

Card CurrentCard();

void Zero(Stream stream, void* memory, size_t bytes);

// Waits for the stream.
void CopyToHost(Stream stream, void* to, const void* from, size_t bytes);

}  // namespace jaxsparse::cuda
