// The operations that bring tokens in, and those through which one token reaches later ones.
#include <algorithm>

#include "program.h"

namespace kvfold::program {
namespace {

struct Embed : StepOperation {
  const View to;
  const Matrix& matrix;
  const float scale;
  explicit Embed(Fields& f) : to(f.view("to")), matrix(f.matrix(f["matrix"])), scale(f.get<float>("scale")) {
    require(to.width == matrix.inputs, "an embedding's widths disagree");
  }
  void run(Run& run) const override {
    require(run.ids.is_valid(), "an embedding needs token ids");
    const std::vector<int64_t> ids(run.ids.data(), run.ids.data() + run.tokens);
    for (const int64_t id : ids)
      if (id < 0 || id >= matrix.outputs) throw nb::index_error("a token id is outside the model's vocabulary");
    const int workers = worker_count(run.tokens, 32.0 * run.tokens * to.width);
    const size_t share = padded(to.width);
    float* memory = reinterpret_cast<float*>(run.scratch(4 * workers * share));
    parallel_for(run.tokens, workers, [&](int64_t token, int worker) {
      decode_row(matrix, ids[token], memory + worker * share);
      run.build.token.add(to.width, scale, memory + worker * share, 0, nullptr, run.all.at(to, token));
    });
  }
};

struct Attend : StepOperation {
  const View to, queries, keys, values;
  const int layer, heads, kv_heads;
  const bool appends;
  const Softmax softmax;
  const Rows sinks;
  const Codec dtype;
  explicit Attend(Fields& f)
      : to(f.view("to")), queries(f.view("queries")), keys(f.view("keys")), values(f.view("values")), layer(f.size("layer", 0)),
        heads(f.size("heads")), kv_heads(f.size("kv_heads", 1, heads)), appends(f.get<bool>("appends")),
        softmax{0, 0, 0, f.get<bool>("is_latent"), f.get<float>("scale"), f.get<float>("softcap"), f.get<int64_t>("window")},
        sinks(f.optional_tensor("sinks", heads)), dtype(f.dtype()) {
    require(heads % kv_heads == 0 && softmax.window >= 0, "attention's heads or window are out of range");
    for (const auto& [x, count] : {std::pair{to, heads}, {queries, heads}, {keys, kv_heads}, {values, kv_heads}})
      require(x.width % count == 0 && x.width / count <= kMaxWidth, "attention's widths disagree");
  }

  void run(Run& run) const override {
    require(run.step, "attention needs a step");
    const int64_t size = dtype == Codec::f32 ? 4 : 2, key_width = keys.width / kv_heads;
    const auto found = run.key_gains.find(layer);
    const Array<float, 2>* gains = found == run.key_gains.end() ? nullptr : &found->second;
    require(!gains || (gains->shape(0) == size_t(kv_heads) && gains->shape(1) == size_t(key_width) && queries.width == heads * key_width),
            "key gains must be [KV heads, head width]");

    // The cache takes the model's dtype, so a token is seen alike in its own step and in later ones.
    uint8_t* memory = run.scratch(run.tokens * size * (queries.width + keys.width + values.width));
    const auto rounded = [&](const View& x, int count, int64_t tokens) {
      const Tokens all{{memory, dtype, size * x.width / count, size * x.width, size}, 0, 1, count, tokens, x.width / count};
      return memory += tokens * size * x.width, all;
    };
    const Tokens q = rounded(queries, heads, run.rows), k = rounded(keys, kv_heads, run.tokens), v = rounded(values, kv_heads, run.tokens);
    const auto round = [&](const View& x, const Tokens& result, int64_t token, int power) {
      float row[kMaxWidth] = {};
      for (int head = 0; head < result.heads; ++head) {
        const float* from = run.all.at(x, token) + head * result.width;
        if (gains && power) {
          const float* own = &(*gains)(head / (result.heads / kv_heads), 0);
          if (power > 0) for (int c = 0; c < key_width; ++c) row[c] = from[c] * own[c];
          else for (int c = 0; c < key_width; ++c) row[c] = from[c] / own[c];
          from = row;
        }
        run.build.token.write(result.first, head, token, result.width, from);
      }
    };
    parallel_for(run.tokens, worker_count(run.tokens, 8.0 * run.tokens * queries.width), [&](int64_t token, int) {
      if (token < run.rows) round(queries, q, token, 1);
      round(keys, k, token, -1), round(values, v, token, 0);
    });

    std::vector<float> sink_logits(sinks.data ? padded(heads) : 0);
    if (sinks.data) run.build.token.read(sinks, 0, 0, heads, sink_logits.data());
    const Tokens output{run.all.rows(to, 0, to.width / heads), 0, 1, heads, run.rows, to.width / heads};
    const Step::Asking asking{q, output, run.is_narrowed ? &run.kept : nullptr};
    Call call(softmax, sinks.data ? sink_logits.data() : nullptr, sinks.data ? heads : 0);
    if (run.rows || appends) run.step->run(call, layer, k, v, appends, run.rows ? &asking : nullptr);
  }
};

// Each head times a slice of a matrix of its own, [heads, rows, latent]: into latent attention's space, or out of it.
struct Absorb : StepOperation {
  const View to, x;
  const int heads, rows, latent, start, count;
  const bool is_inward;
  const Rows weight;
  explicit Absorb(Fields& f)
      : to(f.view("to")), x(f.view("x")), heads(f.size("heads")), rows(f.size("rows")), latent(f.size("latent")),
        start(f.size("start", 0, rows - 1)), count(f.size("count", 1, rows - start)), is_inward(f.get<bool>("is_inward")),
        weight(f.tensor("weight", int64_t(heads) * rows * latent, latent)) {
    const int given = x.width / heads, made = to.width / heads;
    require(x.width % heads == 0 && to.width % heads == 0 &&
                (is_inward ? given >= count && made - latent == given - count : given == latent && made == count),
            "the widths of latent attention disagree");
  }

  void run(Run& run) const override {
    const int64_t tiles = (run.rows + kTile - 1) / kTile, given = x.width / heads, made = to.width / heads;
    const int workers = worker_count(heads * tiles, 4.0 * run.rows * heads * count * latent);
    const Matrix first = as_matrix(weight);
    const size_t bytes = prepared_bytes(run.build, first), share = whole_lines(kTile * bytes);
    uint8_t* memory = run.scratch(workers * share);
    parallel_for(heads * tiles, workers, [&](int64_t task, int worker) {
      const int64_t head = task / tiles, token = task % tiles * kTile, size = std::min<int64_t>(kTile, run.rows - token);
      const Rows own = from_token(weight, head * rows + start);
      float* result = run.all.at(to, token) + head * made;
      const float* inputs[kTile] = {};
      for (int row = 0; row < size; ++row) inputs[row] = run.all.at(x, token + row) + head * given;
      if (is_inward) {
        run.build.token.multiply_columns(own, count, latent, inputs, size, result, to.stride);
        for (int row = 0; row < size; ++row) std::copy(inputs[row] + count, inputs[row] + given, result + row * to.stride + latent);
        return;
      }
      const Matrix matrix = as_matrix(own);
      uint8_t* prepared = memory + worker * share;
      for (int row = 0; row < size; ++row) prepare_row(run.build, matrix, inputs[row], prepared + row * bytes);
      const Multiplication product{&matrix, Tile::float_rows(result, to.stride)};
      multiply(run.build, &product, 1, prepared, size, true);
    });
  }

  Matrix as_matrix(const Rows& x) const {
    return {x.dtype == Codec::f32 ? WeightFormat::f32 : x.dtype == Codec::bf16 ? WeightFormat::bf16 : WeightFormat::f16, latent, count, x.data, {}};
  }

  static constexpr int kTile = 24;
};

// One of a recurrent layer's two tensors, in each set of a run's states.
class States {
 public:
  States(const Run& run, int index, int64_t row_size, bool is_float32) : run_(run), index_(index), row_size_(row_size) {
    const auto check = [&](int64_t set, int64_t row) {
      require(size_t(index) < run.states[set].size(), "a recurrent layer has no state");
      const Result& state = run.states[set][index];
      require(state.data() && row < int64_t(state.size()) / row_size && (dtype_of(state) == Codec::f32 || !is_float32),
              "a recurrent state has the wrong shape or dtype");
    };
    int64_t tokens = 0;
    for (const auto& stretches : run.stretches)
      for (const Run::Stretch& each : stretches) {
        if (each.source >= 0) check(each.source, each.source_row);
        check(each.target, each.target_row), tokens += each.count;
      }
    require(tokens == run.tokens, "the recurrent states do not cover the step's tokens");
  }

  // From element `first` of the row, in lines of `width`. Its data is null before a sequence's first token.
  Rows at(int64_t set, int64_t row, int64_t first, int64_t width) const {
    if (set < 0) return {};
    const Result& state = run_.states[set][index_];
    const int64_t size = state.itemsize();
    return {static_cast<uint8_t*>(state.data()) + size * (row * row_size_ + first), dtype_of(state), 0, size * width, size};
  }

 private:
  const Run& run_;
  const int index_;
  const int64_t row_size_;
};

struct Convolve : StepOperation {
  const View to, x;
  const int state, taps;
  const Rows weight, bias;
  const Activation activation;
  explicit Convolve(Fields& f)
      : to(f.view("to")), x(f.view("x")), state(f.size("state", 0)), taps(f.size("taps", 2, kMaxTaps)),
        weight(f.tensor("weight", int64_t(x.width) * taps, taps)), bias(f.optional_tensor("bias", x.width)),
        activation(f.choice<Activation>("activation")) {
    require(to.width == x.width, "a convolution's widths disagree");
  }

  void run(Run& run) const override {
    const States states(run, 2 * state, int64_t(taps - 1) * x.width, false);
    const int64_t parts = (x.width + kConvolvedChannels - 1) / kConvolvedChannels, tasks = parts * run.stretches.size();
    parallel_for(tasks, worker_count(tasks, 32.0 * run.tokens * x.width), [&](int64_t task, int) {
      const int first = task % parts * kConvolvedChannels;
      for (const Run::Stretch& each : run.stretches[task / parts])
        run.build.token.convolve({from_token(weight, first), from_channel(bias, first), taps, std::min(kConvolvedChannels, x.width - first), activation,
                                  each.count, from_channel(run.all.rows(x, each.first), first), from_channel(run.all.rows(to, each.first), first),
                                  states.at(each.source, each.source_row, first, x.width),
                                  states.at(each.target, each.target_row, first, x.width)});
    });
  }
};

struct Delta : StepOperation {
  const View to, queries, keys, values, decays, betas;
  const int state, key_heads, heads, key_width, value_width;
  explicit Delta(Fields& f)
      : to(f.view("to")), queries(f.view("queries")), keys(f.view("keys")), values(f.view("values")), decays(f.view("decays")),
        betas(f.view("betas")), state(f.size("state", 0)), key_heads(f.size("key_heads")), heads(betas.width),
        key_width(keys.width / key_heads), value_width(values.width / heads) {
    require(heads % key_heads == 0 && keys.width % key_heads == 0 && values.width % heads == 0 && queries.width == keys.width &&
                to.width == values.width && (decays.width == heads || decays.width == int64_t(heads) * key_width) &&
                std::max(key_width, value_width) <= kMaxDeltaWidth,
            "the delta rule's widths disagree");
  }

  void run(Run& run) const override {
    const int64_t size = int64_t(key_width) * value_width, tasks = heads * run.stretches.size();
    const States states(run, 2 * state + 1, heads * size, true);
    const int workers = worker_count(tasks, 3.0 * run.tokens * heads * size);
    const size_t share = run.build.delta.scratch_bytes(key_width, value_width);
    uint8_t* memory = run.scratch(workers * share);
    parallel_for(tasks, workers, [&](int64_t task, int worker) {
      const int64_t head = task % heads, key_head = head / (heads / key_heads);
      for (const Run::Stretch& each : run.stretches[task / heads]) {
        const auto of = [&](const View& x, int64_t index, int count) {
          return Tile::float_rows(run.all.at(x, each.first) + index * (x.width / count), x.stride);
        };
        const auto matrix = [&](int64_t set, int64_t row) { return reinterpret_cast<float*>(states.at(set, row, head * size, size).data); };
        const DeltaRule rule{each.count, key_width, value_width, 1 / __builtin_sqrtf(key_width), decays.width > heads, true};
        run.build.delta.run(rule,
                            {of(queries, key_head, key_heads), of(keys, key_head, key_heads), of(values, head, heads), of(decays, head, heads),
                             of(betas, head, heads), of(to, head, heads), matrix(each.source, each.source_row),
                             matrix(each.target, each.target_row), value_width},
                            memory + worker * share);
      }
    });
  }
};

}  // namespace

std::unique_ptr<StepOperation> mixing_operation(std::string_view kind, Fields& fields) {
  if (kind == "Embed") return std::make_unique<Embed>(fields);
  if (kind == "Attend") return std::make_unique<Attend>(fields);
  if (kind == "Absorb") return std::make_unique<Absorb>(fields);
  if (kind == "Convolve") return std::make_unique<Convolve>(fields);
  if (kind == "Delta") return std::make_unique<Delta>(fields);
  return nullptr;
}

}  // namespace kvfold::program
