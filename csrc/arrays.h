// What the bindings share for checking the arrays that Python passes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "types.h"

namespace nb = nanobind;

namespace kvfold {

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

template <class T> T optional(nb::handle value) { return value.is_none() ? T() : nb::cast<T>(value, false); }

template <class Tensor> Codec dtype_of(const Tensor& tensor) {
  using nb::dlpack::dtype_code;
  const nb::dlpack::dtype dtype = tensor.dtype();
  const bool is_float = dtype.lanes == 1 && dtype.code == uint8_t(dtype_code::Float);
  if (is_float && dtype.bits == 32) return Codec::f32;
  if (is_float && dtype.bits == 16) return Codec::f16;
  require(dtype.lanes == 1 && dtype.code == uint8_t(dtype_code::Bfloat) && dtype.bits == 16,
          "tensors must be float32, bfloat16 or float16");
  return Codec::bf16;
}

}  // namespace kvfold
