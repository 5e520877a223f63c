// The exponential, and what is made of it.
#pragma once

#include "quantize.h"

namespace {

constexpr float kLowestExponent = -80.0f, kHighestExponent = 89.0f;  // at 89, 2^n is infinity

// To float32's precision, as 2^n * e^r with |r| <= ln(2) / 2, for x between those two or NaN.
INLINE F32 exponential_within(F32 x) {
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

INLINE F32 exponential(F32 x) {
  return exponential_within(min(max(x, splat<F32>(kLowestExponent)), splat<F32>(kHighestExponent)));
}

// A softmax's weight, from a logit less the highest. A hidden one's is exactly zero.
INLINE F32 softmax_weight(F32 x) { return x < kLowestExponent ? 0.0f : exponential_within(x); }

// What to take from logits whose highest is `top`. If all are hidden, it must not make them NaN.
template <class T>
INLINE T softmax_shift(T top) {
  return top == -kNoLimit ? 0.0f : top;
}

// x * sigmoid(gate).
INLINE F32 gated(F32 x, F32 gate) { return x / (exponential(-gate) + 1.0f); }

// cap * tanh(x / cap).
INLINE F32 soft_capped(F32 x, float cap) {
  return x == x ? gated(splat<F32>(2 * cap), x * (2 / cap)) - cap : x;
}

// max(x, 0) - |x| * tail(|x|), to within 1e-7. The logarithm of the normal distribution's tail is
// nearly a parabola, which a polynomial fits well. Beyond 6 the tail is too small to count.
INLINE F32 gelu(F32 x) {
  constexpr float kFit[] = {1.041016e-05f, -4.78397887e-05f, -0.000289545103f, 0.00514172809f,
                            -0.036545977f, -0.318252921f,    -0.79788959f,     -0.693147182f};
  const F32 distance = min((F32)magnitude_bits(x), splat<F32>(6.0f));
  F32 series = splat<F32>(-5.95324138e-07f);
  UNROLL for (int i = 0; i < 8; ++i) series = multiply_add(series, distance, splat<F32>(kFit[i]));
  return multiply_add(-distance, exponential_within(series), at_least(x, F32{}));
}

}  // namespace
