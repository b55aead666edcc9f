// A linear layer, on weights as they lie. For a few rows the time is that of reading them, and a core reads several
// streams side by side much faster than one.
#pragma once

#include <type_traits>

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

// How far ahead each stream is fetched, in bytes.
constexpr int kDenseLead = kLanes == 16 ? 768 : 256, kBlockedLead = kLanes == 16 ? 1536 : 576, kLoneLead = 4096;
// A broadcast input has to serve several vectors, and with 16 lanes a panel is only one.
constexpr int kLonePanels = kLanes == 16 ? 6 : 3, kTilePanels = kLanes == 16 ? 3 : 1;
typedef float Sums[kMaxTaskOutputs];

class Fetcher {
 public:
  // The address is an integer, because it may pass the end of the weights.
  KVFOLD_INLINE void operator()(const uint8_t* from, int64_t ahead) const {
    const void* line = (const void*)(uintptr_t(from) + ahead);
    bypasses_ ? __builtin_prefetch(line, 0, 0) : fetch_line(line);
  }

 private:
  // AVX2 is tuned on AMD, with weights that bypass the outer caches. That halves the speed of Intel's processors.
#if defined(__AVX2__) && !defined(__AVX512F__)
  const bool bypasses_ = __builtin_cpu_is("amd");
#else
  const bool bypasses_ = false;
#endif
};

// Float weights: the lanes are inputs. `kInPairs` rounds the input to bfloat16, as the model itself does, for `dot_bf16`.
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
        KVFOLD_UNROLL for (int n = 0; n < N; ++n) fetch(weights + n * stride + at * C::kBytes, kDenseLead);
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
};

// Quantised weights: the lanes are outputs. For int4, each block of input is rounded to 8 bits with a scale of its own.
// For int8, 16 bits with one scale for the row lose far less than the weights do.
template <int kBits> struct Blocked {
  static constexpr int kVectors = kPanel / kLanes, kRows = kVectors == 1 ? 8 : kRegisters / 2 / kVectors;
  static constexpr int kWords = kBlock * kBits / 32, kScaleBytes = 2 * kPanel, kBlockBytes = kScaleBytes + 4 * kWords * kPanel;
  static constexpr float kRange = kBits == 8 ? 32767 : 127, kZero = 1 << (kBits - 1);

  struct Input {
    uint32_t words[2 * kWords];
    float scale;
    // It takes off the codes' zero point: from the integer sum, or from the scaled one.
    std::conditional_t<kBits == 8, int32_t, float> offset;
  };

  static size_t row_bytes(int inputs) { return sizeof(Input) * (round_up(inputs, kBlock) / kBlock); }

  // NaN if anything is not finite.
  static KVFOLD_INLINE float unit_of(const float* x, int count) {
    Floats largest = splat(0x1p-100f), poison{};
    for (int i = 0; i < count; i += kLanes) {
      largest = maximum(magnitude(load(x + i)), largest);
      if (kBits == 8) poison += load(x + i) * 0.0f;
    }
    return max_lanes(largest) * (1 / kRange) + (kBits == 8 ? sum_lanes(poison) : 0);
  }

  static void prepare(int inputs, const float* row, uint8_t* prepared) {
    Input* to = reinterpret_cast<Input*>(prepared);
    const float row_unit = kBits == 8 ? unit_of(row, round_up(inputs, kBlock)) : 0;
    for (int at = 0; at < inputs; at += kBlock, ++to) {
      const float unit = kBits == 8 ? row_unit : unit_of(row + at, kBlock);
      Floats total{};
      KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats x = load(row + at + i), shifted = fused(x, splat(1 / unit), splat(kRounder));
        if constexpr (kBits == 8) store(reinterpret_cast<uint8_t*>(to->words) + 2 * i, narrow((Words)shifted));
        else store(reinterpret_cast<uint8_t*>(to->words) + i, __builtin_convertvector(narrow((Words)shifted), Bytes));
        total += shifted - kRounder;  // NaN if anything is not finite
      }
      to->scale = unit;
      if constexpr (kBits == 8) to->offset = unit == unit ? int32_t(-kZero * sum_lanes(total)) : 0;
      else to->offset = -kZero * unit * sum_lanes(total);
    }
  }

  // Of N panels, which take turns line by line.
  template <int R, int N, bool kFetches>
  static KVFOLD_INLINE void tile(const Input* x, const uint8_t* weights, int64_t blocks, Sums* to, int column) {
    const int64_t stride = blocks * kBlockBytes;
    const Fetcher fetch;
    Floats sums[N][R][kVectors] = {};
    for (int64_t block = 0; block < blocks; ++block, ++x, weights += kBlockBytes) {
      // After its end, a stream goes on in the next tile.
      const int64_t lead = N == 1 ? kLoneLead : kBlockedLead + (block * kBlockBytes + kBlockedLead >= stride ? (N - 1) * stride : 0);
      Ints totals[N][R][kVectors] = {};
      if constexpr (kBits == 8)
        KVFOLD_UNROLL for (int r = 0; r < R; ++r)
          KVFOLD_UNROLL for (int i = 0; i < N * kVectors; ++i) totals[i / kVectors][r][i % kVectors] += x[r * blocks].offset;
      // Several rows take all the panels at once, and a single row one after the other.
      constexpr int kAtOnce = R == 1 ? 1 : N;
      KVFOLD_UNROLL for (int word = 0; word < kWords; ++word)
        KVFOLD_UNROLL for (int first = 0; first < N; first += kAtOnce)
          KVFOLD_UNROLL for (int half = 0; half < 2; ++half) {
            Words codes[kAtOnce * kVectors];
            KVFOLD_UNROLL for (int i = 0; i < kAtOnce * kVectors; ++i) {
              const uint8_t* line = weights + (first + i / kVectors) * stride + kScaleBytes + 4 * word * kPanel;
              if (kFetches && half + i % kVectors == 0) fetch(line, lead);
              const Words packed = load<Words>(line + 4 * (i % kVectors) * kLanes);
              codes[i] = kBits == 8 ? Int8::pair(packed, half) : packed >> 4 * half & 0x0f0f0f0fu;
            }
            KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
              const Words given = Words{} + x[r * blocks].words[2 * word + half];
              KVFOLD_UNROLL for (int i = 0; i < kAtOnce * kVectors; ++i) {
                Ints& total = totals[first + i / kVectors][r][i % kVectors];
                total = dot<kBits == 4>(total, codes[i], given, kBits == 4 && word + half == 0);
              }
            }
          }
      KVFOLD_UNROLL for (int n = 0; n < N; ++n) {
        if (kFetches) fetch(weights + n * stride + kBlockBytes, lead);
        KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats scales = from_f16(load<Halves>(weights + n * stride + 2 * v * kLanes));
          KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
            Floats total = to_floats(kBits == 8 ? totals[n][r][v] : finish_quads(totals[n][r][v]));
            if constexpr (kBits == 4) total = fused(total, splat(x[r * blocks].scale), splat(x[r * blocks].offset));
            sums[n][r][v] = fused(total, scales, sums[n][r][v]);
          }
        }
      }
    }
    KVFOLD_UNROLL for (int n = 0; n < N; ++n)
      KVFOLD_UNROLL for (int r = 0; r < R; ++r)
        KVFOLD_UNROLL for (int v = 0; v < kVectors; ++v)
          store(to[r] + column + n * kPanel + v * kLanes, sums[n][r][v] * (kBits == 8 ? x[r * blocks - 1].scale : 1));
  }

  template <int R, bool kFetches>
  static __attribute__((noinline)) void rows(const Matrix& m, const uint8_t* prepared, int64_t first, int count, Sums* to) {
    const int64_t blocks = round_up(m.inputs, kBlock) / kBlock;
    const Input* x = reinterpret_cast<const Input*>(prepared);
    const auto weights = [&](int column) { return m.weight + (first + column) / kPanel * blocks * kBlockBytes; };
    int column = 0;
    const auto tiles_of = [&](auto panels) __attribute__((always_inline)) {
      for (; column + (panels - 1) * kPanel < count; column += panels * kPanel) tile<R, panels, kFetches>(x, weights(column), blocks, to, column);
    };
    if constexpr (R == 1) tiles_of(std::integral_constant<int, kLonePanels>{});
    if constexpr (kTilePanels > 1) tiles_of(std::integral_constant<int, kTilePanels>{});
    tiles_of(std::integral_constant<int, 1>{});
  }
};

template <class Visitor> KVFOLD_INLINE auto with_format(Codec format, Visitor&& visit) {
#if defined(__AVX512F__)
  if (format == Codec::bf16 && has_fast_bf16()) return visit(Dense<BF16, true>{});
#endif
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
