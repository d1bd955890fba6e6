// `lora.h` as XLA calls it. Python has checked the shapes.
#include "lora.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  // The result is the first argument, in place. A and then each part's B come last, and may be stacks of layers.
  Buffer y = result(frame, 0), x = argument(frame, 1), sizes = argument(frame, 3), a = argument(frame, 5);
  int axes = a.buffer->rank;
  Index first = std::clamp<Index>(*argument(frame, 4).as<int32_t>(), 0, axes == 4 ? a[0] - 1 : 0) * sizes[0];
  with_type_of(a, [&](auto value) {
    using T = decltype(value);
    auto matrix = [&](Buffer stack) {
      Index depth = stack[axes - 2], width = stack[axes - 1];
      return lora::Matrix<T>{stack.as<T>() + first * depth * width, depth, width};
    };
    lora::Adapters<T> adapters{x.as<float>(), y.as<float>(), argument(frame, 2).as<int32_t>(), sizes.as<int32_t>(),
                               x[0], sizes[0], y[1], matrix(a)};
    for (int n = 6; n < frame->args.size; n++) adapters.b.push_back(matrix(argument(frame, n)));
    adapters.run();
  });
  return nullptr;
}
