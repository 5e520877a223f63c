// Weight codes widened to floats in registers, and multiplied in that form.
//
// A vector of codes holds four elements of K for each of its columns. The cheap way to widen it is
// in 16-bit lanes, even bytes and odd ones, which leaves pairs: elements 0 and 2 of each column
// side by side, then 1 and 3. x is packed in the same pairs, so the weights are never put in order.
#pragma once

#include "floats.h"

namespace {

// Pairs of float32. A vector of columns takes two registers, whose lanes are added at the end.
template <Type W>
class Float32Pairs {
 public:
  using Element = float;
  static constexpr bool kIsPlain = W < kInt8;  // 16-bit weights, which come in the plain layout
  static constexpr int kRegisters = 2;
  static constexpr int kTileRows = 6;
  static constexpr int kStripVectors = kVectorBytes == 64 ? 2 : 1;
  static constexpr int kSlabSteps = 32;
  // Moved under float16's sign, an e4m3 code reads as its value over 2^8, subnormals too.
  static constexpr float kFactor = W == kE4m3 ? 256.0f : 1.0f;

  explicit Float32Pairs(const LinearPlan&) {}

  static INLINE Element narrow(float x) { return x; }
  static INLINE F32 broadcast(const Element* pair) { return (F32)splat<U64>(load<uint64_t>(pair)); }
  static INLINE F32 accumulate(F32 sums, F32 w, F32 x) { return multiply_add(w, x, sums); }
  static INLINE F32 columns(const F32* sums) { return add_pairs(sums[0], sums[1]); }

  // e4m3's NaN would read as a number. It is 0xFF in `seen`, for `nan_where_seen`.
  INLINE void widen(U8 codes, F32 (&pairs)[2][kRegisters], U8& seen) const {
    if (W == kE4m3) seen = max(seen, codes | 0x80);
    widen_high_bytes((U16)codes << 8, pairs[0]);
    widen_high_bytes((U16)codes, pairs[1]);
  }

  static INLINE void widen_halves(U32 halves, F32& even, F32& odd) {
    even = W == kBfloat16 ? (F32)(halves << 16) : from_float16(low_words(halves));
    odd = W == kBfloat16 ? (F32)(halves & 0xFFFF0000) : from_float16(low_words(halves >> 16));
  }

  static INLINE F32 nan_where_seen(U8 seen, F32 sums) {
    return W == kE4m3 ? (F32)((I32)sums | ((I32)(seen == 0xFF) != 0)) : sums;
  }

 private:
  static INLINE void widen_high_bytes(U16 words, F32 (&to)[kRegisters]) {
    if constexpr (W == kInt8) {
      const U16 integers = (U16)((I16)words >> 8);
      to[0] = to_float(sign_extend(first_half(integers)));
      to[1] = to_float(sign_extend(second_half(integers)));
    } else {
      const U16 halves = W == kE4m3 ? (U16)((I16)words >> 1) & 0xBF80 : words & 0xFF00;
      to[0] = from_float16(first_half(halves));
      to[1] = from_float16(second_half(halves));
    }
  }
};

#if RIFFLE8_BF16

// Pairs of bfloat16, which holds every code exactly. One instruction multiplies and adds a pair.
template <Type W>
class Bfloat16Pairs {
 public:
  using Element = uint16_t;
  static constexpr bool kIsPlain = false;
  static constexpr int kRegisters = 1;
  static constexpr int kTileRows = 12;
  static constexpr int kStripVectors = 2;
  static constexpr int kSlabSteps = 64;
  static constexpr float kFactor = 1.0f;

  explicit Bfloat16Pairs(const LinearPlan& plan) {
    for (int i = 0; i < 4; ++i) tables_[i] = load<__m512i>(plan.w_bfloat16 + i * kVectorBytes);
  }

  static INLINE Element narrow(float x) { return load<uint32_t>(&x) >> 16; }
  static INLINE F32 broadcast(const Element* pair) { return (F32)splat<U32>(load<uint32_t>(pair)); }
  static INLINE F32 accumulate(F32 sums, F32 w, F32 x) {
    return _mm512_dpbf16_ps(sums, (__m512bh)w, (__m512bh)x);
  }
  static INLINE F32 columns(const F32* sums) { return sums[0]; }
  static INLINE F32 nan_where_seen(U8, F32 sums) { return sums; }  // the tables hold NaN

  INLINE void widen(U8 codes, F32 (&pairs)[2][kRegisters], U8&) const {
    // The look-up ignores an index's top bit, which is FP8's sign.
    const __m512i index = W == kInt8 ? _mm512_abs_epi8((__m512i)codes) : (__m512i)codes;
    const U8 low = (U8)_mm512_permutex2var_epi8(tables_[0], index, tables_[1]);
    U8 high = (U8)_mm512_permutex2var_epi8(tables_[2], index, tables_[3]) | (codes & 0x80);
    if (W == kInt8) high = codes == 0x80 ? 0xC3 : high;  // -128 is beyond the table
    pairs[0][0] = (F32)(((U16)high << 8) | ((U16)low & 0x00FF));
    pairs[1][0] = (F32)(((U16)high & 0xFF00) | ((U16)low >> 8));
  }

 private:
  __m512i tables_[4];
};

#endif

}  // namespace
