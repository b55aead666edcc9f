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

// Whether the same prepared rows serve both.
inline bool shares_input(const Matrix& a, const Matrix& b) { return a.format == b.format && a.inputs == b.inputs; }

// Of prepared rows with each matrix. Those all share their input. `is_alone` keeps to this thread.
void multiply(const Build& build, const Multiplication* products, size_t count, const uint8_t* prepared, int rows, bool is_alone = false);

void run_linear(const Matrix& matrix, const Rows& input, int64_t rows, const Rows& output);

// The floats that a row needs, so that vectors and blocks can run past its end.
constexpr int64_t padded(int64_t width) { return (width + kBlock - 1) / kBlock * kBlock + kBlock / 2; }

// One output's weights, which is how an embedding is read. `to` holds `padded(inputs)` floats.
inline void decode_row(const Matrix& matrix, int64_t row, float* to) { current_build().linear.decode(matrix, row, to); }

inline Rows from_token(Rows rows, int64_t token) { return rows.data += token * rows.token_stride, rows; }
// Rows with no data stay so.
inline Rows from_channel(Rows rows, int64_t channel) { return rows.data += rows.data ? channel * rows.channel_stride : 0, rows; }

}  // namespace kvfold
