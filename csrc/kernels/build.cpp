// One instruction set's build of every kernel. CMake compiles this file once for each.
#include "append.h"
#include "attend.h"
#include "weigh.h"

#define KVFOLD_QUOTE(name) #name
#define KVFOLD_NAME(name) KVFOLD_QUOTE(name)

namespace kvfold::KVFOLD_BUILD {

extern const Kernels kernels;
const Kernels kernels = {KVFOLD_NAME(KVFOLD_BUILD), append, scratch_bytes, attend, merge, normalise, weigh};

}  // namespace kvfold::KVFOLD_BUILD
