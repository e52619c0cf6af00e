#include <optional>

#include "drivers/host_buffers.h"
#include "drivers/on_cuda.h"
#include "emulator/session.h"

namespace jaxsparse::driver {
namespace {

HostBuffers buffers;
std::optional<emulator::Session> session;

void* Writable(size_t bytes, bool scratch) {
  void* memory = buffers.Add(bytes);
  session->AddResult(memory, bytes, scratch);
  return memory;
}

}  // namespace

void Begin(uint64_t seed) {
  emulator::Settings settings;
  settings.seed = seed;
  session.emplace(settings);
}

const void* Operand(const void* contents, size_t bytes) {
  const void* memory = buffers.Add(bytes, contents);
  session->AddOperand(memory, bytes);
  return memory;
}

void* Result(size_t bytes) { return Writable(bytes, false); }
void* NewScratch() { return Writable(kScratchBytes, true); }

void End() {
  session->CheckResults();
  session.reset();
  buffers.Clear();
}

}  // namespace jaxsparse::driver
