// What a decoder does to one token between its products, in float32.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::decoder {

inline void normalise(const Norm& norm, int width, float* x) {
  if (!norm.weight.data) return;
  Floats squares{};
  for (int c = 0; c < width; c += kLanes) squares = fused(load(x + c), load(x + c), squares);
  const float gain = 1 / __builtin_sqrtf(sum_lanes(squares) / width + norm.epsilon);
  constexpr int kPart = 256;
  Rows weight = norm.weight;
  for (int first = 0; first < width; first += kPart, weight.data += kPart * weight.channel_stride) {
    float part[kPart];
    const int count = lesser(kPart, width - first);
    read_row(weight, 0, 0, count, part);
    for (int c = 0; c < count; c += kLanes) store(x + first + c, load(x + first + c) * gain * (load(part + c) + norm.offset));
  }
}

inline void turn(const float* __restrict cos, const float* __restrict sin, int width, float* __restrict x) {
  const int half = width / 2;
  float* __restrict high = x + half;
  for (int c = 0; c < half; ++c) {
    const float a = x[c], b = high[c];
    x[c] = a * cos[c] - b * sin[c];
    high[c] = b * cos[half + c] + a * sin[half + c];
  }
}

// Both activations are x times the sigmoid of something.
inline void gate(Activation activation, int width, const float* gates, const float* values, float* to) {
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load(gates + c);
    const Floats slope = activation == Activation::silu ? x : fused(x * x, splat(0.0713548163f), splat(1.5957691216f)) * x;
    const Floats decay = exp2_lanes(magnitude(slope) * -kLog2e);
    const Floats result = x * (slope < 0 ? decay : splat(1)) / (1.0f + decay) * load(values + c);
    store(to + c, lane_numbers() < width - c ? result : Floats{});
  }
}

}  // namespace kvfold::KVFOLD_BUILD::decoder
