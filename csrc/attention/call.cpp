#include "call.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kvfold {

Layout checked_layout(int keys, int64_t key_width, int values, int64_t value_width, int page_tokens, bool has_biases,
                      bool summarises) {
  for (int codec : {keys, values}) require(0 <= codec && codec < kCodecs, "unknown codec");
  for (int64_t width : {key_width, value_width}) require(0 < width && width <= kMaxWidth, "head size out of range");
  require(page_tokens == 16 || page_tokens == 64, "pages hold 16 or 64 tokens");
  return make_layout(Codec(keys), int(key_width), Codec(values), int(value_width), page_tokens, has_biases, summarises);
}

void check_bundles(const Layout& pages, const Layout& summaries) {
  const auto is_plain = [](const Layout& x) { return x.page_tokens == kMaxPageTokens && x.biases < 0; };
  require(is_plain(pages) && is_plain(summaries) && summaries.members >= 0 && summaries.keys.codec >= Codec::int8 &&
              summaries.values.codec >= Codec::int8 && summaries.keys.width == pages.keys.width && summaries.values.width == pages.values.width,
          "the summaries do not suit the pages");
}

int64_t count_at(const Counts& counts, size_t size, size_t index, int64_t fallback, int64_t limit) {
  require(!counts.is_valid() || counts.shape(0) == size, "an array of counts has the wrong length");
  const int64_t count = counts.is_valid() ? counts(index) : fallback;
  require(0 <= count && count <= limit, "a token count is out of range");
  return count;
}

uint8_t* Pool::address(int32_t page) const {
  const size_t index = uint32_t(page) / uint32_t(slab_pages);
  require(page >= 0 && index < slabs->size() && (*slabs)[index].is_valid(), "a page id is not in the pool");
  return (*slabs)[index].data() + (page - index * slab_pages) * layout.page_bytes;
}

Pages::Pages(nb::handle owner, nb::handle ids, nb::handle kept)
    : pool(nb::cast<const Pool&>(owner, false)), table(Table(ids)), channels(Table::optional(kept)) {
  require(!channels.is_valid() || (channels.shape(0) == streams() && channels.shape(1) == size_t(pool.layout.keys.width)),
          "channels must be [streams, key width]");
}

Span::Span(const nb::tuple& span)
    : Pages(nb::getattr(span[0], "pool"), span[1], span[4]),
      starts(Counts::optional(span[2])),
      stops(Counts(span[3])) {}

ClusterSpan::ClusterSpan(const nb::tuple& span)
    : pages(tuple_of(span[0], 5)), summaries(tuple_of(span[1], 5)), threshold(nb::cast<float>(span[2])), skipped(span[3]) {
  check_bundles(pages.pool.layout, summaries.pool.layout);
  require(skipped.shape(0) == pages.streams() && skipped.is_writable(), "each stream needs room for its skipped keys");
}

Call::Call(const Softmax& options, const float* sinks, size_t sink_count)
    : softmax_(options), sinks_(sinks), sink_count_(sink_count) {
  require(options.window >= 0 && options.window < (int64_t(1) << 48) && options.softcap >= 0 && std::isfinite(options.softcap),
          "the window or the soft cap is out of range");
}

void Call::set_heads(const Tokens& queries, int64_t heads, int64_t value_width) {
  const int64_t group = heads > 0 ? queries.heads / heads : 0;
  require(group > 0 && group < (1 << 20) && group * heads == queries.heads, "query heads must be a multiple of KV heads");
  require(value_width > 0 && value_width <= kMaxWidth && queries.width > 0 && queries.width <= 2 * kMaxWidth &&
              (!softmax_.latent || queries.width > value_width),
          "head size out of range");
  require(!sinks_ || int64_t(sink_count_) == queries.heads, "there must be one sink for each query head");
  require(softmax_.group == 0 ||
              (softmax_.group == group && softmax_.query_width == queries.width && softmax_.value_width == value_width),
          "jobs differ in their heads");
  softmax_.group = int32_t(group);
  softmax_.query_width = int32_t(queries.width);
  softmax_.value_width = int32_t(value_width);
}

void Call::add_span(const Span& span, size_t stream) { runs_.push_back(run_of(span, stream)); }

void Call::add_clusters(const ClusterSpan& span, size_t stream) {
  const Run run = run_of(span.pages, stream), summaries = run_of(span.summaries, stream);
  require(!run.start && !summaries.start && 0 < run.stop && run.stop < (int64_t(1) << 32) && run.stop % kBundleTokens == 0 &&
              run.stop == summaries.stop * kClusterTokens && !softmax_.window,
          "clusters come in whole bundles, and with no window");
  clusters_ = new (take<Clusters>(1)) Clusters{run, summaries, span.threshold, const_cast<float*>(&span.skipped(stream))};
}

Run Call::run_of(const Span& span, size_t stream) {
  check_widths(span.pool.layout, span.channels.is_valid());
  require(stream < span.streams(), "a page table needs one row for each KV head");
  const int64_t stop = count_at(span.stops, span.streams(), stream, 0, span.capacity());
  const int64_t start = count_at(span.starts, span.streams(), stream, 0, stop);
  return {&span.pool.layout, resolve(span, stream, start, stop), start, stop, kept_channels(span, stream, key_width())};
}

// The call's own tokens go into exact pages that last as long as it does.
void Call::add_fresh(const Tokens& keys, const Tokens& values, int64_t entry, int64_t head, int64_t first, int64_t count) {
  Layout* layout = take<Layout>(1);
  *layout = checked_layout(int(keys.first.dtype), keys.width, int(values.first.dtype), values.width, count <= 16 ? 16 : 64);
  check_widths(*layout, false);
  require(count < (int64_t(1) << 32), "too many tokens");
  const size_t page_count = (count + layout->page_tokens - 1) / layout->page_tokens;
  uint8_t* memory = take<uint8_t>(page_count * layout->page_bytes + kSlabSlack);
  uint8_t** pages = take<uint8_t*>(page_count);
  for (size_t i = 0; i < page_count; ++i) pages[i] = memory + i * layout->page_bytes;
  appends_.push_back({layout, true, pages, 0, count, keys.at(entry, head, first), 0, nullptr, nullptr});
  appends_.push_back({layout, false, pages, 0, count, values.at(entry, head, first), 0, nullptr, nullptr});
  runs_.push_back({layout, pages, 0, count, nullptr});
}

int64_t Call::end_stream(Rows queries, Rows output, int64_t count, int64_t head) {
  Run* runs = take<Run>(runs_.size());
  std::copy(runs_.begin(), runs_.end(), runs);
  int64_t tokens = 0;
  for (const Run& run : runs_) tokens += run.stop - run.start;
  const float* sinks = sinks_ ? sinks_ + head * group() : nullptr;
  (clusters_ ? sparse_streams_ : streams_).push_back({runs, int32_t(runs_.size()), tokens, count, queries, output, sinks, clusters_});
  runs_.clear(), clusters_ = nullptr;
  return tokens;
}

void Call::add_append(const Pages& pages, size_t stream, const Tokens& keys, const Tokens& values, const Write& write) {
  if (write.count == 0) return;
  require(stream < pages.streams(), "a page table needs one row for each KV head");
  const Layout& layout = pages.pool.layout;
  // From the page before, which a new page takes its centre from.
  uint8_t* const* addresses = resolve(pages, stream, std::max<int64_t>(write.stored - 1, 0), write.stored + write.count);
  for (const bool is_keys : {true, false}) {
    const Tokens& given = is_keys ? keys : values;
    const Plane& plane = is_keys ? layout.keys : layout.values;
    const int32_t* channels = is_keys ? kept_channels(pages, stream, given.width) : nullptr;
    require(channels || given.width == plane.width, "the head size differs from the pool's");
    require(plane.scales >= 0 || plane.codec == given.first.dtype, "the dtype differs from the pool's");
    Rows source = given.at(write.entry, write.head, write.first);
    if (channels) {
      const int size = source.dtype == Codec::f32 ? 4 : 2;
      uint8_t* narrow = take<uint8_t>(write.count * plane.width * size);
      for (int64_t t = 0; t < write.count; ++t)
        for (int c = 0; c < plane.width; ++c)
          std::memcpy(narrow + (t * plane.width + c) * size,
                      source.data + t * source.token_stride + channels[c] * source.channel_stride, size);
      source = {narrow, source.dtype, 0, plane.width * size, size};
    }
    appends_.push_back({&layout, is_keys, addresses, write.stored, write.count, source, write.scales[!is_keys],
                        write.centre, write.clipped});
  }
}

void Call::attend() {
  run_appends(appends_);
  if (!streams_.empty()) run_attention(softmax_, streams_);
  if (!sparse_streams_.empty()) run_sparse_attention(softmax_, sparse_streams_);
}

void Call::weigh(bool by_maximum) {
  run_appends(appends_);
  run_weighing(softmax_, streams_, by_maximum);
}

uint8_t* const* Call::resolve(const Pages& pages, size_t stream, int64_t start, int64_t stop) {
  require(0 <= start && start <= stop && stop <= pages.capacity(), "a token range is outside its page table");
  const int tokens = pages.pool.layout.page_tokens;
  const int64_t last = (stop + tokens - 1) / tokens;
  uint8_t** addresses = take<uint8_t*>(last);
  for (int64_t i = start / tokens; i < last; ++i) addresses[i] = pages.pool.address(pages.table(stream, i));
  return addresses;
}

// A copy, which Python cannot change after it is checked.
const int32_t* Call::kept_channels(const Pages& pages, size_t stream, int64_t width) {
  if (!pages.channels.is_valid()) return nullptr;
  int32_t* copy = take<int32_t>(pages.channels.shape(1));
  for (size_t c = 0; c < pages.channels.shape(1); ++c) {
    copy[c] = pages.channels(stream, c);
    require(0 <= copy[c] && copy[c] < width, "a channel is out of range");
  }
  return copy;
}

void Call::check_widths(const Layout& layout, bool pruned) const {
  require(layout.values.width == softmax_.value_width &&
              (pruned ? layout.keys.width <= key_width() : layout.keys.width == key_width()),
          "the head size differs from the pool's");
}

}  // namespace kvfold
