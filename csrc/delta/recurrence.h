// The recurrence. Value channels are independent, so a block of tokens reads and updates the state in tiles of them
// that fit the first-level cache: three multiply-adds for each element and token, and one store for each block.
#pragma once

#include "lookahead.h"

namespace kvfold::KVFOLD_BUILD::delta {

constexpr int kTileWidth = kSums / 4 * kLanes;

// A row for each key channel. The working state keeps each tile together, so that it is read in order.
struct State {
  float* data;
  int64_t stride, tile_stride = kTileWidth;
  float* at(int channel) const { return data + channel / kTileWidth * tile_stride + channel % kTileWidth; }
};

struct Pass {
  Block& block;
  Lookahead& ahead;
  State from, to;
  int key_width, value_width;
};

// S^T x for each of kCount rows x.
template <int kCount, int kVectors>
__attribute__((noinline)) void recall(const Pass& pass, int channel, const Row* rows, Floats (*results)[kVectors]) {
  Floats sums[kCount][kVectors] = {};
  const float *from = pass.from.at(channel), *end = rows[0] + pass.key_width;
  _Pragma("GCC unroll 2") for (const float* x = rows[0]; x != end; ++x, from += pass.from.stride) {
    asm("" : "+r"(x));  // or GCC 12 keeps and advances a pointer for each row
    Floats state[kVectors];
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) state[n] = in_register(load(from + n * kLanes));
    KVFOLD_UNROLL for (int r = 0; r < kCount; ++r) {
      KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n)
        sums[r][n] = fused(state[n], splat(load<float>(reinterpret_cast<const char*>(x) + r * sizeof(Row))), sums[r][n]);
    }
  }
  KVFOLD_UNROLL for (int r = 0; r < kCount; ++r) {
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) results[r][n] = sums[r][n];
  }
}

template <int kTokens, int kVectors> void run_tile(const Pass pass, int channel) {
  Block& block = pass.block;
  constexpr int kTogether = 2 * kTokens * kVectors > kSums ? kSums / kVectors : 2 * kTokens;
  Floats recalled[2 * kTokens][kVectors], updates[kTokens][kVectors];
  for (int r = 0; r < 2 * kTokens; r += kTogether) recall<kTogether>(pass, channel, block.reads + r, recalled + r);

  KVFOLD_UNROLL for (int j = 0; j < kTokens; ++j) {
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) {
      float* value = block.values[j] + channel + n * kLanes;
      Floats expected = recalled[2 * j][n], output = recalled[2 * j + 1][n];
      KVFOLD_UNROLL for (int i = 0; i < j; ++i) {
        expected = fused(updates[i][n], splat(block.key_overlap[j][i]), expected);
        output = fused(updates[i][n], splat(block.query_overlap[j][i]), output);
      }
      updates[j][n] = (load(value) - expected) * block.beta[j];
      store(value, fused(updates[j][n], splat(block.query_overlap[j][j]), output));
    }
  }

  const float* from = pass.from.at(channel);
  float* to = pass.to.at(channel);
  int fetched = pass.ahead.fetched;
  const int listed = pass.ahead.count;
  const int64_t from_stride = pass.from.stride, to_stride = pass.to.stride, key_width = pass.key_width;
  for (int64_t i = 0; i < key_width; ++i, from += from_stride, to += to_stride) {
    if (i % (kLanes == 16 ? 1 : 4) == 0 && fetched < listed) __builtin_prefetch(pass.ahead.lines[fetched++], 0, 2);
    Floats state[kVectors];
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) state[n] = load(from + n * kLanes) * block.decay[i];
    KVFOLD_UNROLL for (int j = 0; j < kTokens; ++j) {
      KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n)
        state[n] = fused(updates[j][n], splat(block.writes[j][i]), state[n]);
    }
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) store(to + n * kLanes, state[n]);
  }
  pass.ahead.fetched = fetched;
}

// The widest tiles that the registers allow, then narrower ones.
template <int kTokens, int kVectors> void run_tiles(const Pass& pass, int channel = 0) {
  for (; channel + kVectors * kLanes <= pass.value_width; channel += kVectors * kLanes)
    run_tile<kTokens, kVectors>(pass, channel);
  if constexpr (kVectors > 1) run_tiles<kTokens, kVectors / 2>(pass, channel);
}

// The longest blocks, then shorter ones. The last of all writes to `last`.
template <int kTokens>
void run_blocks(const DeltaRule& rule, const DeltaTask& task, int64_t start, Pass& pass, State last) {
  for (; start + kTokens <= rule.tokens; start += kTokens, pass.from = pass.to) {
    if (start + kTokens == rule.tokens) pass.to = last;
    add_tokens<kTokens - 1>(rule, task, start, pass.block);
    pass.ahead.list(rule, task, start + kTokens);
    if (kTokens == 1 && pass.from.tile_stride == kTileWidth && pass.to.tile_stride == kTileWidth) run_tiles<1, kSums / 2>(pass);
    else run_tiles<kTokens, kSums / 4>(pass);
    for (int j = 0; j < kTokens; ++j) write_row(task.output, 0, start + j, task.width, pass.block.values[j]);
  }
  if constexpr (kTokens > 1) run_blocks<kTokens / 2>(rule, task, start, pass, last);
}

// Strong decays multiply to subnormal numbers, on which many x86 processors are a hundred times slower.
struct FlushToZero {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8000); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

struct alignas(64) Scratch {
  Block block;
  Lookahead ahead;
};

inline size_t scratch_bytes(int key_width, int width) { return sizeof(Scratch) + 4 * key_width * round_up(width, kTileWidth); }

inline void copy(State from, State to, int rows, int width) {
  for (int c = 0; c < width; c += kTileWidth)
    for (int i = 0; i < rows; ++i) memcpy(to.at(c) + i * to.stride, from.at(c) + i * from.stride, 4 * lesser(kTileWidth, width - c));
}

inline void run(const DeltaRule& rule, const DeltaTask& task, void* memory) {
  [[maybe_unused]] const FlushToZero flush;
  Scratch* scratch = static_cast<Scratch*>(memory);
  const State working{reinterpret_cast<float*>(scratch + 1), kTileWidth, kTileWidth * rule.key_width};
  const State initial{const_cast<float*>(task.initial_state), rule.value_width};
  const State last{task.final_state, rule.value_width};
  // Rows of whole vectors are read from the caller's state and written to the result with no copy.
  const bool is_ragged = task.width % kLanes, starts_in_place = initial.data && !is_ragged;
  if (!starts_in_place) memset(working.data, 0, 4 * rule.key_width * round_up(task.width, kTileWidth));
  if (initial.data && is_ragged) copy(initial, working, rule.key_width, task.width);
  Pass pass{scratch->block, scratch->ahead, starts_in_place ? initial : working,
            working,        rule.key_width, round_up(task.width, kLanes)};
  run_blocks<kMaxTokens>(rule, task, 0, pass, is_ragged ? working : last);
  if (is_ragged) copy(working, last, rule.key_width, task.width);
}

}  // namespace kvfold::KVFOLD_BUILD::delta
