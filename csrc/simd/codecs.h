// One traits type for each codec, and conversions from and to the caller's dtypes.
#pragma once

#include "vectors.h"

namespace kvfold::KVFOLD_BUILD {

KVFOLD_INLINE Floats from_bf16(Halves x) { return (Floats)(widen(x) << 16); }

// Rounds to the nearest bfloat16 and leaves it in float32.
KVFOLD_INLINE Floats round_to_bf16(Floats x) {
  const Words bits = (Words)x;
  return x == x ? (Floats)((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u)
                : splat(__builtin_nanf(""));
}

// The code of the nearest small float, for x within that type's range.
template <int kBits, int kMantissa> KVFOLD_INLINE Words to_minifloat(Floats x) {
  constexpr int kBias = (1 << (kBits - kMantissa - 2)) - 1, kDropped = 23 - kMantissa;
  const Floats size = magnitude(x);
  const Words bits = (Words)size;
  const Words rounded = (bits + ((1u << (kDropped - 1)) - 1) + (bits >> kDropped & 1u)) >> kDropped;
  const Words normal = rounded - ((127u - kBias) << kMantissa);
  const Words subnormal = (Words)(size * float(1 << (kBias - 1 + kMantissa)) + kRounder) & 0xffffu;
  return (size < 1.0f / (1 << (kBias - 1)) ? subnormal : normal) | ((Words)x >> 31) << (kBits - 1);
}

// Float codecs keep one element in each lane. `decode` gives the value divided by `kGain`.
struct F32 {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = 4;
  static KVFOLD_INLINE Floats decode(const uint8_t* from) { return load(from); }
};

struct BF16 {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = 2;
  static KVFOLD_INLINE Floats decode(const uint8_t* from) { return from_bf16(load<Halves>(from)); }
};

struct F16 {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = 2;
  static constexpr float kLargest = 32768;
  static KVFOLD_INLINE Floats decode(const uint8_t* from) { return from_f16(load<Halves>(from)); }
  static KVFOLD_INLINE Words encode(Floats x) { return to_minifloat<16, 10>(x); }
};

struct E4M3 {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = 1;
  static constexpr float kLargest = 448, kGain = 256;
  static KVFOLD_INLINE Floats decode(const uint8_t* from) {
    return from_f16((load_bytes(from) << 7) & 0xbfff);
  }
  static KVFOLD_INLINE Words encode(Floats x) { return to_minifloat<8, 3>(x); }
};

struct E5M2 {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = 1;
  static constexpr float kLargest = 57344;
  static KVFOLD_INLINE Floats decode(const uint8_t* from) { return from_f16(load_bytes(from) << 8); }
  static KVFOLD_INLINE Words encode(Floats x) { return to_minifloat<8, 2>(x); }
};

// Integer codecs pack the elements that a dot product sums into each lane's 32-bit word, so that
// one shift and one mask leave elements 2n and 2n + 1 as a pair of int16. Narrow codes are multiplied as four bytes,
// by coefficients of 8 bits.
template <int kCodeBits, int kFirstEighths = 0, int kStepEighths = 0> struct Integer {
  static constexpr bool kInteger = true;
  static constexpr int kBytes = 4, kBits = kCodeBits, kPerWord = 32 / kBits;
  static constexpr uint32_t kMask = (1u << kBits) - 1;
  static constexpr float kZero = kMask / 2.0f;
  static constexpr bool kIsNarrow = kBits < 8;
  // As `Codec.reaches` in formats/layout.py: where a token's largest element may fall, in steps.
  static constexpr float kFirstReach = kFirstEighths / 8.0f, kReachStep = kStepEighths / 8.0f;

  static constexpr int shift_of(int element) {
    return 16 * (element & 1) + kBits * (element % kPerWord / 2);
  }
  static KVFOLD_INLINE Words pair(Words words, int n) {
    const WordHalves shifted = (WordHalves)words >> (kBits * n);
    return (Words)(n == kPerWord / 2 - 1 ? shifted : shifted & uint16_t(kMask));
  }
  static KVFOLD_INLINE Words quad(Words words, int n) { return (Words)((WordHalves)words >> (kBits * n)) & kMask * 0x01010101u; }
  // Stores four vectors of coefficients as a product reads them. A quad has a word's two halves interleaved.
  static KVFOLD_INLINE void store_coefficients(uint8_t* to, const Ints* x) {
    if constexpr (kIsNarrow) {
      uint8_t order[16];
      KVFOLD_UNROLL for (int i = 0; i < 16; ++i) order[i] = i / kPerWord * kPerWord + i % kPerWord / 2 + i % 2 * kPerWord / 2;
      store(to, shuffle_bytes(as_quads(x), order));
    } else {
      store(to, as_pairs(x)), store(to + 4 * kLanes, as_pairs(x + 2));
    }
  }
  static KVFOLD_INLINE Floats level(Words words, int element) {
    return to_floats((Ints)(words >> shift_of(element) & kMask)) - kZero;
  }
};
using Int8 = Integer<8>;
using Int4 = Integer<4, 60, 4>;
using Int2 = Integer<2, 14, 3>;

KVFOLD_INLINE bool is_integer(Codec codec) { return codec >= Codec::int8; }
KVFOLD_INLINE bool is_narrow(Codec codec) { return codec > Codec::int8; }

template <class Visitor> KVFOLD_INLINE void with_codec(Codec codec, Visitor&& visit) {
  switch (codec) {
    case Codec::f32: return visit(F32{});
    case Codec::bf16: return visit(BF16{});
    case Codec::f16:
    case Codec::scaled_f16: return visit(F16{});
    case Codec::e4m3: return visit(E4M3{});
    case Codec::e5m2: return visit(E5M2{});
    case Codec::int8: return visit(Int8{});
    case Codec::int4: return visit(Int4{});
    case Codec::int2: return visit(Int2{});
  }
}

template <class Visitor> KVFOLD_INLINE void with_integer_codec(Codec codec, Visitor&& visit) {
  with_codec(codec, [&](auto traits) {
    if constexpr (decltype(traits)::kInteger) visit(traits);
  });
}

KVFOLD_INLINE Rows from_channel(Rows rows, int64_t channel) { return rows.data += channel * rows.channel_stride, rows; }

// Reads one vector of the caller's tensor. `to` is filled with zeros up to a whole number of lanes.
inline void read_row(const Rows& rows, int64_t head, int64_t token, int width, float* to) {
  const uint8_t* from = rows.data + head * rows.head_stride + token * rows.token_stride;
  const int size = rows.dtype == Codec::f32 ? 4 : 2;
  for (int c = 0; c < width; c += kLanes) {
    const uint8_t* elements = from + c * rows.channel_stride;
    uint8_t gathered[4 * kLanes];
    if (rows.channel_stride != size || c + kLanes > width) {
      memset(gathered, 0, sizeof gathered);
      for (int i = 0; i < lesser(kLanes, width - c); ++i)
        memcpy(gathered + i * size, elements + i * rows.channel_stride, size);
      elements = gathered;
    }
    store(to + c, rows.dtype == Codec::f32    ? F32::decode(elements)
                  : rows.dtype == Codec::bf16 ? BF16::decode(elements)
                                              : F16::decode(elements));
  }
}

// Writes one vector of a tensor whose channels are contiguous.
inline void write_row(const Rows& rows, int64_t head, int64_t token, int width, const float* from) {
  uint8_t* to = rows.data + head * rows.head_stride + token * rows.token_stride;
  if (rows.dtype == Codec::f32) {
    memcpy(to, from, 4 * width);
    return;
  }
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load(from + c);
    const Words infinite = ((Words)x >> 16 & 0x8000u) | (x == x ? Words{} + 0x7c00u : Words{} + 0x7e00u);
    const Halves codes = narrow(rows.dtype == Codec::bf16 ? (Words)round_to_bf16(x) >> 16
                                : magnitude(x) < 65520.0f ? F16::encode(x)
                                                          : infinite);
    if (c + kLanes <= width) store(to + 2 * c, codes);
    else memcpy(to + 2 * c, &codes, 2 * (width - c));
  }
}

}  // namespace kvfold::KVFOLD_BUILD
