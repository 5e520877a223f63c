// Quantizing silu(gate) * up, a row at a time.
#pragma once

#include "quantize.h"

namespace {

// 1 + e^x, to float32's precision, as 1 + 2^n * e^r with |r| <= ln(2) / 2.
INLINE F32 one_plus_exp(F32 x) {
  x = min(max(x, splat<F32>(-30.0f)), splat<F32>(89.0f));  // at 89, 2^n is infinity
  const F32 rounded = multiply_add(x, splat<F32>(0x1.715476p0f), splat<F32>(kIntegerRounder));
  const F32 n = rounded - kIntegerRounder;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const F32 r =
      multiply_add(n, splat<F32>(-0x1.7f7d1cp-20f), multiply_add(n, splat<F32>(-0x1.62e4p-1f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  F32 series = splat<F32>(1.0f / 5040);
  UNROLL for (int i = 0; i < 7; ++i) series = multiply_add(series, r, splat<F32>(kTaylor[i]));
  return multiply_add(series, (F32)(((U32)rounded + 127) << 23), splat<F32>(1.0f));
}

Status silu_mul_quantize(const Quantizer* q, int64_t rows, int64_t row_stride, Type type,
                         const void* gate, const void* up, uint8_t* codes, float* scale,
                         float amax_limit, int32_t threads) {
  const int64_t columns = q->columns;
  const auto produce = [=](int64_t row, float* values) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      const int64_t at = row * row_stride + i;
      const F32 g = load_floats(element(gate, type, at), type, columns - i);
      store(values + i,
            g / one_plus_exp(-g) * load_floats(element(up, type, at), type, columns - i));
    }
  };
  return quantize_rows(*q, rows, codes, scale, nullptr, amax_limit, threads, produce);
}

}  // namespace
