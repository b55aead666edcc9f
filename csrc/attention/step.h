// A step's plan, `kvfold.backends.base.Plan`. It is read once, and then each layer is one call.
#pragma once

#include <optional>

#include "call.h"

namespace kvfold {

class Step {
 public:
  Step(const std::vector<int64_t>& counts, const nb::list& rows);
  Step(const Step&) = delete;

  // What to attend with. `counts` has each row's queries, or is null if every new token has one.
  struct Asking {
    Tokens queries, output;
    const std::vector<int64_t>* counts;
  };
  // Needs no GIL. `call` has the softmax's options.
  void run(Call& call, int layer, const Tokens& keys, const Tokens& values, bool append, const Asking* asking);

  const std::vector<int64_t> counts;
  std::vector<int64_t> clipped;

 private:
  struct Slots : Pages {
    Counts stored;
    int64_t start, stop;
    Array<float, 2> centres, scales;
    explicit Slots(const nb::tuple& slots);
  };
  struct Row {
    size_t row;
    std::vector<int> layers;
    std::vector<Span> spans;
    std::vector<Slots> slots;
    std::vector<std::vector<Span>> later;
    std::optional<ClusterSpan> clusters;
  };
  std::vector<Row> rows_;
};

}  // namespace kvfold
