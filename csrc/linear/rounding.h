// Rounds float weights to int8 or int4, to the same bytes as `pack_weight` in kvfold/formats/weights.py.
#pragma once

#include "inputs.h"

namespace kvfold::KVFOLD_BUILD::linear {

// The first of the largest, with its sign.
KVFOLD_INLINE float peak_of(const float* x) {
  Floats most = load(x), least = most;
  KVFOLD_UNROLL for (int i = kLanes; i < kBlock; i += kLanes) most = maximum(load(x + i), most), least = minimum(load(x + i), least);
  const float above = max_lanes(most), below = max_lanes(-least);
  if (above != below) return above > below ? above : -below;
  for (int i = 0; i < kBlock; ++i)
    if (x[i] == above || x[i] == -above) return x[i];
  return above;
}

// One output's block. Returns the scale, and adds to `poison`, which stays zero while all is finite.
template <int kBits> KVFOLD_INLINE float round_codes(const float* x, uint8_t* to, Floats& poison) {
  const float scale = kBits == 8 ? max_lanes(largest_lanes(x)) / 127 : peak_of(x) / -8, inverse = scale != 0 ? 1 / scale : 0;
  uint8_t codes[kBlock];
  KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    const Floats given = load(x + i), scaled = given * inverse;
    Ints level;
    if constexpr (kBits == 8) level = truncate(minimum(magnitude(scaled) + 0.5f, splat(127))), level = 128 + (scaled < 0 ? -level : level);
    else level = truncate(minimum(maximum(scaled + 8.5f, Floats{}), splat(15)));
    store(codes + i, __builtin_convertvector(narrow((Words)level), Bytes));
    poison += given * 0.0f;
  }
  KVFOLD_UNROLL for (int line = 0; line < kBits; ++line) {
    const uint32_t word = load<uint32_t>(codes + line * kBlock / kBits);
    if constexpr (kBits == 8) store(to + line * kLine, (word & 0xff0000ffu) | (word >> 8 & 0xff00) | (word & 0xff00) << 8);
    else store(to + line * kLine, word | load<uint32_t>(codes + 8 * line + 4) << 4);
  }
  return scale;
}

template <int kBits> bool round_panel_to(const Rows& weights, int rows, int inputs, uint8_t* to) {
  constexpr int kAtOnce = 8, kBlockBytes = kPanel * (2 + kBlock * kBits / 8);
  Floats poison{};
  for (int first = 0; first < inputs; first += kAtOnce * kBlock, to += kAtOnce * kBlockBytes) {
    const int width = lesser(inputs - first, kAtOnce * kBlock), blocks = (width + kBlock - 1) / kBlock;
    alignas(64) float x[kAtOnce * kBlock], scales[kAtOnce][kPanel];
    Rows part = weights;
    part.data += first * part.channel_stride;
    for (int row = 0; row < kPanel; ++row) {
      if (row >= rows || width % kBlock) memset(x, 0, sizeof x);
      if (row < rows) read_row(part, 0, row, width, x);
      for (int block = 0; block < blocks; ++block)
        scales[block][row] = round_codes<kBits>(x + block * kBlock, to + block * kBlockBytes + 2 * kPanel + 4 * row, poison);
    }
    for (int block = 0; block < blocks; ++block) {
      write_row({to + block * kBlockBytes, Codec::f16, 0, 0, 2}, 0, 0, kPanel, scales[block]);
      for (int lane = 0; lane < kPanel; lane += kLanes) poison += F16::decode(to + block * kBlockBytes + 2 * lane) * 0.0f;
    }
  }
  return sum_lanes(poison) == 0;
}

}  // namespace kvfold::KVFOLD_BUILD::linear
