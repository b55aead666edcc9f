// Attention over pages with a running softmax, and the merge of partial results.
#pragma once

#include "scores.h"

namespace kvfold::KVFOLD_BUILD {

// Finite, so that a row which has seen only hidden keys does not compute infinity minus infinity.
constexpr float kNoScore = -3e38f;

KVFOLD_INLINE Floats largest_logits(const float* logits) {
  Floats even = splat(kNoScore), odd = even;
  KVFOLD_UNROLL
  for (int t = 0; t < kMaxPageTokens; t += 2 * kLanes) even = maximum(load(logits + t), even), odd = maximum(load(logits + t + kLanes), odd);
  return maximum(even, odd);
}

// Spread evenly over (-0.5, 0.5). Rounding with these keeps the sum of many small weights, which would else all be 0.
struct Dither {
  alignas(64) float of[kMaxPageTokens];
  constexpr Dither() : of() {
    for (int slot = 0; slot < kMaxPageTokens; ++slot) of[slot] = (slot * 39 % 64 - 31.5f) / 64;
  }
};
constexpr Dither kDither;

class Accumulator {
 public:
  Accumulator(const Softmax& softmax, int rows, Arena& arena)
      : rows_(rows), width_(softmax.value_width), stride_(round_up(width_, 16)) {
    outputs_ = arena.take<float>(rows * stride_);
    peaks_ = arena.take<float>(rows);
    bars_ = arena.take<float>(rows);
    totals_ = arena.take<Floats>(rows);
    code_offsets_ = arena.take<Floats>(rows);
    values_ = Unpacked(arena.take<Words>(rows < kRowsToUnpack ? 0 : Unpacked::vectors(width_)));
  }

  void clear() {
    memset(outputs_, 0, sizeof(float) * rows_ * stride_);
    for (int r = 0; r < rows_; ++r) {
      peaks_[r] = bars_[r] = kNoScore;
      totals_[r] = code_offsets_[r] = Floats{};
    }
  }

  // For a row that has this partial result elsewhere, beside which its first tokens here need not matter.
  void follow(int row, float peak, float total) { peaks_[row] = peak, bars_[row] = bar_of(peak, total); }

  // Moves the outputs into the basis of `codec`. Integer codes are summed as they are stored,
  // unsigned, so their zero point comes off here, once.
  void start_run(Codec codec) {
    for (int r = 0; r < rows_ && codec != codec_ && !is_clear_; ++r) {
      float* output = outputs_ + r * stride_;
      with_integer_codec(codec_, [&](auto traits) {
        const float offset = traits.kZero * sum_lanes(code_offsets_[r]);
        for (int c = 0; c < stride_; c += kLanes) store(output + c, load(output + c) - offset);
        code_offsets_[r] = Floats{};
      });
      if (is_integer(codec) != is_integer(codec_)) is_integer(codec) ? rotate(output, width_) : unrotate(output, width_);
    }
    is_clear_ = false;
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
    // Rounded weights cannot carry the NaN that marks a value which was not finite.
    poison_ = Floats{};
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) poison_ = fused(scales_[v], Floats{}, poison_);
  }

  // Whether a token would take so much of the row's attention that 8 bits of arithmetic are too few for its page.
  KVFOLD_INLINE bool matters(int row, const float* logits) {
    largest_[row % kTileRows] = largest_logits(logits);
    return any_above(largest_[row % kTileRows], splat(bars_[row]));
  }

  KVFOLD_INLINE void add(const Layout& layout, const Page& page, const Scorer& scorer, int first, int count) {
    Floats weights[kTileRows][kMaxWidth / kLanes];
    alignas(64) RoundedRow rounded[kTileRows];
    Floats heaviest[kTileRows];
    KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) heaviest[r] = splat(1);
    float gains[kTileRows] = {1, 1, 1, 1}, finer_gains[kTileRows], inverses[kTileRows];
    const bool integer = is_integer(codec_), narrow = is_narrow(codec_);
    bool needs_more = false;
    for (int r = 0; r < count; ++r) {
      const bool is_precise = scorer.is_precise[r];
      const Floats largest = is_precise ? largest_logits(scorer.logits[r]) : largest_[r];
      if (any_above(largest, splat(peaks_[first + r]))) raise_peak(first + r, max_lanes(largest));
      heaviest[r] = narrow && !is_precise ? exponentiate<true>(scorer.logits[r], first + r, weights[r])
                                          : exponentiate<false>(scorer.logits[r], first + r, weights[r]);
      if (is_precise) raise_bar(first + r);
      needs_more |= is_precise && narrow;
    }
    with_integer_codec(codec_, [&](auto traits) {
      const Four units = units_of<decltype(traits)>(heaviest);
      store(gains, units), store(inverses, 1 / units);
      for (int r = 0; r < count; ++r) round_weights<decltype(traits)>(weights[r], first + r, rounded[r], gains[r], inverses[r]);
      for (int r = 0; needs_more && r < count; ++r) {
        finer_gains[r] = scorer.is_precise[r] ? gains[r] / 127 : 0;
        round_rest<decltype(traits)>(weights[r], first + r, rounded[r] + kFinerPart, finer_gains[r], inverses[r]);
      }
    });
    const Plane& values = layout.values;
    Product p{page.bytes + values.codes, values.padded_width, width_, scorer.begin[0], scorer.end[count - 1],
              integer ? static_cast<void*>(rounded) : weights, outputs_ + first * stride_, stride_, gains,
              page.to_fetch(first, count), values.codes / kPagesAhead};
    product(codec_, count, p);
    p.coefficients = rounded[0] + kFinerPart, p.gains = finer_gains;
    if (needs_more) product(codec_, count, p);
  }

  bool is_plain() const { return is_integer(codec_) && width_ % kTileLanes == 0; }

  void unpack(const Plane& values, const Page& page) {
    values_.fill(codec_, page.bytes + values.codes, page.next + values.codes, width_, kMaxPageTokens);
  }

  // As `add`, after `score_plain`. If the page `is_rough` and matters to a row, it does nothing and returns false.
  template <class C> __attribute__((noinline)) bool add_plain(const Scorer& scorer, int first, bool is_rough) {
    Floats largest[kTileRows], weights[kTileRows][kPageVectors], heaviest[kTileRows];
    KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) largest[r] = largest_logits(scorer.logits[r]);
    const auto passes = [&](const float* limits) __attribute__((always_inline)) {
      bool is_above = false;
      KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) is_above |= any_above(largest[r], splat(limits[first + r]));
      return is_above;
    };
    if (is_rough && passes(bars_)) return false;
    if (passes(peaks_))
      KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r)
        if (any_above(largest[r], splat(peaks_[first + r]))) raise_peak(first + r, max_lanes(largest[r]));
    KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) heaviest[r] = exponentiate<C::kIsNarrow>(scorer.logits[r], first + r, weights[r]);
    const Four units = units_of<C>(heaviest), inverses = 1 / units;
    alignas(64) RoundedRow rounded[kTileRows];
    KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) round_weights<C>(weights[r], first + r, rounded[r], units[r], inverses[r]);
    asm volatile("" : : "r"(rounded) : "memory");  // or GCC takes the coefficients from registers, by shuffles
    const int64_t stride = stride_;
    float* const outputs = outputs_ + first * stride;
    for (int lane = 0; lane < width_; lane += kTileLanes)
      values_.multiply<C::kIsNarrow>(rounded, lane, [&](int r, int64_t c, Floats sums) __attribute__((always_inline)) {
        store(outputs + r * stride + c, fused(sums, splat(units[r]), load(outputs + r * stride + c)));
      });
    return true;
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
  // Returns the lanes' largest weights.
  template <bool kIsRough> KVFOLD_INLINE Floats exponentiate(const float* logits, int row, Floats* weights) {
    Floats total{}, largest = splat(0x1p-100f);
    const float peak = peaks_[row];
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const Floats weight = exp2_lanes<kIsRough>(load(logits + v * kLanes) - peak);
      total += weight;
      weights[v] = weight * scales_[v];
      largest = maximum(weights[v], largest);
    }
    totals_[row] += total;
    return largest;
  }

  // A token matters from about a quarter of the row's total so far. A float's bits serve as its logarithm.
  static KVFOLD_INLINE float bar_of(float peak, float total) { return peak + (load<int32_t>(&total) * 0x1p-23f - 129); }
  KVFOLD_INLINE void raise_bar(int row) { bars_[row] = greater(bars_[row], bar_of(peaks_[row], sum_lanes(totals_[row]))); }

  KVFOLD_INLINE void raise_peak(int row, float peak) {
    const Floats decay = exp2_lanes(splat(peaks_[row] - peak));
    peaks_[row] = peak;
    totals_[row] *= decay;
    code_offsets_[row] *= decay;
    float* output = outputs_ + row * stride_;
    for (int c = 0; c < width_; c += kLanes) store(output + c, load(output + c) * decay);
  }

  // What a step of each row's rounded weights is worth.
  template <class C> static KVFOLD_INLINE Four units_of(const Floats (&heaviest)[kTileRows]) {
    return reduce_four(heaviest, [](auto a, auto b) { return a > b ? a : b; }) * (1.0f / (C::kIsNarrow ? 127 : 32767));
  }

  template <class C> static KVFOLD_INLINE Ints coarse(Floats weights, int v, float gain) {
    return round_lanes(C::kIsNarrow ? fused(weights, splat(gain), load(kDither.of + v * kLanes)) : weights * gain);
  }

  template <class C> KVFOLD_INLINE void round_weights(const Floats* weights, int row, uint8_t* to, float unit, float gain) {
    Ints rounded[kPageVectors];
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) rounded[v] = coarse<C>(weights[v], v, gain);
    keep<C>(rounded, row, to, unit);
  }

  template <class C> KVFOLD_INLINE void round_rest(const Floats* weights, int row, uint8_t* to, float finer_unit, float gain) {
    Ints rounded[kPageVectors];
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) rounded[v] = round_lanes((weights[v] * gain - to_floats(coarse<C>(weights[v], v, gain))) * 127.0f);
    keep<C>(rounded, row, to, finer_unit);
  }

  template <class C> KVFOLD_INLINE void keep(const Ints* rounded, int row, uint8_t* to, float unit) {
    Words total{};
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) total += (Words)rounded[v];
    KVFOLD_UNROLL
    for (int v = 0; v < kPageVectors; v += 4) C::store_coefficients(to + (C::kIsNarrow ? 1 : 2) * v * kLanes, rounded + v);
    code_offsets_[row] = fused(to_floats((Ints)total), splat(unit), code_offsets_[row] + poison_);
  }

  const int rows_, width_, stride_;
  Codec codec_ = Codec::f32;
  bool is_clear_ = true;  // zeros are the same in every basis
  float *outputs_, *peaks_, *bars_;
  Floats *totals_, *code_offsets_;
  Unpacked values_;
  Floats scales_[kPageVectors] = {}, largest_[kTileRows], poison_;
};

inline size_t scratch_bytes(const Softmax& softmax, int rows) {
  Arena arena{0};
  Scorer(softmax, rows, arena);
  Accumulator(softmax, rows, arena);
  return arena.next + 64;
}

inline void attend_page(const Task& task, const Layout& layout, const Page& page, Scorer& scorer, Accumulator& accumulator) {
  // The products fetch the next page's codes; its scales and centre come after those.
  for (int at = layout.values.codes + layout.values.code_bytes; at < layout.page_bytes; at += 64)
    __builtin_prefetch(page.next + at);
  scorer.start_page(layout, page);
  accumulator.start_page(layout, page);
  const bool is_rough = is_narrow(layout.keys.codec) || is_narrow(layout.values.codec);
  const auto matters = [&](int row, const float* logits) { return accumulator.matters(row, logits) && is_rough; };
  const bool is_plain = task.rows >= kRowsToUnpack && scorer.is_plain(layout, page) && accumulator.is_plain();
  if (is_plain) scorer.unpack(layout.keys, page), accumulator.unpack(layout.values, page);
  for (int first = 0; first < task.rows; first += kTileRows) {
    if (is_plain && scorer.sees_all(page, first)) {
      scorer.score_plain(layout.keys, first);
      bool is_added = false;
      with_integer_codec(layout.values.codec, [&](auto traits) { is_added = accumulator.add_plain<decltype(traits)>(scorer, first, is_rough); });
      if (is_added) continue;
    }
    const int count = lesser(kTileRows, task.rows - first);
    if (scorer.score(layout, page, first, count, matters)) accumulator.add(layout, page, scorer, first, count);
  }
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
      [&](const Run& run, const Page& page) { attend_page(task, *run.layout, page, scorer, accumulator); });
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
