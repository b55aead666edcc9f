#include "block.h"

#include <algorithm>

namespace kvfold {
namespace {

// Takes a tile of tokens through a block, in floats that are allocated once.
class Pass {
 public:
  // Calls `visit(pass, first, count)` for each tile.
  template <class Visit> static void in_tiles(const DecoderBlock& block, int64_t tokens, Visit&& visit) {
    // In a narrow block, passing rows between cores costs more than it does for each to read all the weights.
    const int workers = worker_count(tokens, block.operations(tokens));
    const int apart = block.inward_outputs() <= kNarrowOutputs && tokens >= workers * kFewestRowsAlone ? workers : 1;
    const int64_t rounds = (tokens + apart * kMostRowsAlone - 1) / (apart * kMostRowsAlone);
    const int64_t even = ((tokens + apart * rounds - 1) / (apart * rounds) + 7) / 8 * 8;
    const int64_t size = apart > 1 ? even : std::min<int64_t>(tokens, kRowsAtOnce);
    const Pass shape(block, size, apart > 1);
    uint8_t* const memory = thread_scratch(apart * shape.bytes_);
    parallel_for((tokens + size - 1) / size, apart, [&](int64_t tile, int worker) {
      Pass pass = shape;
      pass.floats_ = reinterpret_cast<float*>(memory + worker * shape.bytes_);
      pass.products_ = pass.floats(size);
      pass.prepared_ = reinterpret_cast<uint8_t*>(pass.products(size));
      visit(pass, tile * size, int(std::min(size, tokens - tile * size)));
    });
  }

  const Build& build;
  float* floats(int64_t row) const { return floats_ + row * narrow_; }
  float* products(int64_t row) const { return products_ + row * wide_; }

  template <class Visit> void each_row(int count, Visit&& visit) const {
    parallel_for(count, is_alone_ ? 1 : worker_count(count, 8.0 * count * wide_), [&](int64_t row, int) { visit(row); });
  }

  // `fill(row, x)` gives each row's input. The matrices' outputs follow each other in `products`.
  template <class Fill> void multiply(const Matrix* matrices, size_t size, int count, Fill&& fill) const {
    const Matrix& like = matrices[0];
    each_row(count, [&](int64_t row) {
      fill(row, floats(row));
      std::fill(floats(row) + like.inputs, floats(row) + padded(like.inputs), 0.0f);
      build.linear.prepare(like.format, like.inputs, floats(row), prepared_ + row * row_bytes(like));
    });
    Multiplication parts[3];
    float* to = products_;
    for (size_t i = 0; i < size; to += matrices[i++].outputs)
      parts[i] = {&matrices[i], {reinterpret_cast<uint8_t*>(to), Codec::f32, 0, 4 * wide_, 4}};
    kvfold::multiply(build, parts, size, prepared_, count, is_alone_);
  }

  void enter(const Rows& input, int64_t first, int count) const {
    multiply(block_.inward.data(), block_.inward.size(), count, [&](int64_t row, float* x) {
      build.token.read(input, 0, first + row, block_.width, x);
      build.token.normalise(block_.before, block_.width, x);
    });
  }

  template <class Fill> void leave(const Rows& input, const Rows& output, int64_t first, int count, Fill&& fill) const {
    multiply(&block_.outward, 1, count, fill);
    each_row(count, [&](int64_t row) {
      const int width = block_.width;
      float *__restrict y = products(row), *__restrict x = floats(row);
      std::fill(y + width, y + padded(width), 0.0f);
      build.token.normalise(block_.after, width, y);
      if (const float share = block_.residual) {
        build.token.read(input, 0, first + row, width, x);
        for (int c = 0; c < width; ++c) y[c] = x[c] + share * y[c];
      }
      build.token.write(output, 0, first + row, width, y);
    });
  }

 private:
  static constexpr int kNarrowOutputs = 8192, kFewestRowsAlone = 48, kMostRowsAlone = 128;

  Pass(const DecoderBlock& block, int64_t rows, bool is_alone) : build(current_build()), block_(block), is_alone_(is_alone) {
    const int middle = block.inward.empty() ? 0 : block.outward.inputs;
    narrow_ = padded(std::max(block.width, middle));
    wide_ = padded(std::max<int64_t>(block.inward_outputs(), block.width));
    const size_t prepared = middle ? std::max(row_bytes(block.inward[0]), row_bytes(block.outward)) : 0;
    bytes_ = (rows * (4 * (narrow_ + wide_) + prepared) + 63) / 64 * 64;
  }

  size_t row_bytes(const Matrix& matrix) const { return build.linear.row_bytes(matrix.format, matrix.inputs); }

  const DecoderBlock& block_;
  const bool is_alone_;  // whether one thread has the whole tile
  int64_t narrow_, wide_, bytes_;
  float *floats_ = nullptr, *products_ = nullptr;
  uint8_t* prepared_ = nullptr;
};

}  // namespace

int64_t DecoderBlock::inward_outputs() const {
  int64_t total = 0;
  for (const Matrix& matrix : inward) total += matrix.outputs;
  return total;
}

double DecoderBlock::operations(int64_t tokens) const { return 4.0 * tokens * width * (inward_outputs() + 2); }

void run_mlp(const DecoderBlock& block, int64_t tokens, const Rows& input, const Rows& output) {
  Pass::in_tiles(block, tokens, [&](const Pass& pass, int64_t first, int count) {
    const TokenKernels& kernels = pass.build.token;
    if (block.inward.empty())
      return pass.each_row(count, [&](int64_t row) {
        kernels.read(input, 0, first + row, block.width, pass.floats(row));
        kernels.normalise(block.before, block.width, pass.floats(row));
        kernels.write(output, 0, first + row, block.width, pass.floats(row));
      });
    const int middle = block.outward.inputs;
    pass.enter(input, first, count);
    pass.leave(input, output, first, count, [&](int64_t row, float* x) {
      kernels.gate(block.activation, middle, pass.products(row), pass.products(row) + middle, x);
    });
  });
}

void project(const DecoderBlock& block, int64_t tokens, const Rows& input, const Turns& turns, const float* gains,
             const Rows (&targets)[3]) {
  const int width = block.head_width;
  Pass::in_tiles(block, tokens, [&](const Pass& pass, int64_t first, int count) {
    const TokenKernels& kernels = pass.build.token;
    pass.enter(input, first, count);
    pass.each_row(count, [&](int64_t row) {
      alignas(64) float cos[kMaxWidth], sin[kMaxWidth], x[padded(kMaxWidth)];
      kernels.read(turns.cos, 0, (first + row) % turns.count, turns.width, cos);
      kernels.read(turns.sin, 0, (first + row) % turns.count, turns.width, sin);
      std::fill(x + width, x + padded(width), 0.0f);
      const float* from = pass.products(row);
      for (int kind = 0; kind < 3; ++kind) {
        Rows to = targets[kind];
        to.head_stride = width * to.channel_stride;
        for (int head = 0; head < (kind ? block.kv_heads : block.heads); ++head, from += width) {
          std::copy(from, from + width, x);
          if (kind < 2) {
            kernels.normalise(kind ? block.key_norm : block.query_norm, width, x);
            std::fill(x + width, x + padded(width), 0.0f);  // a head that is not finite leaves NaN there
            kernels.turn(cos, sin, turns.width, x);
            if (gains) {
              const float* own = gains + int64_t(kind ? head : head / (block.heads / block.kv_heads)) * width;
              if (kind) for (int c = 0; c < width; ++c) x[c] /= own[c];
              else for (int c = 0; c < width; ++c) x[c] *= own[c];
            }
          }
          kernels.write(to, head, first + row, width, x);
        }
      }
    });
  });
}

void finish(const DecoderBlock& block, int64_t tokens, const Rows& attended, const Rows& input, const Rows& output) {
  Pass::in_tiles(block, tokens, [&](const Pass& pass, int64_t first, int count) {
    pass.leave(input, output, first, count, [&](int64_t row, float* x) {
      pass.build.token.read(attended, 0, first + row, block.outward.inputs, x);
    });
  });
}

}  // namespace kvfold
