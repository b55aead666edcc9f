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

// `width` value channels of one head of one batch row. Every pointer is to the first of them.
struct DeltaTask {
  Rows q, k, v, g, beta, output;
  const float* initial_state;  // rows lie `value_width` apart; null stands for zeros
  float* final_state;
  int32_t width;
};

struct DeltaKernel {
  size_t (*scratch_bytes)(int key_width, int width);  // a multiple of 64
  void (*run)(const DeltaRule&, const DeltaTask&, void* scratch);  // aligned to 64
};

}  // namespace kvfold
