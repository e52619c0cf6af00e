// Switching stacks by hand: swapcontext makes a system call each time, and is many times slower.
#pragma once

namespace jaxsparse::emulator {

// Saves the caller in `*from`, and resumes the fiber that was saved in `to`.
extern "C" void jaxsparse_switch_fiber(void** from, void* to);

// A fiber that, once resumed, calls `entry` on the stack below `top`. `entry` must not return.
void* NewFiber(char* top, void (*entry)());

}  // namespace jaxsparse::emulator
