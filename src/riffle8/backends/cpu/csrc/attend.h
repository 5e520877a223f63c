// One token's attention over a paged cache, to which it first adds its own key and value.
#pragma once

#include "exponential.h"
#include "quantize.h"
#include "rotary.h"

namespace {

constexpr float kHidden = -1e30f;   // finite, so that the difference of two is no NaN
constexpr int64_t kRunTokens = 32;  // widened at a time, which keeps them in the first cache
constexpr int64_t kAttendWorthWaking = 1 << 15;  // products of a query's and a key's elements

// As in pages.py.
struct PageEntry {
  int64_t first, tokens;
  char *keys, *values;
  float *key_scales, *value_scales;
  const char* key_mean;
};

// Like `widen_row`, for INT8 codes.
INLINE void decode_row(const char* codes, float scale, int64_t size, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes)
    store(to + i, to_float(sign_extend(load<Bytes>(codes + i))) * scale);
  if (i == size) return;
  Bytes last = {};
  memcpy(&last, codes + i, size - i);
  store(to + i, to_float(sign_extend(last)) * scale);
}

// Adds the new token's key and value to row `row` of an 8-bit slab. `mean` is widened already, and
// the other two rows are for work.
NOINLINE void store_codes(const AttendPlan& plan, const TokenHeads& heads, int64_t key_head,
                          const PageEntry& entry, int64_t row, const float* mean, float* rounded,
                          float* wide) {
  const int64_t size = plan.rotary.head_size;
  Quantizer quantizer = plan.key_quantizer;
  const auto encode = [&](char* codes, float* scales) {
    quantize_row(quantizer, wide, reinterpret_cast<uint8_t*>(codes) + row * size, scales + row,
                 nullptr, kNoLimit);
  };
  heads.key(key_head, rounded);
  widen_row(rounded, plan.rotary.type, size, wide);
  for (int64_t i = 0; i < size; ++i) wide[i] -= mean[i];
  encode(entry.keys, entry.key_scales);
  heads.value(key_head, rounded);
  widen_row(rounded, plan.rotary.type, size, wide);
  quantizer.rotated_columns = 0;
  encode(entry.values, entry.value_scales);
}

// The products of `query` with kLanes rows, one in each lane.
template <int Rows = kLanes>
INLINE F32 dots(const float* query, const float* rows, int64_t stride, int64_t size) {
  if constexpr (Rows > 4) {
    return add_pairs(dots<Rows / 2>(query, rows, stride, size),
                     dots<Rows / 2>(query, rows + Rows / 2 * stride, stride, size));
  } else {
    F32 sums[4] = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const F32 q = load<F32>(query + i);
      UNROLL for (int r = 0; r < 4; ++r) sums[r] =
          multiply_add(q, load<F32>(rows + r * stride + i), sums[r]);
    }
    return add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  }
}

INLINE float sum_lanes(F32 lanes) {
  for (int count = kLanes; count > 1; count /= 2) lanes = add_pairs(lanes, lanes);
  return lanes[0];
}

// One query's running softmax. Its numerator is a row elsewhere.
struct Softmax {
  float top, total;
  float offset;  // the query times the mean that 8-bit keys lack

  // Turns the logits of a run into weights, and gives the factor by which earlier ones shrink.
  INLINE float absorb(float* logits) {
    float higher = top;
    for (int64_t t = 0; t < kRunTokens; ++t) higher = max(higher, logits[t]);
    F32 sums = {};
    for (int64_t t = 0; t < kRunTokens; t += kLanes) {
      const F32 logit = load<F32>(logits + t);
      const F32 weight = logit == logit ? exponential(logit - higher) : logit;
      store(logits + t, logit == kHidden ? 0.0f : weight);
      sums += load<F32>(logits + t);
    }
    const float fade = higher == top ? 1.0f : __builtin_expf(top - higher);
    top = higher, total = total * fade + sum_lanes(sums);
    return fade;
  }
};

// y = y * fade + weights @ rows.
INLINE void add_weighted(float* y, float fade, const float* weights, const float* rows,
                         int64_t stride, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    F32 sums[4] = {load<F32>(y + i) * fade};
    for (int64_t t = 0; t < kRunTokens; t += 4) {
      UNROLL for (int r = 0; r < 4; ++r) sums[r] =
          multiply_add(splat<F32>(weights[t + r]), load<F32>(rows + (t + r) * stride + i), sums[r]);
    }
    store(y + i, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
}

// query_scale, sinks, starts and mask may be null.
Status attend(Team& team, const AttendPlan* plan, const void* projected, const void* cos,
              const void* sin, const void* query_norm, const void* key_norm,
              const float* query_scale, const void* sinks, const PageEntry* table,
              const int64_t* position_at, const int64_t* starts, const uint8_t* mask, void* out,
              int64_t pages, int64_t mask_length) {
  const RotaryPlan& p = plan->rotary;
  const RotaryInputs inputs = {projected, cos, sin, query_norm, key_norm};
  const Type type = p.type;
  const int64_t position = *position_at, page = plan->page_tokens, size = p.head_size;
  if (position < 0 || position >= pages * page || (mask && position >= mask_length))
    return kOutOfRange;
  const int64_t in_window = max<int64_t>(position - plan->window + 1, 0);
  for (int64_t index = in_window / page; index <= position / page; ++index)
    if (!table[index].keys) return kOutOfRange;

  const int64_t group = p.query_heads / p.key_heads, row_bytes = size * size_of(type);
  const int64_t work = p.batch * p.query_heads * (position - in_window) * size;
  const int threads = team.threads_for(work, kAttendWorthWaking);
  const int64_t own_rows = TokenHeads::kRows + 2 * group + 2 * kRunTokens + 1;
  const Arrays<float> floats(own_rows * threads, padded_row(size));
  const Arrays<Softmax> softmaxes(threads, group);
  if (!floats || !softmaxes) return kOutOfMemory;
  const int64_t stride = floats.stride();

  team.share(threads, p.batch * p.key_heads, [&](int64_t owner, int thread) {
    const int64_t sequence = owner / p.key_heads, key_head = owner % p.key_heads;
    const int64_t own = own_rows * thread;
    const TokenHeads heads(p, inputs, sequence, floats, own);
    float *queries = floats[own + TokenHeads::kRows], *sums = queries + group * stride;
    float *keys = sums + group * stride, *values = keys + kRunTokens * stride;
    float* mean = values + kRunTokens * stride;
    Softmax* softmax = softmaxes[thread];
    const auto row_of = [&](int64_t token) {
      const PageEntry& entry = table[token / page];
      return owner * entry.tokens + token - entry.first;
    };
    const auto result = [&](int64_t member) {
      return element(out, type, (owner * group + member) * size);
    };

    const PageEntry& newest = table[position / page];
    if (plan->quantized) {
      widen_row(newest.key_mean + owner * row_bytes, type, size, mean);
      store_codes(*plan, heads, key_head, newest, row_of(position), mean, keys, values);
    } else {
      heads.key(key_head, newest.keys + row_of(position) * row_bytes);
      heads.value(key_head, newest.values + row_of(position) * row_bytes);
    }
    for (int64_t member = 0; member < group; ++member) {
      const int64_t head = key_head * group + member;
      heads.query(head, result(member));  // rounded, as a prompt's queries are
      float *query = queries + member * stride, offset = 0;
      widen_row(result(member), type, size, query);
      if (plan->quantized) {
        // A plain softmax does not notice what all its logits share.
        for (int64_t i = 0; (sinks || plan->softcap) && i < size; ++i) offset += query[i] * mean[i];
        rotate_runs(query, plan->key_quantizer.rotated_columns);
      }
      memset(sums + member * stride, 0, stride * sizeof(float));
      softmax[member] = sinks ? Softmax{load_float(sinks, plan->sinks_type, head), 1, offset}
                              : Softmax{kHidden, 0, offset};
    }

    const float scale = plan->scale * (query_scale ? query_scale[sequence] : 1.0f);
    const int64_t oldest = starts ? min(max(in_window, starts[sequence]), position) : in_window;
    for (int64_t first = oldest / kRunTokens * kRunTokens; first <= position; first += kRunTokens) {
      const PageEntry& entry = table[first / page];
      int32_t is_seen[kRunTokens];
      for (int64_t t = 0, token = first, row = row_of(first); t < kRunTokens; ++t, ++token, ++row) {
        is_seen[t] =
            token >= oldest && token <= position && (!mask || mask[sequence * mask_length + token]);
        if (is_seen[t] && plan->quantized) {
          decode_row(entry.keys + row * size, entry.key_scales[row], size, keys + t * stride);
          decode_row(entry.values + row * size, entry.value_scales[row], size, values + t * stride);
        } else if (is_seen[t]) {
          widen_row(entry.keys + row * row_bytes, type, size, keys + t * stride);
          widen_row(entry.values + row * row_bytes, type, size, values + t * stride);
        } else {
          memset(keys + t * stride, 0, stride * sizeof(float));
          memset(values + t * stride, 0, stride * sizeof(float));
        }
      }
      for (int64_t member = 0; member < group; ++member) {
        float weights[kRunTokens];
        for (int64_t t = 0; t < kRunTokens; t += kLanes) {
          F32 logit = dots(queries + member * stride, keys + t * stride, stride, size);
          logit = (logit + softmax[member].offset) * scale;
          if (const float cap = plan->softcap)
            logit = gated(splat<F32>(2 * cap), logit * (2 / cap)) - cap;  // cap * tanh(logit / cap)
          store(weights + t, load<I32>(is_seen + t) ? logit : kHidden);
        }
        const float fade = softmax[member].absorb(weights);
        add_weighted(sums + member * stride, fade, weights, values, stride, size);
      }
    }

    for (int64_t member = 0; member < group; ++member) {
      const float total = softmax[member].total;  // a sequence may see nothing at all
      const void* gate = heads.gate(key_head * group + member);
      for (int64_t i = 0; i < size; i += kLanes) {
        F32 y = load<F32>(sums + member * stride + i) / (total ? total : 1.0f);
        if (p.query_stride > size)
          y = gated(y, load_floats(element(gate, type, i), type, size - i));
        store_floats(element(result(member), type, i), type, y, size - i);
      }
    }
  });
  return kDone;
}

}  // namespace
