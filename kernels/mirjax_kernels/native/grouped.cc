// `grouped.h` as XLA calls it. Python has checked the shapes.
#include "grouped.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  // The kernel and its scales may be stacks of layers. Floats come with an empty array for scales.
  Buffer x = argument(frame, 0), kernel = argument(frame, 1), scales = argument(frame, 2), sizes = argument(frame, 3);
  Buffer out = result(frame, 0);
  int axes = kernel.buffer->rank;
  Index groups = sizes[0], layers = axes == 4 ? kernel[0] : 1, scale_rows = scales[scales.buffer->rank - 2];
  Index first = std::clamp<Index>(*argument(frame, 4).as<int32_t>(), 0, layers - 1) * groups;
  auto run = [&](auto value) {
    using T = decltype(value);
    grouped::Matmul<T>{x.as<float>(), kernel.as<T>() + first * kernel[axes - 2] * out[1],
                       scales.as<uint8_t>() + first * scale_rows * out[1], sizes.as<int32_t>(), out.as<float>(), x[0],
                       groups, x[1], out[1], scale_rows}.run();
  };
  kernel.buffer->dtype == XLA_FFI_DataType_U8 ? run(CodePair{}) : with_type_of(kernel, run);
  return nullptr;
}
