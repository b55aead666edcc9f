// Attention over clusters, in two sweeps: `survey` estimates each one's mass from its summary, and `attend_clusters`
// reads those that matter and takes the rest from their summaries. `kvfold/backends/pytorch/sparse.py` has the rule.
// The range of these tasks is in bundles.
#pragma once

#include "attend.h"
#include "cluster.h"

namespace kvfold::KVFOLD_BUILD {

constexpr float kSpreadGain = 1.3f, kUnreadGain = 0.5f, kRiskGain = 0.4f;
constexpr float kLogMembers = 4;
// An origin from which every query sees a whole page.
constexpr int64_t kLongAgo = -(int64_t(1) << 40);

// In base 2, how far a cluster's mass lies above its mean key's, if its logits have this standard deviation.
KVFOLD_INLINE Floats excess(Floats deviation) { return deviation * minimum(deviation * (kLog2e / 2), splat(2 * kLog2e)); }

KVFOLD_INLINE void fetch_bytes(const uint8_t* page, int begin, int end) {
  for (int at = begin; at < end; at += 64) fetch_line(page + at);
}

// Only one `plane` of it is read, and that of the `next` page is fetched meanwhile.
KVFOLD_INLINE Page whole_page(const uint8_t* bytes, const uint8_t* next, const Plane& plane, int tokens = kMaxPageTokens) {
  Page page{bytes, next, 0, tokens, kLongAgo, {}};
  KVFOLD_UNROLL for (int n = 0; n < kPagesAhead; ++n)
    page.parts[n] = next + plane.codes - plane.codes / kPagesAhead + n * plane.code_bytes / kPagesAhead;
  return page;
}

// A row's survey of a bundle is its logits with the 64 mean keys, and then what turns a spread into a deviation.
KVFOLD_INLINE float* surveyed(float* survey, const Task& task, int64_t bundle, int row) {
  return survey + (bundle * task.rows + row) * kSurveyFloats;
}

// Each query's squared channels, in the order of a summary's profile.
inline void square_queries(const Softmax& softmax, const Task& task, const Run& run, float* squares, int stride) {
  const int latent_width = softmax.latent ? softmax.value_width : 0, key_width = run.layout->keys.width;
  for (int r = 0; r < task.rows; ++r, squares += stride) {
    float query[2 * kMaxWidth];
    read_row(task.stream->query, (task.first_row + r) % softmax.group, (task.first_row + r) / softmax.group, softmax.query_width, query);
    memset(squares, 0, sizeof(float) * stride);
    if (run.channels) for (int c = 0; c < key_width; ++c) squares[c] = query[latent_width + run.channels[c]];
    else memcpy(squares, query + latent_width, sizeof(float) * key_width);
    memcpy(squares + key_width, query, sizeof(float) * latent_width);
    for (int c = 0; c < stride; ++c) squares[c] *= squares[c] * (softmax.scale * softmax.scale * kSpreadGain);
  }
}

// Also writes each row's largest estimate and the sum of all, as the header of a partial result has them.
inline void survey(const Softmax& softmax, const Task& task, void* scratch, float* survey, float* headers) {
  const Run& run = task.stream->clusters->summaries;
  const Layout& layout = *run.layout;
  const int width = layout.keys.width + (softmax.latent ? softmax.value_width : 0), stride = round_up(width, kLanes);
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  Scorer scorer(softmax, task.rows, arena);
  float *squares = arena.take<float>(task.rows * stride), peaks[kSparseRows];
  Floats totals[kSparseRows];
  for (int r = 0; r < task.rows; ++r) peaks[r] = kNoScore, totals[r] = Floats{};
  // A page takes too little time here to hide the fetching of the next.
  const auto fetch = [&](int64_t bundle) {
    if (bundle >= task.end) return;
    fetch_bytes(run.pages[bundle], layout.keys.scales, layout.members), fetch_bytes(run.pages[bundle], layout.spreads, layout.profile + 4 * width);
  };
  fetch(task.begin), fetch_bytes(run.pages[task.begin], 0, layout.keys.code_bytes), fetch(task.begin + 1);
  square_queries(softmax, task, run, squares, stride);
  scorer.start_run(task, run);

  for (int64_t bundle = task.begin; bundle < task.end; ++bundle) {
    const Page page = whole_page(run.pages[bundle], run.pages[lesser(bundle + 1, task.end - 1)], layout.keys);
    fetch(bundle + 2);
    scorer.start_page(layout, page);
    const bool is_plain = task.rows >= kRowsToUnpack && scorer.is_plain(layout, page);
    if (is_plain) scorer.unpack(layout.keys, page);
    for (int first = 0; first < task.rows; first += kTileRows) {
      const int count = lesser(kTileRows, task.rows - first);
      if (!is_plain || count < kTileRows) scorer.score(layout, page, first, count, [](int, const float*) { return false; });
      else scorer.score_plain(layout.keys, first);
      Floats sums[kTileRows] = {};
      for (int c = 0; c < width; c += kLanes)
        KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r)
          sums[r] = fused(load(squares + (first + lesser(r, count - 1)) * stride + c), load(page.bytes + layout.profile + 4 * c), sums[r]);
      const Four variances = reduce_four(sums, [](auto a, auto b) { return a + b; });
      for (int r = 0, row = first; r < count; ++r, ++row) {
        float* kept = surveyed(survey, task, bundle, row);
        const float gain = kept[kMaxPageTokens] = __builtin_sqrtf(variances[r]);
        alignas(64) float estimates[kMaxPageTokens];
        KVFOLD_UNROLL for (int t = 0; t < kMaxPageTokens; t += kLanes) {
          const Floats logits = load(scorer.logits[r] + t) + kLogMembers;
          store(kept + t, logits), store(estimates + t, logits + excess(load(page.bytes + layout.spreads + 4 * t) * gain));
        }
        if (const Floats largest = largest_logits(estimates); any_above(largest, splat(peaks[row]))) {
          totals[row] *= exp2_lanes(splat(peaks[row] - max_lanes(largest)));
          peaks[row] = max_lanes(largest);
        }
        KVFOLD_UNROLL for (int t = 0; t < kMaxPageTokens; t += kLanes) totals[row] += exp2_lanes<true>(load(estimates + t) - peaks[row]);
      }
    }
  }
  for (int r = 0; r < task.rows; ++r) headers[2 * r] = peaks[r], headers[2 * r + 1] = sum_lanes(totals[r]);
}

// A bit for each cluster of a bundle that the task's rows have to read. What is NaN is read.
inline uint64_t choose(const Task& task, int64_t bundle, float* survey, const float* normalisers) {
  const Clusters& clusters = *task.stream->clusters;
  const uint8_t* spreads = clusters.summaries.pages[bundle] + clusters.summaries.layout->spreads;
  Floats risks[kPageVectors] = {};
  for (int r = 0; r < task.rows; ++r) {
    const float* kept = surveyed(survey, task, bundle, r);
    KVFOLD_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      const Floats deviation = load(spreads + 4 * v * kLanes) * kept[kMaxPageTokens];
      const Floats share = exp2_lanes<true>(2 * (load(kept + v * kLanes) + excess(deviation) - normalisers[r]));
      risks[v] = fused(share, deviation * deviation, risks[v]);
    }
  }
  const float bar = clusters.threshold / (kRiskGain * clusters.summaries.stop), limit = bar * bar * task.rows;
  uint64_t chosen = 0;
  KVFOLD_UNROLL for (int v = 0; v < kPageVectors; ++v) chosen |= uint64_t(lane_bits(~(risks[v] < limit))) << v * kLanes;
  return chosen;
}

// Adds the clusters of a bundle that are not `chosen`, each as one token.
inline void add_summaries(const Task& task, int64_t bundle, uint64_t chosen, float* survey, Scorer& scorer, Accumulator& accumulator) {
  const Run& run = task.stream->clusters->summaries;
  const Layout& layout = *run.layout;
  const Page page = whole_page(run.pages[bundle], run.pages[lesser(bundle + 1, task.end - 1)], layout.values);
  accumulator.start_page(layout, page);
  const bool is_plain = task.rows >= kRowsToUnpack && accumulator.is_plain();
  if (is_plain) accumulator.unpack(layout.values, page);
  for (int first = 0; first < task.rows; first += kTileRows) {
    const int count = lesser(kTileRows, task.rows - first);
    for (int r = 0; r < count; ++r) {
      const float* kept = surveyed(survey, task, bundle, first + r);
      KVFOLD_UNROLL for (int t = 0; t < kMaxPageTokens; t += kLanes) {
        const Floats more = excess(load(page.bytes + layout.spreads + 4 * t) * kept[kMaxPageTokens]);
        const Ints is_read = (Ints{} + int32_t(chosen >> t & 0xffff)) & ((Ints{} + 1) << lane_numbers());
        store(scorer.logits[r] + t, is_read ? splat(-kInfinity) : fused(more, splat(kUnreadGain), load(kept + t)));
      }
    }
    if (is_plain && count == kTileRows) {
      with_integer_codec(layout.values.codec, [&](auto traits) { accumulator.add_plain<decltype(traits)>(scorer, first, false); });
      continue;
    }
    for (int r = 0; r < count; ++r) {
      accumulator.matters(first + r, scorer.logits[r]);
      scorer.begin[r] = 0, scorer.end[r] = kMaxPageTokens, scorer.is_precise[r] = false;
    }
    accumulator.add(layout, page, scorer, first, count);
  }
}

// Copies chosen clusters side by side into one ordinary page, which is then read as any other.
class Gatherer {
 public:
  Gatherer(const Clusters& clusters, int rows, Arena& arena)
      : clusters_(clusters), layout_(*clusters.run.layout), rows_(rows), page_(arena.take<uint8_t>(layout_.page_bytes + kSlabSlack)),
        tables_(arena.take<float>(kPageClusters * rows * kBundlePages)) {}

  // Clusters are numbered through the stream, and come in order.
  void fetch(int64_t cluster) {
    const uint8_t* page = clusters_.run.pages[cluster / kPageClusters];
    const int quarter = cluster % kPageClusters;
    for (const Plane* plane : planes_) {
      const int bytes = plane->code_bytes / kPageClusters;
      fetch_bytes(page + plane->codes + quarter * bytes, 0, bytes);
      if (plane->scales >= 0) fetch_line(page + plane->scales + quarter * kScaleBytes);
    }
    if (layout_.keys.centre < 0) return;
    fetch_line(members(cluster));
    if (const int64_t bundle = cluster / kMaxPageTokens; bundle != fetched_bundle_) {
      fetched_bundle_ = bundle;
      for (int i = 0; i < kBundlePages; ++i) fetch_bytes(clusters_.run.pages[bundle * kBundlePages + i] + layout_.keys.centre, 0, 2 * layout_.keys.width);
    }
  }

  void add(int64_t cluster, Scorer& scorer) {
    const Plane &keys = layout_.keys, &values = layout_.values;
    const uint8_t* from = clusters_.run.pages[cluster / kPageClusters];
    const int quarter = cluster % kPageClusters, lane = lane_bytes(keys);
    const int key_bytes = keys.code_bytes / kPageClusters, value_bytes = values.code_bytes / kPageClusters;
    (lane == 4 ? copy<64, kPageClusters> : lane == 2 ? copy<32, kPageClusters> : copy<16, kPageClusters>)(
        from + keys.codes + quarter * key_bytes, page_ + keys.codes + count_ * kClusterTokens * lane, key_bytes);
    (value_bytes % 64 ? copy<16, 1> : copy<64, 1>)(from + values.codes + quarter * value_bytes, page_ + values.codes + count_ * value_bytes, value_bytes);
    for (const Plane* plane : planes_) {
      if (plane->page_scale >= 0) memcpy(page_ + plane->page_scale, from + plane->page_scale, 4);  // alike in all of a stream
      if (plane->scales >= 0) memcpy(page_ + plane->scales + count_ * kScaleBytes, from + plane->scales + quarter * kScaleBytes, kScaleBytes);
    }
    if (keys.centre >= 0) note_centres(cluster, scorer);
    ++count_;
  }

  bool is_full() const { return count_ == kPageClusters; }

  void flush(const Task& task, Scorer& scorer, Accumulator& accumulator) {
    if (!count_) return;
    Page page = whole_page(page_, page_, layout_.keys, count_ * kClusterTokens);
    page.centres = &centres_;
    attend_page(task, layout_, page, scorer, accumulator);
    count_ = 0;
  }

 private:
  static constexpr int kScaleBytes = 2 * kClusterTokens;

  template <int kBytes, int kSpacing> static void copy(const uint8_t* from, uint8_t* to, int bytes) {
    KVFOLD_UNROLL for (int at = 0; at < bytes; at += kBytes) memcpy(to + at * kSpacing, from + at, kBytes);
  }

  const uint8_t* members(int64_t cluster) const {
    const Run& summaries = clusters_.summaries;
    return summaries.pages[cluster / kMaxPageTokens] + summaries.layout->members + cluster % kMaxPageTokens * 2 * kClusterTokens;
  }

  // A key keeps the centre of the page that it came from, so each row needs its product with all of the bundle's.
  void note_centres(int64_t cluster, Scorer& scorer) {
    if (const int64_t bundle = cluster / kMaxPageTokens; bundle != bundle_) {
      bundle_ = bundle, table_ = (table_ + 1) % kPageClusters;
      scorer.score_centres(layout_.keys, clusters_.run.pages + bundle * kBundlePages, tables_ + table_ * rows_ * kBundlePages);
    }
    // The slots after it get the same, so that a page which is not full has something everywhere.
    for (int v = count_ * kClusterTokens / kLanes; v < kPageVectors; ++v) {
      centres_.logits[v] = tables_ + table_ * rows_ * kBundlePages;
      centres_.pages[v] = (Ints)(widen(load<Halves>(members(cluster) + v * kLanes % kClusterTokens * 2)) / kMaxPageTokens % kBundlePages);
    }
  }

  const Clusters& clusters_;
  const Layout& layout_;
  const Plane* const planes_[2] = {&layout_.keys, &layout_.values};
  const int rows_;
  uint8_t* const page_;
  float* const tables_;  // of the last bundles, as many as a page can mix
  MixedCentres centres_;
  int count_ = 0, table_ = 0;
  int64_t bundle_ = -1, fetched_bundle_ = -1;
};

inline size_t sparse_scratch_bytes(const Softmax& softmax, const Clusters& clusters, int rows) {
  Arena arena{0};
  Gatherer(clusters, rows, arena);
  arena.take<int32_t>(clusters.summaries.stop);
  arena.take<float>(rows * round_up(softmax.query_width, kLanes));
  return arena.next + scratch_bytes(softmax, rows);
}

// `exact` is the rows' partial result over the tokens outside clusters, and `headers` are those of the `parts` of the
// survey. Returns how many clusters it read.
inline int64_t attend_clusters(const Softmax& softmax, const Task& task, void* scratch, float* survey, const float* headers,
                               int parts, const float* exact, float* partial) {
  constexpr int kAhead = 6;
  const Clusters& clusters = *task.stream->clusters;
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  Scorer scorer(softmax, task.rows, arena);
  Accumulator accumulator(softmax, task.rows, arena);
  Gatherer gatherer(clusters, task.rows, arena);
  int32_t *const wanted = arena.take<int32_t>(clusters.summaries.stop), count = 0;
  const Plane& values = clusters.summaries.layout->values;
  fetch_bytes(clusters.summaries.pages[task.begin], values.codes, values.codes + values.code_bytes);
  accumulator.clear();

  float normalisers[kSparseRows];
  for (int r = 0; r < task.rows; ++r, exact += kPartialHeader + softmax.value_width) {
    const float* sinks = task.stream->sinks;
    const float sink = sinks ? sinks[(task.first_row + r) % softmax.group] * kLog2e : -kInfinity;
    float peak = greater(sink, exact[0]);
    for (int i = 0; i < parts; ++i) peak = greater(headers[2 * (i * task.rows + r)], peak);
    float total = exp2_scalar(sink - peak) + exact[1] * exp2_scalar(exact[0] - peak);
    for (int i = 0; i < parts; ++i) total += headers[2 * (i * task.rows + r) + 1] * exp2_scalar(headers[2 * (i * task.rows + r)] - peak);
    normalisers[r] = peak + __builtin_log2f(total);
    accumulator.follow(r, exact[0], exact[1]);
  }

  accumulator.start_run(values.codec);
  for (int64_t bundle = task.begin; bundle < task.end; ++bundle) {
    const uint64_t chosen = choose(task, bundle, survey, normalisers);
    for (uint64_t rest = chosen; rest; rest &= rest - 1) {
      wanted[count] = int32_t(bundle * kMaxPageTokens + __builtin_ctzll(rest));
      if (count < kAhead) gatherer.fetch(wanted[count]);
      ++count;
    }
    if (~chosen) add_summaries(task, bundle, chosen, survey, scorer, accumulator);
  }
  if (count) scorer.start_run(task, clusters.run), accumulator.start_run(clusters.run.layout->values.codec);
  for (int i = 0; i < count; ++i) {
    if (i + kAhead < count) gatherer.fetch(wanted[i + kAhead]);
    gatherer.add(wanted[i], scorer);
    if (gatherer.is_full()) gatherer.flush(task, scorer, accumulator);
  }
  gatherer.flush(task, scorer, accumulator);
  accumulator.write_partial(partial);
  return count;
}

}  // namespace kvfold::KVFOLD_BUILD
