#include "cuda/ptx.cuh"
#include "cuda/runtime.h"

namespace jaxsparse::cuda {

Card CurrentCard() {
  int device;
  Card card;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  Check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               device));
  return card;
}

void Zero(Stream stream, void* memory, size_t bytes) {
  Check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream)));
}

void CopyToHost(Stream stream, void* to, const void* from, size_t bytes) {
  const auto queue = static_cast<cudaStream_t>(stream);
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue));
  Check(cudaStreamSynchronize(queue));
}

}  // namespace jaxsparse::cuda
