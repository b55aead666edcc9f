// The recurrence. Value channels are independent, so a tile of them stays in the first-level cache for a chunk of
// tokens. One sweep over the tile applies a token's update, reads its output, and reads for the next token's key.
#pragma once

#include "steps.h"

namespace kvfold::KVFOLD_BUILD::delta {

constexpr int kChunk = 32;
constexpr int kTileVectors = 4;

// Some value channels of the state, a row for each key channel.
struct Tile {
  float* data;
  int64_t stride;
};

// What a sweep keeps in registers: S^T k for the coming token, which turns into its update.
template <int kVectors> struct Sweeper {
  const int key_width, channel;
  Floats recalled[kVectors] = {};

  KVFOLD_INLINE void recall(Tile from, const float* key) {
    for (int i = 0; i < key_width; ++i, from.data += from.stride) {
      KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n)
        recalled[n] = fused(load(from.data + n * kLanes), splat(key[i]), recalled[n]);
    }
  }

  template <bool kSettles, bool kRecalls>
  KVFOLD_INLINE void advance(Tile from, Tile to, const Step step, const float* next_key) {
    Floats update[kVectors], output[kVectors];
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) {
      update[n] = (load(step.value + channel + n * kLanes) - recalled[n]) * step.beta;
      recalled[n] = output[n] = Floats{};
    }
    for (int i = 0; i < key_width; ++i, from.data += from.stride, to.data += to.stride) {
      const Floats key = splat(step.write_key[i]), query = splat(step.query[i]), factor = splat(step.pending[i]);
      const Floats next = kRecalls ? splat(next_key[i]) : Floats{};
      KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) {
        Floats state = load(from.data + n * kLanes);
        state = fused(key, update[n], kSettles ? state * factor : state);
        store(to.data + n * kLanes, state);
        output[n] = fused(state, query, output[n]);
        if (kRecalls) recalled[n] = fused(state, next, recalled[n]);
      }
    }
    KVFOLD_UNROLL for (int n = 0; n < kVectors; ++n) store(step.value + channel + n * kLanes, output[n]);
  }
};

struct Chunk {
  const DeltaRule& rule;
  const DeltaTask& task;
  const Step* steps;
  int64_t start;
  int count;
};

inline void copy_tile(Tile from, Tile to, int rows, int width) {
  for (int i = 0; i < rows; ++i) memcpy(to.data + i * to.stride, from.data + i * from.stride, 4 * width);
}

// Between its first token and its last, a tile lives packed in `scratch`.
template <int kVectors> void run_tile(const Chunk& chunk, int channel, float* scratch) {
  const DeltaRule& rule = chunk.rule;
  const DeltaTask& task = chunk.task;
  const int rows = rule.key_width, width = lesser(kVectors * kLanes, task.count - channel);
  const bool is_whole = width == kVectors * kLanes, ends = chunk.start + chunk.count == rule.tokens;
  const Tile packed{scratch + channel * rows, kVectors * kLanes};
  const Tile last{task.final_state + task.first + channel, rule.value_width};
  Tile from = packed;
  if (chunk.start == 0) {
    if (!task.initial_state || !is_whole) memset(packed.data, 0, 4 * rows * packed.stride);
    if (task.initial_state) {
      const Tile initial{const_cast<float*>(task.initial_state) + task.first + channel, rule.value_width};
      if (is_whole) from = initial;
      else copy_tile(initial, packed, rows, width);
    }
  }
  Sweeper<kVectors> sweeper{rows, channel};
  const Step* step = chunk.steps;
  sweeper.recall(from, step->read_key);
  for (int t = 0;; ++t, ++step, from = packed) {
    if (const int64_t ahead = chunk.start + kChunk + t; channel == 0 && ahead < rule.tokens)
      prefetch_token(rule, task, ahead);
    if (t == chunk.count - 1) break;
    if (step->settles) sweeper.template advance<true, true>(from, packed, *step, step[1].read_key);
    else sweeper.template advance<false, true>(from, packed, *step, step[1].read_key);
  }
  sweeper.template advance<true, false>(from, ends && is_whole ? last : packed, *step, nullptr);
  if (ends && !is_whole) copy_tile(packed, last, rows, width);
}

// The widest tiles that fit, then narrower ones. Only a tile of one vector may be ragged.
template <int kVectors> void run_tiles(const Chunk& chunk, int channel, float* scratch) {
  constexpr int kNeeded = kVectors == 1 ? 1 : kVectors * kLanes;
  for (; channel + kNeeded <= chunk.task.count; channel += kVectors * kLanes)
    run_tile<kVectors>(chunk, channel, scratch);
  if constexpr (kVectors > 1) run_tiles<kVectors / 2>(chunk, channel, scratch);
}

inline size_t scratch_floats(const DeltaRule& rule, int count) {
  const size_t keys = round_up(rule.key_width, kLanes), values = round_up(count, kLanes);
  return rule.key_width * values + kChunk * (4 * keys + values);
}

inline void run(const DeltaRule& rule, const DeltaTask& task, float* scratch) {
  const int keys = round_up(rule.key_width, kLanes), values = round_up(task.count, kLanes);
  Step steps[kChunk];
  for (int t = 0; t < lesser<int64_t>(kChunk, rule.tokens); ++t) {
    float* at = scratch + rule.key_width * values + t * (4 * keys + values);
    steps[t] = {at, at + keys, at + 2 * keys, at + 3 * keys, at + 4 * keys, 0, false};
  }
  const Rows output = from_channel(task.output, task.first);
  for (int64_t start = 0; start < rule.tokens; start += kChunk) {
    const int count = int(lesser<int64_t>(kChunk, rule.tokens - start));
    for (int t = 0; t < count; ++t) {
      const float* carried = t && !steps[t - 1].settles ? steps[t - 1].pending : nullptr;
      prepare(rule, task, start + t, carried, t == count - 1, steps[t]);
    }
    run_tiles<kTileVectors>({rule, task, steps, start, count}, 0, scratch);
    for (int t = 0; t < count; ++t) write_row(output, 0, start + t, task.count, steps[t].value);
  }
}

}  // namespace kvfold::KVFOLD_BUILD::delta
