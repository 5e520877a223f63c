// The exponential, and what is made of it.
#pragma once

#include "quantize.h"

namespace {

// To float32's precision, as 2^n * e^r with |r| <= ln(2) / 2. It is never less than e^-80.
INLINE F32 exponential(F32 x) {
  x = min(max(x, splat<F32>(-80.0f)), splat<F32>(89.0f));  // at 89, 2^n is infinity
  const F32 rounded = multiply_add(x, splat<F32>(0x1.715476p0f), splat<F32>(kIntegerRounder));
  const F32 n = rounded - kIntegerRounder;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const F32 r =
      multiply_add(n, splat<F32>(-0x1.7f7d1cp-20f), multiply_add(n, splat<F32>(-0x1.62e4p-1f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  F32 series = splat<F32>(1.0f / 5040);
  UNROLL for (int i = 0; i < 7; ++i) series = multiply_add(series, r, splat<F32>(kTaylor[i]));
  return series * (F32)(((U32)rounded + 127) << 23);
}

// x * sigmoid(gate).
INLINE F32 gated(F32 x, F32 gate) { return x / (exponential(-gate) + 1.0f); }

}  // namespace
