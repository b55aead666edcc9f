// What the bindings share for checking the arrays that Python passes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>
#include <memory>

#include "types.h"

namespace nb = nanobind;

namespace kvfold {

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

inline nb::tuple tuple_of(nb::handle value, size_t size) {
  nb::tuple parts = nb::cast<nb::tuple>(value);
  require(parts.size() == size, "a tuple has the wrong number of parts");
  return parts;
}

template <class T> T optional(nb::handle value) { return value.is_none() ? T() : nb::cast<T>(value, false); }

// A contiguous NumPy array. A plan has a dozen for each row, and the buffer protocol is several times quicker than
// nanobind's way in. Making and dropping one needs the GIL.
template <class T, int N> class Array {
 public:
  Array() = default;
  explicit Array(nb::handle array) : view_(new Py_buffer{}) {
    if (PyObject_GetBuffer(array.ptr(), view_.get(), PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) throw nb::python_error();
    const char* formats = std::is_floating_point_v<T> ? "f" : "ilq";
    require(view_->ndim == N && view_->itemsize == sizeof(T) && strlen(view_->format) == 1 && strchr(formats, *view_->format),
            "an array has the wrong dtype or number of axes");
  }
  static Array optional(nb::handle array) { return array.is_none() ? Array() : Array(array); }

  bool is_valid() const { return bool(view_); }
  bool is_writable() const { return !view_->readonly; }
  size_t shape(int axis) const { return view_->shape[axis]; }
  const T& operator()(size_t index) const { return static_cast<const T*>(view_->buf)[index]; }
  const T& operator()(size_t row, size_t column) const { return (*this)(row * shape(1) + column); }

 private:
  struct Release {
    void operator()(Py_buffer* view) const {
      PyBuffer_Release(view);
      delete view;
    }
  };
  std::unique_ptr<Py_buffer, Release> view_;
};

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
