// Vectors of the widest kind that this compilation may use, and what the operators cannot say.
//
// Every source is compiled once for each instruction set. All of it has internal linkage and none
// uses the standard library's templates, or the linker could give one set's code to another.
#pragma once

#include <stdint.h>
#include <string.h>

#if RIFFLE8_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")  // so that an array of accumulators lives in registers
#endif

namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "lanes are read as narrower lanes");

constexpr int kVectorBytes = RIFFLE8_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr int kCacheLine = 64;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t U64 __attribute__((vector_size(kVectorBytes)));
typedef int16_t I16 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes)));
typedef uint8_t U8 __attribute__((vector_size(kVectorBytes)));
// One narrow element for each 32-bit lane.
typedef uint16_t Words __attribute__((vector_size(kLanes * 2)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}
constexpr int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t round_up(int64_t size, int64_t step) { return ceil_div(size, step) * step; }

template <class T>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

// As much of a T as `bytes` covers, and zeros after that.
template <class T>
INLINE T load_first(const void* from, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t(sizeof(T)), 1)) return load<T>(from);
  T value = {};
  memcpy(&value, from, bytes);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Subtracting zero, unlike adding it, changes no float and so costs nothing.
template <class Vector, class Scalar>
INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

INLINE I32 lane_numbers() {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(numbers);
}

INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

#if RIFFLE8_VECTOR_BYTES == 64

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE U32 zero_extend(Words words) { return (U32)_mm512_cvtepu16_epi32((__m256i)words); }
INLINE I32 sign_extend(Words words) { return (I32)_mm512_cvtepi16_epi32((__m256i)words); }
INLINE I32 sign_extend(Bytes bytes) { return (I32)_mm512_cvtepi8_epi32((__m128i)bytes); }
INLINE Words low_words(U32 lanes) { return (Words)_mm512_cvtepi32_epi16((__m512i)lanes); }
INLINE Bytes low_bytes(U32 lanes) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)lanes); }
INLINE Words first_half(U16 words) { return (Words)_mm512_castsi512_si256((__m512i)words); }
INLINE Words second_half(U16 words) { return (Words)_mm512_extracti64x4_epi64((__m512i)words, 1); }
INLINE F32 from_float16(Words halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE Words to_float16(F32 values) { return (Words)_mm512_cvtps_ph(values, 0); }
INLINE int32_t largest_lane(I32 lanes) { return _mm512_reduce_max_epi32((__m512i)lanes); }
INLINE uint32_t nonzero_lanes(U32 v) { return _mm512_test_epi32_mask((__m512i)v, (__m512i)v); }

// Every other run of Width lanes, from run First on: a's, then b's.
template <int Width, int First>
INLINE F32 unzip(F32 a, F32 b) {
  const I32 lanes = lane_numbers();
  return _mm512_permutex2var_ps(a, (__m512i)(lanes + (lanes & -Width) + First * Width), b);
}

// The sums of neighbouring lanes: a's, then b's.
INLINE F32 add_pairs(F32 a, F32 b) { return unzip<1, 0>(a, b) + unzip<1, 1>(a, b); }

#elif RIFFLE8_VECTOR_BYTES == 32

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE U32 zero_extend(Words words) { return (U32)_mm256_cvtepu16_epi32((__m128i)words); }
INLINE I32 sign_extend(Words words) { return (I32)_mm256_cvtepi16_epi32((__m128i)words); }
INLINE I32 sign_extend(Bytes bytes) { return (I32)_mm256_cvtepi8_epi32(_mm_loadu_si64(&bytes)); }
INLINE Words first_half(U16 words) { return (Words)_mm256_castsi256_si128((__m256i)words); }
INLINE Words second_half(U16 words) { return (Words)_mm256_extracti128_si256((__m256i)words, 1); }
INLINE F32 from_float16(Words halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Words to_float16(F32 values) { return (Words)_mm256_cvtps_ph(values, 0); }
INLINE uint32_t nonzero_lanes(U32 v) { return _mm256_movemask_ps((__m256)(v != 0)); }

INLINE Words low_words(U32 lanes) {
  const U16 words = (U16)(lanes & 0xFFFF);
  return (Words)_mm_packus_epi32((__m128i)first_half(words), (__m128i)second_half(words));
}

INLINE Bytes low_bytes(U32 lanes) {
  const __m128i words = (__m128i)low_words(lanes & 0xFF), bytes = _mm_packus_epi16(words, words);
  return load<Bytes>(&bytes);
}

INLINE int32_t largest_lane(I32 lanes) {
  __m128i most = _mm_max_epi32((__m128i)first_half((U16)lanes), (__m128i)second_half((U16)lanes));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

template <int Width, int First>
INLINE F32 unzip(F32 a, F32 b) {
  constexpr int kPicks = Width == 1 ? (First ? 0xDD : 0x88) : (First ? 0xEE : 0x44);
  return (F32)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, kPicks), 0xD8);
}

INLINE F32 add_pairs(F32 a, F32 b) {
  return (F32)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8);
}

#else

template <int Width, int First>
INLINE F32 unzip(F32 a, F32 b) {
  constexpr int i = First * Width, j = Width == 1 ? i + 2 : i + 1;
  return F32{a[i], a[j], b[i], b[j]};
}

INLINE uint32_t nonzero_lanes(U32 v) {
  const I32 bits = (v != 0) & I32{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

#ifdef __aarch64__

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE U32 zero_extend(Words words) { return vmovl_u16(words); }
INLINE I32 sign_extend(Words words) { return vmovl_s16((int16x4_t)words); }
INLINE Words low_words(U32 lanes) { return vmovn_u32(lanes); }
INLINE Words first_half(U16 words) { return vget_low_u16(words); }
INLINE Words second_half(U16 words) { return vget_high_u16(words); }
INLINE F32 from_float16(Words halves) { return vcvt_f32_f16((float16x4_t)halves); }
INLINE Words to_float16(F32 values) { return (Words)vcvt_f16_f32(values); }
INLINE int32_t largest_lane(I32 lanes) { return vmaxvq_s32(lanes); }
INLINE F32 add_pairs(F32 a, F32 b) { return vpaddq_f32(a, b); }

INLINE I32 sign_extend(Bytes bytes) {
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(&bytes)))));
}

INLINE Bytes low_bytes(U32 lanes) {
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(low_words(lanes), low_words(lanes)));
  return load<Bytes>(&bytes);
}

#else

typedef int16_t SignedWords __attribute__((vector_size(kLanes * 2)));

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
INLINE U32 zero_extend(Words words) { return __builtin_convertvector(words, U32); }
INLINE I32 sign_extend(Words words) { return __builtin_convertvector((SignedWords)words, I32); }
INLINE I32 sign_extend(Bytes bytes) { return (__builtin_convertvector(bytes, I32) ^ 128) - 128; }
INLINE Words low_words(U32 lanes) { return __builtin_convertvector(lanes, Words); }
INLINE Bytes low_bytes(U32 lanes) { return __builtin_convertvector(lanes, Bytes); }
INLINE Words first_half(U16 words) { return Words{words[0], words[1], words[2], words[3]}; }
INLINE Words second_half(U16 words) { return Words{words[4], words[5], words[6], words[7]}; }
INLINE int32_t largest_lane(I32 v) { return max(max(v[0], v[1]), max(v[2], v[3])); }
INLINE F32 add_pairs(F32 a, F32 b) { return unzip<1, 0>(a, b) + unzip<1, 1>(a, b); }

INLINE F32 from_float16(Words halves) {
  const U32 bits = zero_extend(halves);
  const I32 magnitude = (I32)(bits & 0x7FFF), normal = (magnitude << 13) + (112 << 23);
  const I32 finite = magnitude < 0x400 ? (I32)(to_float(magnitude) * 0x1p-24f) : normal;
  return (F32)((U32)(magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (bits >> 15 << 31));
}

INLINE Words to_float16(F32 values) {
  const I32 magnitude = (I32)values & 0x7FFFFFFF, capped = min(magnitude, splat<I32>(0x47800000));
  const I32 subnormal = (I32)((F32)capped + 0.5f) - 0x3F000000;  // 0.5's last bit is worth 2^-24
  const I32 normal = (capped - (112 << 23) + 0xFFF + (capped >> 13 & 1)) >> 13;
  const I32 number = capped < (113 << 23) ? subnormal : normal;
  return low_words((U32)(magnitude > 0x7F800000 ? 0x7E00 : number) | ((U32)values >> 31 << 15));
}

#endif
#endif

INLINE float sum_lanes(F32 lanes) {
  UNROLL for (int count = kLanes; count > 1; count /= 2) lanes = add_pairs(lanes, lanes);
  return lanes[0];
}

// Of a square whose elements are each kLanes / Size lanes wide.
template <int Size>
INLINE void transpose(F32 (&rows)[Size]) {
  UNROLL for (int round = 1; round < Size; round *= 2) {
    F32 next[Size];
    UNROLL for (int i = 0; i < Size / 2; ++i) {
      next[i] = unzip<kLanes / Size, 0>(rows[2 * i], rows[2 * i + 1]);
      next[i + Size / 2] = unzip<kLanes / Size, 1>(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < Size; ++i) rows[i] = next[i];
  }
}

// Calls `function.run<N>()` with N = count, for a count from 1 to Most.
template <int Most, class Function>
INLINE void with_count(int count, const Function& function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, function);
  }
  function.template run<Most>();
}

// The address is made as a number, since it may lie beyond the array.
template <int Locality = 3>
INLINE void prefetch(const void* from, int64_t bytes_on) {
  __builtin_prefetch((const void*)(reinterpret_cast<uintptr_t>(from) + bytes_on), 0, Locality);
}

}  // namespace
