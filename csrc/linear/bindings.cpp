// The Python side of the linear layer. Every shape is checked here, so the kernels can trust their descriptors.
#include <atomic>

#include "schedule.h"
#include "weights.h"

namespace kvfold {
namespace {

using Result = nb::ndarray<nb::c_contig, nb::device::cpu>;

void multiply_tensors(const Operand& input, const Matrix& matrix, const Result& output) {
  require(input.ndim() && output.ndim(), "the shapes of a linear layer's tensors disagree");
  const int64_t inputs = input.shape(input.ndim() - 1), outputs = output.shape(output.ndim() - 1);
  require(matrix.inputs == inputs && matrix.outputs == outputs && input.size() && input.size() / inputs == output.size() / outputs,
          "the shapes of a linear layer's tensors disagree");
  const Rows from = rows_of(input, inputs), to = rows_of(output, outputs);
  require(from.dtype == to.dtype, "the dtypes of a linear layer's tensors disagree");
  nb::gil_scoped_release released;
  run_linear(matrix, from, input.size() / inputs, to);
}

void linear(const Operand& input, nb::handle matrix, const Result& output) { multiply_tensors(input, Weights(matrix).matrix, output); }

void decode_rows(nb::handle spec, const nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>& rows, const Result& output) {
  const Weights weights(spec);
  const Matrix& matrix = weights.matrix;
  require(rows.data() && output.size() == rows.size() * matrix.inputs, "a tensor has no memory or the wrong shape");
  const Rows to = rows_of(output, matrix.inputs);
  std::vector<float> x(padded(matrix.inputs));
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t row = rows.data()[i];
    if (row < 0 || row >= matrix.outputs) throw nb::index_error("a token id is outside the model's vocabulary");
    decode_row(matrix, row, x.data());
    current_build().token.write(to, 0, i, matrix.inputs, x.data());
  }
}

// Rounds float weights into panels of int4 or int8. False if a weight or a scale is not finite.
bool round_weights(const Operand& weight, int bits, const Result& packed) {
  require(weight.ndim() == 2 && weight.size() && weight.shape(1) <= size_t(kMaxLinearInputs), "the weight has the wrong shape");
  const int64_t outputs = weight.shape(0), inputs = weight.shape(1), panels = (outputs + kPanel - 1) / kPanel;
  require(bits == 4 || bits == 8, "weights are rounded to 4 or 8 bits");
  const int64_t panel_bytes = (inputs + kBlock - 1) / kBlock * kPanel * (2 + kBlock * bits / 8);
  require(packed.data() && packed.dtype() == nb::dtype<uint8_t>() && int64_t(packed.size()) == panels * panel_bytes,
          "the quantised weight has the wrong shape");
  const Rows from = rows_of(weight, inputs);
  const LinearKernel& kernel = current_build().linear;
  std::atomic<bool> is_finite{true};
  nb::gil_scoped_release released;
  parallel_for(panels, worker_count(panels, double(weight.size())), [&](int64_t panel, int) {
    const int rows = int(std::min<int64_t>(kPanel, outputs - panel * kPanel));
    uint8_t* to = static_cast<uint8_t*>(packed.data()) + panel * panel_bytes;
    if (!kernel.round_panel(bits == 8 ? WeightFormat::int8 : WeightFormat::int4, from_token(from, panel * kPanel), rows, int(inputs), to)) is_finite = false;
  });
  return is_finite;
}

// A decoding step has hundreds of these calls, so this takes PyTorch's tensors as they are. It gives None for
// any that it is not made for. `plain` are the types that have no behaviour of their own.
nb::object try_linear(nb::handle to_dlpack, const nb::tuple& plain, nb::handle x, nb::handle weight, nb::handle bias) {
  for (nb::handle tensor : {x, weight, bias}) {
    bool is_plain = false;
    for (nb::handle type : plain) is_plain |= tensor.type().is(type);
    if (!is_plain) return nb::none();
  }
  try {
    if (nb::cast<bool>(x.attr("is_neg")()) || nb::cast<bool>(weight.attr("is_neg")())) return nb::none();
    const Operand input = nb::cast<Operand>(to_dlpack(x), false);
    nb::list shape;
    for (size_t axis = 0; axis + 1 < input.ndim(); ++axis) shape.append(input.shape(axis));
    shape.append(weight.attr("size")(0));
    nb::object output = x.attr("new_empty")(shape);
    const Weights weights(to_dlpack(weight), bias.is_none() ? nb::none() : to_dlpack(bias));
    if (weights.weight.dtype() != input.dtype() || (weights.bias.is_valid() && weights.bias.dtype() != input.dtype())) return nb::none();
    multiply_tensors(input, weights.matrix, nb::cast<Result>(to_dlpack(output), false));
    return output;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const std::exception&) {
  }
  return nb::none();
}

}  // namespace

void bind_linear(nb::module_& module) {
  using namespace nb::literals;
  module.def("linear", linear, "input"_a.noconvert(), "matrix"_a, "output"_a.noconvert());
  module.def("decode_rows", decode_rows, "matrix"_a, "rows"_a.noconvert(), "output"_a.noconvert());
  module.def("round_weights", round_weights, "weight"_a.noconvert(), "bits"_a, "packed"_a.noconvert());
  module.def("try_linear", try_linear, "to_dlpack"_a, "plain"_a, "x"_a, "weight"_a, "bias"_a.none());
}

}  // namespace kvfold
