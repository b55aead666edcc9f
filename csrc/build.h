// The kernels of one instruction set.
#pragma once

#include "attention/types.h"
#include "delta/types.h"
#include "linear/types.h"
#include "program/types.h"

namespace kvfold {

struct Build {
  const char* name;
  AttentionKernels attention;
  DeltaKernel delta;
  LinearKernel linear;
  TokenKernels token;
};

}  // namespace kvfold
