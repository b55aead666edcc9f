// A linear layer for a few rows. The time is that of reading the weights, so they are read once, in order, as they lie.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

constexpr int kTileRows = kRegisters / 8, kTileOutputs = 4;
constexpr int kStep = 2 * kLanes;
// A tile walks several short rows at once, which the processor's own prefetcher does not follow.
constexpr int kPrefetchBytes = 8192;

// One of the two vectors of a step. For bfloat16 they are the even and the odd elements, which needs no shuffle.
template <class C> KVFOLD_INLINE Floats half_of_step(const uint8_t* from, int half) {
  return C::decode(from + half * kLanes * C::kBytes);
}
template <> KVFOLD_INLINE Floats half_of_step<BF16>(const uint8_t* from, int half) {
  const Words pairs = load<Words>(from);
  return (Floats)(half ? pairs & 0xffff0000u : pairs << 16);
}

inline size_t scratch_bytes(const Linear& layer) { return sizeof(float) * layer.rows * round_up(layer.inputs, kStep); }

template <class C> void convert_input(const Linear& layer, float* to) {
  for (int64_t row = 0; row < layer.rows; ++row)
    for (int at = 0; at < layer.inputs; at += kStep, to += kStep) {
      const uint8_t* from = layer.input + (row * layer.inputs + at) * C::kBytes;
      uint8_t end[kStep * C::kBytes] = {};
      if (at + kStep > layer.inputs) from = static_cast<uint8_t*>(memcpy(end, from, (layer.inputs - at) * C::kBytes));
      for (int half = 0; half < 2; ++half) store(to + half * kLanes, half_of_step<C>(from, half));
    }
}

// Adds R rows times N rows of weights to `to`. Each sum has the same order in any tile, so the batch cannot change it.
template <class C, int R, int N>
KVFOLD_INLINE void tile(const float* x, const uint8_t* weights, int inputs, float (*to)[kLinearBlock], int column) {
  constexpr int kStepBytes = kStep * C::kBytes;
  const int64_t stride = int64_t(inputs) * C::kBytes, padded = round_up(inputs, kStep);
  Floats sums[R][N] = {};
  const auto step = [&](int at, const uint8_t* from, int64_t apart) __attribute__((always_inline)) {
    KVFOLD_UNROLL for (int n = 0; n < N; ++n)
      KVFOLD_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats w = half_of_step<C>(from + n * apart, half);
        KVFOLD_UNROLL for (int r = 0; r < R; ++r)
          sums[r][n] = fused(load(x + r * padded + at + half * kLanes), w, sums[r][n]);
      }
  };
  // An integer, because it may pass the end of the weights.
  uintptr_t ahead = uintptr_t(weights) + greater<int64_t>(N * stride, kPrefetchBytes);
  int at = 0;
  for (; at + kStep <= inputs; at += kStep, ahead += N * kStepBytes) {
    KVFOLD_UNROLL for (int line = 0; line < N * kStepBytes; line += 64) __builtin_prefetch((const void*)(ahead + line));
    step(at, weights + at * C::kBytes, stride);
  }
  if (at < inputs) {
    uint8_t ends[N * kStepBytes] = {};
    for (int n = 0; n < N; ++n)
      memcpy(ends + n * kStepBytes, weights + n * stride + at * C::kBytes, (inputs - at) * C::kBytes);
    step(at, ends, kStepBytes);
  }
  KVFOLD_UNROLL for (int r = 0; r < R; ++r)
    KVFOLD_UNROLL for (int n = 0; n < N; ++n) to[r][column + n] += sum_lanes(sums[r][n]);
}

template <class C, int N>
KVFOLD_INLINE void all_rows(const Linear& layer, const float* x, int64_t output, float (*to)[kLinearBlock], int column) {
  const uint8_t* weights = layer.weight + output * layer.inputs * C::kBytes;
  const int64_t padded = round_up(layer.inputs, kStep);
  int row = 0;
  for (; row + kTileRows <= layer.rows; row += kTileRows)
    tile<C, kTileRows, N>(x + row * padded, weights, layer.inputs, to + row, column);
  for (; row < layer.rows; ++row) tile<C, 1, N>(x + row * padded, weights, layer.inputs, to + row, column);
}

template <class C> void run_block(const Linear& layer, const float* x, int64_t first, int count) {
  const auto from_first = [&](const uint8_t* data) {
    return Rows{const_cast<uint8_t*>(data) + first * C::kBytes, layer.dtype, 0, layer.outputs * C::kBytes, C::kBytes};
  };
  alignas(64) float results[kMaxLinearRows][kLinearBlock];
  for (int row = 0; row < layer.rows; ++row) {
    if (layer.bias) read_row(from_first(layer.bias), 0, 0, count, results[row]);
    else memset(results[row], 0, sizeof results[row]);
  }
  int column = 0;
  for (; column + kTileOutputs <= count; column += kTileOutputs)
    all_rows<C, kTileOutputs>(layer, x, first + column, results, column);
  for (; column < count; ++column) all_rows<C, 1>(layer, x, first + column, results, column);
  for (int row = 0; row < layer.rows; ++row) write_row(from_first(layer.output), 0, row, count, results[row]);
}

template <class Visitor> KVFOLD_INLINE void with_dtype(Codec dtype, Visitor&& visit) {
  dtype == Codec::f32 ? visit(F32{}) : dtype == Codec::bf16 ? visit(BF16{}) : visit(F16{});
}

inline void prepare(const Linear& layer, void* scratch) {
  with_dtype(layer.dtype, [&](auto codec) { convert_input<decltype(codec)>(layer, static_cast<float*>(scratch)); });
}

inline void run(const Linear& layer, const void* scratch, int64_t first, int64_t stop) {
  const auto* x = static_cast<const float*>(scratch);
  with_dtype(layer.dtype, [&](auto codec) {
    for (; first < stop; first += kLinearBlock)
      run_block<decltype(codec)>(layer, x, first, int(lesser<int64_t>(kLinearBlock, stop - first)));
  });
}

}  // namespace kvfold::KVFOLD_BUILD::linear
