// Quantizing, with the reference's codes and scales bit for bit.
#pragma once

#include "floats.h"
#include "rotation.h"
#include "threads.h"

namespace {

constexpr float kSmallestAmax = 0x1p-96f;
constexpr float kNoLimit = __builtin_inff();
constexpr float kIntegerRounder =
    0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr int64_t kElementsWorthWaking = 1 << 14;

// The largest of `transform(x)`, which is never negative. As integers such floats keep their
// order and NaN comes above them all, so it cannot be dropped as a float maximum would drop it.
template <class Transform>
INLINE float largest(const float* x, int64_t count, Transform transform) {
  I32 most = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) most = max(most, transform(load<F32>(x + i)));
  if (i < count)
    most = max(most, transform(load<F32>(x + i)) & (lane_numbers() < int32_t(count - i)));
  const int32_t bits = largest_lane(most);
  return load<float>(&bits);
}

INLINE I32 magnitude_bits(F32 x) { return (I32)x & 0x7FFFFFFF; }

// These comparisons are false for NaN, which therefore stays.
template <class T>
INLINE T at_most(T x, T limit) {
  return x > limit ? limit : x;
}
template <class T>
INLINE T at_least(T x, T limit) {
  return x < limit ? limit : x;
}

INLINE float symmetric_scale(const Quantizer& q, const float* x, int64_t count, float limit) {
  const float amax = largest(x, count, [](F32 v) { return magnitude_bits(v); });
  return at_least(at_most(amax, limit), kSmallestAmax) / q.qmax;
}

INLINE float asymmetric_scale(const float* x, int64_t count, float limit, int32_t* zero_point) {
  const float above =
      at_most(largest(x, count, [](F32 v) { return magnitude_bits(v) & ~(v < 0); }), limit);
  const float below =
      at_most(largest(x, count, [](F32 v) { return magnitude_bits(v) & ~(v > 0); }), limit);
  const float scale = at_least(above + below, kSmallestAmax) / 255.0f,
              zero = below / scale - 128.0f;
  *zero_point = zero == zero ? int32_t(__builtin_rintf(zero)) : 0;
  return scale;
}

// Clamping first, to bounds moved by the zero point, gives the codes that clamping last would.
INLINE U32 encode_int8(const Quantizer& q, F32 values, int32_t zero_point) {
  values = values == values ? values : 0.0f;
  values = min(max(values, splat<F32>(q.lowest - zero_point)), splat<F32>(q.highest - zero_point));
  return (U32)(values + kIntegerRounder) + uint32_t(zero_point);
}

INLINE U32 encode_fp8(const Quantizer& q, F32 values) {
  const int dropped = 23 - q.mantissa_bits;
  const I32 smallest_normal = splat<I32>((128 - q.exponent_bias) << 23);
  const I32 magnitude = min(magnitude_bits(values), (I32)splat<F32>(q.highest));
  // The last bit of this float is worth the smallest code, so adding it rounds a subnormal.
  const I32 rounder = smallest_normal + (dropped << 23);
  const I32 subnormal = (I32)((F32)magnitude + (F32)rounder) - rounder;
  const I32 to_even = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  const I32 normal = (magnitude - smallest_normal + (1 << 23) + to_even) >> dropped;
  const I32 code = magnitude < smallest_normal ? subnormal : normal,
            sign = (I32)values >> 24 & 0x80;
  if (q.format < kE4m3Fnuz) return (U32)(values == values ? code | sign : 0x7F);
  return (U32)(values == values ? code | (sign & (code != 0)) : 0x80);
}

template <class Encode>
INLINE void encode_run(const float* x, int64_t count, uint8_t* codes, Encode encode) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(codes + i, low_bytes(encode(load<F32>(x + i))));
  if (i == count) return;
  const Bytes last = low_bytes(encode(load<F32>(x + i)));
  memcpy(codes + i, &last, count - i);
}

// x has `padded_row` floats, which a rotation changes. The scales and zero points are written if
// they are computed.
NOINLINE void quantize_row(const Quantizer& quantizer, float* x, uint8_t* codes, float* scale,
                           int32_t* zero_point, float amax_limit) {
  const Quantizer q = quantizer;  // a copy that the stores below cannot alias
  rotate_runs(x, q.rotated_columns);
  if (q.computes_scale) {
    for (int64_t start = 0, g = 0; start < q.columns; start += q.group, ++g) {
      const int64_t count = min(q.group, q.columns - start);
      scale[g] = zero_point ? asymmetric_scale(x + start, count, amax_limit, zero_point + g)
                            : symmetric_scale(q, x + start, count, amax_limit);
    }
  }
  for (int64_t start = 0, g = 0; start < q.columns; start += q.group, ++g) {
    const int64_t count = min(q.group, q.columns - start);
    const float divisor = scale[g];
    const int32_t zero = zero_point ? zero_point[g] : 0;
    if (q.format == kInt8) {
      encode_run(x + start, count, codes + start,
                 [&](F32 v) { return encode_int8(q, v / divisor, zero); });
    } else {
      encode_run(x + start, count, codes + start,
                 [&](F32 v) { return encode_fp8(q, v / divisor); });
    }
  }
}

// Quantizes the rows that `produce(row, floats)` writes, each while it is still in the first cache.
template <class Produce>
INLINE Status quantize_rows(Team& team, const Quantizer& q, int64_t rows, uint8_t* codes,
                            float* scale, int32_t* zero_point, float amax_limit, Produce produce) {
  const int threads = team.threads_for((rows - 1) * q.columns, kElementsWorthWaking);
  const Arrays<float> floats(threads, padded_row(q.columns));
  if (!floats) return kOutOfMemory;
  const int64_t groups = ceil_div(q.columns, q.group);
  team.share(threads, rows, [&](int64_t row, int thread) {
    float* values = floats[thread];
    const int64_t first = row / q.block_rows * groups;
    produce(row, values);
    if (q.format < kInt8)
      return narrow_row(values, q.columns, q.format, element(codes, q.format, row * q.columns));
    quantize_row(q, values, codes + row * q.columns, scale + first,
                 zero_point ? zero_point + first : nullptr, amax_limit);
  });
  return kDone;
}

Status quantize(Team& team, const Quantizer* q, int64_t rows, Type type, const void* x,
                uint8_t* codes, float* scale, int32_t* zero_point, float amax_limit) {
  return quantize_rows(team, *q, rows, codes, scale, zero_point, amax_limit,
                       [=](int64_t row, float* values) {
                         widen_row(element(x, type, row * q->columns), type, q->columns, values);
                       });
}

}  // namespace
