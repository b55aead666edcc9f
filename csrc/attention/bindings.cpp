// The Python side of pages. Every shape, length and page id is checked here, with the GIL held,
// so the kernels can trust their descriptors.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cmath>
#include <deque>
#include <memory>

#include "../arrays.h"
#include "schedule.h"

using namespace nanobind::literals;

namespace kvfold {
namespace {

using Input = nb::ndarray<nb::ro, nb::ndim<4>, nb::device::cpu>;
using Output = nb::ndarray<nb::ndim<4>, nb::device::cpu>;
using Slab = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T, int N> using Array = nb::ndarray<const T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;
using Counts = Array<int64_t, 1>;
using Table = Array<int32_t, 2>;

// The part of [rows, heads, tokens, channels] that starts at the given row, head and token.
template <class Tensor> Rows rows_of(const Tensor& tensor, int64_t row, int64_t head, int64_t token) {
  const int64_t size = tensor.itemsize();
  uint8_t* data = static_cast<uint8_t*>(const_cast<void*>(static_cast<const void*>(tensor.data())));
  require(data || tensor.size() == 0, "a tensor has no memory");
  return {data + size * (row * tensor.stride(0) + head * tensor.stride(1) + token * tensor.stride(2)),
          dtype_of(tensor), size * tensor.stride(1), size * tensor.stride(2), size * tensor.stride(3)};
}

// Entry `index` of an optional array, checked against `limit`.
int64_t count_at(const Counts& counts, size_t size, size_t index, int64_t fallback, int64_t limit) {
  require(!counts.is_valid() || counts.shape(0) == size, "an array of counts has the wrong length");
  const int64_t count = counts.is_valid() ? counts(index) : fallback;
  require(0 <= count && count <= limit, "a token count is out of range");
  return count;
}

Layout checked_layout(int keys, int64_t key_width, int values, int64_t value_width, int page_tokens) {
  for (int codec : {keys, values}) require(0 <= codec && codec <= int(Codec::int4), "unknown codec");
  for (int64_t width : {key_width, value_width}) require(0 < width && width <= kMaxWidth, "head size out of range");
  require(page_tokens == 16 || page_tokens == 64, "pages hold 16 or 64 tokens");
  return make_layout(Codec(keys), int(key_width), Codec(values), int(value_width), page_tokens);
}

struct Pool {
  Layout layout;
  int32_t slab_pages;
  // A running call holds the list, so another thread can add and drop slabs meanwhile.
  std::shared_ptr<std::vector<Slab>> slabs = std::make_shared<std::vector<Slab>>();

  Pool(int keys, int key_width, int values, int value_width, int page_tokens, int32_t pages)
      : layout(checked_layout(keys, key_width, values, value_width, page_tokens)), slab_pages(pages) {
    require(pages > 0, "a slab needs at least one page");
  }

  void set_slab(size_t index, nb::handle memory) {
    const Slab slab = optional<Slab>(memory);
    require(index <= slabs->size(), "slabs are numbered without gaps");
    require(!slab.is_valid() || slab.shape(0) >= size_t(slab_pages) * layout.page_bytes + kSlabSlack,
            "the slab is too small");
    if (slabs.use_count() > 1) slabs = std::make_shared<std::vector<Slab>>(*slabs);
    if (index == slabs->size()) slabs->emplace_back();
    (*slabs)[index] = slab;
  }

  uint8_t* address(int32_t page) const {
    const size_t index = uint32_t(page) / uint32_t(slab_pages);
    require(page >= 0 && index < slabs->size() && (*slabs)[index].is_valid(), "a page id is not in the pool");
    return (*slabs)[index].data() + (page - index * slab_pages) * layout.page_bytes;
  }
};

// Page addresses for one table, valid for as long as this lives.
class Pages {
 public:
  const Layout layout;

  Pages(const Pool& pool, const Table& table, size_t streams)
      : layout(pool.layout), slabs_(pool.slabs), width_(table.shape(1)), addresses_(new uint8_t*[table.size()]) {
    require(table.shape(0) == streams, "a page table needs one row for each KV head");
  }

  int64_t capacity() const { return width_ * layout.page_tokens; }

  uint8_t* const* resolve(const Pool& pool, const Table& table, size_t stream, int64_t start, int64_t stop) {
    require(start <= stop && stop <= capacity(), "a token range is outside its page table");
    uint8_t** row = addresses_.get() + stream * width_;
    const int64_t last = (stop + layout.page_tokens - 1) / layout.page_tokens;
    for (int64_t i = start / layout.page_tokens; i < last; ++i) row[i] = pool.address(table(stream, i));
    return row;
  }

 private:
  std::shared_ptr<std::vector<Slab>> slabs_;
  int64_t width_;
  std::unique_ptr<uint8_t*[]> addresses_;
};

void require_pair(const Input& keys, const Input& values) {
  for (int axis = 0; axis < 3; ++axis) require(keys.shape(axis) == values.shape(axis), "keys and values differ in shape");
}

int64_t append(const Pool& pool, const Table& table, const Counts& stored, const Input& keys, const Input& values,
               nb::handle first_tokens, nb::handle token_counts, nb::handle fixed_scales, nb::handle fixed_centres) {
  const Counts firsts = optional<Counts>(first_tokens), counts = optional<Counts>(token_counts);
  const auto scales = optional<Array<float, 2>>(fixed_scales), centres = optional<Array<float, 2>>(fixed_centres);
  require_pair(keys, values);
  const size_t heads = keys.shape(1), streams = keys.shape(0) * heads;
  const int64_t tokens = keys.shape(2);
  Pages pages(pool, table, streams);
  const Layout& layout = pages.layout;
  require(!scales.is_valid() || (scales.shape(0) == 2 && scales.shape(1) == heads), "scales must be [2, heads]");
  require(!centres.is_valid() || (centres.shape(0) == streams && centres.shape(1) == keys.shape(3)),
          "centres must be [rows * heads, key width]");

  std::vector<Append> appends;
  for (size_t stream = 0; stream < streams; ++stream) {
    const int64_t held = count_at(stored, streams, stream, 0, pages.capacity());
    const int64_t first = count_at(firsts, streams, stream, 0, tokens);
    const int64_t count = count_at(counts, streams, stream, tokens - first, tokens - first);
    if (count == 0) continue;
    // From the page before, which a new page takes its centre from.
    uint8_t* const* addresses = pages.resolve(pool, table, stream, std::max<int64_t>(held - 1, 0), held + count);
    for (const bool is_keys : {true, false}) {
      const Input& source = is_keys ? keys : values;
      const Plane& plane = is_keys ? layout.keys : layout.values;
      require(source.shape(3) == size_t(plane.width), "the head size differs from the pool's");
      require(plane.scales >= 0 || plane.codec == dtype_of(source), "the dtype differs from the pool's");
      appends.push_back({&layout, is_keys, addresses, held, count, rows_of(source, stream / heads, stream % heads, first),
                         scales.is_valid() ? scales(!is_keys, stream % heads) : 0.0f,
                         centres.is_valid() ? &centres(stream, 0) : nullptr});
    }
  }
  nb::gil_scoped_release unlocked;
  return run_appends(appends);
}

// Turns the Python description of an attention call into streams, and owns all that they point to.
class Attention {
 public:
  Attention(size_t heads, bool latent, float scale, float softcap, int64_t window, nb::handle sinks)
      : heads_(heads), softmax_{0, 0, 0, latent, scale, softcap, window}, sinks_(optional<Array<float, 1>>(sinks)) {
    require(heads > 0 && window >= 0 && window < (int64_t(1) << 48) && softcap >= 0 && std::isfinite(softcap),
            "heads, window or soft cap out of range");
  }

  // `job` is (queries, output, query counts, spans, fresh keys, fresh values, fresh counts).
  // With a `value_width`, the output is not attention's but [rows, heads, 1, tokens] weights.
  void add(const nb::tuple& job, size_t value_width = 0) {
    require(job.size() == 7, "a job has seven parts");
    const Input& queries = inputs_.emplace_back(nb::cast<Input>(job[0], false));
    const Output& output = outputs_.emplace_back(nb::cast<Output>(job[1], false));
    const Counts query_counts = optional<Counts>(job[2]);
    check_heads(queries, value_width ? value_width : output.shape(3));
    const size_t weights[3] = {queries.shape(0), heads_, 1};
    for (int axis = 0; axis < 3; ++axis)
      require(output.shape(axis) == (value_width ? weights[axis] : queries.shape(axis)), "the output has the wrong shape");
    require(output.stride(3) == 1 || output.shape(3) == 1 || output.size() == 0, "the output must be contiguous");

    const size_t rows = queries.shape(0), streams = rows * heads_;
    const nb::list spans = nb::cast<nb::list>(job[3]);
    const size_t span_count = spans.size(), run_count = span_count + !job[4].is_none();
    std::vector<Run>& runs = runs_.emplace_back(streams * run_count);
    if (streams == 0) return;
    for (size_t i = 0; i < span_count; ++i) add_span(nb::cast<nb::tuple>(spans[i]), streams, &runs[i], run_count);
    if (run_count > span_count) add_fresh(job, rows, &runs[span_count], run_count);

    for (size_t stream = 0; stream < streams; ++stream) {
      const Run* first = runs.data() + stream * run_count;
      int64_t tokens = 0;
      for (size_t i = 0; i < run_count; ++i) tokens += first[i].stop - first[i].start;
      const size_t row = stream / heads_, head = stream % heads_ * softmax_.group;
      require(!value_width || (dtype_of(output) == Codec::f32 && output.shape(3) >= size_t(tokens)),
              "the weights need a float32 for each token");
      streams_.push_back({first, int32_t(run_count), tokens,
                          count_at(query_counts, rows, row, queries.shape(2), queries.shape(2)),
                          rows_of(queries, row, head, 0), rows_of(output, row, value_width ? stream % heads_ : head, 0),
                          sinks_.is_valid() ? sinks_.data() + head : nullptr});
    }
  }

  template <class Kernel> void run(Kernel&& kernel) {
    nb::gil_scoped_release unlocked;
    run_appends(fresh_);
    kernel(softmax_, streams_);
  }

 private:
  void check_heads(const Input& queries, size_t value_width) {
    const size_t group = queries.shape(1) / heads_, query_width = queries.shape(3);
    require(group > 0 && group < (1 << 20) && group * heads_ == queries.shape(1),
            "query heads must be a multiple of KV heads");
    require(value_width > 0 && value_width <= kMaxWidth && query_width > 0 && query_width <= 2 * kMaxWidth &&
                (!softmax_.latent || query_width > value_width),
            "head size out of range");
    require(!sinks_.is_valid() || sinks_.shape(0) == queries.shape(1), "there must be one sink for each query head");
    require(softmax_.group == 0 || (size_t(softmax_.group) == group && size_t(softmax_.query_width) == query_width &&
                                    size_t(softmax_.value_width) == value_width),
            "jobs differ in their heads");
    softmax_.group = int32_t(group);
    softmax_.query_width = int32_t(query_width);
    softmax_.value_width = int32_t(value_width);
  }

  int key_width() const { return softmax_.query_width - (softmax_.latent ? softmax_.value_width : 0); }

  void check_widths(const Layout& layout, bool pruned) const {
    require(layout.values.width == softmax_.value_width &&
                (pruned ? layout.keys.width <= key_width() : layout.keys.width == key_width()),
            "the head size differs from the pool's");
  }

  // `span` is (pool, table, starts, stops, channels).
  void add_span(const nb::tuple& span, size_t streams, Run* runs, size_t stride) {
    require(span.size() == 5 && nb::isinstance<Pool>(span[0]), "a span is a pool and four arrays");
    const Table table = nb::cast<Table>(span[1], false), channels = optional<Table>(span[4]);
    const Counts starts = optional<Counts>(span[2]), stops = nb::cast<Counts>(span[3], false);
    const Pool& pool = nb::cast<const Pool&>(span[0]);
    Pages& pages = pages_.emplace_back(pool, table, streams);
    check_widths(pages.layout, channels.is_valid());
    const size_t width = pages.layout.keys.width;
    const int32_t* kept = nullptr;
    if (channels.is_valid()) {
      require(channels.shape(0) == streams && channels.shape(1) == width, "channels must be [rows * heads, key width]");
      const std::vector<int32_t>& copy = channels_.emplace_back(channels.data(), channels.data() + channels.size());
      for (int32_t channel : copy) require(0 <= channel && channel < key_width(), "a channel is out of range");
      kept = copy.data();
    }
    for (size_t stream = 0; stream < streams; ++stream) {
      const int64_t stop = count_at(stops, streams, stream, 0, pages.capacity());
      const int64_t start = count_at(starts, streams, stream, 0, stop);
      runs[stream * stride] = {&pages.layout, pages.resolve(pool, table, stream, start, stop), start, stop,
                               kept ? kept + stream * width : nullptr};
    }
  }

  // This pass's own tokens go into exact pages that last for the call.
  void add_fresh(const nb::tuple& job, size_t rows, Run* runs, size_t stride) {
    const Input& keys = inputs_.emplace_back(nb::cast<Input>(job[4], false));
    const Input& values = inputs_.emplace_back(nb::cast<Input>(job[5], false));
    const Counts counts = optional<Counts>(job[6]);
    require_pair(keys, values);
    require(keys.shape(0) == rows && keys.shape(1) == heads_, "keys and queries differ in shape");
    const size_t tokens = keys.shape(2), streams = rows * heads_;
    const Layout& layout = layouts_.emplace_back(checked_layout(
        int(dtype_of(keys)), keys.shape(3), int(dtype_of(values)), values.shape(3), tokens <= 16 ? 16 : 64));
    check_widths(layout, false);
    require(double(streams) * (tokens + 64.0) * layout.page_bytes < 0x1p56, "too many tokens");

    const size_t per_stream = (tokens + layout.page_tokens - 1) / layout.page_tokens, count = streams * per_stream;
    uint8_t* memory = buffers_.emplace_back(new uint8_t[count * layout.page_bytes + 64 + kSlabSlack]).get();
    memory += -reinterpret_cast<uintptr_t>(memory) % 64;
    std::vector<uint8_t*>& addresses = fresh_pages_.emplace_back(count);
    for (size_t i = 0; i < count; ++i) addresses[i] = memory + i * layout.page_bytes;
    for (size_t stream = 0; stream < streams; ++stream) {
      const size_t row = stream / heads_, head = stream % heads_;
      const int64_t real = count_at(counts, rows, row, tokens, tokens);
      uint8_t* const* pages = addresses.data() + stream * per_stream;
      fresh_.push_back({&layout, true, pages, 0, real, rows_of(keys, row, head, 0), 0, nullptr});
      fresh_.push_back({&layout, false, pages, 0, real, rows_of(values, row, head, 0), 0, nullptr});
      runs[stream * stride] = {&layout, pages, 0, real, nullptr};
    }
  }

  const size_t heads_;
  Softmax softmax_;
  const Array<float, 1> sinks_;
  std::vector<Stream> streams_;
  std::vector<Append> fresh_;
  std::deque<Input> inputs_;
  std::deque<Output> outputs_;
  std::deque<Pages> pages_;
  std::deque<Layout> layouts_;
  std::vector<std::vector<Run>> runs_;
  std::vector<std::vector<int32_t>> channels_;
  std::vector<std::vector<uint8_t*>> fresh_pages_;
  std::vector<std::unique_ptr<uint8_t[]>> buffers_;
};

void attend(const nb::list& jobs, size_t heads, bool latent, float scale, float softcap, int64_t window, nb::handle sinks) {
  Attention attention(heads, latent, scale, softcap, window, sinks);
  for (nb::handle job : jobs) attention.add(nb::cast<nb::tuple>(job));
  attention.run(run_attention);
}

void weigh(const nb::tuple& job, size_t value_width, bool by_maximum, size_t heads, bool latent, float scale, float softcap,
           int64_t window, nb::handle sinks) {
  require(value_width > 0, "head size out of range");
  Attention attention(heads, latent, scale, softcap, window, sinks);
  attention.add(job, value_width);
  attention.run([&](const Softmax& softmax, const std::vector<Stream>& streams) { run_weighing(softmax, streams, by_maximum); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int, int, int, int, int, int32_t>())
      .def("set_slab", &Pool::set_slab, "index"_a, "memory"_a.none())
      .def_prop_ro("page_bytes", [](const Pool& pool) { return pool.layout.page_bytes; });

  module.def("append", append, "pool"_a, "table"_a.noconvert(), "stored"_a.noconvert(), "keys"_a.noconvert(),
             "values"_a.noconvert(), "firsts"_a.none(), "counts"_a.none(), "scales"_a.none(), "centres"_a.none());
  module.def("weigh", weigh, "job"_a, "value_width"_a, "by_maximum"_a, "heads"_a, "latent"_a, "scale"_a, "softcap"_a,
             "window"_a, "sinks"_a.none());
  module.def("attend", attend, "jobs"_a, "heads"_a, "latent"_a, "scale"_a, "softcap"_a, "window"_a, "sinks"_a.none());
}

}  // namespace kvfold
