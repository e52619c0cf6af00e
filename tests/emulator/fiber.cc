#include "emulator/fiber.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#endif

#ifdef __APPLE__
#define JAXSPARSE_SWITCH ".private_extern _jaxsparse_switch_fiber\n_jaxsparse_switch_fiber:\n"
#else
#define JAXSPARSE_SWITCH \
  ".globl jaxsparse_switch_fiber\n.hidden jaxsparse_switch_fiber\njaxsparse_switch_fiber:\n"
#endif

namespace jaxsparse::emulator {

// Each pushes the registers that a callee must keep, swaps stacks, and pops the other fiber's.
#if defined(__x86_64__)
constexpr int kFrameWords = 8, kResumeWord = 6;
asm(".text\n.p2align 4\n" JAXSPARSE_SWITCH R"(
    pushq %rbp
    pushq %rbx
    pushq %r12
    pushq %r13
    pushq %r14
    pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15
    popq %r14
    popq %r13
    popq %r12
    popq %rbx
    popq %rbp
    retq
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kResumeWord = 11;
asm(".text\n.p2align 4\n" JAXSPARSE_SWITCH R"(
    sub sp, sp, #160
    stp x19, x20, [sp, #0]
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0]
    ldp x21, x22, [sp, #16]
    ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]
    ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
)");
#else
#error "The CUDA emulator runs on x86-64 and AArch64"
#endif

void* NewFiber(char* top, void (*entry)()) {
#ifdef ASAN_UNPOISON_MEMORY_REGION
  ASAN_UNPOISON_MEMORY_REGION(top - 4096, 4096);  // the last fiber never left its first frames
#endif
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = nullptr;
  frame[kResumeWord] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace jaxsparse::emulator
