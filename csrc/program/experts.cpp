// A mixture of experts. Tokens are grouped by expert, so that each expert's weights are read once for all of them.
#include <algorithm>
#include <numeric>

#include "program.h"

namespace kvfold::program {
namespace {

constexpr int64_t kTokensAtOnce = 512;

// Some tokens that chose one expert.
struct Share {
  int expert, rows;
  const float* const* inputs;
  float* outputs;  // rows of `padded(width)`
};

class Mixture : public StepOperation {
 public:
  Mixture(Fields& f, int count)
      : to_(f.view("to")), x_(f.view("x")), routes_(f.view("routes")), count_(count), middle_(f.size("middle")), gating_(f.gating()) {
    require(to_.width == x_.width && routes_.width % 2 == 0 && count > 0, "the widths of a mixture of experts disagree");
  }

  void run(Run& run) const override {
    for (int64_t first = 0; first < run.rows; first += kTokensAtOnce) run_some(run, first, std::min(kTokensAtOnce, run.rows - first));
  }

 protected:
  // Of one worker, beyond the rows of gates and values.
  virtual size_t bytes_for_row(const Build& build) const = 0;
  // `middles` has a row of `2 * padded(middle_)` for each token, and `memory` has `bytes_for_row` for each.
  virtual void run_share(const Build& build, const Share& share, float* middles, uint8_t* memory, bool is_alone) const = 0;

  const View to_, x_, routes_;
  const int count_, middle_;
  const Gating gating_;

 private:
  void run_some(Run& run, int64_t first, int64_t tokens) const {
    const int64_t chosen = routes_.width / 2, slots = tokens * chosen, stride = padded(x_.width);
    const auto expert_of = [&](int64_t slot) {
      const float expert = run.all.at(routes_, first + slot / chosen)[slot % chosen];
      require(0 <= expert && expert < count_, "a token is routed to no expert");
      return int(expert);
    };
    std::vector<int64_t> next(count_ + 1), places(slots);
    for (int64_t slot = 0; slot < slots; ++slot) ++next[expert_of(slot) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    const std::vector<int64_t> starts = next;
    std::vector<const float*> inputs(slots);
    for (int64_t slot = 0; slot < slots; ++slot) inputs[places[slot] = next[expert_of(slot)]++] = run.all.at(x_, first + slot / chosen);

    const int workers = worker_count(slots * middle_, 12.0 * slots * middle_ * x_.width);
    const int64_t most = std::min<int64_t>(tokens, kRowsAtOnce);
    const size_t middles = most * 8 * padded(middle_), own = middles + whole_lines(most * bytes_for_row(run.build));
    uint8_t* memory = run.scratch(workers * own + 4 * slots * stride);
    float* outputs = reinterpret_cast<float*>(memory + workers * own);
    std::vector<Share> shares;
    for (int expert = 0; expert < count_; ++expert)
      for (int64_t at = starts[expert]; at < starts[expert + 1]; at += most)
        shares.push_back({expert, int(std::min(most, starts[expert + 1] - at)), &inputs[at], outputs + at * stride});

    // With enough experts to go round, each thread takes whole ones, and waits for no other in between.
    const bool is_alone = shares.size() % workers == 0 || shares.size() >= 4 * size_t(workers);
    parallel_for(shares.size(), is_alone ? workers : 1, [&](int64_t index, int worker) {
      run_share(run.build, shares[index], reinterpret_cast<float*>(memory + worker * own), memory + worker * own + middles, is_alone);
    });
    parallel_for(tokens, worker_count(tokens, 4.0 * slots * x_.width), [&](int64_t token, int) {
      const float* weights = run.all.at(routes_, first + token) + chosen;
      float* sum = run.all.at(to_, first + token);
      for (int64_t i = 0; i < chosen; ++i)
        run.build.token.add(x_.width, weights[i], outputs + places[token * chosen + i] * stride, 1, i ? sum : nullptr, sum);
    });
  }
};

// Three matrices for each expert.
class Experts : public Mixture {
 public:
  explicit Experts(Fields& f) : Mixture(f, int(f.get<nb::tuple>("matrices").size())) {
    for (nb::handle each : f.get<nb::tuple>("matrices")) {
      const nb::tuple parts = tuple_of(each, 3);
      const auto& own = experts_.emplace_back(Three{&f.matrix(parts[0]), &f.matrix(parts[1]), &f.matrix(parts[2])});
      for (int i = 0; i < 3; ++i)
        require(own[i]->inputs == (i < 2 ? x_.width : middle_) && own[i]->outputs == (i < 2 ? middle_ : x_.width) &&
                    shares_input(*own[i], *experts_[0][i]),
                "an expert's matrices disagree");
    }
  }

 private:
  using Three = std::array<const Matrix*, 3>;

  size_t bytes_for_row(const Build& build) const override {
    const auto bytes = [&](int i) { return prepared_bytes(build, *experts_[0][i]); };
    return std::max({bytes(0), bytes(1), bytes(2)});
  }

  void run_share(const Build& build, const Share& share, float* middles, uint8_t* prepared, bool is_alone) const override {
    const auto [gate, up, down] = experts_[share.expert];
    const int64_t half = padded(middle_);
    const auto project = [&](const Multiplication* products, size_t count, auto&& input) {
      const Matrix& like = *products[0].matrix;
      const size_t bytes = prepared_bytes(build, like);
      parallel_for(share.rows, is_alone ? 1 : worker_count(share.rows, 8.0 * share.rows * like.inputs),
                   [&](int64_t row, int) { prepare_row(build, like, input(row), prepared + row * bytes); });
      multiply(build, products, count, prepared, share.rows, is_alone);
    };
    const Multiplication inward[2] = {{gate, Tile::float_rows(middles, 2 * half)}, {up, Tile::float_rows(middles + half, 2 * half)}};
    for (size_t i = 0, together = shares_input(*gate, *up) ? 2 : 1; i < 2; i += together)
      project(inward + i, together, [&](int64_t row) { return share.inputs[row]; });
    const Multiplication outward{down, Tile::float_rows(share.outputs, padded(x_.width))};
    project(&outward, 1, [&](int64_t row) {
      float* gates = middles + row * 2 * half;
      return build.token.gate(gating_, middle_, gates, gates + half, gates), gates;
    });
  }

  std::vector<Three> experts_;
};

// Floats that lie as [experts, inputs, outputs], in which gates and values take turns.
class ColumnExperts : public Mixture {
 public:
  explicit ColumnExperts(Fields& f)
      : Mixture(f, f.size("experts")),
        inward_(f.tensor("inward", int64_t(count_) * x_.width * 2 * middle_, 2 * middle_)),
        inward_bias_(f.tensor("inward_bias", int64_t(count_) * 2 * middle_, 2 * middle_)),
        outward_(f.tensor("outward", int64_t(count_) * middle_ * x_.width, x_.width)),
        outward_bias_(f.tensor("outward_bias", int64_t(count_) * x_.width, x_.width)) {}

 private:
  size_t bytes_for_row(const Build&) const override { return 4 * padded(std::max(2 * middle_, x_.width)); }

  void run_share(const Build& build, const Share& share, float* middles, uint8_t* memory, bool) const override {
    const TokenKernels& kernels = build.token;
    const int64_t width = x_.width, half = padded(middle_), expert = share.expert;
    float* spare = reinterpret_cast<float*>(memory);
    const float* activated[kRowsAtOnce];
    kernels.multiply_columns(from_token(inward_, expert * width), width, 2 * middle_, share.inputs, share.rows, middles, 2 * half);
    for (int row = 0; row < share.rows; ++row) {
      float* gates = middles + row * 2 * half;
      kernels.read(inward_bias_, 0, expert, 2 * middle_, spare);
      kernels.add(2 * middle_, 1, gates, 1, spare, spare);
      for (int c = 0; c < middle_; ++c) gates[c] = spare[2 * c], gates[half + c] = spare[2 * c + 1];
      kernels.gate(gating_, middle_, gates, gates + half, gates);
      activated[row] = gates;
    }
    kernels.multiply_columns(from_token(outward_, expert * middle_), middle_, width, activated, share.rows, share.outputs, padded(width));
    kernels.read(outward_bias_, 0, expert, width, spare);
    for (float* output = share.outputs; output < share.outputs + share.rows * padded(width); output += padded(width))
      kernels.add(width, 1, output, 1, spare, output);
  }

  const Rows inward_, inward_bias_, outward_, outward_bias_;
};

}  // namespace

std::unique_ptr<StepOperation> experts_operation(std::string_view kind, Fields& fields) {
  if (kind == "Experts") return std::make_unique<Experts>(fields);
  if (kind == "ColumnExperts") return std::make_unique<ColumnExperts>(fields);
  return nullptr;
}

}  // namespace kvfold::program
