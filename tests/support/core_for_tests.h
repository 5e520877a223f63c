// Put before the native core's sources by tests/core_builds.py.
//
// It replaces the four instructions that set the VNNI and BF16 builds apart with plain loops,
// written from their definitions, so that processors without them can test the code around them.
// Where there is no AVX-512 at all, it makes the rest of that from AVX2.
#pragma once

#define UNROLL  // unrolled tiles take minutes to compile with sanitizers

#if RIFFLE8_VECTOR_BYTES == 64 && !defined(__AVX512F__)
#include <immintrin.h>
#include <string.h>

template <class Half, class Whole>
static Half half(Whole whole, int which) {
  Half halves[2];
  static_assert(sizeof halves == sizeof whole);
  memcpy(halves, &whole, sizeof whole);
  return halves[which];
}

// `each` of the first halves of the arguments, and then of the second ones.
template <class Result, class Half, class Function, class... Wholes>
static Result by_halves(Function each, Wholes... wholes) {
  const decltype(each(half<Half>(wholes, 0)...)) halves[] = {each(half<Half>(wholes, 0)...),
                                                             each(half<Half>(wholes, 1)...)};
  Result result;
  static_assert(sizeof halves == sizeof result);
  memcpy(&result, halves, sizeof result);
  return result;
}

static int emulated_reduce_max(__m512i v) {
  int most = ((__v16si)v)[0];
  for (int i = 1; i < 16; ++i) most = ((__v16si)v)[i] > most ? ((__v16si)v)[i] : most;
  return most;
}

static unsigned emulated_test_mask(__m512i a, __m512i b) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (((__v16si)(a & b))[i] != 0) << i;
  return mask;
}

static __m512 emulated_permutex2var_ps(__m512 first, __m512i index, __m512 second) {
  __m512 result = {};
  for (int i = 0; i < 16; ++i) {
    const int from = ((__v16si)index)[i];
    result[i] = (from & 16 ? second : first)[from & 15];
  }
  return result;
}

#define HALVES(Result, Half, name, ...) \
  by_halves<Result, Half>([](auto... x) { return _mm256_##name(x...); }, __VA_ARGS__)
#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#define _mm512_abs_epi8(a) HALVES(__m512i, __m256i, abs_epi8, a)
#define _mm512_castsi512_si256(a) half<__m256i>(a, 0)
#define _mm512_cvtepi16_epi32(a) HALVES(__m512i, __m128i, cvtepi16_epi32, a)
#define _mm512_cvtepi32_epi16(a) __builtin_convertvector((__v16si)(a), __v16hi)
#define _mm512_cvtepi32_epi8(a) __builtin_convertvector((__v16si)(a), __v16qi)
#define _mm512_cvtepu16_epi32(a) HALVES(__m512i, __m128i, cvtepu16_epi32, a)
#define _mm512_cvtph_ps(a) HALVES(__m512, __m128i, cvtph_ps, a)
#define _mm512_cvtps_ph(a, mode) \
  by_halves<__m256i, __m256>([](__m256 x) { return _mm256_cvtps_ph(x, mode); }, a)
#define _mm512_extracti64x4_epi64 half<__m256i>
#define _mm512_fmadd_ps(a, b, c) HALVES(__m512, __m256, fmadd_ps, a, b, c)
#define _mm512_madd_epi16(a, b) HALVES(__m512i, __m256i, madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) HALVES(__m512i, __m256i, maddubs_epi16, a, b)
#define _mm512_permutex2var_ps emulated_permutex2var_ps
#define _mm512_reduce_max_epi32 emulated_reduce_max
#define _mm512_set1_epi16(a) ((__m512i)(__v32hi{} + (a)))
#define _mm512_test_epi32_mask emulated_test_mask
#endif

#if RIFFLE8_VNNI
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

template <class Vector>
static Vector emulated_dpbusd(Vector sums, Vector a, Vector b) {
  uint32_t lanes[sizeof(Vector) / 4];
  uint8_t left[sizeof(Vector)];
  int8_t right[sizeof(Vector)];
  memcpy(lanes, &sums, sizeof sums), memcpy(left, &a, sizeof a), memcpy(right, &b, sizeof b);
  for (unsigned i = 0; i < sizeof(Vector); ++i) lanes[i / 4] += left[i] * right[i];
  memcpy(&sums, lanes, sizeof sums);
  return sums;
}

#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
#define _mm512_dpbusd_epi32 emulated_dpbusd
#endif

#if RIFFLE8_BF16
static __m512i emulated_permutex2var_epi8(__m512i first, __m512i index, __m512i second) {
  uint8_t table[128], bytes[64];
  memcpy(table, &first, 64), memcpy(table + 64, &second, 64), memcpy(bytes, &index, 64);
  for (uint8_t& byte : bytes) byte = table[byte & 127];
  memcpy(&index, bytes, 64);
  return index;
}

// The odd elements first, and subnormal ones as zero.
static __m512 emulated_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto widen = [](__m512bh pairs, int odd) {
    const __v16su bits = odd ? (__v16su)pairs & 0xFFFF0000 : (__v16su)pairs << 16;
    return (__m512)(bits & ((bits & 0x7F800000) != 0));
  };
  sums = _mm512_fmadd_ps(widen(a, 1), widen(b, 1), sums);
  return _mm512_fmadd_ps(widen(a, 0), widen(b, 0), sums);
}

#define _mm512_permutex2var_epi8 emulated_permutex2var_epi8
#define _mm512_dpbf16_ps emulated_dpbf16_ps
#endif
