// Queries, keys and values out of a merged projection: their norms, then rotary embedding.
#pragma once

#include "add_rmsnorm_quantize.h"

namespace {

struct RotaryInputs {
  const void *projected, *cos, *sin, *query_norm, *key_norm;  // all but the first may be null
};

// The heads of one token. It works in three rows of float32 that are each as long as a head.
class TokenHeads {
 public:
  static constexpr int kRows = 3;

  TokenHeads(const RotaryPlan& plan, const RotaryInputs& inputs, int64_t row,
             const Arrays<float>& floats, int64_t first)
      : p_(plan),
        inputs_(inputs),
        row_(element(inputs.projected, plan.type, row * plan.width)),
        cos_(floats[first]),
        sin_(floats[first + 1]),
        head_(floats[first + 2]) {
    if (!p_.rotary_size) return;
    const int64_t at = (p_.angle_batch == 1 ? row % p_.tokens : row) * p_.angle_width;
    widen_row(element(inputs.cos, p_.angle_type, at), p_.angle_type, p_.rotary_size / 2, cos_);
    widen_row(element(inputs.sin, p_.angle_type, at), p_.angle_type, p_.rotary_size / 2, sin_);
  }

  // Each writes one head, in the projection's type.
  void query(int64_t head, void* to) const { turn(head * p_.query_stride, inputs_.query_norm, to); }
  void key(int64_t head, void* to) const {
    turn(p_.key_start + head * p_.head_size, inputs_.key_norm, to);
  }
  NOINLINE void value(int64_t head, void* to) const {
    const void* from = element(row_, p_.type, p_.value_start + head * p_.head_size);
    if (!p_.normalizes_values) return (void)memcpy(to, from, p_.head_size * size_of(p_.type));
    widen_row(from, p_.type, p_.head_size, head_);
    const float factor = inverse_rms(head_, p_.head_size, p_.norm_eps);
    for (int64_t i = 0; i < p_.head_size; i += kLanes)
      store(head_ + i, load<F32>(head_ + i) * factor);
    narrow_row(head_, p_.head_size, p_.type, to);
  }

 private:
  NOINLINE void turn(int64_t start, const void* norm, void* to) const {
    const Type type = p_.type;
    const int64_t size = p_.head_size, half = p_.rotary_size / 2;
    widen_row(element(row_, type, start), type, size, head_);
    if (norm) normalize_row(head_, size, norm, type, p_.norm_eps, p_.norm_weight_offset);
    if (p_.pairs_neighbours) {
      for (int64_t i = 0; i < half; ++i) {
        const float first = head_[2 * i], second = head_[2 * i + 1];
        head_[2 * i] = first * cos_[i] - second * sin_[i];
        head_[2 * i + 1] = second * cos_[i] + first * sin_[i];
      }
      return narrow_row(head_, size, type, to);
    }
    for (int64_t i = 0, j = half; i < half; i += kLanes, j += kLanes) {
      const F32 first = load<F32>(head_ + i), second = load<F32>(head_ + j);
      const F32 cos = load<F32>(cos_ + i), sin = load<F32>(sin_ + i);
      store_floats(element(to, type, i), type, first * cos - second * sin, half - i);
      store_floats(element(to, type, j), type, second * cos + first * sin, half - i);
    }
    narrow_row(head_ + 2 * half, size - 2 * half, type, element(to, type, 2 * half));
  }

  const RotaryPlan& p_;
  const RotaryInputs& inputs_;
  const void* const row_;
  float *const cos_, *const sin_, *const head_;
};

Status rotary(Team& team, const RotaryPlan* plan, const void* projected, const void* cos,
              const void* sin, const void* query_norm, const void* key_norm, void* queries,
              void* keys, void* values) {
  const RotaryPlan& p = *plan;
  const RotaryInputs inputs = {projected, cos, sin, query_norm, key_norm};
  const int64_t rows = p.batch * p.tokens, size = p.head_size;
  const int threads = team.threads_for((rows - 1) * p.width, kElementsWorthWaking);
  const Arrays<float> floats(TokenHeads::kRows * threads, padded_row(size));
  if (!floats) return kOutOfMemory;

  team.share(threads, rows, [&](int64_t row, int thread) {
    const TokenHeads heads(p, inputs, row, floats, TokenHeads::kRows * thread);
    for (int64_t head = 0; head < p.query_heads; ++head)
      heads.query(head, element(queries, p.type, (row * p.query_heads + head) * size));
    for (int64_t head = 0; head < p.key_heads; ++head) {
      const int64_t at = ((row / p.tokens * p.key_heads + head) * p.tokens + row % p.tokens) * size;
      heads.key(head, element(keys, p.type, at));
      heads.value(head, element(values, p.type, at));
    }
  });
  return kDone;
}

}  // namespace
