// The Python side of the linear layer. Every shape is checked here, so the kernels can trust their descriptors.
#include "schedule.h"
#include "weights.h"

namespace kvfold {
namespace {

using Result = nb::ndarray<nb::c_contig, nb::device::cpu>;

void linear(const Operand& input, nb::handle weight, nb::handle bias, const Result& output, int bits) {
  require(input.ndim() && output.ndim(), "the shapes of a linear layer's tensors disagree");
  const int64_t inputs = input.shape(input.ndim() - 1), outputs = output.shape(output.ndim() - 1);
  const Weights weights(weight, bias, bits, outputs, inputs);
  const Matrix& matrix = weights.matrix;
  require(matrix.inputs == inputs && matrix.outputs == outputs && input.size() && input.size() / inputs == output.size() / outputs,
          "the shapes of a linear layer's tensors disagree");
  const Rows from = rows_of(input, inputs), to = rows_of(output, outputs);
  require(from.dtype == to.dtype && (bits || matrix.format == to.dtype) && (!matrix.bias.data || matrix.bias.dtype == to.dtype),
          "the dtypes of a linear layer's tensors disagree");
  nb::gil_scoped_release released;
  run_linear(matrix, from, input.size() / inputs, to);
}

// Some outputs' int8 weights, which is how an embedding is read.
void decode_rows(nb::handle weight, int64_t outputs, const nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>& rows,
                 const Result& output) {
  require(output.ndim() && rows.data(), "a tensor has no memory or the wrong shape");
  const int64_t inputs = output.shape(output.ndim() - 1), blocks = (inputs + kBlock - 1) / kBlock;
  const Weights weights(weight, nb::none(), 8, outputs, inputs);
  require(output.size() == rows.size() * inputs, "the output has the wrong shape");
  const Rows to = rows_of(output, inputs);
  const TokenKernels& kernels = current_build().token;
  std::vector<float> x(padded(inputs)), scales(padded(blocks));
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t row = rows.data()[i], block_bytes = kPanel * (2 + kBlock);
    if (row < 0 || row >= outputs) throw nb::index_error("a token id is outside the model's vocabulary");
    const uint8_t* panel = weights.matrix.weight + row / kPanel * blocks * block_bytes;
    kernels.read({const_cast<uint8_t*>(panel) + 2 * (row % kPanel), Codec::f16, 0, 0, block_bytes}, 0, 0, blocks, scales.data());
    for (int64_t c = 0; c < inputs; ++c) {
      const uint8_t* word = panel + c / kBlock * block_bytes + 2 * kPanel + 4 * (c % kBlock / 4 * kPanel + row % kPanel);
      x[c] = float(word[c % 2 * 2 + c % 4 / 2] - 128) * scales[c / kBlock];
    }
    kernels.write(to, 0, i, inputs, x.data());
  }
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
    linear(input, to_dlpack(weight), bias.is_none() ? nb::none() : to_dlpack(bias), nb::cast<Result>(to_dlpack(output), false), 0);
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
  module.def("linear", linear, "input"_a.noconvert(), "weight"_a, "bias"_a.none(), "output"_a.noconvert(), "bits"_a = 0);
  module.def("decode_rows", decode_rows, "weight"_a, "outputs"_a, "rows"_a.noconvert(), "output"_a.noconvert());
  module.def("try_linear", try_linear, "to_dlpack"_a, "plain"_a, "x"_a, "weight"_a, "bias"_a.none());
}

}  // namespace kvfold
