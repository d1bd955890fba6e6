// The types of an array's elements and of an index, and the mark of a library's entry points.
#pragma once

#include <cstdint>

#define EXPORTED extern "C" __attribute__((visibility("default")))

using Index = int64_t;
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
// e4m3, which has no infinity.
struct Float8 {
  uint8_t bits;
};
