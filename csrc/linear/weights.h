// A matrix that Python passes, checked, with the tensors that it points into.
#pragma once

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
  Matrix matrix;

  // `bits` is 0 for a float weight [outputs, inputs], and otherwise the weight is panels of bytes.
  Weights(nb::handle given_weight, nb::handle given_bias, int bits, int64_t outputs, int64_t inputs)
      : weight(nb::cast<Operand>(given_weight, false)), bias(optional<Operand>(given_bias)) {
    require(weight.data() && weight.ndim() == (bits ? 3 : 2), "the weight has no memory or the wrong shape");
    if (!bits) outputs = weight.shape(0), inputs = weight.shape(1);
    require(0 < inputs && inputs <= kMaxLinearInputs && 0 < outputs && outputs < (int64_t(1) << 31), "a linear layer's size is out of range");
    require(!bits || ((bits == 4 || bits == 8) && weight.dtype() == nb::dtype<uint8_t>() &&
                      int64_t(weight.shape(0)) == (outputs + kPanel - 1) / kPanel &&
                      int64_t(weight.shape(1)) == (inputs + kBlock - 1) / kBlock &&
                      int64_t(weight.shape(2)) == kPanel * (2 + kBlock * bits / 8)),
            "the quantised weight has the wrong shape");
    require(!bias.is_valid() || (bias.ndim() == 1 && int64_t(bias.size()) == outputs), "the bias has the wrong shape");
    matrix = {bits == 8 ? Codec::int8 : bits ? Codec::int4 : dtype_of(weight), int32_t(inputs), outputs,
              static_cast<const uint8_t*>(weight.data()), bias.is_valid() ? rows_of(bias, outputs) : Rows{}};
  }
};

}  // namespace kvfold
