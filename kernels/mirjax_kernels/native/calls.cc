// The kernels as XLA calls them. Python has checked the shapes. XLA's C interface compiles far sooner than its C++ one.
#include "attention.h"
#include "grouped.h"
#include "linear.h"
#include "lora.h"
#include "xla/ffi/api/c_api.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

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

EXPORTED void set_threads(int count) { Team::get().size = count; }

EXPORTED XLA_FFI_Error* linear(XLA_FFI_CallFrame* frame) {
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

EXPORTED XLA_FFI_Error* grouped_matmul(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  // The kernel and its scales may be stacks of layers. Floats come with an empty array for scales.
  Buffer x = argument(frame, 0), kernel = argument(frame, 1), scales = argument(frame, 2), sizes = argument(frame, 3);
  Buffer out = result(frame, 0);
  int axes = kernel.buffer->rank;
  Index groups = sizes[0], layers = axes == 4 ? kernel[0] : 1, scale_rows = scales[scales.buffer->rank - 2];
  Index first = std::clamp<Index>(*argument(frame, 4).as<int32_t>(), 0, layers - 1) * groups;
  auto run = [&](auto value) {
    using T = decltype(value);
    Index scale_bytes = scale_rows * out[1] * (grouped::kPacked<T> ? 1 : sizeof(float));
    grouped::Matmul<T>{x.as<float>(), kernel.as<T>() + first * kernel[axes - 2] * out[1],
                       scales.as<char>() + first * scale_bytes, sizes.as<int32_t>(), out.as<float>(), x[0], groups,
                       x[1], out[1], scale_rows}.run();
  };
  if (kernel.buffer->dtype == XLA_FFI_DataType_U8) {
    run(CodePair{});
  } else if (kernel.buffer->dtype == XLA_FFI_DataType_S8) {
    run(int8_t{});
  } else {
    with_type_of(kernel, run);
  }
  return nullptr;
}

EXPORTED XLA_FFI_Error* add_lora(XLA_FFI_CallFrame* frame) {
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

EXPORTED XLA_FFI_Error* attention(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  auto floats = [&](int n) { return argument(frame, n).as<float>(); };
  auto ints = [&](int n) { return argument(frame, n).as<int32_t>(); };
  Buffer q = argument(frame, 0), k = argument(frame, 3), pages = result(frame, 1), tables = argument(frame, 9);
  const int32_t* numbers = ints(12);
  with_type_of(k, [&](auto value) {
    attend<decltype(value)>({floats(0), floats(1), floats(2), k.as<char>(), argument(frame, 4).as<char>(),
                             pages.as<char>(), ints(6), ints(7), ints(8), ints(9), ints(10), ints(11),
                             result(frame, 0).as<float>(), q[0], q[1], k[1], q[2], pages[0], pages[2], tables[0],
                             tables[1], sizeof value, numbers[0], numbers[1], numbers[2], *floats(13)});
  });
  return nullptr;
}
