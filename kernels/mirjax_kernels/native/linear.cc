// `linear.h` as XLA calls it. Python has checked the shapes.
#include "linear.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  Buffer x = argument(frame, 0), weight = argument(frame, 1);
  bool stacked = weight.buffer->rank == 3;
  Index outputs = weight[stacked], last = stacked ? weight[0] - 1 : 0, asked = *argument(frame, 2).as<int32_t>();
  Index start = (asked < 0 ? 0 : asked > last ? last : asked) * outputs * x[1];
  auto run = [&](auto value) {
    using T = decltype(value);
    float *out = result(frame, 0).as<float>(), *panels = result(frame, 1).as<float>();
    Linear<T>{x.as<float>(), weight.as<T>() + start, out, panels, x[0], x[1], outputs}.run();
  };
  weight.buffer->dtype == XLA_FFI_DataType_S8 ? run(int8_t{}) : with_type_of(weight, run);
  return nullptr;
}
