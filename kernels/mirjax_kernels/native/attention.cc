// `attention.h` as XLA calls it. Python has checked the shapes.
#include "attention.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  auto floats = [&](int n) { return argument(frame, n).as<float>(); };
  auto ints = [&](int n) { return argument(frame, n).as<int32_t>(); };
  Buffer q = argument(frame, 0), k = argument(frame, 3), pages = result(frame, 1), tables = argument(frame, 9);
  const int32_t* numbers = ints(12);
  float soft_cap = frame->args.size > 14 ? *floats(14) : 0;
  auto run = [&](auto value) {
    paged::attend({floats(0), floats(1), floats(2), k.as<char>(), argument(frame, 4).as<char>(), pages.as<char>(),
                   ints(6), ints(7), ints(8), ints(9), ints(10), ints(11), result(frame, 0).as<float>(), q[0], q[1],
                   k[1], q[2], pages[0], pages[2], tables[0], tables[1], sizeof value, numbers[0], numbers[1],
                   numbers[2], numbers[3], *floats(13), soft_cap},
                  paged::kFormat<decltype(value)>);
  };
  XLA_FFI_DataType type = pages.buffer->dtype;
  type == XLA_FFI_DataType_S8 ? run(int8_t{}) : type == XLA_FFI_DataType_U8 ? run(Float8{}) : with_type_of(k, run);
  return nullptr;
}
