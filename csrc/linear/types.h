// Descriptors passed between the linear layer's callers and its kernels. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

constexpr int kMaxLinearInputs = 1 << 20;
// Quantised weights lie in panels of outputs and blocks of inputs. `kvfold/formats/weights.py` defines the layouts.
constexpr int kPanel = 16, kBlock = 32;
constexpr int kMaxTaskOutputs = 128;

enum class WeightFormat : int32_t { f32, bf16, f16, int4, int5, int8, iq4_nl, iq4_xs, mxfp4, q4_k, q5_k, q6_k, grouped4, grouped8, fp8 };

// The bits of a code, and the bytes of one output's scales for a span of blocks and for each block.
struct WeightSizes {
  const char* name;
  int bits, span_head, block_head;
};
constexpr WeightSizes kWeightSizes[] = {
    {"", 32, 0, 0},    {"", 16, 0, 0},      {"", 16, 0, 0},        {"int4", 4, 2, 0},     {"int5", 5, 2, 0},
    {"int8", 8, 2, 0}, {"iq4_nl", 4, 2, 0}, {"iq4_xs", 4, 2, 1},   {"mxfp4", 4, 1, 0},    {"q4_k", 4, 8, 1},
    {"q5_k", 5, 8, 1}, {"q6_k", 6, 2, 2},   {"grouped4", 4, 5, 0}, {"grouped8", 8, 5, 0}, {"fp8", 8, 4, 0}};

// Float weights are [outputs, inputs], as PyTorch holds them.
struct Matrix {
  WeightFormat format;
  int32_t inputs;
  int64_t outputs;
  const uint8_t* weight;
  Rows bias;           // its data may be null
  int span_shift = 0;  // a span has 2 ** this blocks
};

struct LinearKernel {
  // The panels that a single row, and that several rows, take side by side. Tasks of a multiple are the fastest.
  int lone_panels, tile_panels;
  // A row of input is prepared once, as the format wants it. It comes as floats, with zeros up to a whole block.
  size_t (*row_bytes)(WeightFormat format, int inputs);
  void (*prepare)(WeightFormat format, int inputs, const float* row, uint8_t* prepared);
  // Up to kMaxTaskOutputs outputs from `first`, a multiple of kPanel. A row's sums do not depend on the other rows.
  void (*multiply)(const Matrix&, const uint8_t* prepared, int rows, int64_t first, int count, const Rows& output);
  // One output's weights. It may write up to a whole block.
  void (*decode)(const Matrix&, int64_t row, float* to);
  // Rounds up to kPanel rows to one panel of int4 or int8. False if a scale is not finite.
  bool (*round_panel)(WeightFormat format, const Rows& weights, int rows, int inputs, uint8_t* to);
};

}  // namespace kvfold
