// Descriptors of what a decoder does to one token between its products. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

// RMS normalisation, by `offset + weight`. With no weight, there is none.
struct Norm {
  Rows weight;
  float epsilon, offset;
};

enum class Activation : int32_t { silu, gelu_tanh };

// Rows of floats have room for a whole number of vectors, and reading one fills that with zeros.
struct TokenKernels {
  void (*read)(const Rows&, int64_t head, int64_t token, int width, float* to);
  void (*write)(const Rows&, int64_t head, int64_t token, int width, const float* from);
  void (*normalise)(const Norm&, int width, float* x);
  // RoPE on the first `width` channels, whose halves pair up.
  void (*turn)(const float* cos, const float* sin, int width, float* x);
  void (*gate)(Activation, int width, const float* gates, const float* values, float* to);
};

}  // namespace kvfold
