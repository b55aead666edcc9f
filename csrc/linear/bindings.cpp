// The Python side of the linear layer. Every shape is checked here, so the kernels can trust their descriptors.
#include <algorithm>

#include "../arrays.h"
#include "../runtime.h"
#include "types.h"

namespace kvfold {

namespace {

using Operand = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Result = nb::ndarray<nb::c_contig, nb::device::cpu>;

// A thread takes at least this many weights at a time, since its prefetching starts cold on each run.
constexpr int64_t kWeightsPerRun = 1 << 20;

template <class Tensor> const uint8_t* bytes_of(const Tensor& tensor, Codec dtype, int64_t elements) {
  require(dtype_of(tensor) == dtype, "the dtypes of a linear layer's tensors disagree");
  require(int64_t(tensor.size()) == elements, "the shapes of a linear layer's tensors disagree");
  require(tensor.data(), "a tensor has no memory");
  return static_cast<const uint8_t*>(tensor.data());
}

void linear(Operand input, Operand weight, nb::handle optional_bias, Result output) {
  require(weight.ndim() == 2 && weight.size(), "the weight must have two axes, neither of them empty");
  const int64_t outputs = weight.shape(0), inputs = weight.shape(1), rows = input.size() / inputs;
  require(0 < rows && rows <= kMaxLinearRows && inputs <= kMaxLinearInputs, "a linear layer's input is out of range");
  const Operand bias = optional<Operand>(optional_bias);
  require(input.ndim() && int64_t(input.shape(input.ndim() - 1)) == inputs && (!bias.is_valid() || bias.ndim() == 1),
          "the shapes of a linear layer's tensors disagree");
  const Codec dtype = dtype_of(weight);
  const Linear layer{dtype,
                     int32_t(rows),
                     int32_t(inputs),
                     outputs,
                     bytes_of(input, dtype, rows * inputs),
                     bytes_of(weight, dtype, outputs * inputs),
                     bias.is_valid() ? bytes_of(bias, dtype, outputs) : nullptr,
                     const_cast<uint8_t*>(bytes_of(output, dtype, rows * outputs))};

  const LinearKernel& kernel = current_build().linear;
  uint8_t* scratch = thread_scratch(kernel.scratch_bytes(layer));
  const int64_t blocks = (outputs + kLinearBlock - 1) / kLinearBlock;
  const int workers = worker_count(blocks, double(rows) * inputs * outputs * 4);
  const int64_t runs = workers * std::max<int64_t>(1, inputs * outputs / (workers * kWeightsPerRun));

  nb::gil_scoped_release released;
  kernel.prepare(layer, scratch);
  parallel_for(runs, workers, [&](int64_t run, int) {
    const int64_t first = blocks * run / runs * kLinearBlock, stop = blocks * (run + 1) / runs * kLinearBlock;
    kernel.run(layer, scratch, first, std::min(stop, outputs));
  });
}

}  // namespace

void bind_linear(nb::module_& module) {
  using namespace nb::literals;
  module.def("linear", linear, "input"_a.noconvert(), "weight"_a.noconvert(), "bias"_a.none(), "output"_a.noconvert());
}

}  // namespace kvfold
