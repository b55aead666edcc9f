// The kernels of one instruction set.
#pragma once

#include "attention/types.h"
#include "delta/types.h"

namespace kvfold {

struct Build {
  const char* name;
  AttentionKernels attention;
  DeltaKernel delta;
};

}  // namespace kvfold
