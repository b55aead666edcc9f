// The Python side of the delta rule. Every shape is checked here, so the kernels can trust their descriptors.
#include <algorithm>

#include "../arrays.h"
#include "../runtime.h"
#include "types.h"

namespace kvfold {

namespace {

using Operand = nb::ndarray<nb::ro, nb::device::cpu>;
using Result = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using InitialState = nb::ndarray<const float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using FinalState = nb::ndarray<float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;

template <class Tensor> void require_shape(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  require(tensor.ndim() == shape.size() && std::equal(shape.begin(), shape.end(), tensor.shape_ptr()),
          "the shapes of the delta rule's tensors disagree");
  require(tensor.data(), "a tensor has no memory");
}

// [rows, tokens, heads], with or without channels.
struct Heads {
  Rows first;
  int64_t row_stride;

  template <class Tensor> explicit Heads(const Tensor& tensor) {
    const int64_t size = tensor.itemsize();
    first = {static_cast<uint8_t*>(const_cast<void*>(static_cast<const void*>(tensor.data()))), dtype_of(tensor),
             size * tensor.stride(2), size * tensor.stride(1), tensor.ndim() == 4 ? size * tensor.stride(3) : size};
    row_stride = size * tensor.stride(0);
  }

  Rows at(int64_t row, int64_t head, int64_t channel = 0) const {
    Rows rows = first;
    rows.data += row * row_stride + head * first.head_stride + channel * first.channel_stride;
    return rows;
  }
};

void delta_rule(Operand q, Operand k, Operand v, Operand g, Operand beta, nb::handle initial_state, Result output,
                FinalState final_state, float scale, bool modulo, bool normalize) {
  require(q.ndim() == 4 && v.ndim() == 4 && q.size() && v.size(), "q and v must have four axes, none of them empty");
  const int64_t key_rows = q.shape(0), tokens = q.shape(1), key_heads = q.shape(2), key_width = q.shape(3);
  const int64_t rows = v.shape(0), heads = v.shape(2), value_width = v.shape(3);
  require(rows % key_rows == 0 && heads % key_heads == 0, "v must have a multiple of q's rows and heads");
  require(std::max(key_width, value_width) <= kMaxDeltaWidth, "head size out of range");
  const InitialState initial = optional<InitialState>(initial_state);
  for (const Operand* x : {&q, &k}) require_shape(*x, {key_rows, tokens, key_heads, key_width});
  require_shape(v, {rows, tokens, heads, value_width});
  require_shape(output, {rows, tokens, heads, value_width});
  if (g.ndim() == 4) require_shape(g, {rows, tokens, heads, key_width});
  else require_shape(g, {rows, tokens, heads});
  require_shape(beta, {rows, tokens, heads});
  require_shape(final_state, {rows, heads, key_width, value_width});
  if (initial.is_valid()) require_shape(initial, {rows, heads, key_width, value_width});
  const Heads queries(q), keys(k), values(v), gates(g), betas(beta), outputs(output);

  const DeltaKernel& kernel = current_build().delta;
  const DeltaRule rule{tokens, int32_t(key_width), int32_t(value_width), scale, g.ndim() == 4, normalize};
  const int64_t states = rows * heads, state_size = key_width * value_width;
  const int64_t most_parts = (value_width + kDeltaSplit - 1) / kDeltaSplit;
  const int workers = worker_count(states * most_parts, 3.0 * states * state_size * tokens);
  // Each part of a head prepares its tokens again, so split only where whole heads would leave threads idle.
  const bool splits = states % workers && states < 4 * workers;
  const int64_t parts = splits ? most_parts : 1, span = splits ? kDeltaSplit : value_width;

  const size_t share = kernel.scratch_bytes(rule.key_width, int(span));
  uint8_t* scratch = thread_scratch(workers * share);

  const auto run_part = [&](int64_t index, int worker) {
    const int64_t state = index / parts, row = state / heads, head = state % heads, first = index % parts * span;
    const int64_t key_row = row / (rows / key_rows), key_head = modulo ? head % key_heads : head / (heads / key_heads);
    const DeltaTask task{queries.at(key_row, key_head),
                         keys.at(key_row, key_head),
                         values.at(row, head, first),
                         gates.at(row, head),
                         betas.at(row, head),
                         outputs.at(row, head, first),
                         initial.is_valid() ? initial.data() + state * state_size + first : nullptr,
                         final_state.data() + state * state_size + first,
                         int32_t(std::min(span, value_width - first))};
    kernel.run(rule, task, scratch + worker * share);
  };

  // A decoding step only streams the state. In one long run, each thread meets the heads that it last wrote.
  const int64_t total = states * parts, runs = tokens == 1 ? workers : total;
  nb::gil_scoped_release released;
  parallel_for(runs, workers, [&](int64_t run, int worker) {
    const int64_t length = (total + runs - 1) / runs;
    for (int64_t index = run * length; index < std::min(total, (run + 1) * length); ++index) run_part(index, worker);
  });
}

}  // namespace

void bind_delta_rule(nb::module_& module) {
  using namespace nb::literals;
  module.def("delta_rule", delta_rule, "q"_a.noconvert(), "k"_a.noconvert(), "v"_a.noconvert(), "g"_a.noconvert(),
             "beta"_a.noconvert(), "initial_state"_a.none(), "output"_a.noconvert(), "final_state"_a.noconvert(),
             "scale"_a, "modulo"_a, "normalize"_a);
}

}  // namespace kvfold
