// Vectors of the build's natural width: compiler extensions, and intrinsics where those are poor.
#pragma once

#include <string.h>

#include "../types.h"

#if defined(__AVX2__)
// GCC 12 warns about the deliberately undefined vectors inside its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(KVFOLD_NEON)
#include <arm_neon.h>
#endif

#define KVFOLD_INLINE inline __attribute__((always_inline))
#define KVFOLD_UNROLL _Pragma("GCC unroll 16")
#define KVFOLD_LOOP _Pragma("GCC unroll 1")

namespace kvfold::KVFOLD_BUILD {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// Whether `dot_quads` sums in 32 bits, and so needs no finishing.
constexpr bool kHasWideQuads = kLanes == 16;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t WordHalves __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef float Four __attribute__((vector_size(16)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504088896341f;

template <class T> KVFOLD_INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> KVFOLD_INLINE T greater(T a, T b) { return a > b ? a : b; }
template <class T> constexpr T round_up(T n, int step) { return (n + step - 1) / step * step; }

template <class T = Floats> KVFOLD_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T> KVFOLD_INLINE void store(void* to, T value) { memcpy(to, &value, sizeof value); }

// Or GCC loads it again for each use, and loads become the limit.
template <class Vector> KVFOLD_INLINE Vector in_register(Vector x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

KVFOLD_INLINE Floats splat(float x) { return x - Floats{}; }
KVFOLD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
KVFOLD_INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
KVFOLD_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

KVFOLD_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Adding this rounds a float below 2^22 to an integer, which is then in the low bits of the sum.
constexpr float kRounder = 12582912.0f;
KVFOLD_INLINE Floats nearest(Floats x) { return (x + kRounder) - kRounder; }

// `dot_pairs` adds, to each lane, the products of the two int16 that it has in `a` and in `b`.
// `dot_quads` does so for four codes below 16 and four int8. After up to 8 calls, `finish_quads` gives the sums.
// `maximum` and `minimum` give `b` if `a` is NaN.
#if defined(__AVX512F__)

KVFOLD_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVFOLD_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
KVFOLD_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
KVFOLD_INLINE Floats round_down(Floats x) { return _mm512_floor_ps(x); }
KVFOLD_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
KVFOLD_INLINE float max_lanes(Floats x) { return _mm512_reduce_max_ps(x); }
KVFOLD_INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
KVFOLD_INLINE Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
KVFOLD_INLINE Halves narrow(Words x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }
KVFOLD_INLINE Floats from_f16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
KVFOLD_INLINE Halves load_bytes(const void* from) {
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
KVFOLD_INLINE Ints dot_pairs(Ints sum, Words a, Words b) {
  // With the intrinsic, GCC 12 copies every accumulator on every iteration.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
KVFOLD_INLINE Ints dot_quads(Ints sum, Words codes, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(b));
  return sum;
}
KVFOLD_INLINE Ints finish_quads(Ints sum) { return sum; }

#elif defined(__AVX2__)

KVFOLD_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KVFOLD_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
KVFOLD_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
KVFOLD_INLINE Floats round_down(Floats x) { return _mm256_floor_ps(x); }
KVFOLD_INLINE float sum_lanes(Floats x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
KVFOLD_INLINE float max_lanes(Floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return greater<float>(half[0], half[1]);
}
KVFOLD_INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps((__m256)(a > b)); }
KVFOLD_INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
KVFOLD_INLINE Halves narrow(Words x) {
  const __m256i low = (__m256i)(x & 0xffffu);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
KVFOLD_INLINE Floats from_f16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
KVFOLD_INLINE Halves load_bytes(const void* from) {
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
}
KVFOLD_INLINE Ints dot_pairs(Ints sum, Words a, Words b) {
  // Or GCC takes all of a tile's products first, and spills them.
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}
KVFOLD_INLINE Ints dot_quads(Ints sum, Words codes, Words b) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16((__m256i)codes, (__m256i)b)));
  return sum;
}
KVFOLD_INLINE Ints finish_quads(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

#elif defined(KVFOLD_NEON)

KVFOLD_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KVFOLD_INLINE Floats maximum(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
KVFOLD_INLINE Floats minimum(Floats a, Floats b) { return vminnmq_f32(a, b); }
KVFOLD_INLINE Floats round_down(Floats x) { return vrndmq_f32(x); }
KVFOLD_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
KVFOLD_INLINE float max_lanes(Floats x) { return vmaxnmvq_f32(x); }
KVFOLD_INLINE bool any_above(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
KVFOLD_INLINE Words widen(Halves x) { return vmovl_u16(x); }
KVFOLD_INLINE Halves narrow(Words x) { return vmovn_u32(x); }
KVFOLD_INLINE Floats from_f16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
KVFOLD_INLINE Halves load_bytes(const void* from) {
  return (Halves)vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from)))));
}
KVFOLD_INLINE Ints dot_pairs(Ints sum, Words a, Words b) {
  // Each split is shared by a whole row or column of a tile, which leaves two multiply-adds.
  const int32x4_t x = (int32x4_t)a, y = (int32x4_t)b;
  return vmlal_s16(vmlal_s16(sum, vmovn_s32(x), vmovn_s32(y)), vshrn_n_s32(x, 16), vshrn_n_s32(y, 16));
}
KVFOLD_INLINE Ints dot_quads(Ints sum, Words codes, Words b) {
  const int16x8_t x = (int16x8_t)codes, y = (int16x8_t)b;
  return (Ints)vmlal_s8(vmlal_s8((int16x8_t)sum, vmovn_s16(x), vmovn_s16(y)), vshrn_n_s16(x, 8), vshrn_n_s16(y, 8));
}
KVFOLD_INLINE Ints finish_quads(Ints sum) { return vpaddlq_s16((int16x8_t)sum); }

#else

KVFOLD_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
KVFOLD_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
KVFOLD_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
KVFOLD_INLINE Floats round_down(Floats x) {
  const Floats rounded = nearest(x);
  return rounded > x ? rounded - 1.0f : rounded;
}
KVFOLD_INLINE float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
KVFOLD_INLINE float max_lanes(Floats x) {
  return greater(greater<float>(x[0], x[2]), greater<float>(x[1], x[3]));
}
KVFOLD_INLINE bool any_above(Floats a, Floats b) {
  const Ints above = a > b;
  return above[0] | above[1] | above[2] | above[3];
}
KVFOLD_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
KVFOLD_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
KVFOLD_INLINE Floats from_f16(Halves x) {
  const Words bits = widen(x), shifted = (bits & 0x7fffu) << 13;
  const Words finite = (Words)((Floats)shifted * 0x1p112f);
  const Words absolute = shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite;
  return (Floats)(absolute | (bits & 0x8000u) << 16);
}
KVFOLD_INLINE Halves load_bytes(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Halves);
}
KVFOLD_INLINE Ints dot_pairs(Ints sum, Words a, Words b) {
  return sum + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
KVFOLD_INLINE Ints dot_quads(Ints sum, Words codes, Words b) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(codes >> shift & 0xffu) * ((Ints)(b << (24 - shift)) >> 24);
  return sum;
}
KVFOLD_INLINE Ints finish_quads(Ints sum) { return sum; }

#endif

// The same for a sum that `is_zero`, as the compiler knows. That saves an addition where it is an instruction of its own.
template <bool kIsQuads> KVFOLD_INLINE Ints dot(Ints sum, Words codes, Words b, bool is_zero) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (is_zero) return (Ints)(kIsQuads ? _mm256_maddubs_epi16((__m256i)codes, (__m256i)b) : _mm256_madd_epi16((__m256i)codes, (__m256i)b));
#endif
  return kIsQuads ? dot_quads(is_zero ? Ints{} : sum, codes, b) : dot_pairs(is_zero ? Ints{} : sum, codes, b);
}

// Adds, to each lane, the products of the two bfloat16 that it has in `a` and in `b`. Intel's processors have this
// instruction too, but take no less time for it than for two multiplications in float32.
#if defined(__AVX512F__)
KVFOLD_INLINE bool has_fast_bf16() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
KVFOLD_INLINE Floats dot_bf16(Floats sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

// Fetches a line that comes from memory. It stops at the second-level cache, where a core can wait for more at once.
KVFOLD_INLINE void fetch_line(const void* line) { __builtin_prefetch(line, 0, 2); }

// `round_lanes` takes x below 2^22. `as_pairs` packs two vectors that fit int16, and `as_quads` four that fit int8.
#if defined(__AVX512F__)
KVFOLD_INLINE Ints round_lanes(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
KVFOLD_INLINE __m512i packed_pair(const Ints* x) { return _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]); }
KVFOLD_INLINE Words as_pairs(const Ints* x) {
  return (Words)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed_pair(x));
}
KVFOLD_INLINE Words as_quads(const Ints* x) {
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return (Words)_mm512_permutexvar_epi32(order, _mm512_packs_epi16(packed_pair(x), packed_pair(x + 2)));
}
#elif defined(__AVX2__)
KVFOLD_INLINE Ints round_lanes(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
KVFOLD_INLINE __m256i packed_pair(const Ints* x) { return _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]); }
KVFOLD_INLINE Words as_pairs(const Ints* x) { return (Words)_mm256_permute4x64_epi64(packed_pair(x), 0xd8); }
KVFOLD_INLINE Words as_quads(const Ints* x) {
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  return (Words)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(packed_pair(x), packed_pair(x + 2)), order);
}
#else
KVFOLD_INLINE Ints round_lanes(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }
KVFOLD_INLINE Words as_pairs(const Ints* x) {
  const Halves parts[2] = {narrow((Words)x[0]), narrow((Words)x[1])};
  return load<Words>(parts);
}
KVFOLD_INLINE Words as_quads(const Ints* x) {
  Bytes parts[4];
  KVFOLD_UNROLL for (int v = 0; v < 4; ++v) parts[v] = __builtin_convertvector(x[v], Bytes);
  return load<Words>(parts);
}
#endif

// Each of four vectors, reduced over its lanes. Together they take fewer steps than one by one.
template <class Join> KVFOLD_INLINE Four reduce_four(const Floats (&x)[4], Join join) {
#if defined(__AVX512F__)
  const auto zip = [&](Floats a, Floats b) { return join((Floats)_mm512_unpacklo_ps(a, b), (Floats)_mm512_unpackhi_ps(a, b)); };
  const Floats low = zip(x[0], x[1]), high = zip(x[2], x[3]);
  const Floats all = join((Floats)_mm512_shuffle_ps(low, high, 0x44), (Floats)_mm512_shuffle_ps(low, high, 0xee));
  const __m256 half = join(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps(all, 1));
  return join(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
#else
  Four parts[4];
  KVFOLD_UNROLL for (int i = 0; i < 4; ++i) {
    const auto part = [&](int at) { return Four{x[i][at], x[i][at + 1], x[i][at + 2], x[i][at + 3]}; };
    parts[i] = part(0);
    KVFOLD_UNROLL for (int at = 4; at < kLanes; at += 4) parts[i] = join(parts[i], part(at));
  }
  const auto pair = [&](Four a, Four b) { return join(Four{a[0], a[2], b[0], b[2]}, Four{a[1], a[3], b[1], b[3]}); };
  return pair(pair(parts[0], parts[1]), pair(parts[2], parts[3]));
#endif
}

// A bit for each lane of the result of a comparison.
KVFOLD_INLINE uint32_t lane_bits(Ints x) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)x);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)x);
#else
  return (x[0] & 1) | (x[1] & 2) | (x[2] & 4) | (x[3] & 8);
#endif
}

// Lane i gets lane i ^ span.
KVFOLD_INLINE Floats swap_lanes(Floats x, int span) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ span), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ span));
#else
  return Floats{x[span], x[1 ^ span], x[2 ^ span], x[3 ^ span]};
#endif
}

// Puts every sixteen bytes in the given order.
KVFOLD_INLINE Words shuffle_bytes(Words x, const uint8_t (&order)[16]) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8((__m512i)x, _mm512_broadcast_i32x4(load<__m128i>(order)));
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8((__m256i)x, _mm256_broadcastsi128_si256(load<__m128i>(order)));
#elif defined(KVFOLD_NEON)
  return (Words)vqtbl1q_u8((uint8x16_t)x, vld1q_u8(order));
#else
  uint8_t from[16], to[16];
  store(from, x);
  for (int i = 0; i < 16; ++i) to[i] = from[order[i]];
  return load<Words>(to);
#endif
}

// Each byte, which is below 16, becomes that entry of the table.
KVFOLD_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words x) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)x);
#else
  uint8_t order[16];
  store(order, x);
  return shuffle_bytes(load<Words>(table), order);
#endif
}

// Each lane, which is below 16, becomes that entry of the table.
KVFOLD_INLINE Floats look_up_floats(const float* table, Ints x) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)x, load(table));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (__m256i)x), _mm256_permutevar8x32_ps(load(table + 8), (__m256i)x), (__m256)(x << 28));
#else
  return Floats{table[x[0]], table[x[1]], table[x[2]], table[x[3]]};
#endif
}

// A signed byte for each lane.
KVFOLD_INLINE Ints widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#elif defined(KVFOLD_NEON)
  return vmovl_s16((int16x4_t)load_bytes(from));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// 2^x for x <= 0, within 3e-7, or if rough 2e-3. Below -100 it is 0, which keeps slow subnormals out of the sums.
template <bool kIsRough = false> KVFOLD_INLINE Floats exp2_lanes(Floats x) {
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Floats shifted = x + (kRounder + 127), fraction = x - (shifted - (kRounder + 127));
#endif
  Floats power;
  if constexpr (kIsRough) {
    power = fused(splat(0.23986304f), fraction, splat(0.70294355f));
  } else {
    power = fused(splat(1.3218677e-3f), fraction, splat(9.6717072e-3f));
    power = fused(power, fraction, splat(5.5508931e-2f));
    power = fused(power, fraction, splat(2.4022238e-1f));
    power = fused(power, fraction, splat(6.9314686e-1f));
  }
  power = fused(power, fraction, splat(1.0f));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), power, x - fraction);
#else
  return x < -100.0f ? Floats{} : power * (Floats)((Words)shifted << 23);
#endif
}

KVFOLD_INLINE float exp2_scalar(float x) { return exp2_lanes(splat(x))[0]; }

KVFOLD_INLINE Floats tanh_lanes(Floats x) {
  const Floats size = magnitude(x), square = x * x;
  const Floats decay = exp2_lanes(size * (-2 * kLog2e));
  const Floats far = (Floats)((Words)((1.0f - decay) / (1.0f + decay)) | ((Words)x & 0x80000000u));
  // Near zero the quotient cancels, so use the series.
  Floats series = fused(square, splat(62.0f / 2835), splat(-17.0f / 315));
  series = fused(series, square, splat(2.0f / 15));
  series = fused(series, square, splat(-1.0f / 3));
  return size < 0.3f ? fused(series * square, x, x) : far;
}

}  // namespace kvfold::KVFOLD_BUILD
