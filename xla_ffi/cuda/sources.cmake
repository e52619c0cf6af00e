# The sources that nvcc and the emulator both compile, slowest first.
set(JAXSPARSE_CUDA_OPS
  conv.cu kernel_grad.cu affine.cu moments.cu segment_sum.cu cells.cu hard_voxelize.cu
  kernel_map.cu locate.cu raise_fault.cu sort.cu unique_sites.cu window_sites.cu)
list(TRANSFORM JAXSPARSE_CUDA_OPS PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
