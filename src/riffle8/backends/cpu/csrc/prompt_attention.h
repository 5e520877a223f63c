// Attention for many queries, in float32, a block of keys at a time.
//
// Queries lie along the lanes, in the logits and in the results. So the softmax never sums across a
// vector, and keys and values are read as they lie, one element at a time. The rows of a key head
// are its tokens' queries in order, with the members of a group side by side.
#pragma once

#include "exponential.h"

namespace {

struct PromptOperands {
  const void *queries, *keys, *values;
  const uint8_t* mask;  // at most one of this and the bias is given
  const void *bias, *sinks;
  void* out;  // [batch, tokens, query_heads, head_size]
};

class PromptAttention {
  static constexpr int kVectors = 2, kTileRows = kVectors * kLanes;
  static constexpr int kBandRows = 128;  // which share the work of widening keys and values
  static constexpr int kBlockKeys = 32;  // a bit each
  static constexpr int kStripRows = kVectorBytes == 64 ? 8 : 4;
  static constexpr int64_t kWorthWaking = 1 << 15;

  using Lanes = F32[kVectors];  // one number for each row of a tile

  struct Tile {
    Lanes top, total;
    Lanes *queries, *sums;  // [head_size]
    int rows;
    int64_t tokens[kTileRows], heads[kTileRows];  // lanes beyond the rows repeat the last
  };

 public:
  PromptAttention(Team& team, const PromptPlan& plan, const PromptOperands& operands)
      : team_(team),
        p_(plan),
        operands_(operands),
        group_(p_.query_heads / p_.key_heads),
        size_(round_up(p_.head_size, kLanes)),
        threads_(team.threads_for(p_.batch * p_.query_heads * p_.tokens * p_.keys * size_,
                                  kWorthWaking)),
        blocks_(threads_, 2 * kBlockKeys * size_),
        tiles_(threads_, 2 * kBandRows * size_) {}

  Status run() const {
    if (!blocks_ || !tiles_) return kOutOfMemory;
    const int64_t bands = ceil_div(p_.tokens * group_, kBandRows);
    const auto attend = [&](int64_t index, int thread) {
      const int64_t owner = index / bands, band = bands - 1 - index % bands;  // the longest first
      attend_band(owner / p_.key_heads, owner % p_.key_heads, band * kBandRows, thread);
    };
    team_.share(threads_, p_.batch * p_.key_heads * bands, attend, p_.is_causal ? 1 : INT64_MAX);
    return kDone;
  }

 private:
  static INLINE int64_t at(const Strides& strides, int64_t sequence, int64_t head, int64_t token) {
    return sequence * strides.sequence + head * strides.head + token * strides.token;
  }

  NOINLINE void attend_band(int64_t sequence, int64_t key_head, int64_t first_row,
                            int thread) const {
    const int64_t rows = min<int64_t>(kBandRows, p_.tokens * group_ - first_row);
    const int count = ceil_div(rows, kTileRows);
    Tile tiles[kBandRows / kTileRows];
    for (int i = 0; i < count; ++i) {
      tiles[i].rows = min<int64_t>(kTileRows, rows - i * kTileRows);
      tiles[i].queries = reinterpret_cast<Lanes*>(tiles_[thread]) + 2 * i * size_;
      tiles[i].sums = tiles[i].queries + size_;
      open_tile(tiles[i], sequence, key_head, first_row + i * kTileRows);
    }

    float *keys = blocks_[thread], *values = keys + kBlockKeys * size_;
    const int64_t last_token = (first_row + rows - 1) / group_;
    const int64_t end = p_.is_causal ? min(last_token + 1, p_.keys) : p_.keys;
    for (int64_t first = 0; first < end; first += kBlockKeys) {
      const int length = min<int64_t>(kBlockKeys, end - first);
      bool is_widened = false;
      for (int i = 0; i < count; ++i) {
        U32 seen[kVectors];
        const uint32_t seen_by_any = look(tiles[i], sequence, first, length, seen);
        if (!seen_by_any) continue;
        if (!is_widened) {
          widen_block(operands_.keys, p_.key_strides, sequence, key_head, first, length, keys);
          widen_block(operands_.values, p_.value_strides, sequence, key_head, first, length,
                      values);
          is_widened = true;
        }
        absorb(tiles[i], sequence, first, 32 - __builtin_clz(seen_by_any), seen, keys, values);
      }
    }
    for (int i = 0; i < count; ++i) write_tile(tiles[i], sequence);
  }

  NOINLINE void open_tile(Tile& tile, int64_t sequence, int64_t key_head, int64_t first_row) const {
    int64_t token = first_row / group_, member = first_row % group_;
    for (int row = 0; row < kTileRows; ++row) {
      tile.tokens[row] = token, tile.heads[row] = key_head * group_ + member;
      if (row + 1 < tile.rows && ++member == group_) ++token, member = 0;
    }
    for (int v = 0; v < kVectors; ++v) tile.top[v] = splat<F32>(-kNoLimit), tile.total[v] = F32{};
    for (int row = 0; operands_.sinks && row < kTileRows; ++row) {
      tile.top[row / kLanes][row % kLanes] =
          load_float(operands_.sinks, p_.sinks_type, tile.heads[row]);
      tile.total[row / kLanes][row % kLanes] = 1.0f;
    }
    gather(tile, operands_.queries, p_.type, p_.query_strides, sequence, p_.head_size,
           tile.queries);
    memset(tile.sums, 0, size_ * sizeof(Lanes));
  }

  // Puts each row's `columns` elements in its lane, with zeros after them to a multiple of kLanes.
  NOINLINE void gather(const Tile& tile, const void* from, Type type, const Strides& strides,
                       int64_t sequence, int64_t columns, Lanes* to) const {
    for (int v = 0; v < kVectors; ++v) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        F32 square[kLanes];
        for (int lane = 0, row = v * kLanes; lane < kLanes; ++lane, ++row) {
          const int64_t first = at(strides, sequence, tile.heads[row], tile.tokens[row]);
          square[lane] = load_floats(element(from, type, first + i), type, columns - i);
        }
        transpose(square);
        UNROLL for (int j = 0; j < kLanes; ++j) to[i + j][v] = square[j];
      }
    }
  }

  // A bit for each key of the block that a row sees. It returns those that any row sees.
  INLINE uint32_t look(const Tile& tile, int64_t sequence, int64_t first, int length,
                       U32 (&seen)[kVectors]) const {
    const auto lowest = [](int64_t count) { return count > 0 ? ~0u >> (32 - count) : 0; };
    if (!operands_.mask && !(p_.is_causal && tile.tokens[0] < first + length - 1)) {
      for (U32& each : seen) each = splat<U32>(lowest(length));
      return lowest(length);
    }
    uint32_t any = 0, rows[kTileRows];
    for (int row = 0; row < kTileRows; ++row) {
      const int64_t token = tile.tokens[row];
      rows[row] = lowest(p_.is_causal ? min<int64_t>(length, token + 1 - first) : length);
      if (const uint8_t* mask = operands_.mask)
        rows[row] &=
            bits_of(mask + at(p_.mask_strides, sequence, tile.heads[row], token) + first, length);
      any |= rows[row];
    }
    memcpy(seen, rows, sizeof rows);
    return any;
  }

  static INLINE uint32_t bits_of(const uint8_t* flags, int count) {
    constexpr uint64_t kToTopByte = 0x0102040810204080;  // moves the low bit of byte i to 56 + i
    uint32_t bits = 0;
    for (int i = 0; i < count; i += 8)
      bits |= uint32_t(load_first<uint64_t>(flags + i, count - i) * kToTopByte >> 56) << i;
    return bits;
  }

  // Zeros fill the last strip.
  NOINLINE void widen_block(const void* from, const Strides& strides, int64_t sequence,
                            int64_t head, int64_t first, int length, float* to) const {
    const int64_t bytes = p_.head_size * size_of(p_.type),
                  stride = strides.token * size_of(p_.type);
    const char* row = element(from, p_.type, at(strides, sequence, head, first));
    for (int t = 0; t < length; ++t, to += size_) {
      for (int64_t i = 0; i < bytes; i += kCacheLine)
        prefetch<2>(row, (t + kBlockKeys) * stride + i);
      widen_row(row + t * stride, p_.type, p_.head_size, to);
    }
    memset(to, 0, (round_up(length, kStripRows) - length) * size_ * sizeof(float));
  }

  // sums[r] += the sum over i of numbers[r * row_stride + i * stride] * lanes[i].
  static INLINE void add_products(Lanes (&sums)[kStripRows], const float* numbers,
                                  int64_t row_stride, int64_t stride, const Lanes* lanes,
                                  int64_t count) {
    int64_t i = 0;
    do {
      UNROLL for (int r = 0; r < kStripRows; ++r) {
        const F32 number = splat<F32>(numbers[r * row_stride]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
            multiply_add(number, lanes[i][v], sums[r][v]);
      }
      numbers += stride;
    } while (++i < count);
  }

  NOINLINE void absorb(Tile& tile, int64_t sequence, int64_t first, int length,
                       const U32 (&seen)[kVectors], const float* keys, const float* values) const {
    Lanes logits[kBlockKeys], fade;
    for (int key = 0; key < length; key += kStripRows) {
      Lanes sums[kStripRows];
      UNROLL for (int i = 0; i < kStripRows * kVectors; ++i) sums[i / kVectors][i % kVectors] =
          F32{};
      add_products(sums, keys + key * size_, size_, 1, tile.queries, p_.head_size);
      UNROLL for (int r = 0; r < kStripRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) logits[key + r][v] = sums[r][v] * p_.scale;
      }
    }
    if (p_.softcap || operands_.bias) adjust(tile, sequence, first, length, logits);

    UNROLL for (int v = 0; v < kVectors; ++v) {
      F32 top = tile.top[v], total = {};
      U32 bits = seen[v];
      for (int key = 0; key < length; ++key, bits >>= 1) {
        logits[key][v] = (bits & 1) != 0 ? logits[key][v] : -kNoLimit;
        top = max(logits[key][v], top);
      }
      const F32 shift = softmax_shift(top);
      for (int key = 0; key < length; ++key)
        total += logits[key][v] = softmax_weight(logits[key][v] - shift);
      fade[v] = softmax_weight(tile.top[v] - shift);
      tile.top[v] = top, tile.total[v] = multiply_add(tile.total[v], fade[v], total);
    }

    for (int64_t i = 0; i < p_.head_size; i += kStripRows) {
      Lanes sums[kStripRows], *results = tile.sums + i;
      UNROLL for (int r = 0; r < kStripRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = results[r][v] * fade[v];
      }
      add_products(sums, values + i, 1, size_, logits, length);
      UNROLL for (int r = 0; r < kStripRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) results[r][v] = sums[r][v];
      }
    }
  }

  NOINLINE void adjust(const Tile& tile, int64_t sequence, int64_t first, int length,
                       Lanes* logits) const {
    Lanes biases[kBlockKeys];
    if (const void* bias = operands_.bias)
      gather(tile, element(bias, p_.bias_type, first), p_.bias_type, p_.mask_strides, sequence,
             length, biases);
    for (int key = 0; key < length; ++key) {
      for (int v = 0; v < kVectors; ++v) {
        if (p_.softcap) logits[key][v] = soft_capped(logits[key][v], p_.softcap);
        if (operands_.bias) logits[key][v] += biases[key][v];
      }
    }
  }

  NOINLINE void write_tile(const Tile& tile, int64_t sequence) const {
    const int64_t size = p_.head_size, width = p_.query_heads * size;
    const Strides strides = {p_.tokens * width, size, width};
    for (int v = 0; v * kLanes < tile.rows; ++v) {
      const F32 factor = tile.total[v] == 0 ? 0.0f : 1 / tile.total[v];  // a row may see nothing
      for (int64_t i = 0; i < size; i += kLanes) {
        F32 square[kLanes];
        UNROLL for (int j = 0; j < kLanes; ++j) square[j] = tile.sums[i + j][v] * factor;
        transpose(square);
        for (int lane = 0, row = v * kLanes; lane < kLanes && row < tile.rows; ++lane, ++row) {
          const int64_t first = at(strides, sequence, tile.heads[row], tile.tokens[row]);
          store_floats(element(operands_.out, p_.type, first + i), p_.type, square[lane], size - i);
        }
      }
    }
  }

  Team& team_;
  const PromptPlan& p_;
  const PromptOperands& operands_;
  const int64_t group_, size_;  // the head's, in whole vectors
  const int threads_;
  const Arrays<float> blocks_, tiles_;  // for each thread
};

Status prompt_attention(Team& team, const PromptPlan* plan, const void* queries, const void* keys,
                        const void* values, const uint8_t* mask, const void* bias,
                        const void* sinks, void* out) {
  return PromptAttention(team, *plan, {queries, keys, values, mask, bias, sinks, out}).run();
}

}  // namespace
