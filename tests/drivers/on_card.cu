#include <vector>

#include "cuda/ptx.cuh"
#include "drivers/on_cuda.h"

namespace jaxsparse::driver {
namespace {

std::vector<void*> buffers;

}  // namespace

void Begin(uint64_t) {}

void* Result(size_t bytes) {
  void* memory = nullptr;
  cuda::Check(cudaMalloc(&memory, bytes));
  return buffers.emplace_back(memory);
}

const void* Operand(const void* contents, size_t bytes) {
  void* memory = Result(bytes);
  if (bytes > 0) cuda::Check(cudaMemcpy(memory, contents, bytes, cudaMemcpyHostToDevice));
  return memory;
}

void* NewScratch() { return Result(kScratchBytes); }

void End() {
  cuda::Check(cudaDeviceSynchronize());
  for (void* memory : buffers) cuda::Check(cudaFree(memory));
  buffers.clear();
}

}  // namespace jaxsparse::driver
