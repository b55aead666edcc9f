// Descriptors of pages and of attention over them. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

constexpr int kMaxWidth = 576;
constexpr int kMaxPageTokens = 64;
// Vector loads may run this far past the last page of a slab.
constexpr int kSlabSlack = 64;

// For sparse attention, a bundle of pages has its tokens in clusters of similar keys, and one page of their summaries.
constexpr int kClusterTokens = 16, kPageClusters = kMaxPageTokens / kClusterTokens;
constexpr int kBundlePages = 16, kBundleTokens = kBundlePages * kMaxPageTokens;
constexpr int kSparseRows = 32;                     // that read the same clusters
constexpr int kSurveyFloats = kMaxPageTokens + 16;  // for each row and bundle

// The keys or the values of a page. Offsets are in bytes, and -1 where the codec has no such part.
struct Plane {
  Codec codec;
  int32_t width;
  int32_t padded_width;
  int32_t code_bytes;
  int32_t codes, scales, centre, page_scale;
};

struct Layout {
  Plane keys, values;
  int32_t page_tokens;
  int32_t page_bytes;
  int32_t biases;  // the offset of a float16 for each token, which is added to its logits; or -1
  int32_t members, spreads, profile;  // only a page of summaries has these
};

// Encodes `count` tokens of one plane of one head after the `stored` tokens that `pages` hold.
struct Append {
  const Layout* layout;
  bool is_keys;
  uint8_t* const* pages;
  int64_t stored, count;
  Rows source;
  float fixed_scale;    // FP8 only; 0 asks for a scale per token
  const float* centre;  // for pages opened here; null predicts it from the page before
  int64_t* clipped;     // the count to add to, or null
};

// The slots [start, stop) of `pages`.
struct Run {
  const Layout* layout;
  uint8_t* const* pages;
  int64_t start, stop;
  const int32_t* channels;  // the query channels that pruned keys kept, or null
};

// Whole bundles, which all of a stream's queries see beside its runs.
struct Clusters {
  Run run, summaries;
  float threshold;
  float* skipped;  // gets how many keys were not read, on average over the rows
};

// A bundle's pages, one after another, and its summaries.
struct Bundle {
  const Layout *layout, *summary_layout;
  uint8_t *pages, *summary;
};

// One KV head's tokens, and the queries of its group. Row r is query r / group of head r % group.
struct Stream {
  const Run* runs;
  int32_t run_count;
  int64_t tokens, queries;
  Rows query, output;
  const float* sinks;
  const Clusters* clusters = nullptr;
};

struct Softmax {
  int32_t group, query_width, value_width;
  bool latent;  // the values also serve as the first channels of the keys
  float scale, softcap;
  int64_t window;
};

// Some rows of a stream over its tokens [begin, end).
struct Task {
  const Stream* stream;
  int64_t first_row;
  int32_t rows;
  int64_t begin, end;
  // If not null, the rows are all those of several streams, this one first, which hold and see the same tokens here.
  const Stream* const* sharers;
};

// A partial result has, for each row, its largest score, its denominator and its weighted values.
constexpr int kPartialHeader = 2;

struct AttentionKernels {
  int64_t (*append)(const Append&);  // returns the number of clipped values
  size_t (*scratch_bytes)(const Softmax&, int rows);
  void (*attend)(const Softmax&, const Task&, void* scratch, float* partial);
  void (*merge)(const Softmax&, const Task&, const float* partials, int count);
  void (*normalise)(const Softmax&, const Task&, void* scratch, float* normalisers);
  void (*weigh)(const Softmax&, const Task&, void* scratch, const float* normalisers, bool by_maximum);

  size_t (*bundle_scratch_bytes)(const Layout&);
  void (*cluster)(const Bundle&, bool latent, void* scratch);
  void (*uncluster)(const Bundle&, void* scratch);
  size_t (*sparse_scratch_bytes)(const Softmax&, const Clusters&, int rows);
  void (*survey)(const Softmax&, const Task&, void* scratch, float* survey, float* headers);
  int64_t (*attend_clusters)(const Softmax&, const Task&, void* scratch, float* survey, const float* headers, int parts,
                             const float* exact, float* partial);
};

}  // namespace kvfold
