// One token through a gated delta net: a short convolution, the delta rule and a gated norm.
#pragma once

#include "add_rmsnorm_quantize.h"
#include "exponential.h"

namespace {

// Shifts `count` new inputs into their channels' history, and gives those channels' outputs.
NOINLINE void convolve(const DeltaPlan& p, const void* inputs, const void* taps, void* history,
                       int64_t first_channel, int64_t count, float* to, float* window,
                       float* weights) {
  const int64_t length = count * p.taps, at = first_channel * p.taps;
  widen_row(inputs, p.type, count, to);
  widen_row(element(taps, p.taps_type, at), p.taps_type, length, weights);
  widen_row(element(history, p.history_type, at + 1), p.history_type, length - 1, window);
  for (int64_t i = 0; i < count; ++i) window[(i + 1) * p.taps - 1] = to[i];
  narrow_row(window, length, p.history_type, element(history, p.history_type, at));
  for (int64_t i = 0; i < count; ++i) {
    float sum = 0;
    for (int64_t tap = i * p.taps; tap < (i + 1) * p.taps; ++tap) sum += window[tap] * weights[tap];
    to[i] = sum;
  }
  for (int64_t i = 0; i < count; i += kLanes)
    store(to + i, gated(load<F32>(to + i), load<F32>(to + i)));
}

// 1 / sqrt(sum(x^2) + eps), with the reference's eps.
INLINE float inverse_length(const float* x, int64_t count) {
  return inverse_rms(x, count, 1e-6f / count) / __builtin_sqrtf(count);
}

Status gated_delta(Team& team, const DeltaPlan* plan, const void* projected, const void* taps,
                   const void* log_rate, const void* time_bias, const void* gain, void* history,
                   float* state, void* out) {
  const DeltaPlan& p = *plan;
  const int64_t key = p.key_size, value = p.value_size, keys = p.key_heads * key;
  const int64_t channels = 2 * keys + p.key_heads * p.group * value;
  const int threads = team.threads_for(p.batch * keys * p.group * value, kElementsWorthWaking);
  const Arrays<float> floats(5 * threads, padded_row(max(key, value) * p.taps));
  if (!floats) return kOutOfMemory;

  team.share(threads, p.batch * p.key_heads, [&](int64_t owner, int thread) {
    const int64_t sequence = owner / p.key_heads, head = owner % p.key_heads;
    const int own = 5 * thread;
    float *q = floats[own], *k = floats[own + 1], *y = floats[own + 2];
    void* past = element(history, p.history_type, sequence * channels * p.taps);
    const auto part = [&](int index, int64_t offset) {
      return element(projected, p.type,
                     sequence * p.width + p.starts[index] + head * p.strides[index] + offset);
    };
    const auto mix = [&](const void* inputs, int64_t channel, int64_t count, float* to) {
      convolve(p, inputs, taps, past, channel, count, to, floats[own + 3], floats[own + 4]);
    };
    mix(part(0, 0), head * key, key, q);
    mix(part(1, 0), keys + head * key, key, k);
    const float q_factor = inverse_length(q, key) / __builtin_sqrtf(key);
    const float k_factor = inverse_length(k, key);

    for (int64_t member = 0; member < p.group; ++member) {
      const int64_t value_head = head * p.group + member;
      mix(part(2, member * value), 2 * keys + value_head * value, value, y);
      const float strength = 1 / (1 + __builtin_expf(-load_float(part(4, member), p.type, 0)));
      const float time = load_float(part(5, member), p.type, 0) +
                         load_float(time_bias, p.time_bias_type, value_head);
      const float softplus =
          max(time, 0.0f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(time)));
      const float decay = __builtin_expf(
          -__builtin_expf(load_float(log_rate, p.log_rate_type, value_head)) * softplus);

      for (int64_t i = 0; i < value; i += kLanes) {
        float* column = state + (owner * p.group + member) * key * value + i;
        F32 recalled = {}, sums = {};
        for (int64_t row = 0; row < key; ++row)
          recalled += load_floats(column + row * value, kFloat32, value - i) * k[row];
        const F32 error =
            (load<F32>(y + i) - recalled * (decay * k_factor)) * (strength * k_factor);
        for (int64_t row = 0; row < key; ++row) {
          const F32 next =
              load_floats(column + row * value, kFloat32, value - i) * decay + error * k[row];
          store_floats(column + row * value, kFloat32, next, value - i);
          sums += next * q[row];
        }
        store(y + i, sums * q_factor);
      }
      normalize_row(y, value, gain, p.gain_type, p.norm_eps, 0);
      for (int64_t i = 0; i < value; i += kLanes) {
        const F32 z = load_floats(part(3, member * value + i), p.type, value - i);
        store_floats(element(out, p.type, (owner * p.group + member) * value + i), p.type,
                     load<F32>(y + i) * gated(z, z), value - i);
      }
    }
  });
  return kDone;
}

}  // namespace
