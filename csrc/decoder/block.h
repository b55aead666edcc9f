// Half of a decoder layer: a norm, products into attention or a gated activation, a product out of it, and the sum with
// the input. Each part is optional, so that it also serves a norm, an attention module or an MLP alone.
#pragma once

#include <vector>

#include "../attention/types.h"
#include "../linear/schedule.h"

namespace kvfold {

struct DecoderBlock {
  int width;  // of a token
  Norm before, after;
  std::vector<Matrix> inward;  // queries, keys and values, or gates and values; in one matrix or several
  Matrix outward;
  float residual;  // the block's share in the sum with its input, or 0 for no sum
  Activation activation;

  int layer;  // the cache's, or -1 if this is not attention
  int heads, kv_heads, head_width;
  Norm query_norm, key_norm;
  Softmax softmax;

  int64_t inward_outputs() const;
  double operations(int64_t tokens) const;
};

// Token t turns by row `t % count`.
struct Turns {
  Rows cos, sin;
  int64_t count;
  int width;
};

// Rows here hold all of a token's heads, one after another. `output` may be `input`.
// `gains` is null or [KV heads, head width], as in `kvfold.formats.gains`.
void run_mlp(const DecoderBlock& block, int64_t tokens, const Rows& input, const Rows& output);  // or a norm alone
void project(const DecoderBlock& block, int64_t tokens, const Rows& input, const Turns& turns, const float* gains,
             const Rows (&queries_keys_values)[3]);
void finish(const DecoderBlock& block, int64_t tokens, const Rows& attended, const Rows& input, const Rows& output);

}  // namespace kvfold
