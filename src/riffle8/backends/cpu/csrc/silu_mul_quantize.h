// Quantizing activation(gate) * up, a row at a time.
#pragma once

#include "exponential.h"

namespace {

INLINE F32 activate(Activation activation, F32 x) {
  if (activation == kSilu) return gated(x, x);
  if (activation == kGelu) return gelu(x);
  return gated(x, x * (activation == kGeluTanh ? x * x * 0.0713548163f + 1.5957691216f
                                               : splat<F32>(1.702f)));
}

// Without `up`, it is the activation alone.
Status silu_mul_quantize(Team& team, const Quantizer* q, int64_t rows, int64_t row_stride,
                         Type type, Activation activation, const void* gate, const void* up,
                         uint8_t* codes, float* scale, float amax_limit) {
  const int64_t columns = q->columns;
  const auto produce = [=](int64_t row, float* values) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      const int64_t at = row * row_stride + i;
      const F32 y = activate(activation, load_floats(element(gate, type, at), type, columns - i));
      store(values + i, up ? y * load_floats(element(up, type, at), type, columns - i) : y);
    }
  };
  return quantize_rows(team, *q, rows, codes, scale, nullptr, amax_limit, produce);
}

}  // namespace
