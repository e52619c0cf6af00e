# The CUDA sources, compiled by the host compiler against this folder's ptx.h. Never installed.
set(JAXSPARSE_EMULATED_LEVEL -O1 CACHE STRING "How far to optimize the emulated kernels")
include(${PROJECT_SOURCE_DIR}/xla_ffi/cuda/sources.cmake)
set_source_files_properties(${JAXSPARSE_CUDA_OPS} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${JAXSPARSE_EMULATED_LEVEL};-Wno-unknown-pragmas;-Wno-uninitialized")

add_library(jaxsparse_emulated OBJECT
  fiber.cc machine.cc ptx.cc session.cc shared_memory.cc ${JAXSPARSE_CUDA_OPS})
target_include_directories(jaxsparse_emulated PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(jaxsparse_emulated PUBLIC -fno-strict-aliasing -ffp-contract=off)
target_link_libraries(jaxsparse_emulated PUBLIC jaxsparse_flags)

jaxsparse_module(_jaxsparse_emulator module.cc)
target_link_libraries(_jaxsparse_emulator PRIVATE jaxsparse_emulated)
add_custom_target(emulator DEPENDS _jaxsparse_emulator)
