"""The CUDA kernels: counts from the emulator, and the check and benchmark for a real card."""
