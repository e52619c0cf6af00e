#include "cuda/handlers.h"

#include "cuda/call.h"

namespace jaxsparse::cuda {
namespace {

template <class Args>
ffi::Error Handle(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attrs) {
  const Call call{operands, results, attrs};
  return DecodeAndRun<Args>(call, [&](const Args& args) {
    Context context = ContextOf(call, stream);
    Execute(context, args);
  });
}

// XLA may capture every op in a CUDA graph but raise_fault, which waits for the stream.
template <class Args>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  const auto bind = [] {
    return ffi::Ffi::Bind()
        .Ctx<ffi::PlatformStream<Stream>>()
        .RemainingArgs()
        .RemainingRets()
        .Attrs();
  };
  static const auto* const handler =
      std::is_same_v<Args, RaiseArgs>
          ? bind().To(Handle<Args>).release()
          : bind().To(Handle<Args>, {ffi::Traits::kCmdBufferCompatible}).release();
  return handler->Call(frame);
}

}  // namespace

HandlerList Handlers() {
#define JAXSPARSE_ENTRY(name, Args) {#name, reinterpret_cast<void*>(Handler<Args>)},
  return {JAXSPARSE_OPS(JAXSPARSE_ENTRY)};
}

}  // namespace jaxsparse::cuda
