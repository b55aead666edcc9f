// The Python side of pages.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <utility>

#include "step.h"

using namespace nanobind::literals;

namespace kvfold {
namespace {

using Input = nb::ndarray<nb::ro, nb::ndim<4>, nb::device::cpu>;
using Output = nb::ndarray<nb::ndim<4>, nb::device::cpu>;

void set_slab(Pool& pool, size_t index, nb::handle memory) {
  const Slab slab = optional<Slab>(memory);
  require(index < (1 << 24), "there are too many slabs");
  require(!slab.is_valid() || (slab.data() && slab.shape(0) >= size_t(pool.slab_pages) * pool.layout.page_bytes + kSlabSlack),
          "the slab is too small");
  if (pool.slabs.use_count() > 1) pool.slabs = std::make_shared<std::vector<Slab>>(*pool.slabs);
  if (index >= pool.slabs->size()) pool.slabs->resize(index + 1);
  const Slab old = std::exchange((*pool.slabs)[index], slab);  // freeing it may let another thread in
}

// The callback of a slab's weak reference. By then another slab may have the index.
void close_slab(Pool& pool, size_t index, uintptr_t address, nb::handle) {
  if (index < pool.slabs->size() && uintptr_t((*pool.slabs)[index].data()) == address) set_slab(pool, index, nb::none());
}

void require_pair(const Tokens& keys, const Tokens& values) {
  require(keys.entries == values.entries && keys.heads == values.heads && keys.tokens == values.tokens,
          "keys and values differ in shape");
}

int64_t append(nb::handle pool, nb::handle table, nb::handle stored_tokens, const Input& given_keys, const Input& given_values,
               nb::handle first_tokens, nb::handle token_counts, nb::handle fixed_scales, nb::handle fixed_centres) {
  const Counts stored(stored_tokens), firsts = Counts::optional(first_tokens), counts = Counts::optional(token_counts);
  const auto scales = Array<float, 2>::optional(fixed_scales), centres = Array<float, 2>::optional(fixed_centres);
  const Tokens keys = Tokens::of(given_keys), values = Tokens::of(given_values);
  const Pages pages(pool, table, nb::none());
  const size_t heads = keys.heads, streams = pages.streams();
  require_pair(keys, values);
  require(streams == keys.entries * heads, "a page table needs one row for each KV head");
  require(!scales.is_valid() || (scales.shape(0) == 2 && scales.shape(1) == heads), "scales must be [2, heads]");
  require(!centres.is_valid() || (centres.shape(0) == streams && centres.shape(1) == size_t(keys.width)),
          "centres must be [rows * heads, key width]");
  Call call;
  int64_t clipped = 0;
  for (size_t stream = 0; stream < streams; ++stream) {
    const int64_t first = count_at(firsts, streams, stream, 0, keys.tokens), head = stream % heads;
    call.add_append(pages, stream, keys, values,
                    {int64_t(stream / heads), head, first, count_at(counts, streams, stream, keys.tokens - first, keys.tokens - first),
                     count_at(stored, streams, stream, 0, pages.capacity()),
                     {scales.is_valid() ? scales(0, head) : 0, scales.is_valid() ? scales(1, head) : 0},
                     centres.is_valid() ? &centres(stream, 0) : nullptr, &clipped});
  }
  nb::gil_scoped_release unlocked;
  call.attend();
  return clipped;
}

// Some jobs, `kvfold.backends.base.AttentionJob`, and all that their call points to.
struct Jobs {
  const Sinks sinks;
  Call call;
  const int64_t heads;
  std::deque<Input> inputs;
  std::deque<Output> outputs;
  std::deque<Span> spans;

  Jobs(int64_t kv_heads, bool latent, float scale, float softcap, int64_t window, nb::handle logits)
      : sinks(optional<Sinks>(logits)), call({0, 0, 0, latent, scale, softcap, window}, sinks.data(), sinks.size()), heads(kv_heads) {}

  Tokens input(nb::handle x) { return Tokens::of(inputs.emplace_back(nb::cast<Input>(x, false))); }

  // With a `value_width`, the output is not attention's but [rows, heads, 1, tokens] weights.
  void add(const nb::tuple& job, int64_t value_width = 0) {
    const Tokens queries = input(job[0]), output = Tokens::of(outputs.emplace_back(nb::cast<Output>(job[1], false)));
    const Counts query_counts = Counts::optional(job[2]), counts = Counts::optional(job[6]);
    call.set_heads(queries, heads, value_width ? value_width : output.width);
    require(output.entries == queries.entries && output.heads == (value_width ? heads : queries.heads) &&
                output.tokens == (value_width ? 1 : queries.tokens),
            "the output has the wrong shape");
    require(outputs.back().stride(3) == 1 || output.width == 1 || !outputs.back().size(), "the output must be contiguous");
    const size_t first_span = spans.size(), rows = queries.entries;
    for (nb::handle span : nb::cast<nb::list>(job[3]))
      require(spans.emplace_back(tuple_of(span, 5)).streams() == rows * heads, "a page table needs one row for each KV head");
    const bool has_fresh = !job[4].is_none();
    const Tokens keys = has_fresh ? input(job[4]) : Tokens{}, values = has_fresh ? input(job[5]) : Tokens{};
    require_pair(keys, values);
    require(!has_fresh || (keys.entries == queries.entries && keys.heads == heads), "keys and queries differ in shape");

    for (size_t row = 0; row < rows; ++row)
      for (int64_t head = 0; head < heads; ++head) {
        for (size_t i = first_span; i < spans.size(); ++i) call.add_span(spans[i], row * heads + head);
        if (has_fresh) call.add_fresh(keys, values, row, head, 0, count_at(counts, rows, row, keys.tokens, keys.tokens));
        const int64_t tokens =
            call.end_stream(queries.at(row, head * call.group(), 0), output.at(row, value_width ? head : head * call.group(), 0),
                            count_at(query_counts, rows, row, queries.tokens, queries.tokens), head);
        require(!value_width || (output.first.dtype == Codec::f32 && output.width >= tokens),
                "the weights need a float32 for each token");
      }
  }
};

void attend(const nb::list& given, int64_t heads, bool latent, float scale, float softcap, int64_t window, nb::handle sinks) {
  Jobs jobs(heads, latent, scale, softcap, window, sinks);
  for (nb::handle job : given) jobs.add(tuple_of(job, 7));
  nb::gil_scoped_release unlocked;
  jobs.call.attend();
}

void weigh(const nb::tuple& job, int64_t value_width, bool by_maximum, int64_t heads, bool latent, float scale, float softcap,
           int64_t window, nb::handle sinks) {
  require(value_width > 0, "head size out of range");
  Jobs jobs(heads, latent, scale, softcap, window, sinks);
  jobs.add(tuple_of(job, 7), value_width);
  nb::gil_scoped_release unlocked;
  jobs.call.weigh(by_maximum);
}

using PageBytes = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Bundle first_bundle(const Pool& pool, const Pool& summary_pool, const PageBytes& pages, const PageBytes& summaries) {
  check_bundles(pool.layout, summary_pool.layout);
  require(pages.shape(0) == summaries.shape(0) * kBundlePages && pages.shape(1) == size_t(pool.layout.page_bytes) &&
              summaries.shape(1) == size_t(summary_pool.layout.page_bytes) && (!pages.size() || (pages.data() && summaries.data())),
          "each bundle needs its pages, and one of summaries");
  return {&pool.layout, &summary_pool.layout, pages.data(), summaries.data()};
}

void cluster(const Pool& pool, const Pool& summary_pool, const PageBytes& pages, const PageBytes& summaries, bool latent) {
  const Bundle first = first_bundle(pool, summary_pool, pages, summaries);
  nb::gil_scoped_release unlocked;
  run_clustering(first, summaries.shape(0), latent);
}

void uncluster(const Pool& pool, const Pool& summary_pool, const PageBytes& pages, const PageBytes& summaries) {
  const Bundle first = first_bundle(pool, summary_pool, pages, summaries);
  nb::gil_scoped_release unlocked;
  run_unclustering(first, summaries.shape(0));
}

void append_layer(Step& step, int layer, const Input& keys, const Input& values) {
  Call call;
  nb::gil_scoped_release unlocked;
  step.run(call, layer, Tokens::of(keys), Tokens::of(values), true, nullptr);
}

void attend_layer(Step& step, int layer, bool append, const Input& keys, const Input& values, const Input& queries,
                  const Output& output, const std::optional<std::vector<int64_t>>& counts, bool latent, float scale,
                  float softcap, int64_t window, nb::handle logits) {
  const Sinks sinks = optional<Sinks>(logits);
  Call call({0, 0, 0, latent, scale, softcap, window}, sinks.data(), sinks.size());
  const Step::Asking asking{Tokens::of(queries), Tokens::of(output, 2), counts ? &*counts : nullptr};
  nb::gil_scoped_release unlocked;
  step.run(call, layer, Tokens::of(keys), Tokens::of(values), append, &asking);
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def("__init__",
           [](Pool* pool, int keys, int key_width, int values, int value_width, int page_tokens, int32_t pages, bool has_biases,
              bool summarises) {
             require(pages > 0, "a slab needs at least one page");
             new (pool) Pool{checked_layout(keys, key_width, values, value_width, page_tokens, has_biases, summarises), pages};
           },
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), "has_biases"_a = false, "summarises"_a = false)
      .def("set_slab", set_slab, "index"_a, "memory"_a.none())
      .def("close_slab", close_slab)
      .def_prop_ro("page_bytes", [](const Pool& pool) { return pool.layout.page_bytes; });
  nb::class_<Step>(module, "Step")
      .def(nb::init<const std::vector<int64_t>&, const nb::list&>())
      .def("append", append_layer, "layer"_a, "keys"_a.noconvert(), "values"_a.noconvert())
      .def("attend", attend_layer, "layer"_a, "append"_a, "keys"_a.noconvert(), "values"_a.noconvert(), "queries"_a.noconvert(),
           "output"_a.noconvert(), "counts"_a.none(), "latent"_a, "scale"_a, "softcap"_a, "window"_a, "sinks"_a.none())
      .def_ro("clipped", &Step::clipped);
  module.def("append", append, "pool"_a, "table"_a, "stored"_a, "keys"_a.noconvert(),
             "values"_a.noconvert(), "firsts"_a.none(), "counts"_a.none(), "scales"_a.none(), "centres"_a.none());
  module.def("cluster", cluster, "pool"_a, "summary_pool"_a, "pages"_a.noconvert(), "summaries"_a.noconvert(), "latent"_a);
  module.def("uncluster", uncluster, "pool"_a, "summary_pool"_a, "pages"_a.noconvert(), "summaries"_a.noconvert());
  module.def("weigh", weigh, "job"_a, "value_width"_a, "by_maximum"_a, "heads"_a, "latent"_a, "scale"_a, "softcap"_a,
             "window"_a, "sinks"_a.none());
  module.def("attend", attend, "jobs"_a, "heads"_a, "latent"_a, "scale"_a, "softcap"_a, "window"_a, "sinks"_a.none());
}

}  // namespace kvfold
