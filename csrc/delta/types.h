// Descriptors passed between the delta rule's binding and its kernels. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

constexpr int kMaxDeltaWidth = 1024;
// Threads share a head in multiples of this many value channels.
constexpr int kDeltaSplit = 64;

struct DeltaRule {
  int64_t tokens;
  int32_t key_width, value_width;
  float scale;
  bool channel_gate, normalize;
};

// Value channels [first, first + count) of one head of one batch row. Each `Rows` starts at that head.
struct DeltaTask {
  Rows q, k, v, g, beta, output;
  const float* initial_state;  // [key_width, value_width], or null for zeros
  float* final_state;
  int32_t first, count;
};

struct DeltaKernel {
  const char* build;
  size_t (*scratch_floats)(const DeltaRule&, int count);
  void (*run)(const DeltaRule&, const DeltaTask&, float* scratch);
};

}  // namespace kvfold
