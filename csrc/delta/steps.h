// Turns tokens into the float32 steps that the recurrence applies to its state.
//
// Decaying the state is a quarter of the arithmetic, so it is put off: the true state is the stored one times
// `pending`, a factor for each key channel. Vectors that read the state are multiplied by that factor, and the
// key that writes to it is divided. A step settles the factor before it can leave float32's comfortable range.
#pragma once

#include "../kernels/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::delta {

constexpr float kNormEpsilon = 1e-6f;
constexpr float kLeastPending = 0x1p-30f, kMostPending = 0x1p30f;

struct Step {
  float *read_key, *write_key, *query, *pending;  // of the key width
  float* value;                                   // becomes the output
  float beta;
  bool settles;
};

// 2^128 is built as infinity, and NaN passes through.
KVFOLD_INLINE Floats decay_of(Floats g) { return exp2_lanes(minimum(splat(128), g * kLog2e)); }

KVFOLD_INLINE float read_scalar(const Rows& rows, int64_t token) {
  const uint8_t* from = rows.data + token * rows.token_stride;
  if (rows.dtype == Codec::f32) return load<float>(from);
  const Halves bits = Halves{} + load<uint16_t>(from);
  return (rows.dtype == Codec::bf16 ? from_bf16(bits) : from_f16(bits))[0];
}

KVFOLD_INLINE float inverse_length(const float* x, int width) {
  Floats squares{};
  for (int c = 0; c < width; c += kLanes) squares = fused(load(x + c), load(x + c), squares);
  return 1 / __builtin_sqrtf(sum_lanes(squares) + kNormEpsilon);
}

KVFOLD_INLINE Rows from_channel(Rows rows, int channel) {
  rows.data += channel * rows.channel_stride;
  return rows;
}

// `carried` is the factor that the step before left pending, or null if it settled.
inline void prepare(const DeltaRule& rule, const DeltaTask& task, int64_t token, const float* carried, bool is_last,
                    Step& step) {
  const int width = rule.key_width;
  float *read_key = step.read_key, *write_key = step.write_key, *query = step.query, *pending = step.pending;
  read_row(task.k, 0, token, width, write_key);
  read_row(task.q, 0, token, width, query);
  read_row(from_channel(task.v, task.first), 0, token, task.count, step.value);
  step.beta = read_scalar(task.beta, token);

  Floats least = splat(1), most = least;
  if (rule.channel_gate) {
    read_row(task.g, 0, token, width, pending);
    for (int c = 0; c < width; c += kLanes) {
      const Floats factor = decay_of(load(pending + c)) * (carried ? load(carried + c) : splat(1));
      least = minimum(factor, least), most = maximum(factor, most);
      store(pending + c, factor);
    }
  } else {
    least = most = decay_of(splat(read_scalar(task.g, token))) * (carried ? *carried : 1);
    for (int c = 0; c < width; c += kLanes) store(pending + c, least);
  }
  const bool settles = is_last || any_above(splat(kLeastPending), least) || any_above(most, splat(kMostPending));
  step.settles = settles;

  const float key_scale = rule.normalize ? inverse_length(write_key, width) : 1;
  const float query_scale = rule.scale * (rule.normalize ? inverse_length(query, width) : 1);
  for (int c = 0; c < width; c += kLanes) {
    const Floats factor = load(pending + c), k = load(write_key + c) * key_scale, q = load(query + c) * query_scale;
    store(read_key + c, k * factor);
    store(write_key + c, settles ? k : k / factor);
    store(query + c, settles ? q : q * factor);
  }
}

// A head's rows lie a page or more apart, which is too far for the processor to guess.
KVFOLD_INLINE void prefetch_row(const Rows& rows, int64_t token, int first, int width) {
  if (rows.channel_stride > 4) return;
  const uint8_t* row = rows.data + token * rows.token_stride + first * rows.channel_stride;
  for (int offset = 0; offset < width * rows.channel_stride; offset += 64) __builtin_prefetch(row + offset, 0, 2);
}

KVFOLD_INLINE void prefetch_token(const DeltaRule& rule, const DeltaTask& task, int64_t token) {
  prefetch_row(task.q, token, 0, rule.key_width);
  prefetch_row(task.k, token, 0, rule.key_width);
  prefetch_row(task.v, token, task.first, task.count);
  prefetch_row(task.g, token, 0, rule.channel_gate ? rule.key_width : 1);
  prefetch_row(task.beta, token, 0, 1);
  prefetch_row(task.output, token, task.first, task.count);
}

}  // namespace kvfold::KVFOLD_BUILD::delta
