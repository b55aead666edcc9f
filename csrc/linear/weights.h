// A matrix that Python passes, checked, with the tensors that it points into.
#pragma once

#include <algorithm>

#include "../arrays.h"
#include "types.h"

namespace kvfold {

using Operand = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

// A contiguous tensor as rows of `width` channels.
template <class Tensor> Rows rows_of(const Tensor& tensor, int64_t width) {
  require(tensor.data() && width > 0 && tensor.ndim() && tensor.size() % width == 0, "a tensor has no memory or the wrong shape");
  const int64_t size = tensor.itemsize();
  return {static_cast<uint8_t*>(const_cast<void*>(static_cast<const void*>(tensor.data()))), dtype_of(tensor), 0, size * width, size};
}

struct Weights {
  Operand weight, bias;
  Matrix matrix{};

  // From a `kvfold.backends.matrices.Matrix`.
  explicit Weights(nb::handle spec) : weight(nb::cast<Operand>(spec.attr("weight"), false)), bias(optional<Operand>(spec.attr("bias"))) {
    if (!nb::cast<int>(spec.attr("bits"))) describe_floats();
    else describe_panels(nb::cast<nb::str>(spec.attr("layout")), nb::cast<int64_t>(spec.attr("outputs")), nb::cast<int64_t>(spec.attr("inputs")));
  }

  Weights(nb::handle floats, nb::handle given_bias) : weight(nb::cast<Operand>(floats, false)), bias(optional<Operand>(given_bias)) {
    describe_floats();
  }

 private:
  void describe(WeightFormat format, int64_t outputs, int64_t inputs) {
    require(0 < inputs && inputs <= kMaxLinearInputs && 0 < outputs && outputs < (int64_t(1) << 31), "a linear layer's size is out of range");
    require(!bias.is_valid() || (bias.ndim() == 1 && int64_t(bias.size()) == outputs), "the bias has the wrong shape");
    matrix = {format, int32_t(inputs), outputs, static_cast<const uint8_t*>(weight.data()), bias.is_valid() ? rows_of(bias, outputs) : Rows{}};
  }

  void describe_floats() {
    require(weight.data() && weight.ndim() == 2, "the weight has no memory or the wrong shape");
    const Codec dtype = dtype_of(weight);
    describe(dtype == Codec::f32 ? WeightFormat::f32 : dtype == Codec::bf16 ? WeightFormat::bf16 : WeightFormat::f16, weight.shape(0), weight.shape(1));
  }

  void describe_panels(const nb::str& layout, int64_t outputs, int64_t inputs) {
    const char* name = layout.c_str();
    require(name && *name, "the layout of the weight is unknown");
    const WeightSizes* sizes = std::find_if(kWeightSizes, std::end(kWeightSizes), [&](const WeightSizes& x) { return !strcmp(x.name, name); });
    require(sizes != std::end(kWeightSizes), "the layout of the weight is unknown");
    require(weight.data() && weight.ndim() == 3 && weight.dtype() == nb::dtype<uint8_t>(), "the weight has no memory or the wrong shape");
    describe(WeightFormat(sizes - kWeightSizes), outputs, inputs);
    const auto has_shape = [&](int blocks) {
      return int64_t(weight.shape(0)) == (outputs + kPanel - 1) / kPanel && int64_t(weight.shape(1)) == (inputs + blocks * kBlock - 1) / (blocks * kBlock) &&
             int64_t(weight.shape(2)) == kPanel * (sizes->span_head + blocks * (sizes->block_head + kBlock * sizes->bits / 8));
    };
    while (!has_shape(1 << matrix.span_shift)) require(++matrix.span_shift <= 3, "the quantised weight has the wrong shape");
  }
};

}  // namespace kvfold
