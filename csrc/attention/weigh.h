// The attention that each token receives, in two sweeps over the keys: one finds each row's
// normaliser, and the other pools the weights over rows.
#pragma once

#include "attend.h"

namespace kvfold::KVFOLD_BUILD {

// Calls `visit(row, page, logits)` for each row of the task that sees some of a page.
template <class Visit> KVFOLD_INLINE void for_each_logits(const Task& task, Scorer& scorer, Visit&& visit) {
  for_each_page(
      task, [&](const Run& run) { scorer.start_run(task, run); },
      [&](const Run& run, const Page& page) {
        scorer.start_page(*run.layout, page);
        for (int first = 0; first < task.rows; first += kTileRows) {
          const int count = lesser(kTileRows, task.rows - first);
          if (!scorer.score(*run.layout, page, first, count, [](int, const float*) { return true; })) continue;
          for (int r = 0; r < count; ++r) visit(first + r, page, scorer.logits[r]);
        }
      });
}

// Writes each row's largest logit and the reciprocal of its denominator.
inline void normalise(const Softmax& softmax, const Task& task, void* scratch, float* normalisers) {
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  Scorer scorer(softmax, task.rows, arena);
  float* peaks = arena.take<float>(task.rows);
  Floats* totals = arena.take<Floats>(task.rows);
  for (int r = 0; r < task.rows; ++r) {
    const float* sinks = task.stream->sinks;
    const float sink = sinks ? sinks[(task.first_row + r) % softmax.group] * kLog2e : -kInfinity;
    peaks[r] = greater(kNoScore, sink);
    totals[r] = lane_numbers() == 0 ? exp2_lanes(splat(sink - peaks[r])) : Floats{};
  }
  for_each_logits(task, scorer, [&](int row, const Page&, const float* logits) {
    const Floats largest = largest_logits(logits);
    if (any_above(largest, splat(peaks[row]))) {
      const float peak = max_lanes(largest);
      totals[row] *= exp2_lanes(splat(peaks[row] - peak));
      peaks[row] = peak;
    }
    for (int t = 0; t < kMaxPageTokens; t += kLanes) totals[row] += exp2_lanes(load(logits + t) - peaks[row]);
  });
  for (int r = 0; r < task.rows; ++r) {
    const float total = sum_lanes(totals[r]);
    normalisers[2 * r] = peaks[r];
    normalisers[2 * r + 1] = total == 0 ? 0 : 1 / total;
  }
}

inline void weigh(const Softmax& softmax, const Task& task, void* scratch, const float* normalisers, bool by_maximum) {
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  Scorer scorer(softmax, task.rows, arena);
  float* const output = reinterpret_cast<float*>(task.stream->output.data);
  for_each_logits(task, scorer, [&](int row, const Page& page, const float* logits) {
    alignas(64) float weights[kMaxPageTokens];
    for (int t = 0; t < kMaxPageTokens; t += kLanes)
      store(weights + t, exp2_lanes(load(logits + t) - normalisers[2 * row]) * normalisers[2 * row + 1]);
    float* to = output + (page.origin + page.begin);
    const float* from = weights + page.begin;
    const int count = page.end - page.begin;
    if (by_maximum) for (int t = 0; t < count; ++t) to[t] = greater(from[t], to[t]);
    else for (int t = 0; t < count; ++t) to[t] += from[t];
  });
}

}  // namespace kvfold::KVFOLD_BUILD
