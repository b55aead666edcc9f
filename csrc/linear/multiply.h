// A linear layer for a few rows. The time is that of reading the weights, so they are read once, in order, as they lie.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

constexpr int kTileRows = kRegisters / 8, kTileOutputs = 4;
// A tile walks several short rows at once, which the processor's own prefetcher does not follow.
constexpr int kPrefetchBytes = 8192;

inline int padded_inputs(const Linear& layer) { return round_up(layer.inputs, kLanes); }

inline size_t scratch_bytes(const Linear& layer) { return sizeof(float) * layer.rows * padded_inputs(layer); }

inline Rows matrix(const Linear& layer, const uint8_t* data, int64_t width) {
  const int size = layer.dtype == Codec::f32 ? 4 : 2;
  return {const_cast<uint8_t*>(data), layer.dtype, 0, size * width, size};
}

inline void prepare(const Linear& layer, void* scratch) {
  const Rows input = matrix(layer, layer.input, layer.inputs);
  for (int64_t row = 0; row < layer.rows; ++row)
    read_row(input, 0, row, layer.inputs, static_cast<float*>(scratch) + row * padded_inputs(layer));
}

// Adds R rows times N rows of weights to `to`. Each sum has the same order in any tile, so the batch cannot change it.
template <class C, int R, int N>
KVFOLD_INLINE void tile(const float* x, const uint8_t* weights, int inputs, float (*to)[kLinearBlock], int column) {
  constexpr int kStepBytes = kLanes * C::kBytes;
  const int64_t stride = int64_t(inputs) * C::kBytes, padded = round_up(inputs, kLanes);
  Floats sums[R][N] = {};
  const auto step = [&](int at, const uint8_t* from, int64_t apart) __attribute__((always_inline)) {
    Floats w[N];
    KVFOLD_UNROLL for (int n = 0; n < N; ++n) w[n] = C::decode(from + n * apart);
    KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
      const Floats value = load(x + r * padded + at);
      KVFOLD_UNROLL for (int n = 0; n < N; ++n) sums[r][n] = fused(value, w[n], sums[r][n]);
    }
  };
  // An integer, because it may pass the end of the weights.
  uintptr_t ahead = uintptr_t(weights) + greater<int64_t>(N * stride, kPrefetchBytes);
  int at = 0;
  for (; at + kLanes <= inputs; at += kLanes, ahead += N * kStepBytes) {
    for (int line = 0; line < N * kStepBytes; line += 64) __builtin_prefetch((const void*)(ahead + line));
    step(at, weights + at * C::kBytes, stride);
  }
  if (at < inputs) {
    uint8_t ends[N][kStepBytes] = {};
    for (int n = 0; n < N; ++n) memcpy(ends[n], weights + n * stride + at * C::kBytes, (inputs - at) * C::kBytes);
    step(at, &ends[0][0], kStepBytes);
  }
  KVFOLD_UNROLL for (int r = 0; r < R; ++r)
    KVFOLD_UNROLL for (int n = 0; n < N; ++n) to[r][column + n] += sum_lanes(sums[r][n]);
}

template <class C, int N>
KVFOLD_INLINE void all_rows(const Linear& layer, const float* x, int64_t output, float (*to)[kLinearBlock], int column) {
  const uint8_t* weights = layer.weight + output * layer.inputs * C::kBytes;
  const int64_t padded = padded_inputs(layer);
  int row = 0;
  for (; row + kTileRows <= layer.rows; row += kTileRows)
    tile<C, kTileRows, N>(x + row * padded, weights, layer.inputs, to + row, column);
  for (; row < layer.rows; ++row) tile<C, 1, N>(x + row * padded, weights, layer.inputs, to + row, column);
}

template <class C> void run_block(const Linear& layer, const float* x, int64_t first, int count) {
  alignas(64) float results[kMaxLinearRows][kLinearBlock];
  for (int row = 0; row < layer.rows; ++row) {
    if (layer.bias) read_row(matrix(layer, layer.bias + first * C::kBytes, count), 0, 0, count, results[row]);
    else memset(results[row], 0, sizeof results[row]);
  }
  int column = 0;
  for (; column + kTileOutputs <= count; column += kTileOutputs)
    all_rows<C, kTileOutputs>(layer, x, first + column, results, column);
  for (; column < count; ++column) all_rows<C, 1>(layer, x, first + column, results, column);
  const Rows output = matrix(layer, layer.output + first * C::kBytes, layer.outputs);
  for (int row = 0; row < layer.rows; ++row) write_row(output, 0, row, count, results[row]);
}

inline void run(const Linear& layer, const void* scratch, int64_t first, int64_t stop) {
  const auto block = layer.dtype == Codec::f32 ? run_block<F32> : layer.dtype == Codec::bf16 ? run_block<BF16> : run_block<F16>;
  for (; first < stop; first += kLinearBlock)
    block(layer, static_cast<const float*>(scratch), first, int(lesser<int64_t>(kLinearBlock, stop - first)));
}

}  // namespace kvfold::KVFOLD_BUILD::linear
