// The Python side of a program's run. All that a step brings is checked here.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "program.h"

using namespace nanobind::literals;

namespace kvfold {
namespace program {

// `inputs` is a `kvfold.backends.operations.Inputs`.
Run::Run(const Program& bound, nb::handle inputs)
    : program(bound), tokens(nb::cast<int64_t>(inputs.attr("tokens"))), rows(tokens), all{}, inputs_(nb::borrow(inputs)) {
  require(0 < tokens && tokens < int64_t(1) << 28, "a step's count of tokens is out of range");
  const auto field = [&](const char* name) -> nb::object { return inputs.attr(name); };
  ids = optional<decltype(ids)>(field("ids"));
  require(!ids.is_valid() || (ids.data() && int64_t(ids.size()) == tokens), "the ids are not those of the step's tokens");
  output = optional<Result>(field("output"));
  if (!field("step").is_none()) step = nb::cast<Step*>(field("step"));

  for (nb::handle each : nb::cast<nb::list>(field("tables"))) {
    const nb::tuple pair = tuple_of(each, 2);
    const Operand cos = nb::cast<Operand>(pair[0], false), sin = nb::cast<Operand>(pair[1], false);
    require(cos.ndim() && cos.size() && cos.size() == sin.size(), "RoPE's tables have the wrong shape");
    const int64_t width = cos.shape(cos.ndim() - 1), count = cos.size() / width;
    require(width % 2 == 0 && width <= kMaxWidth && tokens % count == 0, "RoPE's tables have the wrong shape");
    tables.push_back({cos, sin, rows_of(cos, width), rows_of(sin, width), count, int(width)});
  }
  for (const auto [layer, gains] : nb::cast<nb::dict>(field("key_gains"))) key_gains.emplace(nb::cast<int>(layer), Array<float, 2>(gains));

  for (nb::handle set : nb::cast<nb::list>(field("states"))) {
    std::vector<Result>& tensors = states.emplace_back();
    for (nb::handle each : nb::cast<nb::list>(set)) tensors.push_back(nb::cast<Result>(each, false));
  }
  const int64_t sets = states.size();
  for (const auto& sequence : nb::cast<std::vector<std::vector<std::array<int64_t, 6>>>>(field("stretches"))) {
    std::vector<Stretch>& own = stretches.emplace_back();
    for (const auto [first, count, source, source_row, target, target_row] : sequence) {
      require(0 <= first && 0 < count && count <= tokens - first && source < sets && 0 <= target && target < sets && source_row >= 0 &&
                  target_row >= 0,
              "a stretch of tokens is out of range");
      own.push_back({first, count, source, source_row, target, target_row});
    }
  }

  kept = nb::cast<std::vector<int64_t>>(field("kept"));
  const auto counts = nb::cast<std::vector<int64_t>>(field("counts"));
  require(kept.empty() || kept.size() == counts.size(), "an array of counts has the wrong length");
  for (int64_t row = 0, end = 0; size_t(row) < kept.size(); ++row) {
    require(0 <= kept[row] && kept[row] <= counts[row] && counts[row] <= tokens - end, "a token count is out of range");
    end += counts[row];
    for (int64_t token = end - kept[row]; token < end; ++token) kept_tokens.push_back(token);
  }

  size_t floats = 0;
  for (const Buffer& buffer : program.buffers) floats += buffer.is_local ? 0 : tokens * buffer.stride();
  float* next = reinterpret_cast<float*>(activations_.reserve(4 * floats));
  for (size_t i = 0; i < program.buffers.size(); ++i)
    if (!program.buffers[i].is_local) all.buffers[i] = next, next += tokens * program.buffers[i].stride();
}

namespace {

// The view, and the tensor's rows, which are the first of the run's.
template <class Tensor> std::pair<View, int64_t> exchanged(const Run& run, nb::handle value, const Tensor& tensor) {
  const View view = run.program.view(value);
  require(!run.program.buffers[view.buffer].is_local && tensor.size() % view.width == 0 && int64_t(tensor.size()) / view.width <= run.tokens,
          "a tensor does not hold the value's tokens");
  return {view, tensor.size() / view.width};
}

void read_value(const Run& run, nb::handle value, const Result& tensor) {
  const auto [view, rows] = exchanged(run, value, tensor);
  for (int64_t row = 0; row < rows; ++row) run.build.token.write(rows_of(tensor, view.width), 0, row, view.width, run.all.at(view, row));
}

void write_value(Run& run, nb::handle value, const Operand& tensor) {
  const auto [view, rows] = exchanged(run, value, tensor);
  std::vector<float> floats(padded(view.width));
  for (int64_t row = 0; row < rows; ++row) {
    run.build.token.read(rows_of(tensor, view.width), 0, row, view.width, floats.data());
    memcpy(run.all.at(view, row), floats.data(), 4 * size_t(view.width));
  }
}

}  // namespace
}  // namespace program

void bind_program(nb::module_& module) {
  using program::Program;
  nb::class_<Program>(module, "Program")
      .def(nb::init<const nb::tuple&, const std::vector<int>&, const std::vector<std::pair<int, bool>>&, int>());
  nb::class_<program::Run>(module, "Run")
      .def(nb::init<const Program&, nb::handle>(), nb::keep_alive<1, 2>())
      .def("advance", [](program::Run& run, size_t start, size_t stop) { return run.program.advance(run, start, stop); },
           nb::call_guard<nb::gil_scoped_release>())
      .def("read", program::read_value, "value"_a, "tensor"_a.noconvert())
      .def("write", program::write_value, "value"_a, "tensor"_a.noconvert())
      .def_ro("rows", &program::Run::rows);
}

}  // namespace kvfold
