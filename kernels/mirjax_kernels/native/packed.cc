// `packed.h` as XLA calls it. Python has checked the shapes.
#include "packed.h"

#include "ffi.h"

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  Buffer qkv = argument(frame, 0), bias = argument(frame, 1), starts = argument(frame, 2), lens = argument(frame, 3);
  packed::attend({qkv.as<float>(), bias.as<float>(), starts.as<int32_t>(), lens.as<int32_t>(),
                  result(frame, 0).as<float>(), qkv[0], qkv[2], qkv[3], starts[0], bias[1],
                  *argument(frame, 4).as<float>()});
  return nullptr;
}
