// INT8 times INT8, summed exactly.
//
// x86 multiplies unsigned bytes by signed ones. The weight is made unsigned by adding 128 as it is
// loaded, and each sum starts from -128 times the sum of x's codes, which takes that out again.
//
// Without VNNI, two neighbouring products are first added in 16 bits, and saturate there if the two
// codes of x add up to more than 128 in magnitude. Few pairs do. Packing takes the second code out
// of each such pair and lists it as a spill, which is multiplied on its own afterwards. So the
// sums are exact for any codes, at three instructions a vector where widening would need four.
#pragma once

#include "linear.h"

namespace {

// sums + the dot product of each lane's four unsigned bytes of w and four signed bytes of x.
INLINE U32 add_dot(U32 sums, U32 w, U32 x) {
#if RIFFLE8_VECTOR_BYTES == 64 && RIFFLE8_VNNI
  return (U32)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#elif RIFFLE8_VECTOR_BYTES == 64
  return sums +
         (U32)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)w, (__m512i)x), _mm512_set1_epi16(1));
#elif RIFFLE8_VECTOR_BYTES == 32 && RIFFLE8_VNNI
  return (U32)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
#elif RIFFLE8_VECTOR_BYTES == 32
  return sums +
         (U32)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)w, (__m256i)x), _mm256_set1_epi16(1));
#else
  const U32 pairs =
      (U32)(((U16)w & 0xFF) * (U16)((I16)((U16)x << 8) >> 8) + ((U16)w >> 8) * (U16)((I16)x >> 8));
  return sums + (U32)(((I32)(pairs << 16) >> 16) + ((I32)pairs >> 16));
#endif
}

INLINE U32 load_unsigned(const uint8_t* codes) { return load<U32>(codes) ^ 0x80808080; }

class IntegerProduct : public Product {
  static constexpr bool kSpills = !RIFFLE8_VNNI;
  // Two vectors wide, this many rows of sums leave just enough registers for the operands.
  static constexpr int kTileRows = kVectorBytes == 64 ? 12 : kVectorBytes == 32 ? 5 : 4;
  static constexpr int64_t kBlockBytes = 512 << 10;  // of x, which stays in L2 beside a panel

  struct Spill {
    uint32_t codes;
    uint16_t step;  // within its segment
    uint16_t row;   // within its tile
  };

  struct Lookahead {
    int64_t offset, stride;  // bytes from the panel's start, and for each step
  };

 public:
  IntegerProduct(const LinearPlan& plan, const Operands& operands, int threads)
      : Product(plan, operands, kTileRows, threads),
        x_(tiles_, steps_ * tile_rows_),
        first_sums_(tiles_, segments_ * tile_rows_),
        spills_(tiles_, kSpills ? steps_ * tile_rows_ : 0),
        spill_ends_(tiles_, segments_) {}

  bool allocated() const {
    return Product::allocated() && x_ && first_sums_ && spills_ && spill_ends_;
  }

  int64_t most_block_tiles() const {
    return max<int64_t>(kBlockBytes / (steps_ * kStep), 48) / tile_rows_;
  }

  NOINLINE void pack(int64_t tile, int thread) const {
    const int rows = rows_in(tile);
    uint32_t* x = x_[tile];
    for (int row = 0; row < rows; ++row) {
      const uint8_t* codes = read_codes(tile, row, thread, 1.0f);
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const int64_t first = segment * plan_.segment, end = min(first + plan_.segment, plan_.k);
        first_sums_[tile][segment * rows + row] = -128 * sum_codes(codes + first, end - first);
      }
      uint32_t* to = x + row;
      for (const uint8_t* end = codes + steps_ * kStep; codes != end; codes += kStep, to += rows)
        *to = load<uint32_t>(codes);
    }
    if (kSpills) list_spills(tile, rows);
  }

  void multiply(const Panel& panel, int64_t first_tile, int64_t end_tile, int) const {
    // Only the first tile reads the panel from memory. So that memory is never idle, each of
    // several tiles fetches its share of the next panel.
    const int64_t tiles = end_tile - first_tile;
    Lookahead ahead = {tiles == 1 ? kPrefetchBytes : steps_ * kStepBytes,
                       ceil_div(kStepBytes, tiles)};
    for (int64_t tile = first_tile; tile < end_tile;
         ++tile, ahead.offset += ahead.stride * steps_) {
      alignas(kCacheLine) float totals[kTileRows * kPanel];
      with_rows<kTileRows>(rows_in(tile), Tile{*this, panel, tile, ahead, totals});
      write_rows(panel, tile * tile_rows_, rows_in(tile), totals);
    }
  }

 private:
  static INLINE int32_t sum_codes(const uint8_t* codes, int64_t count) {
    U32 sums = {};
    int64_t i = 0;
    for (; i + kVectorBytes <= count; i += kVectorBytes)
      sums = add_dot(sums, splat<U32>(0x01010101u), load<U32>(codes + i));
    int32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += int32_t(sums[lane]);
    for (; i < count; ++i) sum += int8_t(codes[i]);
    return sum;
  }

  INLINE void list_spills(int64_t tile, int rows) const {
    Spill* spills = spills_[tile];
    int64_t count = 0;
    for (int64_t segment = 0; segment < segments_; ++segment) {
      const int64_t first = segment * segment_steps_;
      const uint32_t quads = min(segment_steps_, steps_ - first) * rows;
      uint32_t* x = x_[tile] + first * rows;
      const uint64_t reciprocal = ceil_div(int64_t{1} << 32, rows);  // exact below 2^28 quads
      for (uint32_t i = 0; i < quads; i += kLanes) {
        const int lanes = min<uint32_t>(kLanes, quads - i);
        const U16 pairs = (U16)load_floats(x + i, kFloat32, lanes);
        const I16 sum = ((I16)(pairs << 8) >> 8) + ((I16)pairs >> 8);
        const U32 spilled = (U32)((U16)(sum + 128) > 256 ? pairs & 0xFF00 : 0);
        for (uint32_t left = nonzero_lanes(spilled); left; left &= left - 1) {
          const uint32_t lane = __builtin_ctz(left), step = (i + lane) * reciprocal >> 32;
          spills[count++] = {spilled[lane], uint16_t(step), uint16_t(i + lane - step * rows)};
          x[i + lane] ^= spilled[lane];
        }
      }
      spill_ends_[tile][segment] = count;
    }
  }

  struct Tile {
    const IntegerProduct& product;
    const Panel& panel;
    int64_t tile;
    Lookahead ahead;
    float* totals;

    template <int R>
    INLINE void run() const {
      constexpr int V = R == 1 ? kPanelVectors : 2;
      for (int column = 0; column < panel.columns; column += V * kLanes)
        product.multiply_strip<R, V>(panel, tile, column, ahead, totals + column);
    }
  };

  // R rows of x times V vectors of a panel's columns, through all of K.
  template <int R, int V>
  NOINLINE void multiply_strip(const Panel& panel, int64_t tile, int column, Lookahead ahead,
                               float* totals) const {
    const uint32_t* x = x_[tile];
    const uint8_t* w = panel.codes + column * kStep;
    const int32_t* first_sums = first_sums_[tile];
    const float* x_scales = x_scales_[tile];
    const Spill *const spills = spills_[tile], *spill = spills;
    const int64_t* spill_ends = spill_ends_[tile];
    uintptr_t wanted = reinterpret_cast<uintptr_t>(w) + ahead.offset;
    for (int i = 0; i < R * V; ++i) store(totals + i / V * kPanel + i % V * kLanes, F32{});

    for (int64_t segment = 0; segment < segments_; ++segment, first_sums += R, x_scales += R) {
      const uint8_t* const first_w = w;
      const int64_t steps = min(segment_steps_, steps_ - segment * segment_steps_);
      U32 sums[R][V];
      if (operands_.x_zero_point) {
        U32 terms[R][V];
        zero_point_terms(panel, tile, column, V, terms[0]);
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] = uint32_t(first_sums[r]) - terms[r][v];
        }
      } else {
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] = splat<U32>(uint32_t(first_sums[r]));
        }
      }
      const uint8_t* const end_w = w + steps * kStepBytes;
      do {
        U32 weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          if (v * kVectorBytes % kCacheLine == 0) prefetch_weights(wanted + v * kVectorBytes);
          weights[v] = load_unsigned(w + v * kVectorBytes);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] =
              add_dot(sums[r][v], weights[v], splat<U32>(x[r]));
        }
        x += R, w += kStepBytes, wanted += ahead.stride;
      } while (w != end_w);

      // Spills choose their row at run time, which registers cannot do.
      U32 exact[R][V];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) exact[r][v] = sums[r][v];
      }
      if constexpr (kSpills) {
        for (const Spill* end = spills + spill_ends[segment]; spill != end; ++spill) {
          const uint8_t* weights = first_w + spill->step * kStepBytes;
          const U32 codes = splat<U32>(spill->codes);
          U32* row = exact[spill->row];
          UNROLL for (int v = 0; v < V; ++v) row[v] =
              add_dot(row[v], load_unsigned(weights + v * kVectorBytes), codes);
        }
      }

      const float* w_scales = segment_scales(panel, segment);
      UNROLL for (int r = 0; r < R; ++r) {
        const F32 x_scale = splat<F32>(x_scales[r]);
        UNROLL for (int v = 0; v < V; ++v) {
          float* total = totals + r * kPanel + v * kLanes;
          F32 sum = to_float((I32)exact[r][v]);
          if (w_scales) sum *= load<F32>(w_scales + column + v * kLanes);
          store(total, multiply_add(sum, x_scale, load<F32>(total)));
        }
      }
    }
  }

  // With a zero point, K is a single segment.
  NOINLINE void zero_point_terms(const Panel& panel, int64_t tile, int column, int vectors,
                                 U32* terms) const {
    uint32_t w_sums[kPanel] = {};
    memcpy(w_sums, operands_.w_sums + panel.first_column, panel.columns * sizeof(int32_t));
    for (int r = 0; r < rows_in(tile); ++r) {
      const uint32_t zero = operands_.x_zero_point[(tile * tile_rows_ + r) / plan_.x_blocks.rows];
      for (int v = 0; v < vectors; ++v) *terms++ = load<U32>(w_sums + column + v * kLanes) * zero;
    }
  }

  // For each tile:
  const Arrays<uint32_t> x_;          // [step][row], four codes each
  const Arrays<int32_t> first_sums_;  // [segment][row]
  const Arrays<Spill> spills_;        // in the order of their segments
  const Arrays<int64_t> spill_ends_;  // [segment]
};

Status linear_int8(const LinearPlan* plan, const void* x, const float* x_scale,
                   const int32_t* x_zero_point, const uint8_t* w, const float* w_scale,
                   const int32_t* w_sums, const void* bias, void* out, int32_t threads) {
  const Operands operands = {x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out};
  return Product::run(IntegerProduct(*plan, operands, threads));
}

}  // namespace
