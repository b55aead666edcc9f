// The operations that need only one token.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace kvfold::program {
namespace {

constexpr int kMaxExperts = 4096, kPart = 256;

void require_alike(const View& a, const View& b) { require(!b.width || a.width == b.width, "an operation's widths disagree"); }

float element(const Run& run, const Rows& tensor, int index) {
  float value[padded(1)];
  run.build.token.read(from_channel(tensor, index), 0, 0, 1, value);
  return value[0];
}

struct Normalise : TokenOperation {
  const View to, x;
  const int width;
  const Norm norm;
  explicit Normalise(Fields& f)
      : to(f.view("to")), x(f.view("x")), width(f.size("width")),
        norm{f.optional_tensor("weight", width), f.get<float>("epsilon"), f.get<float>("offset")} {
    require(to.width == x.width && x.width % width == 0, "a norm's widths disagree");
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    run.build.token.normalise(norm, width, x.width / width, tile.at(x, row), tile.at(to, row));
  }
};

struct Turn : TokenOperation {
  const View to, x;
  const int table, head_width, start;
  const Pairing pairing;
  explicit Turn(Fields& f)
      : to(f.view("to")), x(f.view("x")), table(f.size("table", 0)), head_width(f.size("head_width", 1, kMaxWidth)),
        start(f.size("start", 0, head_width)), pairing(f.choice<Pairing>("pairing")) {
    require(to.width == x.width && x.width % head_width == 0 && to.buffer != x.buffer, "RoPE's widths disagree");
  }
  void check(const Run& run) const override {
    require(size_t(table) < run.tables.size() && start + run.tables[table].width <= head_width, "RoPE's tables have the wrong shape");
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    const Run::Table& turns = run.tables[table];
    const int64_t token = run.token_of(tile.first + row) % turns.count;
    alignas(64) float cos[kMaxWidth], sin[kMaxWidth];
    run.build.token.read(turns.cosines, 0, token, turns.width, cos);
    run.build.token.read(turns.sines, 0, token, turns.width, sin);
    const float* from = tile.at(x, row);
    float* result = tile.at(to, row);
    if (turns.width < head_width) std::copy_n(from, x.width, result);
    for (int at = start; at < x.width; at += head_width) run.build.token.turn(pairing, cos, sin, turns.width, from + at, result + at);
  }
};

struct Gate : TokenOperation {
  const View to, gates, values;
  const Gating gating;
  explicit Gate(Fields& f) : to(f.view("to")), gates(f.view("gates")), values(f.optional_view("values")), gating(f.gating()) {
    require_alike(to, values);
    require(gates.width == to.width || (gates.width == 1 && values.width), "a gate's widths disagree");
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    const TokenKernels& kernels = run.build.token;
    if (gates.width == to.width) return kernels.gate(gating, to.width, tile.at(gates, row), tile.at(values, row), tile.at(to, row));
    float share;
    kernels.gate(gating, 1, tile.at(gates, row), nullptr, &share);
    kernels.add(to.width, share, tile.at(values, row), 0, nullptr, tile.at(to, row));
  }
};

struct Add : TokenOperation {
  const View to, x, y;
  const float x_share, y_share;
  const Rows weight;
  explicit Add(Fields& f)
      : to(f.view("to")), x(f.view("x")), y(f.optional_view("y")), x_share(f.get<float>("x_share")), y_share(f.get<float>("y_share")),
        weight(f.optional_tensor("weight", 1)) {
    require_alike(to, x), require_alike(to, y);
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    const float factor = weight.data ? element(run, weight, 0) : 1;
    run.build.token.add(to.width, factor * x_share, tile.at(x, row), factor * y_share, tile.at(y, row), tile.at(to, row));
  }
};

struct Join : TokenOperation {
  const View to;
  std::vector<View> parts;
  explicit Join(Fields& f) : to(f.view("to")) {
    int64_t width = 0;
    for (nb::handle part : f.get<nb::tuple>("parts")) width += parts.emplace_back(f.view(part)).width;
    require(width == to.width, "the parts of a value do not fill it");
  }
  void run(const Run&, const Tile& tile, int64_t row) const override {
    float* next = tile.at(to, row);
    for (const View& part : parts) next = std::copy_n(tile.at(part, row), part.width, next);
  }
};

struct Decay : TokenOperation {
  const View to, x;
  const int heads;
  const Rows log_rates, bias;
  explicit Decay(Fields& f)
      : to(f.view("to")), x(f.view("x")), heads(f.size("heads")), log_rates(f.tensor("log_rates", heads)), bias(f.tensor("bias", x.width)) {
    require(to.width == x.width && x.width % heads == 0, "a decay's widths disagree");
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    const TokenKernels& kernels = run.build.token;
    float *result = tile.at(to, row), part[kPart];
    for (int first = 0; first < x.width; first += kPart) {
      const int size = std::min(kPart, x.width - first);
      kernels.read(from_channel(bias, first), 0, 0, size, part);
      kernels.add(size, 1, tile.at(x, row) + first, 1, part, part);
      kernels.gate({Activation::softplus, 0, 0}, size, part, nullptr, result + first);
    }
    for (int head = 0, width = x.width / heads; head < heads; ++head, result += width) {
      if (head % kPart == 0) kernels.read(from_channel(log_rates, head), 0, 0, std::min(kPart, heads - head), part);
      const float rate = -std::exp(part[head % kPart]);
      for (int c = 0; c < width; ++c) result[c] *= rate;
    }
  }
};

struct Route : TokenOperation {
  const View to, x;
  const bool is_sigmoid, normalises;
  const float scale;
  const int groups, chosen_groups;
  const Rows bias, expert_scales;
  explicit Route(Fields& f)
      : to(f.view("to")), x(f.view("x")), is_sigmoid(f.get<bool>("is_sigmoid")), normalises(f.get<bool>("normalises")),
        scale(f.get<float>("scale")), groups(f.size("groups")), chosen_groups(f.size("chosen_groups", 1, groups)),
        bias(f.optional_tensor("bias", x.width)), expert_scales(f.optional_tensor("expert_scales", x.width)) {
    require(to.width % 2 == 0 && x.width <= kMaxExperts && x.width % groups == 0 && to.width / 2 <= x.width / groups * chosen_groups,
            "a router's widths disagree");
  }

  // Takes the first of the best out of the running. NaN is never better, and still gives a valid place.
  static int take_best(float* merits, int count) {
    int best = 0;
    for (int i = 1; i < count; ++i) best = merits[i] > merits[best] ? i : best;
    return merits[best] = -INFINITY, best;
  }

  // A group is worth its two best experts.
  void keep_best_groups(float* merits) const {
    const int size = x.width / groups;
    float worths[kMaxExperts];
    for (int group = 0; group < groups; ++group) {
      float first = -INFINITY, second = -INFINITY;
      for (int i = group * size; i < (group + 1) * size; ++i) second = std::max(second, std::min(first, merits[i])), first = std::max(first, merits[i]);
      worths[group] = size > 1 ? first + second : first;
    }
    for (int taken = 0; taken < chosen_groups; ++taken) take_best(worths, groups);
    for (int group = 0; group < groups; ++group)
      if (worths[group] != -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
  }

  void run(const Run& run, const Tile& tile, int64_t row) const override {
    const TokenKernels& kernels = run.build.token;
    const int experts = x.width, count = to.width / 2;
    float scores[kMaxExperts], merits[kMaxExperts];
    kernels.gate({is_sigmoid ? Activation::sigmoid : Activation::identity, 0, 0}, experts, tile.at(x, row), nullptr, scores);
    if (bias.data) kernels.read(bias, 0, 0, experts, merits);
    kernels.add(experts, 1, scores, 1, bias.data ? merits : nullptr, merits);
    if (chosen_groups < groups) keep_best_groups(merits);
    const float largest = *std::max_element(scores, scores + experts);
    float *chosen = tile.at(to, row), *shares = chosen + count, total = 0;
    for (int i = 0; i < count; ++i) {
      const int expert = take_best(merits, experts);
      const float share = is_sigmoid ? scores[expert] : std::exp(scores[expert] - largest);
      chosen[i] = expert, total += share;
      shares[i] = share * (expert_scales.data ? element(run, expert_scales, expert) : 1);
    }
    if (!normalises) total = is_sigmoid;
    for (int i = 0; !normalises && !is_sigmoid && i < experts; ++i) total += std::exp(scores[i] - largest);
    for (int i = 0; i < count; ++i) shares[i] *= scale / (total + 1e-20f);
  }
};

struct Emit : TokenOperation {
  const View x;
  explicit Emit(Fields& f) : x(f.view("x")) {}
  void check(const Run& run) const override {
    require(run.output.is_valid() && int64_t(run.output.size()) == run.rows * x.width, "the output has the wrong shape");
    rows_of(run.output, x.width);
  }
  void run(const Run& run, const Tile& tile, int64_t row) const override {
    run.build.token.write(rows_of(run.output, x.width), 0, tile.first + row, x.width, tile.at(x, row));
  }
};

}  // namespace

std::unique_ptr<TokenOperation> token_operation(std::string_view kind, Fields& fields) {
  if (kind == "Normalise") return std::make_unique<Normalise>(fields);
  if (kind == "Turn") return std::make_unique<Turn>(fields);
  if (kind == "Gate") return std::make_unique<Gate>(fields);
  if (kind == "Add") return std::make_unique<Add>(fields);
  if (kind == "Join") return std::make_unique<Join>(fields);
  if (kind == "Decay") return std::make_unique<Decay>(fields);
  if (kind == "Route") return std::make_unique<Route>(fields);
  if (kind == "Emit") return std::make_unique<Emit>(fields);
  return nullptr;
}

}  // namespace kvfold::program
