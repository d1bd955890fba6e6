// Fills a buffer with zeros. On Linux it writes none of a large one, whose memory is then taken on first use.
#include <cstring>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "ffi.h"

namespace {

// Whether the range now reads as zeros. It is asked to lie in huge pages, which a long read crosses sooner.
bool discard(uintptr_t first, uintptr_t end) {
#ifdef __linux__
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  return !madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
#else
  return false;
#endif
}

void clear(uintptr_t first, uintptr_t end) { std::memset(reinterpret_cast<void*>(first), 0, end - first); }

}  // namespace

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (describes_itself(frame)) return nullptr;
  constexpr uintptr_t kHugePage = 1 << 21;
  Buffer out = result(frame, 0);
  uintptr_t bytes = *argument(frame, 0).as<int32_t>();  // Of one element.
  for (int axis = 0; axis < out.buffer->rank; axis++) bytes *= out[axis];
  uintptr_t first = uintptr_t(out.as<char>()), end = first + bytes;
  uintptr_t inner_first = (first + kHugePage - 1) / kHugePage * kHugePage, inner_end = end / kHugePage * kHugePage;
  if (inner_first < inner_end && discard(inner_first, inner_end)) {
    clear(first, inner_first), clear(inner_end, end);
  } else {
    clear(first, end);
  }
  return nullptr;
}
