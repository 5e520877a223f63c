// Rows of float32, bfloat16 or float16 to and from float32, in which all arithmetic is done.
#pragma once

#include "plans.h"
#include "simd.h"

namespace {

constexpr int64_t size_of(Type type) { return type == kFloat32 ? 4 : type < kInt8 ? 2 : 1; }

INLINE const char* element(const void* first, Type type, int64_t index) {
  return static_cast<const char*>(first) + index * size_of(type);
}

INLINE char* element(void* first, Type type, int64_t index) {
  return static_cast<char*>(first) + index * size_of(type);
}

INLINE Words to_bfloat16(F32 values) {
  const U32 bits = (U32)values, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return low_words(values == values ? rounded : 0x7FC0);
}

INLINE F32 from_bfloat16(Words halves) { return (F32)(zero_extend(halves) << 16); }

INLINE F32 load_floats(const void* from, Type type) {
  if (type == kFloat32) return load<F32>(from);
  return type == kBfloat16 ? from_bfloat16(load<Words>(from)) : from_float16(load<Words>(from));
}

INLINE void store_floats(void* to, Type type, F32 values) {
  if (type == kFloat32) return store(to, values);
  store(to, type == kBfloat16 ? to_bfloat16(values) : to_float16(values));
}

// The first `count` lanes, or all if there are fewer. The others are zero, and are not read.
INLINE F32 load_floats(const void* from, Type type, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_floats(from, type);
  char padded[kVectorBytes] = {};
  memcpy(padded, from, count * size_of(type));
  return load_floats(padded, type);
}

INLINE void store_floats(void* to, Type type, F32 values, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store_floats(to, type, values);
  char padded[kVectorBytes];
  store_floats(padded, type, values);
  memcpy(to, padded, count * size_of(type));
}

// The values that storing in `type` would keep.
INLINE F32 round_to(Type type, F32 values) {
  if (type == kFloat32) return values;
  return type == kBfloat16 ? from_bfloat16(to_bfloat16(values)) : from_float16(to_float16(values));
}

// How many floats a buffer needs so that a vector can be loaded from any of `columns` places.
constexpr int64_t padded_row(int64_t columns) { return columns + kLanes; }

// Fills `to` up to a whole number of vectors, with zeros after the last column.
NOINLINE void widen_row(const void* from, Type type, int64_t columns, float* to) {
  int64_t i = 0;
  for (; type == kBfloat16 && i + kLanes <= columns; i += kLanes)  // the usual case, kept tight
    store(to + i, load_floats(element(from, kBfloat16, i), kBfloat16));
  for (; i < columns; i += kLanes)
    store(to + i, load_floats(element(from, type, i), type, columns - i));
}

NOINLINE void narrow_row(const float* from, int64_t columns, Type type, void* to) {
  for (int64_t i = 0; i < columns; i += kLanes)
    store_floats(element(to, type, i), type, load<F32>(from + i), columns - i);
}

NOINLINE float load_float(const void* first, Type type, int64_t index) {
  return load_floats(element(first, type, index), type, 1)[0];
}

}  // namespace
