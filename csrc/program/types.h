// Descriptors of what a program does to a token between its products. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

// RMS normalisation, times `offset + weight`. The weight's data may be null.
struct Norm {
  Rows weight;
  float epsilon, offset;
};

// These two are in the order of their names in `kvfold.backends.operations`.
enum class Activation : int32_t { identity, silu, gelu_tanh, sigmoid, softplus, capped, clamped, count };
enum class Pairing : int32_t { halves, neighbours, neighbours_into_halves, count };

struct Gating {
  Activation activation;
  float alpha, limit;
};

constexpr int kMaxTaps = 8, kConvolvedChannels = 256;

// Some channels of a causal convolution along some tokens. Every pointer is to the first of those channels.
struct Convolution {
  Rows weight, bias;  // the weight is [channels, taps], and the bias's data may be null
  int taps, channels;
  Activation activation;
  int64_t tokens;
  Rows input, output;  // float32
  Rows before, after;  // the last `taps - 1` inputs. Null data before stands for zeros.
};

// Only `read` touches floats past `width`: it fills a whole vector.
struct TokenKernels {
  void (*read)(const Rows&, int64_t head, int64_t token, int width, float* to);
  void (*write)(const Rows&, int64_t head, int64_t token, int width, const float* from);
  // Each of `count` runs of `width` channels on its own.
  void (*normalise)(const Norm&, int width, int count, const float* x, float* to);
  void (*turn)(Pairing, const float* cos, const float* sin, int width, const float* x, float* to);
  // `values` and `y` may be null.
  void (*gate)(const Gating&, int width, const float* gates, const float* values, float* to);
  void (*add)(int width, float x_share, const float* x, float y_share, const float* y, float* to);
  void (*convolve)(const Convolution&);
  // For a weight that lies as [inputs, outputs].
  void (*multiply_columns)(const Rows& weight, int inputs, int outputs, const float* const* x, int rows, float* to, int64_t stride);
};

}  // namespace kvfold
