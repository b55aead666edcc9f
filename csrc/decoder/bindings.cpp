// The Python side of decoder blocks. `kvfold.backends.blocks` describes them, and every shape is checked here.
#include <nanobind/stl/vector.h>

#include <deque>

#include "../attention/step.h"
#include "../linear/weights.h"
#include "block.h"

using namespace nanobind::literals;

namespace kvfold {
namespace {

using Result = nb::ndarray<nb::c_contig, nb::device::cpu>;

// It holds the model's own tensors, and copies none.
class BoundBlock : public DecoderBlock {
 public:
  explicit BoundBlock(nb::handle spec) : DecoderBlock{} {
    width = number<int>(spec, "width");
    require(0 < width && width <= kMaxLinearInputs, "a block's width is out of range");
    before = norm(spec.attr("before"), width), after = norm(spec.attr("after"), width);
    residual = number<float>(spec, "residual");
    activation = number<bool>(spec, "is_gelu") ? Activation::gelu_tanh : Activation::silu;
    layer = -1;
    for (nb::handle each : nb::cast<nb::tuple>(spec.attr("inward"))) {
      inward.push_back(matrix(each));
      require(inward.size() <= 3 && inward.back().inputs == width && inward.back().format == inward[0].format,
              "a block's matrices disagree");
    }
    if (inward.empty()) return;
    outward = matrix(spec.attr("outward"));
    int64_t middle = inward_outputs() / 2, expected = 2 * middle;
    if (const nb::object attention = spec.attr("attention"); !attention.is_none()) {
      layer = number<int>(attention, "layer"), head_width = number<int>(attention, "head_width");
      heads = number<int>(attention, "heads"), kv_heads = number<int>(attention, "kv_heads");
      require(layer >= 0 && 0 < head_width && head_width <= kMaxWidth && 0 < kv_heads && kv_heads <= heads && heads % kv_heads == 0,
              "a block's heads are out of range");
      query_norm = norm(attention.attr("query_norm"), head_width), key_norm = norm(attention.attr("key_norm"), head_width);
      softmax = {0, 0, 0, false, number<float>(attention, "scale"), number<float>(attention, "softcap"), number<int64_t>(attention, "window")};
      middle = int64_t(heads) * head_width, expected = middle + int64_t(2) * kv_heads * head_width;
    }
    require(outward.inputs == middle && outward.outputs == width && inward_outputs() == expected, "a block's matrices disagree");
  }
  BoundBlock(const BoundBlock&) = delete;

 private:
  template <class T> static T number(nb::handle spec, const char* name) { return nb::cast<T>(spec.attr(name)); }

  Matrix matrix(nb::handle spec) { return weights_.emplace_back(spec).matrix; }

  Norm norm(nb::handle spec, int size) {
    if (spec.is_none()) return {};
    const Operand& weight = norms_.emplace_back(nb::cast<Operand>(spec.attr("weight"), false));
    require(weight.size() == size_t(size), "a norm has the wrong size");
    return {rows_of(weight, size), number<float>(spec, "epsilon"), number<float>(spec, "offset")};
  }

  std::deque<Weights> weights_;
  std::deque<Operand> norms_;
};

template <class Tensor> Rows tokens_of(const Tensor& x, int64_t tokens, int64_t width) {
  require(int64_t(x.size()) == tokens * width, "a tensor does not hold the block's tokens");
  return rows_of(x, width);
}

int64_t count_tokens(const DecoderBlock& block, const Operand& input) {
  require(input.ndim() && input.size() && input.shape(input.ndim() - 1) == size_t(block.width), "the input has the wrong width");
  return input.size() / block.width;
}

Turns turns_of(const DecoderBlock& block, const Operand& cos, const Operand& sin, int64_t tokens) {
  require(cos.is_valid() && sin.is_valid() && cos.ndim() && cos.size(), "attention needs RoPE's tables");
  const int64_t width = cos.shape(cos.ndim() - 1), count = cos.size() / width;
  require(block.layer >= 0 && width % 2 == 0 && width <= block.head_width && tokens % count == 0, "RoPE's tables have the wrong shape");
  return {rows_of(cos, width), tokens_of(sin, count, width), count, int(width)};
}

void attend(const DecoderBlock& block, Step& step, int64_t tokens, const Rows& input, const Turns& turns, const float* gains,
            const Rows& output) {
  const int64_t size = input.channel_stride, head = size * block.head_width, query = head * block.heads, key = head * block.kv_heads;
  const std::unique_ptr<uint8_t[]> memory(new uint8_t[tokens * 2 * (query + key)]);
  const auto part = [&](int64_t offset, int64_t stride, int heads) {
    return Tokens{{memory.get() + tokens * offset, input.dtype, head, stride, size}, 0, 1, heads, tokens, block.head_width};
  };
  const Tokens keys = part(0, key, block.kv_heads), values = part(key, key, block.kv_heads);
  const Step::Asking asking{part(2 * key, query, block.heads), part(2 * key + query, query, block.heads), nullptr};
  project(block, tokens, input, turns, gains, {asking.queries.first, keys.first, values.first});
  Call call(block.softmax);
  step.run(call, block.layer, keys, values, true, &asking);
  finish(block, tokens, asking.output.first, input, output);
}

// The blocks one after another. Those with attention read and write the step's pages. `key_gains` is by layer.
void run_blocks(const nb::tuple& given, Step* step, const Operand& input, const Result& output, nb::handle cos, nb::handle sin,
                const nb::dict& key_gains) {
  const Operand cosines = optional<Operand>(cos), sines = optional<Operand>(sin);
  struct Planned {
    const DecoderBlock* block;
    Turns turns;
    Array<float, 2> gains;
  };
  std::vector<Planned> blocks;
  int64_t tokens = 0;
  double operations = 0;
  for (nb::handle each : given) {
    const DecoderBlock& block = nb::cast<const BoundBlock&>(each, false);
    tokens = count_tokens(block, input);
    require(block.layer < 0 || step, "attention needs a step");
    const nb::int_ layer(block.layer);
    auto gains = key_gains.contains(layer) ? Array<float, 2>(nb::object(key_gains[layer])) : Array<float, 2>();
    require(!gains.is_valid() || (gains.shape(0) == size_t(block.kv_heads) && gains.shape(1) == size_t(block.head_width)),
            "key gains must be [KV heads, head width]");
    blocks.push_back({&block, block.layer < 0 ? Turns{} : turns_of(block, cosines, sines, tokens), std::move(gains)});
    operations += block.operations(tokens) + (block.layer < 0 ? 0 : 1e6);
  }
  require(!blocks.empty(), "there are no blocks");
  Rows from = rows_of(input, blocks[0].block->width);
  const Rows to = tokens_of(output, tokens, blocks[0].block->width);
  nb::gil_scoped_release unlocked;
  with_team(operations, [&] {
    for (const auto& [block, turns, gains] : blocks) {
      if (block->layer < 0) run_mlp(*block, tokens, from, to);
      else attend(*block, *step, tokens, from, turns, gains.is_valid() ? &gains(0) : nullptr, to);
      from = to;
    }
  });
}

// The two halves of a block with attention, for a step that has to see the queries in between.
void project_block(const BoundBlock& block, const Operand& input, const Operand& cos, const Operand& sin, const Result& queries,
                   const Result& keys, const Result& values) {
  const int64_t tokens = count_tokens(block, input), narrow = int64_t(block.kv_heads) * block.head_width;
  const Turns turns = turns_of(block, cos, sin, tokens);
  const Rows from = rows_of(input, block.width);
  const Rows to[3] = {tokens_of(queries, tokens, block.outward.inputs), tokens_of(keys, tokens, narrow), tokens_of(values, tokens, narrow)};
  nb::gil_scoped_release unlocked;
  with_team(block.operations(tokens), [&] { project(block, tokens, from, turns, nullptr, to); });
}

void finish_block(const BoundBlock& block, const Operand& attended, const Operand& input, const Result& output) {
  require(block.layer >= 0, "the block has no attention");
  const int64_t tokens = count_tokens(block, input);
  const Rows mixed = tokens_of(attended, tokens, block.outward.inputs), from = rows_of(input, block.width);
  const Rows to = tokens_of(output, tokens, block.width);
  nb::gil_scoped_release unlocked;
  with_team(block.operations(tokens), [&] { finish(block, tokens, mixed, from, to); });
}

}  // namespace

void bind_decoder(nb::module_& module) {
  nb::class_<BoundBlock>(module, "Block")
      .def(nb::init<nb::handle>())
      .def("project", project_block, "input"_a.noconvert(), "cos"_a.noconvert(), "sin"_a.noconvert(), "queries"_a.noconvert(),
           "keys"_a.noconvert(), "values"_a.noconvert())
      .def("finish", finish_block, "attended"_a.noconvert(), "input"_a.noconvert(), "output"_a.noconvert());
  module.def("run_blocks", run_blocks, "blocks"_a, "step"_a.none(), "input"_a.noconvert(), "output"_a.noconvert(), "cos"_a.none(),
             "sin"_a.none(), "key_gains"_a);
}

}  // namespace kvfold
