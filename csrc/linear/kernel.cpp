// One instruction set's build of the linear layer. CMake compiles this file once for each.
#include "blocked.h"
#include "dense.h"
#include "rounding.h"

namespace kvfold::KVFOLD_BUILD {
namespace linear {
namespace {

constexpr int kMostRows = 8;

struct Kind {
  size_t (*row_bytes)(int inputs);
  void (*prepare)(int inputs, const float* row, uint8_t* prepared);
  int (*take)(const Matrix&, const uint8_t* prepared, int done, int left, int64_t first, int count, Sums* to);
  void (*decode)(const Matrix&, int64_t row, float* to);
};

template <class T> constexpr Kind kKind = {T::row_bytes, T::prepare, T::take, T::decode};

const Kind& kind_of(WeightFormat format) {
  using F = WeightFormat;
#if defined(__AVX512F__)
  if (format == F::bf16 && has_fast_bf16()) return kKind<Dense<BF16, true>>;
#endif
  switch (format) {
    case F::f32: return kKind<Dense<F32>>;
    case F::bf16: return kKind<Dense<BF16>>;
    case F::f16: return kKind<Dense<F16>>;
    case F::int4: return kKind<Blocked<F::int4, Levels<4>, HalfScales>>;
    case F::int5: return kKind<Blocked<F::int5, Levels<5>, HalfScales>>;
    case F::int8: return kKind<Blocked<F::int8, Levels<8>, HalfScales>>;
    case F::iq4_nl: return kKind<Blocked<F::iq4_nl, NonLinear, HalfScales>>;
    case F::iq4_xs: return kKind<Blocked<F::iq4_xs, NonLinear, ByteScales<1>>>;
    case F::mxfp4: return kKind<Blocked<F::mxfp4, DoubledE2M1, HalvedPowers>>;
    case F::q4_k: return kKind<Blocked<F::q4_k, Levels<4, 0>, SixBitScales>>;
    case F::q5_k: return kKind<Blocked<F::q5_k, Levels<5, 0>, SixBitScales>>;
    case F::q6_k: return kKind<Blocked<F::q6_k, Levels<6>, ByteScales<2>>>;
    case F::grouped4: return kKind<Blocked<F::grouped4, Levels<4>, ZeroPoints>>;
    case F::grouped8: return kKind<Blocked<F::grouped8, Levels<8>, ZeroPoints>>;
    case F::fp8: break;
  }
  return kKind<Minifloats>;
}

size_t row_bytes(WeightFormat format, int inputs) { return kind_of(format).row_bytes(inputs); }
void prepare(WeightFormat format, int inputs, const float* row, uint8_t* prepared) { kind_of(format).prepare(inputs, row, prepared); }
void decode(const Matrix& m, int64_t row, float* to) { kind_of(m.format).decode(m, row, to); }

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int64_t first, int count, const Rows& output) {
  const Kind& kind = kind_of(m.format);
  alignas(64) Sums bias, sums[kMostRows];
  if (m.bias.data) read_row(from_channel(m.bias, first), 0, 0, count, bias);
  for (int r = 0; r < lesser(rows, kMostRows); ++r) store(sums[r] + (count - 1) / kLanes * kLanes, Floats{});
  for (int row = 0, taken; row < rows; row += taken) {
    taken = kind.take(m, prepared + row * kind.row_bytes(m.inputs), row, rows - row, first, count, sums);
    for (int r = 0; r < taken; ++r) {
      for (int c = 0; m.bias.data && c < count; c += kLanes) store(sums[r] + c, load(sums[r] + c) + load(bias + c));
      write_row(from_channel(output, first), 0, row + r, count, sums[r]);
    }
  }
}

bool round_panel(WeightFormat format, const Rows& weights, int rows, int inputs, uint8_t* to) {
  return (format == WeightFormat::int8 ? round_panel_to<8> : round_panel_to<4>)(weights, rows, inputs, to);
}

}  // namespace
}  // namespace linear

extern const LinearKernel linear_kernel;
const LinearKernel linear_kernel = {linear::kLonePanels, linear::kTilePanels, linear::row_bytes,  linear::prepare,
                                    linear::multiply,    linear::decode,      linear::round_panel};

}  // namespace kvfold::KVFOLD_BUILD
