// Attention over pages with a running softmax, and the merge of partial results.
#pragma once

#include "scores.h"

namespace kvfold::KVFOLD_BUILD {

// Finite, so that a row which has seen only hidden keys does not compute infinity minus infinity.
constexpr float kNoScore = -3e38f;

KVFOLD_INLINE Floats largest_logits(const float* logits) {
  Floats largest = splat(kNoScore);
  KVFOLD_UNROLL
  for (int v = 0; v < kPageVectors; ++v) largest = maximum(load(logits + v * kLanes), largest);
  return largest;
}

class Accumulator {
 public:
  Accumulator(const Softmax& softmax, int rows, Arena& arena)
      : rows_(rows), width_(softmax.value_width), stride_(round_up(width_, 16)) {
    outputs_ = arena.take<float>(rows * stride_);
    peaks_ = arena.take<float>(rows);
    totals_ = arena.take<Floats>(rows);
    code_offsets_ = arena.take<Floats>(rows);
  }

  void clear() {
    memset(outputs_, 0, sizeof(float) * rows_ * stride_);
    for (int r = 0; r < rows_; ++r) {
      peaks_[r] = kNoScore;
      totals_[r] = code_offsets_[r] = Floats{};
    }
  }

  // Moves the outputs into the basis of `codec`. Integer codes are summed as they are stored,
  // unsigned, so their zero point comes off here, once.
  void start_run(Codec codec) {
    if (codec == codec_) return;
    for (int r = 0; r < rows_; ++r) {
      float* output = outputs_ + r * stride_;
      if (is_integer(codec_)) {
        const float offset = zero_code(codec_) * sum_lanes(code_offsets_[r]);
        for (int c = 0; c < width_; ++c) output[c] -= offset;
        code_offsets_[r] = Floats{};
        unrotate(output, width_);
      }
      if (is_integer(codec)) rotate(output, width_);
    }
    codec_ = codec;
  }

  KVFOLD_INLINE void start_page(const Layout& layout, const Page& page) {
    load_scales(layout.values, page, scales_, nullptr);
    // Slots outside the page's range may hold anything.
    if (page.begin > 0 || page.end < kMaxPageTokens)
      for (int v = 0; v < kPageVectors; ++v) {
        const Ints slots = lane_numbers() + v * kLanes;
        scales_[v] = ((slots >= page.begin) & (slots < page.end)) ? scales_[v] : Floats{};
      }
  }

  KVFOLD_INLINE void add(const Layout& layout, const Page& page, const Scorer& scorer, int first, int count) {
    const bool integer = is_integer(codec_);
    alignas(64) float weights[kTileRows][kMaxPageTokens];
    float gains[kTileRows];
    for (int r = 0; r < count; ++r) {
      Floats x[kPageVectors];
      exponentiate(scorer.logits[r], first + r, x);
      if (integer) {
        gains[r] = round_weights(x, first + r, reinterpret_cast<uint8_t*>(weights[r]));
      } else {
        gains[r] = 1;
        KVFOLD_UNROLL
        for (int v = 0; v < kPageVectors; ++v) store(weights[r] + v * kLanes, x[v]);
      }
    }
    const Plane& values = layout.values;
    product(codec_, count,
            {page.bytes + values.codes, values.padded_width, width_, scorer.begin[0], scorer.end[count - 1], weights,
             sizeof weights[0], outputs_ + first * stride_, stride_, gains, page.next + values.codes});
  }

  void write_partial(float* partial) {
    start_run(Codec::f32);
    for (int r = 0; r < rows_; ++r, partial += kPartialHeader + width_) {
      partial[0] = peaks_[r];
      partial[1] = sum_lanes(totals_[r]);
      memcpy(partial + kPartialHeader, outputs_ + r * stride_, sizeof(float) * width_);
    }
  }

 private:
  KVFOLD_INLINE void exponentiate(const float* logits, int row, Floats* weights) {
    const Floats largest = largest_logits(logits);
    Floats total{};
    if (any_above(largest, splat(peaks_[row]))) raise_peak(row, max_lanes(largest));
    const float peak = peaks_[row];
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const Floats weight = exp2_lanes(load(logits + v * kLanes) - peak);
      total += weight;
      weights[v] = weight * scales_[v];
    }
    totals_[row] += total;
  }

  KVFOLD_INLINE void raise_peak(int row, float peak) {
    const Floats decay = exp2_lanes(splat(peaks_[row] - peak));
    peaks_[row] = peak;
    totals_[row] *= decay;
    code_offsets_[row] *= decay;
    float* output = outputs_ + row * stride_;
    for (int c = 0; c < width_; c += kLanes) store(output + c, load(output + c) * decay);
  }

  // Rounds to 16 bits of the page's largest weight: at 8, a sink token would erase its neighbours.
  KVFOLD_INLINE float round_weights(const Floats* weights, int row, uint8_t* rounded) {
    Floats largest = splat(0x1p-100f), total{};
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) largest = maximum(weights[v], largest);
    const float unit = max_lanes(largest) * (1.0f / 32767);
    const Floats gain = splat(1 / unit);
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const Floats shifted = fused(weights[v], gain, splat(kRounder));
      store(rounded + 2 * v * kLanes, narrow((Words)shifted));
      total += shifted - kRounder;
    }
    code_offsets_[row] = fused(total, splat(unit), code_offsets_[row]);
    return unit;
  }

  const int rows_, width_, stride_;
  Codec codec_ = Codec::f32;
  float *outputs_, *peaks_;
  Floats *totals_, *code_offsets_;
  Floats scales_[kPageVectors] = {};
};

inline size_t scratch_bytes(const Softmax& softmax, int rows) {
  Arena arena{0};
  Scorer(softmax, rows, arena);
  Accumulator(softmax, rows, arena);
  return arena.next + 64;
}

inline void attend(const Softmax& softmax, const Task& task, void* scratch, float* partial) {
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  Scorer scorer(softmax, task.rows, arena);
  Accumulator accumulator(softmax, task.rows, arena);
  accumulator.clear();
  for_each_page(
      task,
      [&](const Run& run) {
        scorer.start_run(task, run);
        accumulator.start_run(run.layout->values.codec);
      },
      [&](const Run& run, const Page& page) {
        const Layout& layout = *run.layout;
        // The products fetch the next page's codes; its scales and centre come after those.
        for (int at = layout.values.codes + layout.values.code_bytes; at < layout.page_bytes; at += 64)
          __builtin_prefetch(page.next + at);
        scorer.start_page(layout, page);
        accumulator.start_page(layout, page);
        for (int first = 0; first < task.rows; first += kTileRows) {
          const int count = lesser(kTileRows, task.rows - first);
          if (scorer.score(layout, page, first, count)) accumulator.add(layout, page, scorer, first, count);
        }
      });
  accumulator.write_partial(partial);
}

// Joins `count` partial results by log-sum-exp. A sink enters the denominator here, once.
inline void merge(const Softmax& softmax, const Task& task, const float* partials, int count) {
  const int width = softmax.value_width;
  const int64_t row_floats = kPartialHeader + width, partial_floats = task.rows * row_floats;
  for (int r = 0; r < task.rows; ++r) {
    const int64_t head = (task.first_row + r) % softmax.group, token = (task.first_row + r) / softmax.group;
    const float* row = partials + r * row_floats;
    const float sink = task.stream->sinks ? task.stream->sinks[head] * kLog2e : -kInfinity;
    float peak = greater(kNoScore, sink);
    for (int i = 0; i < count; ++i) peak = greater(row[i * partial_floats], peak);

    float total = exp2_scalar(sink - peak), output[kMaxWidth];
    memset(output, 0, sizeof(float) * round_up(width, kLanes));
    for (int i = 0; i < count; ++i, row += partial_floats) {
      const float share = exp2_scalar(row[0] - peak);
      total += share * row[1];
      for (int c = 0; c < width; ++c) output[c] += share * row[kPartialHeader + c];
    }
    if (total == 0) memset(output, 0, sizeof(float) * width);
    else for (int c = 0; c < width; ++c) output[c] /= total;
    if (task.stream->output.dtype == Codec::f16)  // as `formats.codecs.saturated`
      for (int c = 0; c < width; c += kLanes) {
        const Floats x = load(output + c);
        store(output + c, magnitude(x) < kInfinity ? minimum(maximum(x, splat(-65504)), splat(65504)) : x);
      }
    write_row(task.stream->output, head, token, width, output);
  }
}

}  // namespace kvfold::KVFOLD_BUILD
