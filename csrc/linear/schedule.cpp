#include "schedule.h"

#include <algorithm>

namespace kvfold {

void multiply(const Build& build, const Multiplication* products, size_t count, const uint8_t* prepared, int rows, bool is_alone) {
  const Matrix& like = *products[0].matrix;
  const int bits = kWeightSizes[int(like.format)].bits;
  int64_t outputs = 0;
  for (size_t i = 0; i < count; ++i) outputs += products[i].matrix->outputs;
  const int workers = is_alone ? 1 : worker_count((outputs + kPanel - 1) / kPanel, 4.0 * rows * like.inputs * outputs);
  // Many rows want a task's weights in the second-level cache. A few want all their streams, if each worker gets tasks.
  const LinearKernel& kernel = build.linear;
  const int64_t wanted = rows > 8 ? (192 << 10) * 8 / bits / like.inputs : std::min<int64_t>(kernel.lone_panels * kPanel, outputs / workers / 2);
  const int64_t step = kernel.tile_panels * kPanel, size = std::clamp<int64_t>(wanted / step * step, step, kMaxTaskOutputs);
  const auto tasks_of = [&](const Multiplication& product) { return (product.matrix->outputs + size - 1) / size; };
  int64_t tasks = 0;
  for (size_t i = 0; i < count; ++i) tasks += tasks_of(products[i]);
  parallel_for(tasks, workers, [&](int64_t task, int) {
    const Multiplication* product = products;
    while (task >= tasks_of(*product)) task -= tasks_of(*product++);
    const int taken = int(std::min(size, product->matrix->outputs - task * size));
    kernel.multiply(*product->matrix, prepared, rows, task * size, taken, product->output);
  });
}

void run_linear(const Matrix& matrix, const Rows& input, int64_t rows, const Rows& output) {
  const Build& build = current_build();
  const size_t most = std::min<int64_t>(rows, kRowsAtOnce), row_floats = padded(matrix.inputs);
  const size_t row_bytes = build.linear.row_bytes(matrix.format, matrix.inputs);
  float* floats = reinterpret_cast<float*>(thread_scratch(most * (4 * row_floats + row_bytes)));
  uint8_t* prepared = reinterpret_cast<uint8_t*>(floats + most * row_floats);
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int count = int(std::min<int64_t>(kRowsAtOnce, rows - first));
    parallel_for(count, worker_count(count, 8.0 * count * matrix.inputs), [&](int64_t row, int) {
      float* x = floats + row * row_floats;
      build.token.read(input, 0, first + row, matrix.inputs, x);
      std::fill(x + matrix.inputs, x + row_floats, 0.0f);
      build.linear.prepare(matrix.format, matrix.inputs, x, prepared + row * row_bytes);
    });
    const Multiplication product{&matrix, from_token(output, first)};
    multiply(build, &product, 1, prepared, count);
  }
}

}  // namespace kvfold
