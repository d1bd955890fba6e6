// `quantized.h` as XLA calls it. Python has checked the shapes.
#include "quantized.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  // The weight's arrays come last, with any zero points. They may have leading axes of layers and of groups.
  Buffer x = argument(frame, 0), sizes = argument(frame, 1), codes = argument(frame, 3), scales = argument(frame, 4);
  Buffer out = result(frame, 0), rounded = result(frame, 1);
  int stack_axes = codes.buffer->rank - 4;
  Index matrices = 1, groups = std::max<Index>(sizes[0], 1), scale_groups = scales[stack_axes + 1];
  for (int axis = 0; axis < stack_axes; axis++) matrices *= codes[axis];
  Index layer = std::clamp<Index>(*argument(frame, 2).as<int32_t>(), 0, matrices / groups - 1);
  Strips weight{codes.as<char>(),
                scales.as<char>(),
                frame->args.size > 5 ? argument(frame, 5).as<int8_t>() : nullptr,
                scales.buffer->dtype == XLA_FFI_DataType_BF16,
                codes[stack_axes],
                codes[stack_axes + 1] * kStrip * codes[stack_axes + 3],
                scale_groups,
                x[1] / kBlockInputs / scale_groups};
  int32_t dense_rows = sizes[0] ? 0 : skip_padding(x.as<float>(), out.as<float>(), x[0], x[1], out[1]);
  auto run = [&](auto code) {
    quantized::Matmul<decltype(code)>{x.as<float>(), weight, sizes[0] ? sizes.as<int32_t>() : &dense_rows,
                                      out.as<float>(), rounded[0] ? rounded.as<RoundedBlock>() : nullptr, x[0], groups,
                                      layer * groups, x[1], out[1]}.run();
  };
  XLA_FFI_DataType type = codes.buffer->dtype;
  type == XLA_FFI_DataType_U8 ? run(Int4Pair{}) : type == XLA_FFI_DataType_S8 ? run(int8_t{}) : run(Float8{});
  return nullptr;
}
