// A linear layer, on weights as they lie. For a few rows the time is that of reading them, and a core reads several
// streams side by side much faster than one.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

// How far ahead each stream is fetched, in bytes.
constexpr int kDenseLead = 256, kBlockedLead = 576, kLoneLead = 4096;
typedef float Sums[kMaxTaskOutputs];

// The address is an integer, because it may pass the end of the weights.
KVFOLD_INLINE void fetch(const uint8_t* from, int64_t ahead) { __builtin_prefetch((const void*)(uintptr_t(from) + ahead), 0, 0); }

// Float weights: the lanes are inputs.
template <class C> struct Dense {
  static constexpr int kRows = kRegisters == 32 ? 6 : 3, kOutputs = 4, kStep = 2 * kLanes, kStepBytes = kStep * C::kBytes;
  static constexpr bool kSplits = __is_same(C, BF16);

  static size_t row_bytes(int inputs) { return sizeof(float) * round_up(inputs, kBlock); }

  // The two vectors of a bfloat16 step are its even and its odd elements, which needs no shuffle.
  static void prepare(int inputs, const float* __restrict row, uint8_t* __restrict prepared) {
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
  static KVFOLD_INLINE void tile(const float* x, const uint8_t* weights, int inputs, Sums* to, int column, int apart) {
    const int64_t stride = int64_t(inputs) * C::kBytes * apart, padded = round_up(inputs, kBlock);
    Floats sums[R][N] = {};
    const auto step = [&](int64_t at, const uint8_t* from, int64_t stride) __attribute__((always_inline)) {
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
        KVFOLD_UNROLL for (int n = 0; n < N; ++n) fetch(weights + n * stride + at * C::kBytes, kDenseLead);
      step(at, weights + at * C::kBytes, stride);
    }
    if (at < inputs) {
      uint8_t ends[N * kStepBytes] = {};
      for (int n = 0; n < N; ++n) memcpy(ends + n * kStepBytes, weights + n * stride + at * C::kBytes, (inputs - at) * C::kBytes);
      step(at, ends, kStepBytes);
    }
    KVFOLD_UNROLL for (int r = 0; r < R; ++r)
      KVFOLD_UNROLL for (int n = 0; n < N; ++n) to[r][column + n * apart] = sum_lanes(sums[r][n]);
  }

  template <int R, bool kFetches>
  static __attribute__((noinline)) void rows(const Matrix& m, const uint8_t* prepared, int64_t first, int count, Sums* to) {
    const float* x = reinterpret_cast<const float*>(prepared);
    const auto weights = [&](int column) { return m.weight + (first + column) * m.inputs * C::kBytes; };
    const int tiles = count / kOutputs;
    for (int column = 0; column < tiles; ++column) tile<R, kOutputs, kFetches>(x, weights(column), m.inputs, to, column, tiles);
    for (int column = tiles * kOutputs; column < count; ++column) tile<R, 1, false>(x, weights(column), m.inputs, to, column, 1);
  }
};

// Quantised weights: the lanes are outputs. A block of input is rounded to 16 bits for int8, and to 8 for int4.
template <int kBits> struct Blocked {
  static constexpr int kVectors = kPanel / kLanes, kRows = kVectors == 1 ? 8 : kRegisters / 2 / kVectors;
  static constexpr int kWords = kBlock * kBits / 32, kScaleBytes = 2 * kPanel, kBlockBytes = kScaleBytes + 4 * kWords * kPanel;
  static constexpr float kRange = kBits == 8 ? 32767 : 127, kZero = 1 << (kBits - 1);

  struct Input {
    uint32_t words[2 * kWords];
    float scale, offset;  // the offset takes off the codes' zero point
  };

  static size_t row_bytes(int inputs) { return sizeof(Input) * (round_up(inputs, kBlock) / kBlock); }

  static void prepare(int inputs, const float* row, uint8_t* prepared) {
    Input* to = reinterpret_cast<Input*>(prepared);
    for (int at = 0; at < inputs; at += kBlock, ++to) {
      Floats largest = splat(0x1p-100f), total{};
      KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) largest = maximum(magnitude(load(row + at + i)), largest);
      const float unit = max_lanes(largest) * (1 / kRange);
      KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats x = load(row + at + i), shifted = fused(x, splat(1 / unit), splat(kRounder));
        if constexpr (kBits == 8) store(reinterpret_cast<uint8_t*>(to->words) + 2 * i, narrow((Words)shifted));
        else store(reinterpret_cast<uint8_t*>(to->words) + i, __builtin_convertvector(narrow((Words)shifted), Bytes));
        total += shifted - kRounder;  // NaN if anything is not finite
      }
      to->scale = unit, to->offset = -kZero * unit * sum_lanes(total);
    }
  }

  // Of N panels, which take turns line by line.
  template <int R, int N, bool kFetches>
  static KVFOLD_INLINE void tile(const Input* x, const uint8_t* weights, int64_t blocks, Sums* to, int column) {
    const int64_t stride = blocks * kBlockBytes;
    Floats sums[N][R][kVectors] = {};
    for (int64_t block = 0; block < blocks; ++block, ++x, weights += kBlockBytes) {
      // After its end, a stream goes on in the next tile.
      const int64_t lead = N == 1 ? kLoneLead : kBlockedLead + (block * kBlockBytes + kBlockedLead >= stride ? (N - 1) * stride : 0);
      Ints totals[N][R][kVectors] = {};
      KVFOLD_UNROLL for (int word = 0; word < kWords; ++word)
        KVFOLD_UNROLL for (int n = 0; n < N; ++n) {
          const uint8_t* line = weights + n * stride + kScaleBytes + 4 * word * kPanel;
          if (kFetches) fetch(line, lead);
          KVFOLD_UNROLL for (int half = 0; half < 2; ++half) {
            Words codes[kVectors];
            KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v) {
              const Words packed = load<Words>(line + 4 * v * kLanes);
              codes[v] = kBits == 8 ? Int8::pair(packed, half) : packed >> 4 * half & 0x0f0f0f0fu;
            }
            KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
              const Words given = Words{} + x[r * blocks].words[2 * word + half];
              KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v)
                totals[n][r][v] = dot<kBits == 4>(totals[n][r][v], codes[v], given, word + half == 0);
            }
          }
        }
      KVFOLD_UNROLL for (int n = 0; n < N; ++n) {
        if (kFetches) fetch(weights + n * stride + kBlockBytes, lead);
        KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats scales = from_f16(load<Halves>(weights + n * stride + 2 * v * kLanes));
          KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
            const Floats total = to_floats(kBits == 8 ? totals[n][r][v] : finish_quads(totals[n][r][v]));
            sums[n][r][v] = fused(fused(total, splat(x[r * blocks].scale), splat(x[r * blocks].offset)), scales, sums[n][r][v]);
          }
        }
      }
    }
    KVFOLD_UNROLL for (int n = 0; n < N; ++n)
      KVFOLD_UNROLL for (int r = 0; r < R; ++r)
        KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v) store(to[r] + column + n * kPanel + v * kLanes, sums[n][r][v]);
  }

  // Several rows have no registers to spare for more streams, and wait for their arithmetic anyway.
  template <int R, bool kFetches>
  static __attribute__((noinline)) void rows(const Matrix& m, const uint8_t* prepared, int64_t first, int count, Sums* to) {
    const int64_t blocks = round_up(m.inputs, kBlock) / kBlock;
    const Input* x = reinterpret_cast<const Input*>(prepared);
    const auto weights = [&](int column) { return m.weight + (first + column) / kPanel * blocks * kBlockBytes; };
    int column = 0;
    if constexpr (R == 1)
      for (; column + (kStreams - 1) * kPanel < count; column += kStreams * kPanel)
        tile<R, kStreams, kFetches>(x, weights(column), blocks, to, column);
    for (; column < count; column += kPanel) tile<R, 1, kFetches>(x, weights(column), blocks, to, column);
  }
};

template <class Visitor> KVFOLD_INLINE auto with_format(Codec format, Visitor&& visit) {
  switch (format) {
    case Codec::f32: return visit(Dense<F32>{});
    case Codec::bf16: return visit(Dense<BF16>{});
    case Codec::int8: return visit(Blocked<8>{});
    case Codec::int4: return visit(Blocked<4>{});
    default: return visit(Dense<F16>{});
  }
}

inline size_t row_bytes(Codec format, int inputs) {
  return with_format(format, [&](auto kind) { return kind.row_bytes(inputs); });
}

inline void prepare(Codec format, int inputs, const float* row, uint8_t* prepared) {
  with_format(format, [&](auto kind) { kind.prepare(inputs, row, prepared); });
}

inline void multiply(const Matrix& m, const uint8_t* prepared, int rows, int64_t first, int count, const Rows& output) {
  const auto from_first = [&](Rows x) { return x.data += first * x.channel_stride, x; };
  alignas(64) Sums bias;
  if (m.bias.data) read_row(from_first(m.bias), 0, 0, count, bias);
  with_format(m.format, [&](auto kind) {
    using Kind = decltype(kind);
    constexpr int R = Kind::kRows;
    alignas(64) Sums sums[R];
    for (int r = 0; r < R; ++r) store(sums[r] + (count - 1) / kLanes * kLanes, Floats{});
    // The first rows fetch the weights, and the others find them in the cache.
    for (int row = 0, taken; row < rows; row += taken) {
      const uint8_t* x = prepared + row * Kind::row_bytes(m.inputs);
      taken = rows - row >= R ? R : rows - row >= 2 ? 2 : 1;
      if (taken == R) row ? Kind::template rows<R, false>(m, x, first, count, sums) : Kind::template rows<R, true>(m, x, first, count, sums);
      else if (taken == 2) Kind::template rows<2, true>(m, x, first, count, sums);
      else Kind::template rows<1, true>(m, x, first, count, sums);
      for (int r = 0; r < taken; ++r) {
        for (int c = 0; m.bias.data && c < count; c += kLanes) store(sums[r] + c, load(sums[r] + c) + load(bias + c));
        write_row(from_first(output), 0, row + r, count, sums[r]);
      }
    }
  });
}

}  // namespace kvfold::KVFOLD_BUILD::linear
