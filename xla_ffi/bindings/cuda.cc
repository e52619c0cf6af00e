#include "bindings/cuda.h"

NB_MODULE(_jaxsparse_cuda, module) {
  jaxsparse::cuda::DefineModule(module, jaxsparse::cuda::Handlers());
}
