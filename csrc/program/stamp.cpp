// Sums up thousands of Python objects in a few microseconds, so that a change to a model is seen at every step.
#include <vector>

#include "../arrays.h"

namespace kvfold {
namespace {

// The start of DLPack's exchange table, version 1.
struct Exchange {
  uint32_t major, minor;
  void* others[4];
  int (*describe)(void* tensor, nb::dlpack::dltensor*);
};

nb::object stamp([[maybe_unused]] const nb::list& objects, [[maybe_unused]] const nb::type_object& tensor_type,
                 [[maybe_unused]] nb::handle capsule) {
#if PY_VERSION_HEX < 0x030D0000  // later ones do not count a dict's changes
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nb::none();
  const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange->major != 1 || !exchange->describe) return nb::none();
  std::vector<uint64_t> words;
  words.reserve(2 * objects.size());
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(objects.ptr()); ++i) {
    if (i + 16 < PyList_GET_SIZE(objects.ptr())) __builtin_prefetch(PyList_GET_ITEM(objects.ptr(), i + 16));
    PyObject* object = PyList_GET_ITEM(objects.ptr(), i);
    if (PyDict_Check(object)) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
      words.push_back(reinterpret_cast<PyDictObject*>(object)->ma_version_tag);
#pragma GCC diagnostic pop
      continue;
    }
    words.push_back(uintptr_t(Py_TYPE(object)));
    if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) continue;
    nb::dlpack::dltensor x;
    if (exchange->describe(object, &x) != 0) return PyErr_Clear(), nb::none();
    words.insert(words.end(), {uintptr_t(x.data) + x.byte_offset, uint64_t(x.dtype.code << 8 | x.dtype.bits)});
    for (int axis = 0; axis < x.ndim; ++axis) words.insert(words.end(), {uint64_t(x.shape[axis]), x.strides ? uint64_t(x.strides[axis]) : 0});
  }
  return nb::bytes(words.data(), 8 * words.size());
#else
  return nb::none();
#endif
}

}  // namespace

void bind_stamp(nb::module_& module) {
  using namespace nb::literals;
  module.def("stamp", stamp, "objects"_a, "tensor_type"_a, "exchange_api"_a.none());
}

}  // namespace kvfold
