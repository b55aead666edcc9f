// One instruction set's build of the delta rule. CMake compiles this file once for each.
#include "recurrence.h"

#define KVFOLD_QUOTE(name) #name
#define KVFOLD_NAME(name) KVFOLD_QUOTE(name)

namespace kvfold::KVFOLD_BUILD {

extern const DeltaKernel delta_kernel;
const DeltaKernel delta_kernel = {KVFOLD_NAME(KVFOLD_BUILD), delta::scratch_bytes, delta::run};

}  // namespace kvfold::KVFOLD_BUILD
