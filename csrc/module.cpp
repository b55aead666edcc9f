#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime.h"

namespace kvfold {
void bind_attention(nanobind::module_& module);
void bind_program(nanobind::module_& module);
void bind_delta_rule(nanobind::module_& module);
void bind_linear(nanobind::module_& module);
void bind_stamp(nanobind::module_& module);
}

NB_MODULE(_native, module) {
  using namespace kvfold;
  nanobind::set_leak_warnings(false);  // caches may outlive the module at exit
  module.def("supported_builds", supported_builds);
  module.def("select_build", select_build);
  module.def("current_build", [] { return current_build().name; });
  module.def("use_torch_threads", use_torch_threads);
  bind_attention(module);
  bind_program(module);
  bind_delta_rule(module);
  bind_linear(module);
  bind_stamp(module);
}
