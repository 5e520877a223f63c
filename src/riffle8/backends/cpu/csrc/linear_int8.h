// INT8 times INT8, summed exactly. linear_int8_arm.h takes its place where Arm has dot products.
//
// x86 multiplies unsigned bytes by signed ones. Without VNNI it also adds each two neighbouring
// products in 16 bits, and saturates there. Two ways around both give the same sums:
//
// Offset. The weight is made unsigned by adding 128 as it is loaded, and each sum starts from -128
// times the sum of x's codes, which takes that out again. A pair then saturates if its two codes of
// x add up to more than 128 in magnitude. Packing takes the second code out of each such pair and
// lists it as a spill, to be multiplied on its own. That is three instructions a vector. A few
// steps in a hundred have a spill, which costs about as much as the step.
//
// Flips. x is made unsigned by taking its magnitude, and where it was negative the weight's bits
// are flipped: |x| * ~w is x * w - |x|, so each sum starts from the sum of those magnitudes.
// Nothing can saturate, at four instructions a vector whatever the codes.
#pragma once

#include "linear.h"

namespace {

// sums + the dot product of each lane's four unsigned bytes of a and four signed bytes of b.
INLINE U32 add_dot(U32 sums, U32 a, U32 b) {
#if RIFFLE8_VECTOR_BYTES == 64 && RIFFLE8_VNNI
  return (U32)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif RIFFLE8_VECTOR_BYTES == 64
  return sums +
         (U32)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
#elif RIFFLE8_VECTOR_BYTES == 32 && RIFFLE8_VNNI
  return (U32)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif RIFFLE8_VECTOR_BYTES == 32
  return sums +
         (U32)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
#else
  const U32 pairs =
      (U32)(((U16)a & 0xFF) * (U16)((I16)((U16)b << 8) >> 8) + ((U16)a >> 8) * (U16)((I16)b >> 8));
  return sums + (U32)(((I32)(pairs << 16) >> 16) + ((I32)pairs >> 16));
#endif
}

INLINE U32 load_unsigned(const uint8_t* codes) { return load<U32>(codes) ^ 0x80808080; }

template <bool Flips>
class IntegerProduct : public Product {
  static constexpr bool kSpills = !Flips && !RIFFLE8_VNNI;
  static constexpr int kWords = Flips ? 2 : 1;  // for four codes of x: magnitudes, then flips
  // A tile's sums leave just enough registers for the operands.
  static constexpr bool kIsWide = Flips && kVectorBytes == 32;  // which spreads x's extra loads
  static constexpr int kTileRows = kVectorBytes == 64   ? 12
                                   : kVectorBytes == 16 ? 4
                                   : kIsWide            ? 3
                                                        : 5;
  static constexpr int64_t kBlockBytes = 256 << 10;  // of x, which stays in L2 beside a panel

  struct Spill {
    uint32_t codes, row;
    uint32_t offset;  // of its step, in bytes from the segment's start
  };

  struct Lookahead {
    int64_t offset, stride;  // bytes from the panel's start, and for each step
  };

 public:
  IntegerProduct(Team& team, const LinearPlan& plan, const Operands& operands)
      : Product(team, plan, operands, kTileRows),
        x_(tiles_, steps_ * tile_rows_ * kWords + kLanes),
        first_sums_(tiles_, segments_ * tile_rows_ + kLanes),
        spills_(tiles_, kSpills ? steps_ * tile_rows_ + segments_ : 0) {}

  bool allocated() const { return Product::allocated() && x_ && first_sums_ && spills_; }

  int64_t most_block_tiles() const {
    return max<int64_t>(kBlockBytes / (steps_ * kStep * kWords), 48) / tile_rows_;
  }

  NOINLINE void pack(int64_t tile, int thread) const {
    const int rows = rows_in(tile);
    for (int row = 0; row < rows; ++row) {
      const uint8_t* codes = read_codes(tile, row, thread, 1.0f);
      if constexpr (Flips) {
        pack_flips(codes, x_[tile] + 2 * row, first_sums_[tile] + row, rows);
      } else {
        uint32_t* to = x_[tile] + row;
#pragma GCC unroll 4
        for (int64_t step = 0, steps = steps_; step < steps; ++step)
          to[step * rows] = load<uint32_t>(codes + step * kStep);
      }
    }
    if constexpr (!Flips) sum_and_spill(tile, rows);
  }

  void multiply(const Panel& panel, int64_t first_tile, int64_t end_tile) const {
    // Only the first tile reads the panel from memory. So that memory is never idle, each of
    // several tiles fetches its share of the next panel.
    const int64_t tiles = end_tile - first_tile;
    Lookahead ahead = {tiles == 1 ? kPrefetchBytes : steps_ * kStepBytes,
                       ceil_div(kStepBytes, tiles)};
    for (int64_t tile = first_tile; tile < end_tile;
         ++tile, ahead.offset += ahead.stride * steps_) {
      alignas(kCacheLine) float totals[kTileRows * kPanel];
      with_count<kTileRows>(rows_in(tile), Tile{*this, panel, tile, ahead, totals});
      write_rows(panel, tile * tile_rows_, rows_in(tile), totals);
    }
  }

 private:
  // Of one of a tile's `rows`.
  INLINE void pack_flips(const uint8_t* codes, uint32_t* to, uint32_t* first_sums, int rows) const {
    for (int64_t segment = 0; segment < segments_; ++segment) {
      const int64_t steps = steps_in(segment);
      U32 sums = {};
      for (int64_t i = 0; i < steps; i += kLanes) {
        const U8 some = load_first<U8>(codes + i * kStep, (steps - i) * kStep);
        const U8 flips = (U8)(some > 127);
        sums = add_dot(sums, splat<U32>(0x01010101u), (U32)(some & flips));
        const U32 magnitudes = (U32)((some ^ flips) - flips);
        for (int lane = 0; lane < min<int64_t>(kLanes, steps - i); ++lane, to += 2 * rows)
          to[0] = magnitudes[lane], to[1] = ((U32)flips)[lane];
      }
      uint32_t sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum -= sums[lane];
      first_sums[segment * rows] = sum;
      codes += steps * kStep;
    }
  }

  // A step of a packed tile fits a vector, with a row in each lane.
  INLINE void sum_and_spill(int64_t tile, int rows) const {
    uint32_t* x = x_[tile];
    Spill* spills = spills_[tile];
    const U32 own_lanes = (U32)(lane_numbers() < rows);
    store(x + steps_ * rows, U32{});
    for (int64_t segment = 0; segment < segments_; ++segment) {
      U32 sums = {};
      for (uint32_t step = 0, steps = steps_in(segment); step < steps; ++step, x += rows) {
        const U32 words = load<U32>(x) & own_lanes;
        sums = add_dot(sums, splat<U32>(0x01010101u), words);
        if constexpr (!kSpills) continue;
        const U16 pairs = (U16)words;
        const I16 sum = ((I16)(pairs << 8) >> 8) + ((I16)pairs >> 8);
        const U32 spilled = (U32)((U16)(sum + 128) > 256 ? pairs & 0xFF00 : 0);
        for (uint32_t left = nonzero_lanes(spilled); left; left &= left - 1) {
          const uint32_t row = __builtin_ctz(left);
          *spills++ = {spilled[row], row, step * kStepBytes};
          x[row] ^= spilled[row];
        }
      }
      store(first_sums_[tile] + segment * rows, sums * -128u);
      if constexpr (kSpills) *spills++ = {};  // ends the segment's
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
      constexpr int V = R == 1 || kIsWide ? kPanelVectors : 2;
      for (int column = 0; column < panel.columns; column += V * kLanes)
        product.template multiply_strip<R, V>(panel, tile, column, ahead, totals + column);
    }
  };

  template <int R, int V>
  static INLINE void add_step(U32 (&sums)[R][V], const uint32_t* x, const uint8_t* w) {
    UNROLL for (int r = 0; r < R; ++r) {
      if constexpr (Flips) {
        // The compiler would keep the weights in registers that the sums need.
        if (kIsWide) __asm__ volatile("" : "+r"(w));
        const U32 magnitudes = splat<U32>(x[2 * r]), flips = splat<U32>(x[2 * r + 1]);
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] =
            add_dot(sums[r][v], magnitudes, load<U32>(w + v * kVectorBytes) ^ flips);
      } else {
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] =
            add_dot(sums[r][v], load_unsigned(w + v * kVectorBytes), splat<U32>(x[r]));
      }
    }
  }

  // R rows of x times V vectors of a panel's columns, through all of K.
  template <int R, int V>
  NOINLINE void multiply_strip(const Panel& panel, int64_t tile, int column, Lookahead ahead,
                               float* totals) const {
    const uint32_t* x = x_[tile];
    const uint8_t* w = panel.codes + column * kStep;
    const Spill* spill = spills_[tile];
    const uint32_t* first_sums = first_sums_[tile];
    const float* x_scales = x_scales_[tile];
    uintptr_t wanted = reinterpret_cast<uintptr_t>(w) + ahead.offset;
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) store(totals + r * kPanel + v * kLanes, F32{});
    }

    for (int64_t segment = 0; segment < segments_; ++segment, first_sums += R, x_scales += R) {
      U32 sums[R][V];
      if (operands_.x_zero_point) {
        U32 terms[R][V];
        zero_point_terms(panel, tile, column, V, terms[0]);
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] = first_sums[r] - terms[r][v];
        }
      } else {
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] = splat<U32>(first_sums[r]);
        }
      }
      const uint8_t *const first_w = w, *const end_w = w + steps_in(segment) * kStepBytes;
#pragma GCC unroll 2
      do {
        UNROLL for (int i = 0; i < V * kVectorBytes; i += kCacheLine) prefetch((void*)wanted, i);
        add_step(sums, x, w);
        x += R * kWords, w += kStepBytes, wanted += ahead.stride;
      } while (w != end_w);

      U32 whole[R][V];  // in memory, where a spill can pick its row
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) whole[r][v] = sums[r][v];
      }
      if constexpr (kSpills) {
        for (; spill->codes; ++spill) {
          U32* own = whole[spill->row];
          const U32 codes = splat<U32>(spill->codes);
          const uint8_t* weights = first_w + spill->offset;
          UNROLL for (int v = 0; v < V; ++v) own[v] =
              add_dot(own[v], load_unsigned(weights + v * kVectorBytes), codes);
        }
        ++spill;
      }

      const float* w_scales = segment_scales(panel, segment);
      UNROLL for (int r = 0; r < R; ++r) {
        const F32 x_scale = splat<F32>(x_scales[r]);
        UNROLL for (int v = 0; v < V; ++v) {
          float* total = totals + r * kPanel + v * kLanes;
          F32 sum = to_float((I32)whole[r][v]);
          if (w_scales) sum *= load<F32>(w_scales + column + v * kLanes);
          store(total, multiply_add(sum, x_scale, load<F32>(total)));
        }
      }
    }
  }

  // For each tile:
  const Arrays<uint32_t> x_;           // [step][row][word]
  const Arrays<uint32_t> first_sums_;  // [segment][row]
  const Arrays<Spill> spills_;         // in the order of their steps
};

Status linear_int8(Team& team, const LinearPlan* plan, const void* x, const float* x_scale,
                   const int32_t* x_zero_point, const uint8_t* w, const float* w_scale,
                   const int32_t* w_sums, const void* bias, void* out) {
  const Operands operands = {x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out};
#if !RIFFLE8_VNNI
  // For one row the offset is a fourth instruction too. A narrow tile's segment is over too soon to
  // be worth a loop over its spills.
  if (plan->m == 1 || (plan->segment < plan->k && kVectorBytes < 64))
    return Product::run(IntegerProduct<true>(team, *plan, operands));
#endif
  return Product::run(IntegerProduct<false>(team, *plan, operands));
}

}  // namespace
