// Products with float weights, as they lie.
#pragma once

#include "streams.h"

namespace kvfold::KVFOLD_BUILD::linear {

// The lanes are inputs. `kInPairs` rounds the input to bfloat16, as the model itself does, for `dot_bf16`.
template <class C, bool kInPairs = false> struct Dense {
  static constexpr int kRows = kRegisters == 32 ? 6 : 3, kStep = 2 * kLanes, kStepBytes = kStep * C::kBytes;
  static constexpr bool kSplits = __is_same(C, BF16);
  using Input = std::conditional_t<kInPairs, uint16_t, float>;

  static size_t row_bytes(int inputs) { return sizeof(Input) * round_up(inputs, kBlock); }

  // The two vectors of a bfloat16 step are its even and its odd elements, which needs no shuffle.
  static void prepare(int inputs, const float* __restrict row, uint8_t* __restrict prepared) {
    if (kInPairs) return write_row({prepared, Codec::bf16, 0, 0, 2}, 0, 0, round_up(inputs, kBlock), row);
    float* to = reinterpret_cast<float*>(prepared);
    if (!kSplits) memcpy(to, row, row_bytes(inputs));
    for (int at = 0; kSplits && at < inputs; at += kStep)
      for (int i = 0; i < kLanes; ++i) to[at + i] = row[at + 2 * i], to[at + kLanes + i] = row[at + 2 * i + 1];
  }

  static KVFOLD_INLINE Floats half_of_step(const uint8_t* from, int half) {
    if constexpr (kSplits) return (Floats)(half ? load<Words>(from) & 0xffff0000u : load<Words>(from) << 16);
    else return C::decode(from + half * kLanes * C::kBytes);
  }

  // Of N outputs that are so many `apart`.
  template <int R, int N, bool kFetches>
  static KVFOLD_INLINE void tile(const Input* x, const uint8_t* weights, int inputs, Sums* to, int column, int apart) {
    const int64_t stride = int64_t(inputs) * C::kBytes * apart, padded = round_up(inputs, kBlock);
    const Fetcher fetch;
    Floats sums[R][N] = {};
    const auto step = [&](int64_t at, const uint8_t* from, int64_t stride) __attribute__((always_inline)) {
#if defined(__AVX512F__)
      if constexpr (kInPairs) {
        Words given[R];
        KVFOLD_UNROLL for (int r = 0; r < R; ++r) given[r] = load<Words>(x + r * padded + at);
        KVFOLD_UNROLL for (int n = 0; n < N; ++n) {
          const Words w = load<Words>(from + n * stride);
          KVFOLD_UNROLL for (int r = 0; r < R; ++r) sums[r][n] = dot_bf16(sums[r][n], given[r], w);
        }
        return;
      }
#endif
      KVFOLD_UNROLL for (int half = 0; half < 2; ++half) {
        Floats given[R];
        KVFOLD_UNROLL for (int r = 0; r < R; ++r) given[r] = load(x + r * padded + at + half * kLanes);
        KVFOLD_UNROLL for (int n = 0; n < N; ++n) {
          const Floats w = half_of_step(from + n * stride, half);
          KVFOLD_UNROLL for (int r = 0; r < R; ++r) sums[r][n] = fused(given[r], w, sums[r][n]);
        }
        if (R > 1) asm volatile("" ::: "memory");  // or GCC keeps the weights for the other half, and spills the sums
      }
    };
    int64_t at = 0;
    for (; at + kStep <= inputs; at += kStep) {
      if (kFetches && at * C::kBytes % 64 == 0)
        fetch.each<N>([&](int n) { return uintptr_t(weights) + n * stride + at * C::kBytes + kDenseLead; });
      step(at, weights + at * C::kBytes, stride);
    }
    if (at < inputs) {
      uint8_t ends[N * kStepBytes] = {};
      for (int n = 0; n < N; ++n) memcpy(ends + n * kStepBytes, weights + n * stride + at * C::kBytes, (inputs - at) * C::kBytes);
      step(at, ends, kStepBytes);
    }
    KVFOLD_UNROLL for (int r = 0; r < R; ++r)
      KVFOLD_UNROLL for (int n = 0; n < N; n += 4) {
        const auto of = [&](int i) { return sums[r][lesser(n + i, N - 1)]; };
        const Four totals = reduce_four({of(0), of(1), of(2), of(3)}, [](auto a, auto b) { return a + b; });
        KVFOLD_UNROLL for (int i = 0; i < (N < 4 ? N : 4); ++i) to[r][column + (n + i) * apart] = totals[i];
      }
  }

  template <int R, bool kFetches>
  static __attribute__((noinline)) void rows(const Matrix& m, const uint8_t* prepared, int64_t first, int count, Sums* to) {
    const Input* x = reinterpret_cast<const Input*>(prepared);
    const auto weights = [&](int column) { return m.weight + (first + column) * m.inputs * C::kBytes; };
    constexpr int kOutputs = R == 1 && kLanes == 16 ? 8 : 4;
    const int tiles = count / kOutputs;
    for (int column = 0; column < tiles; ++column) tile<R, kOutputs, kFetches>(x, weights(column), m.inputs, to, column, tiles);
    for (int column = tiles * kOutputs; column < count; ++column) tile<R, 1, false>(x, weights(column), m.inputs, to, column, 1);
  }

  // Takes some of the rows that are `left`, and says how many. The first fetch the weights for the others.
  static int take(const Matrix& m, const uint8_t* x, int done, int left, int64_t first, int count, Sums* to) {
    if (left >= kRows) return done ? rows<kRows, false>(m, x, first, count, to) : rows<kRows, true>(m, x, first, count, to), kRows;
    if (left >= 2) return rows<2, true>(m, x, first, count, to), 2;
    return rows<1, true>(m, x, first, count, to), 1;
  }

  static void decode(const Matrix& m, int64_t row, float* to) {
    const Codec dtype = C::kBytes == 4 ? Codec::f32 : kSplits ? Codec::bf16 : Codec::f16;
    read_row({const_cast<uint8_t*>(m.weight), dtype, 0, int64_t(m.inputs) * C::kBytes, C::kBytes}, 0, row, m.inputs, to);
  }
};

}  // namespace kvfold::KVFOLD_BUILD::linear
