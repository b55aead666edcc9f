// Turns pages and tensors into the descriptors of one call. Every shape, length and page id is checked here, so the
// kernels can trust them. Only the constructors that take a handle need the GIL.
#pragma once

#include <memory>
#include <memory_resource>
#include <vector>

#include "../arrays.h"
#include "schedule.h"

namespace kvfold {

using Slab = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Sinks = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Counts = Array<int64_t, 1>;
using Table = Array<int32_t, 2>;

Layout checked_layout(int keys, int64_t key_width, int values, int64_t value_width, int page_tokens, bool has_biases = false,
                      bool summarises = false);

void check_bundles(const Layout& pages, const Layout& summaries);

// Entry `index` of an optional array, checked against `limit`.
int64_t count_at(const Counts& counts, size_t size, size_t index, int64_t fallback, int64_t limit);

// A copy holds the slabs as they were, so another thread can add and drop slabs during a call.
struct Pool {
  Layout layout;
  int32_t slab_pages;
  std::shared_ptr<std::vector<Slab>> slabs = std::make_shared<std::vector<Slab>>();

  uint8_t* address(int32_t page) const;
};

// [entries, heads, tokens, channels], in memory that the caller keeps alive.
struct Tokens {
  Rows first;
  int64_t entry_stride, entries, heads, tokens, width;

  template <class Tensor> static Tokens of(const Tensor& x, int head_axis = 1) {
    const int64_t size = x.itemsize();
    const int token_axis = 3 - head_axis;
    require(x.data() || x.size() == 0, "a tensor has no memory");
    return {{static_cast<uint8_t*>(const_cast<void*>(static_cast<const void*>(x.data()))), dtype_of(x),
             size * x.stride(head_axis), size * x.stride(token_axis), size * x.stride(3)},
            size * x.stride(0), int64_t(x.shape(0)), int64_t(x.shape(head_axis)), int64_t(x.shape(token_axis)),
            int64_t(x.shape(3))};
  }

  Rows at(int64_t entry, int64_t head, int64_t token) const {
    Rows rows = first;
    rows.data += entry * entry_stride + head * first.head_stride + token * first.token_stride;
    return rows;
  }
};

// A page table, and the channels that its keys keep.
struct Pages {
  Pool pool;
  Table table;
  Table channels;

  Pages(nb::handle pool, nb::handle table, nb::handle channels);
  size_t streams() const { return table.shape(0); }
  int64_t capacity() const { return table.shape(1) * pool.layout.page_tokens; }
};

// `kvfold.backends.base.Span`.
struct Span : Pages {
  Counts starts, stops;
  explicit Span(const nb::tuple& span);
};

// `kvfold.backends.base.ClusterSpan`.
struct ClusterSpan {
  Span pages, summaries;
  float threshold;
  Array<float, 1> skipped;
  explicit ClusterSpan(const nb::tuple& span);
};

class Call {
 public:
  // `options` lacks the group and the widths, which `set_heads` adds. `sinks` has one for each query head, or is null.
  explicit Call(const Softmax& options = {}, const float* sinks = nullptr, size_t sink_count = 0);
  void set_heads(const Tokens& queries, int64_t heads, int64_t value_width);
  int group() const { return softmax_.group; }

  // A stream is its runs, oldest first, and then its queries.
  void add_span(const Span& span, size_t stream);
  void add_clusters(const ClusterSpan& span, size_t stream);
  void add_fresh(const Tokens& keys, const Tokens& values, int64_t entry, int64_t head, int64_t first, int64_t count);
  int64_t end_stream(Rows queries, Rows output, int64_t count, int64_t head);  // returns its tokens

  struct Write {
    int64_t entry, head, first, count, stored;
    float scales[2];
    const float* centre;
    int64_t* clipped;
  };
  void add_append(const Pages& pages, size_t stream, const Tokens& keys, const Tokens& values, const Write& write);

  void attend();  // and append
  void weigh(bool by_maximum);

 private:
  template <class T> T* take(size_t count) { return static_cast<T*>(arena_.allocate(count * sizeof(T) + 1, 64)); }
  Run run_of(const Span& span, size_t stream);
  uint8_t* const* resolve(const Pages& pages, size_t stream, int64_t start, int64_t stop);
  const int32_t* kept_channels(const Pages& pages, size_t stream, int64_t width);
  void check_widths(const Layout& layout, bool pruned) const;
  int key_width() const { return softmax_.query_width - (softmax_.latent ? softmax_.value_width : 0); }

  Softmax softmax_;
  const float* sinks_;
  size_t sink_count_;
  std::pmr::monotonic_buffer_resource arena_{32 << 10};
  std::vector<Run> runs_;  // of the stream that is being added
  const Clusters* clusters_ = nullptr;  // likewise
  std::vector<Stream> streams_, sparse_streams_;
  std::vector<Append> appends_;
};

}  // namespace kvfold
