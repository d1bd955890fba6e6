// What every library needs to be called by XLA, whose C interface compiles far sooner than its C++ one.
#pragma once

#include "scalars.h"
#include "xla/ffi/api/c_api.h"

namespace {

struct Buffer {
  const XLA_FFI_Buffer* buffer;

  Index operator[](int axis) const { return buffer->dims[axis]; }
  template <class T>
  T* as() const {
    return static_cast<T*>(buffer->data);
  }
};

Buffer argument(XLA_FFI_CallFrame* frame, int n) { return {static_cast<XLA_FFI_Buffer*>(frame->args.args[n])}; }
Buffer result(XLA_FFI_CallFrame* frame, int n) { return {static_cast<XLA_FFI_Buffer*>(frame->rets.rets[n])}; }

// XLA first calls a handler only to ask which version of the interface it was built for.
bool describes_itself(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return true;
}

// Calls `run` with a value of the buffer's floating type.
template <class Run>
void with_type_of(Buffer buffer, Run run) {
  XLA_FFI_DataType type = buffer.buffer->dtype;
  type == XLA_FFI_DataType_BF16 ? run(BFloat16{}) : type == XLA_FFI_DataType_F16 ? run(Float16{}) : run(float{});
}

}  // namespace
