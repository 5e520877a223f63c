// What the integer and the float product share: operands, scales, the epilogue and the schedule.
//
// The weight is a series of panels of 32 rows, each one contiguous stream of steps. A step holds 4
// bytes of K for each of the 32, so a 32-bit lane belongs to one output column throughout and
// nothing is ever summed across a vector. x is packed into tiles of a few rows, in the same order.
#pragma once

#include "quantize.h"

namespace {

constexpr int kPanel = 32;  // layouts.CPU
constexpr int kStep = 4;
constexpr int kStepBytes = kPanel * kStep;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kPrefetchBytes = 2048;  // the hardware's own prefetcher stops at each page's end
constexpr int64_t kProductsWorthWaking = 1 << 16;
// Sums come before the weight's scale, so those of a huge row could overflow where its results do
// not. Such a row is multiplied shrunk, and its results grow again.
constexpr float kHugeInput = 0x1p64f, kGrowth = 0x1p64f;

struct Operands {
  const void* x;                // [m, k]
  const float* x_scale;         // null if x is not codes
  const int32_t* x_zero_point;  // like x_scale, or null
  const uint8_t* w;
  const float* w_scale;   // null if w is not codes
  const int32_t* w_sums;  // [n], with a zero point
  const void* bias;       // [n], or null
  void* out;              // [m, n]
};

// A panel's part of the weight and of everything that has a value for each output column.
struct Panel {
  const uint8_t* codes;
  int64_t first_column, columns;
  const float* block_scales;  // [blocks along K][kPanel] if they vary along K, else null
  alignas(kCacheLine) float scales[kPanel];  // those that do not; else ones
  alignas(kCacheLine) float bias[kPanel];
};

class Product {
 public:
  bool allocated() const {
    return x_scales_ && row_floats_ && row_codes_ && row_scales_ && w_scales_ && is_shrunk_;
  }

  // Packs each tile of x, then multiplies each block of tiles with each panel.
  template <class Kernel>
  static Status run(const Kernel& kernel) {
    if (!kernel.allocated()) return kOutOfMemory;
    const int64_t tiles = kernel.tiles_, panels = ceil_div(kernel.plan_.n, kPanel);
    const int64_t blocks = ceil_div(tiles, kernel.most_block_tiles());
    const int64_t block_tiles = ceil_div(tiles, blocks);
    Team& team = kernel.team_;
    team.share(kernel.threads_, tiles,
               [&](int64_t tile, int thread) { kernel.pack(tile, thread); });
    team.share(kernel.threads_, blocks * panels, [&](int64_t index, int thread) {
      const int64_t first = index / panels * block_tiles;
      Panel panel;
      kernel.open_panel(index % panels, thread, panel);
      kernel.multiply(panel, first, min(first + block_tiles, tiles));
    });
    return kDone;
  }

 protected:
  Product(Team& team, const LinearPlan& plan, const Operands& operands, int most_tile_rows)
      : team_(team),
        plan_(plan),
        operands_(operands),
        threads_(team.threads_for(plan.m * plan.n * plan.k, kProductsWorthWaking)),
        steps_(ceil_div(plan.k, kStep)),
        segment_steps_(plan.segment / kStep),
        segments_(ceil_div(steps_, segment_steps_)),
        tiles_(ceil_div(plan.m, most_tile_rows)),
        tile_rows_(ceil_div(plan.m, tiles_)),
        x_scales_(tiles_, segments_ * tile_rows_),
        row_floats_(threads_, padded_row(plan.k)),
        row_codes_(threads_, steps_ * kStep),
        row_scales_(threads_, plan.x_blocks.per_row),
        w_scales_(threads_, plan.w_blocks.per_row * kPanel),
        is_shrunk_(1, plan.m) {}

  int rows_in(int64_t tile) const { return min<int64_t>(tile_rows_, plan_.m - tile * tile_rows_); }

  int64_t steps_in(int64_t segment) const {
    return min(segment_steps_, steps_ - segment * segment_steps_);
  }

  // The codes of one row of a tile, padded with zeros to whole steps, in the thread's own buffer.
  // Its scale in each segment, times `factor`, goes to x_scales_.
  uint8_t* read_codes(int64_t tile, int row_in_tile, int thread, float factor) const {
    const int64_t row = tile * tile_rows_ + row_in_tile;
    const Blocks& blocks = plan_.x_blocks;
    const void* x = element(operands_.x, plan_.x_type, row * plan_.k);
    uint8_t* codes = row_codes_[thread];
    const float* scales = row_scales_[thread];
    store<uint32_t>(codes + (steps_ - 1) * kStep, 0);
    if (plan_.quantizer) {
      widen_row(x, plan_.x_type, plan_.k, row_floats_[thread]);
      quantize_row(*plan_.quantizer, row_floats_[thread], codes, row_scales_[thread], nullptr,
                   kNoLimit);
    } else {
      memcpy(codes, x, plan_.k);
      scales = operands_.x_scale + row / blocks.rows * blocks.per_row;
    }
    float* packed = x_scales_[tile] + row_in_tile;
    float highest = 0.0f;
    for (int64_t block = 0; block < blocks.per_row; ++block) highest = max(highest, scales[block]);
    if (shrinks(row, highest)) factor /= kGrowth;
    const int rows = rows_in(tile);
    for (int64_t segment = 0, end = blocks.columns; segment < segments_; ++segment) {
      if (segment * plan_.segment >= end) ++scales, end += blocks.columns;
      packed[segment * rows] = *scales * factor;
    }
    return codes;
  }

  // Every row must be asked about once, with its largest element or scale.
  bool shrinks(int64_t row, float highest) const {
    if (highest > kHugeInput) __atomic_store_n(&has_shrunk_, true, __ATOMIC_RELAXED);
    return is_shrunk_[0][row] = highest > kHugeInput;
  }

  // The scales of a panel's columns in one segment, or null if they wait for the epilogue.
  const float* segment_scales(const Panel& panel, int64_t segment) const {
    if (!panel.block_scales) return nullptr;
    return panel.block_scales + segment * plan_.segment / plan_.w_blocks.columns * kPanel;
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

  NOINLINE void write_rows(const Panel& panel, int64_t first_row, int64_t rows,
                           const float* totals) const {
    // The usual cases are spelled out, so that they are compiled without a branch for each vector.
    if (plan_.out_type == kBfloat16 && panel.columns == kPanel) {
      write_rows_as(kBfloat16, kPanel, panel, first_row, rows, totals);
    } else if (plan_.out_type == kFloat32 && panel.columns == kPanel) {
      write_rows_as(kFloat32, kPanel, panel, first_row, rows, totals);
    } else {
      write_rows_as(plan_.out_type, panel.columns, panel, first_row, rows, totals);
    }
    if (has_shrunk_) rewrite_shrunk_rows(panel, first_row, rows, totals);
  }

  Team& team_;
  const LinearPlan& plan_;
  const Operands& operands_;
  const int threads_;
  const int64_t steps_, segment_steps_, segments_, tiles_;
  const int tile_rows_;  // evened out: 16 rows are two tiles of 8, not one of 12 and one of 4
  const Arrays<float> x_scales_;  // for each tile, [segment][row]
  const Arrays<float> row_floats_;

 private:
  INLINE void write_rows_as(Type type, int64_t columns, const Panel& panel, int64_t first_row,
                            int64_t rows, const float* totals) const {
    const int64_t stride = plan_.n * size_of(type);
    char* out = element(operands_.out, type, first_row * plan_.n + panel.first_column);
    for (int64_t row = 0; row < rows; ++row, totals += kPanel, out += stride) {
      // Rows are too far apart for the hardware to see this coming.
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(out) + rows * stride),
                         1);
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        if (i >= columns) break;
        const F32 y = multiply_add(load<F32>(totals + i), load<F32>(panel.scales + i),
                                   load<F32>(panel.bias + i));
        store_floats(element(out, type, i), type, y, columns - i);
      }
    }
  }

  NOINLINE void rewrite_shrunk_rows(Panel panel, int64_t first_row, int64_t rows,
                                    const float* totals) const {
    for (float& scale : panel.scales) scale *= kGrowth;
    for (int64_t row = first_row; row < first_row + rows; ++row, totals += kPanel) {
      if (is_shrunk_[0][row]) write_rows_as(plan_.out_type, panel.columns, panel, row, 1, totals);
    }
  }

  void open_panel(int64_t index, int thread, Panel& panel) const {
    const int64_t first = index * kPanel, columns = min<int64_t>(kPanel, plan_.n - first);
    const Blocks& blocks = plan_.w_blocks;
    panel.codes = operands_.w + index * steps_ * kStepBytes;
    panel.first_column = first;
    panel.columns = columns;
    panel.block_scales = blocks.per_row > 1 ? w_scales_[thread] : nullptr;
    for (int i = 0; i < kPanel; ++i) panel.scales[i] = 1.0f, panel.bias[i] = 0.0f;
    if (operands_.bias)
      widen_row(element(operands_.bias, plan_.bias_type, first), plan_.bias_type, columns,
                panel.bias);
    if (!operands_.w_scale) return;
    if (blocks.rows == 1 && blocks.per_row == 1)
      return widen_row(operands_.w_scale + first, kFloat32, columns, panel.scales);

    float* scales = blocks.per_row > 1 ? w_scales_[thread] : panel.scales;
    const float* source = operands_.w_scale + first / blocks.rows * blocks.per_row;
    for (int64_t i = 0, next = blocks.rows - first % blocks.rows; i < kPanel; ++i) {
      if (i == next && i < columns) source += blocks.per_row, next += blocks.rows;
      for (int64_t block = 0; block < blocks.per_row; ++block)
        scales[block * kPanel + i] = source[block];
    }
  }

  const Arrays<uint8_t> row_codes_;
  const Arrays<float> row_scales_, w_scales_;
  const Arrays<bool> is_shrunk_;
  mutable bool has_shrunk_ = false;
};

}  // namespace
