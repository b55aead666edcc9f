// Descriptors passed between the linear layer's callers and its kernels. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

constexpr int kMaxLinearInputs = 1 << 20;
// Quantised weights lie in panels of outputs, and each has a scale for every block of inputs.
// `kvfold/formats/weights.py` defines the layout.
constexpr int kPanel = 16, kBlock = 32;
constexpr int kMaxTaskOutputs = 96;

// Float weights are [outputs, inputs], as PyTorch holds them.
struct Matrix {
  Codec format;
  int32_t inputs;
  int64_t outputs;
  const uint8_t* weight;
  Rows bias;  // its data may be null
};

struct LinearKernel {
  // The panels that a single row, and that several rows, take side by side. Tasks of a multiple are the fastest.
  int lone_panels, tile_panels;
  // A row of input is prepared once, as the format wants it. It comes as floats, with zeros up to a whole block.
  size_t (*row_bytes)(Codec format, int inputs);
  void (*prepare)(Codec format, int inputs, const float* row, uint8_t* prepared);
  // Up to kMaxTaskOutputs outputs from `first`, a multiple of kPanel. A row's sums do not depend on the other rows.
  void (*multiply)(const Matrix&, const uint8_t* prepared, int rows, int64_t first, int count, const Rows& output);
};

}  // namespace kvfold
