// Choosing each token's experts, moving it to their rows, and back.
#pragma once

#include "quantize.h"

namespace {

Status route(Team& team, int64_t tokens, int64_t experts, int64_t top_k, int32_t normalizes,
             Type type, Type weight_type, const void* logits, void* weights, int64_t* choices) {
  constexpr float kTaken = -1.0f;
  const int threads = team.threads_for((tokens - 1) * experts * top_k, kElementsWorthWaking);
  const Arrays<float> scores(threads, padded_row(experts)), chosen(threads, padded_row(top_k));
  if (!scores || !chosen) return kOutOfMemory;
  team.share(threads, tokens, [&](int64_t token, int thread) {
    float *score = scores[thread], *weight = chosen[thread];
    widen_row(element(logits, type, token * experts), type, experts, score);
    float top = -kNoLimit, total = 0.0f, kept = 0.0f;
    for (int64_t i = 0; i < experts; ++i) top = at_least(top, score[i]);
    for (int64_t i = 0; i < experts; ++i) total += score[i] = __builtin_expf(score[i] - top);
    for (int64_t rank = 0; rank < top_k; ++rank) {
      int64_t best = 0;
      for (int64_t i = 1; i < experts; ++i)
        if (score[best] == kTaken || score[i] > score[best]) best = i;
      choices[token * top_k + rank] = best;
      kept += weight[rank] = score[best] / total;
      score[best] = kTaken;
    }
    for (int64_t rank = 0; normalizes && rank < top_k; ++rank) weight[rank] /= kept;
    narrow_row(weight, top_k, weight_type, element(weights, weight_type, token * top_k));
  });
  return kDone;
}

// A counting sort, in which a choice that names no expert counts as one past the last.
Status sort_choices(Team&, int64_t count, int64_t experts, int32_t is_wide, const void* choices,
                    int32_t* rows, int32_t* offsets) {
  const auto key = [=](int64_t i) {
    const int64_t choice =
        is_wide ? static_cast<const int64_t*>(choices)[i] : static_cast<const int32_t*>(choices)[i];
    return choice < 0 ? experts : min(choice, experts);
  };
  memset(offsets, 0, experts * sizeof(int32_t));
  for (int64_t i = 0; i < count; ++i)
    if (key(i) < experts) ++offsets[key(i)];
  int32_t rest = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int32_t length = offsets[expert];
    offsets[expert] = rest;  // its run's start, which moves to its end as the rows are dealt
    rest += length;
  }
  for (int64_t i = 0; i < count; ++i) rows[i] = key(i) < experts ? offsets[key(i)]++ : rest++;
  return kDone;
}

Status scatter_quantize(Team& team, const Quantizer* q, int64_t tokens, int64_t top_k, Type type,
                        const void* x, const int32_t* rows, uint8_t* codes, float* scale,
                        float amax_limit) {
  const int64_t columns = q->columns, groups = ceil_div(columns, q->group);
  const int threads = team.threads_for((tokens - 1) * columns, kElementsWorthWaking);
  const Arrays<float> floats(threads, padded_row(columns));
  if (!floats) return kOutOfMemory;
  team.share(threads, tokens, [&](int64_t token, int thread) {
    const int32_t* places = rows + token * top_k;
    float* values = floats[thread];
    float* scales = scale + (q->computes_scale ? places[0] : token / q->block_rows) * groups;
    widen_row(element(x, type, token * columns), type, columns, values);
    quantize_row(*q, values, codes + places[0] * columns, scales, nullptr, amax_limit);
    for (int64_t rank = 1; rank < top_k; ++rank) {
      memcpy(codes + places[rank] * columns, codes + places[0] * columns, columns);
      if (q->computes_scale) memcpy(scale + places[rank] * groups, scales, groups * sizeof(float));
    }
  });
  return kDone;
}

Status combine(Team& team, int64_t tokens, int64_t top_k, int64_t columns, Type type,
               Type weight_type, const void* y, const int32_t* rows, const void* weights,
               void* out) {
  const int threads = team.threads_for((tokens - 1) * top_k * columns, kElementsWorthWaking);
  const Arrays<float> factors(threads, padded_row(top_k));
  if (!factors) return kOutOfMemory;
  team.share(threads, tokens, [&](int64_t token, int thread) {
    float* weight = factors[thread];
    widen_row(element(weights, weight_type, token * top_k), weight_type, top_k, weight);
    for (int64_t i = 0; i < columns; i += kLanes) {
      F32 sum = {};
      for (int64_t rank = 0; rank < top_k; ++rank) {
        const void* row = element(y, type, rows[token * top_k + rank] * columns + i);
        sum = multiply_add(load_floats(row, type, columns - i), splat<F32>(weight[rank]), sum);
      }
      store_floats(element(out, type, token * columns + i), type, sum, columns - i);
    }
  });
  return kDone;
}

}  // namespace
