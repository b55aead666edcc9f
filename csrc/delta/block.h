// Turns a few tokens into one update of the state, so that the state is stored once for all of them.
//
// With S the state before the block, token j recalls S^T (its key, decayed since the block began), plus the update
// of each earlier token i times the overlap of their keys, decayed from i to j. Its output follows likewise.
// Decays are only ever multiplied together, so no strength of gate can overflow.
#pragma once

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::delta {

constexpr float kNormEpsilon = 1e-6f;
// Half of the vector registers hold sums.
constexpr int kSums = kRegisters / 2;
constexpr int kMaxTokens = 4;

// An odd number of cache lines, so that the same channel of each row falls in another set.
constexpr int padded(int width) { return round_up(width, 32) + 16; }
typedef float Row[padded(kMaxDeltaWidth)];

struct Block {
  Row reads[2 * kMaxTokens];  // each token's key, then its query, decayed since the block began
  Row writes[kMaxTokens];     // keys, decayed until the block ends
  Row values[kMaxTokens];     // they become the outputs
  Row decay;                  // over the whole block
  Row gate;
  float key_overlap[kMaxTokens][kMaxTokens], query_overlap[kMaxTokens][kMaxTokens], beta[kMaxTokens];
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

// Adds tokens 0 to kToken of the block that begins at `start`.
template <int kToken> void add_tokens(const DeltaRule& rule, const DeltaTask& task, int64_t start, Block& block) {
  if constexpr (kToken > 0) add_tokens<kToken - 1>(rule, task, start, block);
  const int64_t token = start + kToken;
  const int width = rule.key_width;
  const bool channel_gate = rule.channel_gate;
  float *key = block.reads[2 * kToken], *query = block.reads[2 * kToken + 1];
  read_row(task.k, 0, token, width, key);
  read_row(task.q, 0, token, width, query);
  read_row(task.v, 0, token, task.width, block.values[kToken]);
  if (channel_gate) read_row(task.g, 0, token, width, block.gate);
  block.beta[kToken] = read_scalar(task.beta, token);
  const float key_scale = rule.normalize ? inverse_length(key, width) : 1;
  const float query_scale = rule.scale * (rule.normalize ? inverse_length(query, width) : 1);

  Floats decay = channel_gate ? Floats{} : decay_of(splat(read_scalar(task.g, token)));
  Floats with_key[kToken + 1] = {}, with_query[kToken + 1] = {};
  for (int c = 0; c < width; c += kLanes) {
    if (channel_gate) decay = decay_of(load(block.gate + c));
    const Floats k = load(key + c) * key_scale, q = load(query + c) * query_scale;
    const Floats so_far = kToken ? load(block.decay + c) * decay : decay;
    store(block.decay + c, so_far);
    store(key + c, k * so_far);
    store(query + c, q * so_far);
    KVFOLD_UNROLL for (int i = 0; i <= kToken; ++i) {
      const Floats written = i < kToken ? load(block.writes[i] + c) * decay : k;
      store(block.writes[i] + c, written);
      with_key[i] = fused(k, written, with_key[i]);
      with_query[i] = fused(q, written, with_query[i]);
    }
  }
  KVFOLD_UNROLL for (int i = 0; i <= kToken; ++i) {
    if (i < kToken) block.key_overlap[kToken][i] = sum_lanes(with_key[i]);
    block.query_overlap[kToken][i] = sum_lanes(with_query[i]);
  }
}

}  // namespace kvfold::KVFOLD_BUILD::delta
