// What a program does to a token between its products, in float32.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::token {

// Calls `visit(get, put)` for each vector of a row. The row may end where another begins, so the last is cut short.
template <class Visit> KVFOLD_INLINE void each_vector(int width, Visit&& visit) {
  int c = 0;
  for (; c + kLanes <= width; c += kLanes)
    visit([c](const float* x) { return load(x + c); }, [c](float* to, Floats x) { store(to + c, x); });
  if (const size_t bytes = 4 * size_t(width - c)) {
    const auto get = [=](const float* x) {
      Floats some{};
      return memcpy(&some, x + c, bytes), some;
    };
    visit(get, [=](float* to, Floats x) { memcpy(to + c, &x, bytes); });
  }
}

inline void normalise(const Norm& norm, int width, int count, const float* x, float* to) {
  constexpr int kPart = 512;
  alignas(64) float weight[kPart];
  for (int head = 0; head < count; ++head, x += width, to += width) {
    Floats squares{};
    each_vector(width, [&](auto get, auto) { squares = fused(get(x), get(x), squares); });
    const float gain = 1 / __builtin_sqrtf(sum_lanes(squares) / width + norm.epsilon);
    for (int first = 0; first < width; first += kPart) {
      const int size = lesser(kPart, width - first);
      if (head == 0 || width > kPart) {
        if (norm.weight.data) read_row(from_channel(norm.weight, first), 0, 0, size, weight);
        else memset(weight, 0, sizeof weight);
      }
      each_vector(size, [&](auto get, auto put) { put(to + first, get(x + first) * gain * (get(weight) + norm.offset)); });
    }
  }
}

inline void turn(Pairing pairing, const float* __restrict cos, const float* __restrict sin, int width, const float* __restrict x,
                 float* __restrict to) {
  const int half = width / 2;
  if (pairing == Pairing::halves)
    return each_vector(half, [&](auto get, auto put) {
      put(to, get(x) * get(cos) - get(x + half) * get(sin));
      put(to + half, get(x + half) * get(cos + half) + get(x) * get(sin + half));
    });
  const int step = pairing == Pairing::neighbours ? 2 : 1, apart = pairing == Pairing::neighbours ? 1 : half;
  for (int c = 0; c < half; ++c) {
    to[c * step] = x[2 * c] * cos[c] - x[2 * c + 1] * sin[c];
    to[c * step + apart] = x[2 * c + 1] * cos[c] + x[2 * c] * sin[c];
  }
}

KVFOLD_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp2_lanes(magnitude(x) * -kLog2e);
  return (x < 0 ? decay : splat(1)) / (1.0f + decay);
}

// log(1 + u) is twice the inverse tanh of u / (2 + u), whose series is short for u up to 1.
KVFOLD_INLINE Floats softplus(Floats x) {
  const Floats decay = exp2_lanes(magnitude(x) * -kLog2e), z = decay / (2.0f + decay);
  Floats series = splat(1.0f / 13);
  KVFOLD_UNROLL for (int odd = 11; odd > 0; odd -= 2) series = fused(series, z * z, splat(1.0f / odd));
  return fused(2.0f * z, series, x < 0 ? Floats{} : x);
}

inline void gate(const Gating& gating, int width, const float* gates, const float* values, float* to) {
  const auto apply = [&](auto activate) __attribute__((always_inline)) {
    each_vector(width, [&](auto get, auto put) { put(to, activate(get(gates), values ? get(values) : splat(1))); });
  };
  const Floats limit = splat(gating.limit);
  switch (gating.activation) {
    case Activation::silu: return apply([](Floats x, Floats y) { return x * sigmoid(x) * y; });
    case Activation::gelu_tanh:
      return apply([](Floats x, Floats y) { return x * sigmoid(fused(x * x, splat(0.0713548163f), splat(1.5957691216f)) * x) * y; });
    case Activation::sigmoid: return apply([](Floats x, Floats y) { return sigmoid(x) * y; });
    case Activation::softplus: return apply([](Floats x, Floats y) { return softplus(x) * y; });
    case Activation::capped: return apply([&](Floats x, Floats y) { return limit * tanh_lanes(x / limit) * y; });
    case Activation::clamped:
      return apply([&](Floats x, Floats y) {
        x = x > limit ? limit : x, y = y > limit ? limit : y < -limit ? -limit : y;
        return x * sigmoid(x * gating.alpha) * (y + 1.0f);
      });
    default: return apply([](Floats x, Floats y) { return x * y; });
  }
}

inline void add(int width, float x_share, const float* x, float y_share, const float* y, float* to) {
  each_vector(width, [&](auto get, auto put) { put(to, y ? get(x) * x_share + get(y) * y_share : get(x) * x_share); });
}

// Each input is rounded as the state will hold it, so that the result does not depend on where a text is cut.
inline void convolve(const Convolution& job) {
  const int taps = job.taps, channels = job.channels;
  alignas(64) float given[kMaxTaps * kConvolvedChannels], weights[kMaxTaps][kConvolvedChannels], bias[kConvolvedChannels] = {};
  alignas(64) float window[kMaxTaps][kConvolvedChannels], sums[kConvolvedChannels];
  read_row(job.weight, 0, 0, taps * channels, given);
  const auto untangle = [&](int taps) __attribute__((always_inline)) {
    for (int c = 0; c < channels; ++c)
      for (int tap = 0; tap < taps; ++tap) weights[tap][c] = given[c * taps + tap];
  };
  taps == 4 ? untangle(4) : untangle(taps);  // the usual count, as a constant, lets the compiler use shuffles
  if (job.bias.data) read_row(job.bias, 0, 0, channels, bias);
  for (int tap = 0; tap + 1 < taps; ++tap) {
    if (job.before.data) read_row(job.before, 0, tap, channels, window[tap]);
    else memset(window[tap], 0, sizeof window[tap]);
  }
  Rows rounded = job.after;
  rounded.data = reinterpret_cast<uint8_t*>(given);
  for (int64_t token = 0; token < job.tokens; ++token) {
    const uint8_t* input = job.input.data + token * job.input.token_stride;
    if (token + 2 < job.tokens)
      for (int at = 0; at < 4 * channels; at += 64) __builtin_prefetch(input + 2 * job.input.token_stride + at);
    read_row(job.input, 0, token, channels, sums);
    write_row(rounded, 0, 0, channels, sums);
    read_row(rounded, 0, 0, channels, window[(token + taps - 1) % taps]);
    for (int tap = 0; tap < taps; ++tap) {
      const float *x = window[(token + tap) % taps], *so_far = tap ? sums : bias;
      each_vector(channels, [&](auto get, auto put) { put(sums, fused(get(x), get(weights[tap]), get(so_far))); });
    }
    gate({job.activation, 0, 0}, channels, sums, nullptr, reinterpret_cast<float*>(job.output.data + token * job.output.token_stride));
  }
  for (int tap = 0; tap + 1 < taps; ++tap) write_row(job.after, 0, tap, channels, window[(job.tokens + tap) % taps]);
}

// A few rows of the weight are decoded at a time, and added to every row's sums.
inline void multiply_columns(const Rows& weight, int inputs, int outputs, const float* const* x, int rows, float* to, int64_t stride) {
  constexpr int kInputs = 8, kColumns = 256;
  alignas(64) float decoded[kInputs][kColumns];
  for (int row = 0; row < rows; ++row) memset(to + row * stride, 0, 4 * size_t(outputs));
  for (int input = 0; input < inputs; input += kInputs) {
    const int count = lesser(kInputs, inputs - input);
    if (count < kInputs) memset(decoded, 0, sizeof decoded);
    for (int first = 0; first < outputs; first += kColumns) {
      const int columns = lesser(kColumns, outputs - first);
      for (int i = 0; i < count; ++i) read_row(from_channel(weight, first), 0, input + i, columns, decoded[i]);
      for (int row = 0; row < rows; ++row) {
        Floats factors[kInputs];
        KVFOLD_UNROLL for (int i = 0; i < kInputs; ++i) factors[i] = splat(i < count ? x[row][input + i] : 0);
        float* sums = to + row * stride + first;
        each_vector(columns, [&](auto get, auto put) {
          Floats sum = get(sums);
          KVFOLD_UNROLL for (int i = 0; i < kInputs; ++i) sum = fused(get(decoded[i]), factors[i], sum);
          put(sums, sum);
        });
      }
    }
  }
}

}  // namespace kvfold::KVFOLD_BUILD::token
