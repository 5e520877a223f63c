// Rotary embedding of a merged projection, with keys and values written into a cache.
#pragma once

#include "add_rmsnorm_quantize.h"

namespace {

// One token's angles, and room for one head, all as float32.
struct Rotation {
  const RotaryPlan& plan;
  float *cos, *sin, *head;

  NOINLINE void apply(const void* from, const void* norm, void* to) const {
    const Type type = plan.type;
    const int64_t size = plan.head_size, half = plan.rotary_size / 2;
    widen_row(from, type, size, head);
    if (norm) normalize_row(head, size, norm, type, plan.norm_eps, plan.norm_weight_offset);
    for (int64_t i = 0, j = half; i < half; i += kLanes, j += kLanes) {
      const F32 first = load<F32>(head + i), second = load<F32>(head + j);
      store_floats(element(to, type, i), type,
                   first * load<F32>(cos + i) - second * load<F32>(sin + i), half - i);
      store_floats(element(to, type, j), type,
                   second * load<F32>(cos + j) + first * load<F32>(sin + j), half - i);
    }
    for (int64_t i = 2 * half; i < size; i += kLanes)
      store_floats(element(to, type, i), type, load<F32>(head + i), size - i);
  }
};

// The norms and the position may be null.
Status rotary(const RotaryPlan* plan, const void* projected, const void* cos, const void* sin,
              const void* query_norm, const void* key_norm, const int64_t* position, void* queries,
              void* keys, void* values, int32_t threads) {
  const RotaryPlan& p = *plan;
  const int64_t first_slot = position ? *position : 0, rows = p.batch * p.tokens,
                size = p.head_size;
  if (first_slot < 0 || first_slot > p.capacity - p.tokens) return kOutOfRange;
  threads = threads_for((rows - 1) * p.width, kElementsWorthWaking, threads);
  const Arrays<float> floats(3 * threads, padded_row(size));
  if (!floats) return kOutOfMemory;

#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t row = 0; row < rows; ++row) {
    const int own = 3 * thread_number();
    const Rotation rotation = {p, floats[own], floats[own + 1], floats[own + 2]};
    const int64_t sequence = row / p.tokens, token = row % p.tokens;
    const int64_t angles = (p.angle_batch == 1 ? token : row) * p.rotary_size;
    widen_row(element(cos, p.type, angles), p.type, p.rotary_size, rotation.cos);
    widen_row(element(sin, p.type, angles), p.type, p.rotary_size, rotation.sin);

    const auto source = [&](int64_t start, int64_t head) {
      return element(projected, p.type, row * p.width + start + head * size);
    };
    for (int64_t head = 0; head < p.query_heads; ++head)
      rotation.apply(source(0, head), query_norm,
                     element(queries, p.type, (row * p.query_heads + head) * size));
    for (int64_t head = 0; head < p.key_heads; ++head) {
      const int64_t slot =
          ((sequence * p.key_heads + head) * p.capacity + first_slot + token) * size;
      rotation.apply(source(p.key_start, head), key_norm, element(keys, p.type, slot));
      memcpy(element(values, p.type, slot), source(p.value_start, head), size * size_of(p.type));
    }
  }
  return kDone;
}

}  // namespace
