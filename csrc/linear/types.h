// Descriptors passed between the linear layer's binding and its kernels. As in ../types.h, no function bodies.
#pragma once

#include "../types.h"

namespace kvfold {

constexpr int kMaxLinearRows = 32;
constexpr int kMaxLinearInputs = 1 << 20;
// Threads share the outputs in multiples of this many.
constexpr int kLinearBlock = 64;

// output = input * transposed weight + bias. All four are contiguous and of one dtype.
struct Linear {
  Codec dtype;
  int32_t rows, inputs;
  int64_t outputs;
  const uint8_t *input, *weight, *bias;  // bias may be null
  uint8_t* output;
};

struct LinearKernel {
  size_t (*scratch_bytes)(const Linear&);
  // Converts the input into `scratch`, which is aligned to 64. All threads then read it.
  void (*prepare)(const Linear&, void* scratch);
  void (*run)(const Linear&, const void* scratch, int64_t first_output, int64_t stop_output);
};

}  // namespace kvfold
