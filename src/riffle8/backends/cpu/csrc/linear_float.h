// FP8 times FP8, and floats times any weight, summed in float32.
//
// K is taken in slabs. For a few rows, the weights go from memory to the multiplier through
// registers. For more, a slab of the panel is widened once into the first cache, for every tile.
#pragma once

#include "linear.h"
#include "widening.h"

namespace {

template <class Pairs>
class FloatProduct : public Product {
  using Element = typename Pairs::Element;
  static constexpr int kRegisters = Pairs::kRegisters;
  static constexpr int kStreamedRows = 4;
  static constexpr int kBlockRows = 192;  // enough to make widening a few percent of the work

  // Up to kSlabSteps steps of a panel, within one segment.
  struct Slab {
    const uint8_t* codes;
    int64_t first_step, steps, segment;
    const float* w_scales;
    F32 pairs[Pairs::kSlabSteps][kPanelVectors][2][kRegisters];
    U8 seen[kPanelVectors];
  };

 public:
  FloatProduct(Team& team, const LinearPlan& plan, const Operands& operands)
      : Product(team, plan, operands, Pairs::kTileRows), x_(tiles_, steps_ * kStep * tile_rows_) {}

  bool allocated() const { return Product::allocated() && x_; }

  int64_t most_block_tiles() const { return kBlockRows / tile_rows_; }

  NOINLINE void pack(int64_t tile, int thread) const {
    const int rows = rows_in(tile);
    for (int row = 0; row < rows; ++row) {
      Element* x = x_[tile] + 2 * row;
      if (const float* table = plan_.x_values) {
        const uint8_t* codes = read_codes(tile, row, thread, Pairs::kFactor);
        pack_row(x, rows, [=](int64_t i) { return table[codes[i]]; });
        continue;
      }
      float* values = row_floats_[thread];
      const int64_t number = tile * tile_rows_ + row;
      widen_row(element(operands_.x, plan_.x_type, number * plan_.k), plan_.x_type, plan_.k,
                values);
      const float amax = largest(values, plan_.k, [](F32 v) { return magnitude_bits(v); });
      const float factor = !Pairs::kIsPlain && shrinks(number, amax) ? 1 / kGrowth : 1.0f;
      pack_row(x, rows, [=](int64_t i) { return values[i] * factor; });
      for (int64_t segment = 0; segment < segments_; ++segment)
        x_scales_[tile][segment * rows + row] = Pairs::kFactor;
    }
  }

  NOINLINE void multiply(const Panel& panel, int64_t first_tile, int64_t end_tile) const {
    const int64_t first_row = first_tile * tile_rows_;
    const int64_t rows = min(end_tile * tile_rows_, plan_.m) - first_row;
    alignas(kCacheLine) float totals[kBlockRows * kPanel];
    memset(totals, 0, rows * kPanel * sizeof(float));
    Slab slab;
    for (slab.segment = 0; slab.segment < segments_; ++slab.segment) {
      const int64_t first = slab.segment * segment_steps_,
                    end = min(first + segment_steps_, steps_);
      slab.w_scales = segment_scales(panel, slab.segment);
      for (slab.first_step = first; slab.first_step < end; slab.first_step += slab.steps) {
        slab.steps = min<int64_t>(Pairs::kSlabSteps, end - slab.first_step);
        if constexpr (Pairs::kIsPlain) {
          transpose_slab(panel, slab);
        } else {
          slab.codes = panel.codes + slab.first_step * kStepBytes;
          if (plan_.m <= kStreamedRows) {
            with_count<kStreamedRows>(rows, Tile<true>{*this, slab, 0, totals});
            continue;
          }
          widen_slab(slab);
        }
        for (int64_t tile = first_tile; tile < end_tile; ++tile) {
          float* tile_totals = totals + (tile - first_tile) * tile_rows_ * kPanel;
          with_count<Pairs::kTileRows>(rows_in(tile), Tile<false>{*this, slab, tile, tile_totals});
        }
      }
    }
    write_rows(panel, first_row, rows, totals);
  }

 private:
  template <class Value>
  INLINE void pack_row(Element* x, int64_t rows, Value value) const {
    for (int64_t i = 0, end = steps_ * kStep; i < end; i += kStep, x += kStep * rows) {
      const Element even[] = {Pairs::narrow(value(i)), Pairs::narrow(value(i + 2))};
      const Element odd[] = {Pairs::narrow(value(i + 1)), Pairs::narrow(value(i + 3))};
      memcpy(x, even, sizeof even);
      memcpy(x + 2 * rows, odd, sizeof odd);
    }
  }

  NOINLINE void widen_slab(Slab& slab) const {
    const Pairs pairs(plan_);
    const uint8_t* codes = slab.codes;
    U8 seen[kPanelVectors] = {};
    for (int64_t step = 0, steps = slab.steps; step < steps; ++step) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v, codes += kVectorBytes) {
        if (v * kVectorBytes % kCacheLine == 0) prefetch(codes, Pairs::kSlabSteps * kStepBytes);
        pairs.widen(load<U8>(codes), slab.pairs[step][v], seen[v]);
      }
    }
    UNROLL for (int v = 0; v < kPanelVectors; ++v) slab.seen[v] = seen[v];
  }

  // From the plain layout, where a vector holds kSteps steps of one column.
  NOINLINE void transpose_slab(const Panel& panel, Slab& slab) const {
    constexpr int kSteps = kLanes / 2;
    const Type type = plan_.w_type;
    const int64_t k = plan_.k, next_panel = kPanel * k * size_of(type);
    for (int first = 0; first < kPanel; first += kSteps) {
      slab.seen[first / kLanes] = U8{};
      for (int64_t step = 0; step < slab.steps; step += kSteps) {
        const int64_t start = (slab.first_step + step) * kStep;
        F32 square[kSteps];
        UNROLL for (int i = 0; i < kSteps; ++i) {
          const int64_t column = panel.first_column + min<int64_t>(first + i, panel.columns - 1);
          const char* from = element(operands_.w, type, column * k + start);
          prefetch<2>(from, next_panel);
          square[i] = load_first<F32>(from, (k - start) * size_of(type));
        }
        transpose(square);
        UNROLL for (int i = 0; i < kSteps; ++i) {
          auto& pairs = slab.pairs[step + i][first / kLanes];
          const int half = first / kSteps % 2;
          Pairs::widen_halves((U32)square[i], pairs[0][half], pairs[1][half]);
        }
      }
    }
  }

  template <bool Streams>
  struct Tile {
    const FloatProduct& product;
    const Slab& slab;
    int64_t tile;
    float* totals;

    template <int R>
    INLINE void run() const {
      // One row takes the whole panel in one pass, where the registers allow.
      constexpr int V = R == 1 ? (kVectorBytes > 16 ? kPanelVectors : 2) : Pairs::kStripVectors;
      for (int first = 0; first < kPanelVectors; first += V)
        product.template multiply_strip<R, V, Streams>(slab, tile, first, totals);
    }
  };

  // R rows of x times V vectors of a slab's columns.
  template <int R, int V, bool Streams>
  NOINLINE void multiply_strip(const Slab& slab, int64_t tile, int first, float* totals) const {
    const Pairs pairs(plan_);
    const Element* x = x_[tile] + slab.first_step * kStep * R;
    const int64_t to_next_tile = tile + 1 < tiles_ ? x_[1] - x_[0] : 0;
    F32 sums[R][V][kRegisters];
    U8 seen[V];
    UNROLL for (int v = 0; v < V; ++v) {
      seen[v] = Streams ? U8{} : slab.seen[first + v];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int i = 0; i < kRegisters; ++i) sums[r][v][i] = F32{};
      }
    }

    int64_t step = 0;
    do {
      F32 widened[V][2][kRegisters];
      if constexpr (Streams) {
        UNROLL for (int v = 0; v < V; ++v) {
          const uint8_t* codes = slab.codes + step * kStepBytes + (first + v) * kVectorBytes;
          if (v * kVectorBytes % kCacheLine == 0) prefetch(codes, kPrefetchBytes);
          pairs.widen(load<U8>(codes), widened[v], seen[v]);
        }
      }
      UNROLL for (int pair = 0; pair < 2; ++pair, x += 2 * R) {
        if (!Streams) __builtin_prefetch(x + to_next_tile);
        UNROLL for (int r = 0; r < R; ++r) {
          const F32 inputs = Pairs::broadcast(x + 2 * r);
          UNROLL for (int v = 0; v < V; ++v) {
            UNROLL for (int i = 0; i < kRegisters; ++i) {
              const F32 weights =
                  Streams ? widened[v][pair][i] : slab.pairs[step][first + v][pair][i];
              sums[r][v][i] = Pairs::accumulate(sums[r][v][i], weights, inputs);
            }
          }
        }
      }
    } while (++step < slab.steps);

    const float* x_scales = x_scales_[tile] + slab.segment * R;
    UNROLL for (int v = 0; v < V; ++v) {
      const int column = (first + v) * kLanes;
      const F32 w_scale = Pairs::nan_where_seen(
          seen[v], slab.w_scales ? load<F32>(slab.w_scales + column) : splat<F32>(1.0f));
      UNROLL for (int r = 0; r < R; ++r) {
        float* total = totals + r * kPanel + column;
        const F32 sum = Pairs::columns(sums[r][v]) * w_scale;
        store(total, multiply_add(sum, splat<F32>(x_scales[r]), load<F32>(total)));
      }
    }
  }

  const Arrays<Element> x_;  // for each tile, [step][pair][row][2]
};

template <template <Type> class Pairs>
Status multiply_floats(Team& team, const LinearPlan& plan, const Operands& operands) {
  switch (plan.w_type) {
    case kInt8:
      return Product::run(FloatProduct<Pairs<kInt8>>(team, plan, operands));
    case kE4m3:
      return Product::run(FloatProduct<Pairs<kE4m3>>(team, plan, operands));
    default:
      return Product::run(FloatProduct<Pairs<kE5m2>>(team, plan, operands));
  }
}

Status linear_float(Team& team, const LinearPlan* plan, const void* x, const float* x_scale,
                    const int32_t* x_zero_point, const uint8_t* w, const float* w_scale,
                    const int32_t* w_sums, const void* bias, void* out) {
  const Operands operands = {x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out};
#if RIFFLE8_BF16
  if (plan->x_values || plan->x_type == kBfloat16)
    return multiply_floats<Bfloat16Pairs>(team, *plan, operands);
#endif
  return multiply_floats<Float32Pairs>(team, *plan, operands);
}

}  // namespace
