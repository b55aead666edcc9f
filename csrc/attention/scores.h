// The logits of a task's queries against one page at a time, in base 2.
#pragma once

#include "rotation.h"
#include "unpacked.h"

namespace kvfold::KVFOLD_BUILD {

constexpr int kPageVectors = kMaxPageTokens / kLanes;

// Hands out aligned pieces of a worker's scratch memory. With a null base it only measures.
struct Arena {
  uintptr_t next;
  template <class T> T* take(size_t count) {
    const uintptr_t start = round_up(next, 64);
    next = start + count * sizeof(T);
    return reinterpret_cast<T*>(start);
  }
};

// For a page of keys that come from many pages: each one's page in its bundle, and the [rows, kBundlePages] logits of
// that bundle's centres.
struct MixedCentres {
  Ints pages[kPageVectors];
  const float* logits[kPageVectors];
};

// The slots [begin, end) of a page. Slot s is the stream's token `origin + s`.
struct Page {
  const uint8_t* bytes;
  const uint8_t* next;
  int begin, end;
  int64_t origin;
  const uint8_t* parts[kPagesAhead];  // the last part of the next page's codes, the one before of the page after, and so on
  const MixedCentres* centres = nullptr;

  // The first rows fetch ahead.
  const uint8_t* const* to_fetch(int first_row, int rows) const { return first_row && rows == kTileRows ? nullptr : parts; }
};

// Calls `start(run)` for each run that the task touches, then `visit(run, page)` for its pages.
template <class Start, class Visit> KVFOLD_INLINE void for_each_page(const Task& task, Start&& start, Visit&& visit) {
  int64_t offset = 0;
  for (int i = 0; i < task.stream->run_count; ++i) {
    const Run& run = task.stream->runs[i];
    const int64_t origin = offset - run.start;
    const int64_t begin = greater(run.start, task.begin - origin), end = lesser(run.stop, task.end - origin);
    offset += run.stop - run.start;
    if (begin >= end) continue;
    start(run);
    const int tokens = run.layout->page_tokens;
    const int part_bytes = (run.layout->values.codes + run.layout->values.code_bytes) / kPagesAhead;
    for (int64_t index = begin / tokens, first = index * tokens; first < end; ++index, first += tokens) {
      const auto ahead = [&](int pages) { return run.pages[first + pages * tokens < run.stop ? index + pages : index]; };
      Page page{run.pages[index], ahead(1), int(greater<int64_t>(begin - first, 0)), int(lesser<int64_t>(end - first, tokens)), origin + first, {}};
      KVFOLD_UNROLL for (int n = 1; n <= kPagesAhead; ++n) page.parts[n - 1] = ahead(n) + (kPagesAhead - n) * part_bytes;
      visit(run, page);
    }
  }
}

// Each token's scale, and 1 where it is stored relative to the page's centre.
KVFOLD_INLINE void load_scales(const Plane& plane, const Page& page, Floats* scales, Floats* centred) {
  float gain = plane.codec == Codec::e4m3 ? E4M3::kGain : 1;
  if (plane.page_scale >= 0) gain *= load<float>(page.bytes + plane.page_scale);
  const uint8_t* from = page.bytes + plane.scales;
  const auto take = [&](int v, Floats stored) __attribute__((always_inline)) {
    scales[v] = magnitude(stored) * gain;
    if (centred) centred[v] = (Ints)stored < 0 ? splat(1) : Floats{};
  };
  if (plane.scales >= 0 && page.end == kMaxPageTokens)
    KVFOLD_UNROLL for (int v = 0; v < kPageVectors; ++v) take(v, from_bf16(load<Halves>(from + 2 * v * kLanes)));
  else
    for (int v = 0; v * kLanes < page.end; ++v) take(v, plane.scales < 0 ? splat(1) : from_bf16(load<Halves>(from + 2 * v * kLanes)));
}

class Scorer {
 public:
  // The visible slots of the page for each row of the tile, and their logits.
  int begin[kTileRows], end[kTileRows];
  bool is_precise[kTileRows];
  alignas(64) float logits[kTileRows][kMaxPageTokens] = {};

  Scorer(const Softmax& softmax, int rows, Arena& arena)
      : softmax_(softmax), rows_(rows), padded_rows_(round_up(rows, kLanes)) {
    queries_ = arena.take<FloatRow>(rows);
    rounded_ = arena.take<RoundedRow>(rows);
    units_ = arena.take<float>(rows);
    zero_points_ = arena.take<float>(2 * rows);
    limits_ = arena.take<int64_t>(rows);
    latent_queries_ = arena.take<float>(softmax.latent ? softmax.value_width * padded_rows_ : 0);
    latent_logits_ = arena.take<float>(softmax.latent ? kMaxPageTokens * padded_rows_ : 0);
    keys_ = Unpacked(arena.take<Words>(rows < kRowsToUnpack ? 0 : Unpacked::vectors(softmax.query_width)));
  }

  // Puts the queries in the run's basis, and rounds them if its keys are integers.
  void start_run(const Task& task, const Run& run) {
    const Stream* const* asker = task.sharers ? task.sharers : &task.stream;
    const Plane& keys = run.layout->keys;
    const int latent_width = softmax_.latent ? softmax_.value_width : 0;
    if (latent_width) memset(latent_queries_, 0, sizeof(float) * latent_width * padded_rows_);
    int64_t token = task.first_row / softmax_.group, head = task.first_row % softmax_.group;
    for (int r = 0; r < rows_; ++r) {
      float whole[2 * kMaxWidth];
      if (token == (*asker)->queries) token = 0, ++asker;
      const Stream& stream = **asker;
      read_row(stream.query, head, token, softmax_.query_width, whole);
      limits_[r] = stream.tokens - stream.queries + token + 1;
      if (++head == softmax_.group) head = 0, ++token;
      const float scale = softmax_.scale * kLog2e;
      for (int c = 0; c < softmax_.query_width; ++c) whole[c] *= scale;

      float* query = queries_[r];
      const float* plain = whole + latent_width;
      memset(query, 0, sizeof(float) * round_up(keys.width, 64));
      if (run.channels) for (int c = 0; c < keys.width; ++c) query[c] = plain[run.channels[c]];
      else memcpy(query, plain, sizeof(float) * keys.width);
      with_integer_codec(keys.codec, [&](auto traits) { round_query<decltype(traits)>(keys, r); });
      if (latent_width && is_integer(run.layout->values.codec)) rotate(whole, latent_width);
      for (int c = 0; c < latent_width; ++c) latent_queries_[c * padded_rows_ + r] = whole[c];
    }
  }

  KVFOLD_INLINE void start_page(const Layout& layout, const Page& page) {
    const Plane& keys = layout.keys;
    load_scales(keys, page, scales_, centred_);
    if (keys.centre >= 0 && !(mixed_ = page.centres)) load_centre(keys, page.bytes, centre_);
    if ((has_biases_ = layout.biases >= 0))
      for (int t = 0; t < page.end; t += kLanes) biases_[t / kLanes] = F16::decode(page.bytes + layout.biases + 2 * t) * kLog2e;
    if (softmax_.latent) score_latents(layout, page);
  }

  // Scores `count` rows from `first`; hidden slots get minus infinity. False if all are hidden.
  // Narrow keys meet the queries' first 8 bits, and the next 8 too in rows where `matters(row, logits)`.
  template <class Matters> KVFOLD_INLINE bool score(const Layout& layout, const Page& page, int first, int count, Matters&& matters) {
    bool visible = false;
    for (int r = 0; r < count; ++r) {
      const int64_t limit = limits_[first + r] - page.origin;
      const int64_t oldest = softmax_.window ? limit - softmax_.window : 0;
      begin[r] = int(lesser<int64_t>(greater<int64_t>(page.begin, oldest), page.end));
      end[r] = int(greater<int64_t>(lesser<int64_t>(page.end, limit), page.begin));
      visible |= begin[r] < end[r];
    }
    if (!visible) return false;

    const Plane& keys = layout.keys;
    const bool integer = is_integer(keys.codec);
    const void* queries = integer ? static_cast<void*>(rounded_ + first) : queries_ + first;
    if (integer && !mixed_) score_centre(keys, first, count);
    Product p{page.bytes + keys.codes, layout.page_tokens, page.end, 0, keys.width, queries,
              sums_[0], kMaxPageTokens, nullptr, page.to_fetch(first, count), keys.codes / kPagesAhead};
    product(keys.codec, count, p);
    for (int r = 0; r < count; ++r) finish_row(keys, page, first + r, r, zero_points_[2 * (first + r)]);
    bool needs_more = false;
    float gains[kTileRows];
    for (int r = 0; r < count; ++r) {
      needs_more |= is_precise[r] = matters(first + r, logits[r]);
      gains[r] = 1 / kFiner;
    }
    if (needs_more && is_narrow(keys.codec)) {
      p.coefficients = static_cast<const uint8_t*>(queries) + kFinerPart, p.gains = gains;
      product(keys.codec, count, p);
      for (int r = 0; r < count; ++r)
        if (is_precise[r]) finish_row(keys, page, first + r, r, zero_points_[2 * (first + r) + 1]);
    }
    return true;
  }

  // A page is plain if it is full, and its logits are only products with integer keys.
  bool is_plain(const Layout& layout, const Page& page) const {
    return page.begin == 0 && page.end == kMaxPageTokens && is_integer(layout.keys.codec) && layout.keys.width % 32 == 0 &&
           !has_biases_ && !softmax_.latent && !(softmax_.softcap > 0);
  }

  void unpack(const Plane& keys, const Page& page) {
    keys_.fill(keys.codec, page.bytes + keys.codes, page.next + keys.codes, kMaxPageTokens, keys.width);
  }

  // Whether there is a whole tile of rows from `first`, and they see all of a full page.
  KVFOLD_INLINE bool sees_all(const Page& page, int first) const {
    return first + kTileRows <= rows_ && limits_[first] >= page.origin + kMaxPageTokens &&
           (!softmax_.window || limits_[first + kTileRows - 1] - softmax_.window <= page.origin);
  }

  // As `score` before anything matters, for such rows and an unpacked page.
  template <bool kIsNarrow, bool kIsMixed> __attribute__((noinline)) void score_plain(const Plane& keys, int first) {
    if (!kIsMixed) score_centre(keys, first, kTileRows);
    const float *units = units_ + first, *zero_points = zero_points_ + 2 * first;
    for (int lane = 0; lane < kMaxPageTokens; lane += kTileLanes)
      keys_.multiply<kIsNarrow>(rounded_ + first, lane, [&](int r, unsigned t, Floats sums) __attribute__((always_inline)) {
        const Floats offset = kIsMixed ? mixed_logits(first + r, t / kLanes) : splat(offsets_[r]);
        *reinterpret_cast<Floats*>(logits[r] + t) = integer_logits(sums, t / kLanes, offset, units[r], zero_points[2 * r]);
      });
  }

  KVFOLD_INLINE void score_plain(const Plane& keys, int first) {
    if (mixed_) is_narrow(keys.codec) ? score_plain<true, true>(keys, first) : score_plain<false, true>(keys, first);
    else is_narrow(keys.codec) ? score_plain<true, false>(keys, first) : score_plain<false, false>(keys, first);
  }

  // Writes [rows, kBundlePages], for `MixedCentres`.
  void score_centres(const Plane& keys, const uint8_t* const* pages, float* to) {
    for (int page = 0; page < kBundlePages; page += 4) {
      Floats centres[4][kMaxWidth / kLanes];
      for (int i = 0; i < 4; ++i) load_centre(keys, pages[page + i], centres[i]);
      for (int r = 0; r < rows_; ++r) {
        Floats sums[4] = {};
        const float* query = queries_[r];
        for (size_t v = 0, count = (keys.width + kLanes - 1) / kLanes; v < count; ++v)
          KVFOLD_UNROLL for (int i = 0; i < 4; ++i) sums[i] = fused(load(query + v * kLanes), centres[i][v], sums[i]);
        store(to + r * kBundlePages + page, reduce_four(sums, [](auto a, auto b) { return a + b; }));
      }
    }
  }

 private:
  static constexpr float kFiner = 254;

  static KVFOLD_INLINE void load_centre(const Plane& keys, const uint8_t* page, Floats* centre) {
    const uint8_t* from = page + keys.centre;
    const int width = keys.width;
    int c = 0;
    for (; c + 4 * kLanes <= width; c += 4 * kLanes)
      KVFOLD_UNROLL for (int v = 0; v < 4; ++v) centre[c / kLanes + v] = from_bf16(load<Halves>(from + 2 * (c + v * kLanes)));
    for (; c < round_up(width, 2 * kLanes); c += kLanes)
      centre[c / kLanes] = c < width ? lane_numbers() < width - c ? from_bf16(load<Halves>(from + 2 * c)) : Floats{} : Floats{};
  }

  template <class C> void round_query(const Plane& keys, int r) {
    float* query = queries_[r];
    uint8_t* rounded = rounded_[r];
    rotate(query, keys.width);
    Floats largest{};
    for (int c = 0; c < keys.width; c += kLanes) largest = maximum(largest, magnitude(load(query + c)));
    // The widest range for which a sum of products with 8-bit codes stays within int32.
    const float range = C::kIsNarrow ? 127 : float(lesser(32767, 0x7fffffff / (255 * keys.width)));
    const float unit = greater(max_lanes(largest), 0x1p-100f) / range;
    Floats total{}, rest{};  // NaN if the query is not finite
    for (int c = 0; c < keys.width; c += 4 * kLanes) {
      Ints coarse[4], fine[4];
      KVFOLD_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Floats x = load(query + c + v * kLanes) * (1 / unit), whole = nearest(x), part = nearest((x - whole) * kFiner);
        coarse[v] = round_lanes(whole), fine[v] = round_lanes(part), total += whole, rest += part;
      }
      C::store_coefficients(rounded + (C::kIsNarrow ? c : 2 * c), coarse);
      if (C::kIsNarrow) C::store_coefficients(rounded + kFinerPart + c, fine);
    }
    units_[r] = unit;
    zero_points_[2 * r] = -C::kZero * sum_lanes(total) * unit;
    zero_points_[2 * r + 1] = zero_points_[2 * r] - C::kZero / kFiner * sum_lanes(rest) * unit;
  }

  // The rows go side by side, so that none waits for its own sums.
  KVFOLD_INLINE void score_centre(const Plane& keys, int first, int count) {
    Floats sums[kTileRows] = {};
    const FloatRow* queries = queries_ + first;
    for (size_t c = 0, width = keys.width; c < width; c += 2 * kLanes)
      KVFOLD_UNROLL for (int i = 0; i < 2 * kTileRows; ++i) {
        const size_t r = i % kTileRows, at = c + i / kTileRows * kLanes;
        sums[r] = fused(load(queries[lesser<int>(r, count - 1)] + at), centre_[at / kLanes], sums[r]);
      }
    store(offsets_, reduce_four(sums, [](auto a, auto b) { return a + b; }));
  }

  KVFOLD_INLINE Floats mixed_logits(int row, int v) const { return look_up_floats(mixed_->logits[v] + row * kBundlePages, mixed_->pages[v]); }

  KVFOLD_INLINE Floats integer_logits(Floats sums, int v, Floats offset, float unit, float zero_point) const {
    return fused(centred_[v], offset, fused(sums, splat(unit), splat(zero_point)) * scales_[v]);
  }

  KVFOLD_INLINE void finish_row(const Plane& keys, const Page& page, int row, int r, float zero_point) {
    float* logit = logits[r];
    const float* sum = sums_[r];
    const int tokens = page.end;
    if (is_integer(keys.codec)) {
      const float offset = offsets_[r], unit = units_[row];
      KVFOLD_UNROLL
      for (int v = 0; v < kPageVectors; ++v)
        store(logit + v * kLanes, integer_logits(load(sum + v * kLanes), v, mixed_ ? mixed_logits(row, v) : splat(offset), unit, zero_point));
    } else {
      KVFOLD_UNROLL
      for (int v = 0; v < kPageVectors; ++v) store(logit + v * kLanes, load(sum + v * kLanes) * scales_[v]);
    }
    if (softmax_.latent)
      for (int t = 0; t < tokens; ++t) logit[t] += latent_logits_[t * padded_rows_ + row];
    if (softmax_.softcap > 0) {
      const float cap = softmax_.softcap * kLog2e;
      for (int t = 0; t < tokens; t += kLanes) store(logit + t, tanh_lanes(load(logit + t) * (1 / cap)) * cap);
    }
    if (has_biases_) KVFOLD_UNROLL for (int v = 0; v < kPageVectors; ++v) store(logit + v * kLanes, load(logit + v * kLanes) + biases_[v]);
    if (begin[r] > 0 || end[r] < kMaxPageTokens)
      for (int t = 0; t < kMaxPageTokens; t += kLanes) {
        const Ints slots = lane_numbers() + t;
        store(logit + t, ((slots >= begin[r]) & (slots < end[r])) ? load(logit + t) : splat(-kInfinity));
      }
  }

  // Latents have channels across the lanes, so here the lanes are query rows, and a few decoded
  // tokens are the coefficients.
  __attribute__((noinline)) void score_latents(const Layout& layout, const Page& page) {
    constexpr int kTokens = 8;
    const Plane& plane = layout.values;
    alignas(64) float decoded[kTokens][kMaxWidth], scales[kMaxPageTokens];
    load_scales(plane, page, reinterpret_cast<Floats*>(scales), nullptr);
    for (int first = 0; first < page.end; first += kTokens) {
      with_codec(plane.codec, [&](auto traits) {
        using C = decltype(traits);
        const uint8_t* codes = page.bytes + plane.codes;
        const int width = plane.width, stride = plane.padded_width * C::kBytes;
        for (int t = 0; t < kTokens; ++t)
          for (int c = 0; c < width; c += kLanes) {
            if constexpr (C::kInteger)
              store(&decoded[t][c], C::level(load<Words>(codes + (first + t) / C::kPerWord * stride + 4 * c), first + t));
            else
              store(&decoded[t][c], C::decode(codes + (first + t) * stride + c * C::kBytes));
          }
      });
      for (int row = 0; row < rows_; row += kLanes) {
        Floats sums[kTokens] = {};
        for (int c = 0; c < plane.width; ++c) {
          const Floats queries = load(latent_queries_ + c * padded_rows_ + row);
          KVFOLD_UNROLL
          for (int t = 0; t < kTokens; ++t) sums[t] = fused(queries, splat(decoded[t][c]), sums[t]);
        }
        KVFOLD_UNROLL
        for (int t = 0; t < kTokens; ++t)
          if (first + t < page.end)
            store(latent_logits_ + (first + t) * padded_rows_ + row, sums[t] * scales[first + t]);
      }
    }
  }

  const Softmax softmax_;
  const int rows_, padded_rows_;
  FloatRow* queries_;
  float *units_, *zero_points_, *latent_queries_, *latent_logits_;
  RoundedRow* rounded_;
  int64_t* limits_;
  Unpacked keys_;
  bool has_biases_ = false;
  const MixedCentres* mixed_ = nullptr;
  Floats scales_[kPageVectors] = {}, centred_[kPageVectors] = {}, biases_[kPageVectors] = {}, centre_[kMaxWidth / kLanes];
  alignas(64) float sums_[kTileRows][kMaxPageTokens] = {}, offsets_[kTileRows] = {};
};

}  // namespace kvfold::KVFOLD_BUILD
