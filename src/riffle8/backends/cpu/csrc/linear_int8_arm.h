// INT8 times INT8 with Arm's dot products. They multiply signed bytes, and cannot saturate.
//
// K is taken two steps at a time. A vector of x holds those 8 bytes for each of two rows. SDOT
// picks one row and step from it. i8mm's SMMLA takes it whole, as a 2 x 8 matrix, against the same
// of two columns, which zipping the weight's two steps gives.
#pragma once

#include "linear.h"

namespace {

class IntegerProduct : public Product {
  static constexpr int kTileRows = 6;
  static constexpr int kDoubleStep = 2 * kStep;
  static constexpr int64_t kBlockBytes = 256 << 10;  // of x, which stays in L2 beside a panel
#ifdef __ARM_FEATURE_MATMUL_INT8
  static constexpr bool kHasMatrices = true;
#else
  static constexpr bool kHasMatrices = false;
#endif

 public:
  IntegerProduct(Team& team, const LinearPlan& plan, const Operands& operands)
      : Product(team, plan, operands, kTileRows),
        x_(tiles_, segments_ * round_up(segment_steps_, 2) * kStep * round_up(tile_rows_, 2)) {}

  bool allocated() const { return Product::allocated() && x_; }

  int64_t most_block_tiles() const {
    return max<int64_t>(kBlockBytes / (steps_ * kStep), 48) / tile_rows_;
  }

  NOINLINE void pack(int64_t tile, int thread) const {
    const int rows = rows_in(tile), stride = round_up(rows, 2) * kDoubleStep;
    memset(x_[tile], 0, x_.stride());  // for a row or a step without a partner
    for (int row = 0; row < rows; ++row) {
      const uint8_t* codes = read_codes(tile, row, thread, 1.0f);
      int8_t* x = x_[tile] + row * kDoubleStep;
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const int64_t bytes = steps_in(segment) * kStep;
        for (int64_t i = 0; i < bytes; i += kDoubleStep, x += stride)
          store(x, load_first<uint64_t>(codes + i, bytes - i));
        codes += bytes;
      }
    }
  }

  void multiply(const Panel& panel, int64_t first_tile, int64_t end_tile) const {
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      alignas(kCacheLine) float totals[kTileRows * kPanel] = {};
      with_count<kTileRows>(rows_in(tile), Tile{*this, panel, tile, totals});
      write_rows(panel, tile * tile_rows_, rows_in(tile), totals);
    }
  }

 private:
  struct Tile {
    const IntegerProduct& product;
    const Panel& panel;
    int64_t tile;
    float* totals;

    template <int R>
    INLINE void run() const {
      constexpr int V = R <= 2 ? kPanelVectors : 4;  // which is a cache line of each step
      for (int column = 0; column < panel.columns; column += V * kLanes)
        product.multiply_strip<R, V>(panel, tile, column, totals + column);
    }
  };

  // With matrices, sums[r][v] and sums[r + 1][v] each hold two columns of both rows.
  template <int R, int V, int Even>
  static INLINE void add_steps(I32 (&sums)[Even][V], const int8_t* x, const uint8_t* first_step,
                               const uint8_t* second_step) {
    UNROLL for (int v = 0; v < V; ++v) {
      const int8x16_t first = load<int8x16_t>(first_step + v * kVectorBytes),
                      second = load<int8x16_t>(second_step + v * kVectorBytes);
      UNROLL for (int r = 0; r < R; r += 2) {
        const int8x16_t rows = load<int8x16_t>(x + r * kDoubleStep);
        I32 &upper = sums[r][v], &lower = sums[r + 1][v];
#ifdef __ARM_FEATURE_MATMUL_INT8
        if constexpr (R > 1) {
          upper = vmmlaq_s32(upper, rows, (int8x16_t)vzip1q_s32((I32)first, (I32)second));
          lower = vmmlaq_s32(lower, rows, (int8x16_t)vzip2q_s32((I32)first, (I32)second));
          continue;
        }
#endif
        upper = vdotq_laneq_s32(vdotq_laneq_s32(upper, first, rows, 0), second, rows, 1);
        if (r + 1 < R)
          lower = vdotq_laneq_s32(vdotq_laneq_s32(lower, first, rows, 2), second, rows, 3);
      }
    }
  }

  template <int R, int V, int Even>
  static INLINE U32 sums_of_row(const I32 (&sums)[Even][V], int r, int v) {
    if constexpr (!kHasMatrices || R == 1) return (U32)sums[r][v];
    const U64 left = (U64)sums[r & ~1][v], right = (U64)sums[r | 1][v];
    return (U32)(r % 2 ? vzip2q_u64(left, right) : vzip1q_u64(left, right));
  }

  // R rows of x times V vectors of a panel's columns, through all of K.
  template <int R, int V>
  NOINLINE void multiply_strip(const Panel& panel, int64_t tile, int column, float* totals) const {
    constexpr int kEven = round_up(R, 2);
    const int8_t* x = x_[tile];
    const uint8_t* w = panel.codes + column * kStep;
    U32 terms[R][V];
    if (operands_.x_zero_point) zero_point_terms(panel, tile, column, V, terms[0]);

    for (int64_t segment = 0; segment < segments_; ++segment) {
      I32 sums[kEven][V];
      UNROLL for (int r = 0; r < kEven; ++r) {
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = I32{};
      }
      for (int64_t left = steps_in(segment); left > 0; left -= 2, x += kEven * kDoubleStep) {
        const uint8_t* second = left > 1 ? w + kStepBytes : w;  // a missing step's x is zero
        UNROLL for (int i = 0; i < V * kVectorBytes; i += kCacheLine) {
          prefetch(w, kPrefetchBytes + i);
          prefetch(second, kPrefetchBytes + i);
        }
        add_steps<R>(sums, x, w, second);
        w = second + kStepBytes;
      }

      const float* w_scales = segment_scales(panel, segment);
      UNROLL for (int r = 0; r < R; ++r) {
        const F32 x_scale = splat<F32>(x_scales_[tile][segment * R + r]);
        UNROLL for (int v = 0; v < V; ++v) {
          float* total = totals + r * kPanel + v * kLanes;
          const U32 exact = sums_of_row<R>(sums, r, v);
          F32 sum = to_float((I32)(operands_.x_zero_point ? exact - terms[r][v] : exact));
          if (w_scales) sum *= load<F32>(w_scales + column + v * kLanes);
          store(total, multiply_add(sum, x_scale, load<F32>(total)));
        }
      }
    }
  }

  const Arrays<int8_t> x_;  // for each tile, [segment][two steps][row][8]
};

Status linear_int8(Team& team, const LinearPlan* plan, const void* x, const float* x_scale,
                   const int32_t* x_zero_point, const uint8_t* w, const float* w_scale,
                   const int32_t* w_sums, const void* bias, void* out) {
  const Operands operands = {x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out};
  return Product::run(IntegerProduct(team, *plan, operands));
}

}  // namespace
