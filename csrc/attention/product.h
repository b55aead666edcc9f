// The one matrix product of attention: a few rows of coefficients times a plane, decoded in
// registers. Keys have tokens across the lanes and values have channels, so neither needs a
// horizontal sum.
#pragma once

#include "../simd/codecs.h"

namespace kvfold::KVFOLD_BUILD {

// The accumulators of one tile have to fit in registers.
constexpr int kTileRows = 4;
constexpr int kTileVectors = kRegisters / 8;

// Rows of coefficients have a fixed distance, which saves the product its arithmetic on addresses.
typedef float FloatRow[kMaxWidth];
typedef uint8_t RoundedRow[2 * kMaxWidth];
// For narrow codecs, a second 8 bits of each coefficient lie from here on.
constexpr int kFinerPart = kMaxWidth;

// A core reads several streams faster than one, so a part of each of the next pages is fetched side by side. With
// narrower vectors, the arithmetic is the limit.
constexpr int kPagesAhead = kLanes == 16 ? 4 : 1;

struct Product {
  const uint8_t* codes;
  int row_lanes;   // lanes in a stored row
  int lanes;       // lanes wanted, from the first
  int begin, end;  // the elements summed over
  // float32, or for integer codecs as `store_coefficients` leaves them; those are zero outside [begin, end).
  const void* coefficients;
  float* output;
  int output_stride;
  const float* gains;  // output += gain * sum; or, if null, output = sum
  // The parts to fetch meanwhile, as many bytes in all as the plane has; a whole tile of rows may pass null.
  const uint8_t* const* parts;
  int fetched;  // of each part, before this product
};

template <class C, int R, int V, bool kFetches> KVFOLD_INLINE void product_tile(const Product& p, int lane, int64_t& fetched) {
  constexpr int kVectorBytes = kLanes * C::kBytes;
  const int stride = p.row_lanes * C::kBytes;
  const uint8_t* coefficients = static_cast<const uint8_t*>(p.coefficients);
  constexpr int coefficient_stride = C::kInteger ? sizeof(RoundedRow) : sizeof(FloatRow);
  const uint8_t* parts[kPagesAhead];
  KVFOLD_UNROLL for (int i = 0; i < kPagesAhead; ++i) parts[i] = kFetches ? p.parts[i] : nullptr;
  auto fetch_ahead = [&] {
    if constexpr (!kFetches) return;
    constexpr int kBytes = V * kVectorBytes / kPagesAhead;
    KVFOLD_UNROLL for (int line = 0; line < kBytes; line += 64)
      KVFOLD_UNROLL for (int i = 0; i < kPagesAhead; ++i) fetch_line(parts[i] + fetched + line);
    fetched += kBytes;
  };

  Floats sums[R][V];
  if constexpr (C::kInteger) {
    Ints totals[R][V] = {};
    const int first = p.begin / C::kPerWord, last = (p.end + C::kPerWord - 1) / C::kPerWord;
    const uint8_t* row = p.codes + first * stride + lane * 4;
    constexpr int kSteps = C::kPerWord / (C::kIsNarrow ? 4 : 2);
    coefficients += 4 * kSteps * first;
    const auto add_word = [&](Ints (&to)[R][V], bool is_first) __attribute__((always_inline)) {
      fetch_ahead();
      KVFOLD_UNROLL
      for (int n = 0; n < kSteps; ++n) {
        Words codes[V];
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) codes[v] = (C::kIsNarrow ? C::quad : C::pair)(load<Words>(row + v * kVectorBytes), n);
        KVFOLD_UNROLL
        for (int r = 0; r < R; ++r) {
          const Words factors = Words{} + load<uint32_t>(coefficients + r * coefficient_stride + 4 * n);
          KVFOLD_UNROLL
          for (int v = 0; v < V; ++v) to[r][v] = dot<C::kIsNarrow>(to[r][v], codes[v], factors, is_first && n == 0);
        }
      }
      row += stride, coefficients += 4 * kSteps;
    };
    if constexpr (C::kIsNarrow && !kHasWideQuads) {
      static_assert(4 * kSteps * 2 * 127 * C::kMask <= 32767, "four words' products have to fit in 16 bits");
      for (int k = first; k < last;) {
        Ints narrow_sums[R][V] = {};
        if (kSteps <= 2 && k + 4 <= last) {
          KVFOLD_UNROLL
          for (int i = 0; i < 4; ++i) add_word(narrow_sums, i == 0);
          k += 4;
        } else {
          _Pragma("GCC unroll 1") for (const int stop = lesser(k + 4, last); k < stop; ++k) add_word(narrow_sums, false);
        }
        KVFOLD_UNROLL
        for (int i = 0; i < R * V; ++i) totals[i / V][i % V] += finish_quads(narrow_sums[i / V][i % V]);
      }
    } else {
      int k = first;
      for (; k + 4 <= last; k += 4) KVFOLD_UNROLL for (int i = 0; i < 4; ++i) add_word(totals, false);
      for (; k < last; ++k) add_word(totals, false);
    }
    KVFOLD_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = to_floats(totals[i / V][i % V]);
  } else {
    KVFOLD_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Floats{};
    const uint8_t* row = p.codes + p.begin * stride + lane * C::kBytes;
    for (int64_t k = p.begin, end = p.end; k < end; ++k, row += stride) {
      fetch_ahead();
      Floats x[V];
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) x[v] = C::decode(row + v * kVectorBytes);
      KVFOLD_UNROLL
      for (int r = 0; r < R; ++r) {
        const Floats factor = splat(load<float>(coefficients + r * coefficient_stride + 4 * k));
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] = fused(x[v], factor, sums[r][v]);
      }
    }
  }

  float* const output = p.output + lane;
  const int64_t output_stride = p.output_stride;
  const float* const gains = p.gains;
  KVFOLD_UNROLL
  for (int r = 0; r < R; ++r) {
    float* to = output + r * output_stride;
    if (gains) {
      const Floats gain = splat(gains[r]);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) store(to + v * kLanes, fused(sums[r][v], gain, load(to + v * kLanes)));
    } else {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) store(to + v * kLanes, sums[r][v]);
    }
  }
}

// A last, partial vector reads on into the next row; nobody uses those lanes of the output.
template <class C, int R, bool kFetches = true> __attribute__((noinline)) void product_rows(const Product& p) {
  int64_t fetched = p.fetched;
  int lane = 0;
  for (; lane + (kTileVectors - 1) * kLanes < p.lanes; lane += kTileVectors * kLanes)
    product_tile<C, R, kTileVectors, kFetches>(p, lane, fetched);
  for (; lane < p.lanes; lane += kLanes) product_tile<C, R, 1, kFetches>(p, lane, fetched);
}

KVFOLD_INLINE void product(Codec codec, int rows, const Product& p) {
  with_codec(codec, [&](auto traits) {
    using C = decltype(traits);
    switch (rows) {
      case 1: return product_rows<C, 1>(p);
      case 2: return product_rows<C, 2>(p);
      case 3: return product_rows<C, 3>(p);
      default: return p.parts ? product_rows<C, 4>(p) : product_rows<C, 4, false>(p);
    }
  });
}

}  // namespace kvfold::KVFOLD_BUILD
