// Shares a linear layer's work among threads. Nothing here touches Python.
#pragma once

#include <functional>
#include <vector>

#include "../runtime.h"

namespace kvfold {

// Long inputs go this many rows at a time, so that they stay in the processor's cache while the weights pass.
constexpr int kRowsAtOnce = 96;

struct Multiplication {
  const Matrix* matrix;
  Rows output;
};

// Of prepared rows with each matrix. Those have one format and one number of inputs. `is_alone` keeps to this thread.
void multiply(const Build& build, const Multiplication* products, size_t count, const uint8_t* prepared, int rows, bool is_alone = false);

void run_linear(const Matrix& matrix, const Rows& input, int64_t rows, const Rows& output);

// The floats that a row needs, so that vectors and blocks can run past its end.
constexpr int64_t padded(int64_t width) { return (width + kBlock - 1) / kBlock * kBlock + kBlock / 2; }

inline Rows from_token(Rows rows, int64_t token) { return rows.data += token * rows.token_stride, rows; }

}  // namespace kvfold
