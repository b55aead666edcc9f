// Rounds a row of input for products with integer codes. Each block has a scale of its own.
//
// Trained models have a few channels far larger than the rest, and rounding to such a channel's scale would wipe out
// its neighbours. So a block that stands out from its row is multiplied twice: once rounded, and once more for what
// that rounding left.
#pragma once

#include "layouts.h"

namespace kvfold::KVFOLD_BUILD::linear {

// A block stands out if its largest input is so many times the row's usual largest, or its usual other input.
constexpr float kAboveLargest = 3, kAboveOthers = 40;

template <int kBits> struct InputBlock {
  uint32_t words[kBlock * kBits / 32];
  float scale;
  // What each part's integer sum starts from, which takes off the codes' zero point.
  int32_t start;
  union {
    int32_t second_start;
    float sum;  // of the rounded inputs
  };
};

// A prepared row is a block for each of the input's, then a count and the numbers of those that stand out, and then
// their remainders.
template <int kBits> struct InputRow {
  using Block = InputBlock<kBits>;
  static size_t bytes(int blocks) { return round_up(blocks * (2 * sizeof(Block) + 4) + 4, 128) + 64; }  // rows avoid each other's cache sets

  Block* blocks;
  int32_t *count, *numbers;
  Block* remainders;

  KVFOLD_INLINE InputRow(const uint8_t* row, int size)
      : blocks((Block*)row), count((int32_t*)(blocks + size)), numbers(count + 1), remainders((Block*)(numbers + size)) {}
};

struct Rounding {
  int zero;
  bool is_crossed, has_halves;
};

// The geometric mean of the values above zero, roughly, since a float's bits are nearly its logarithm.
class Usual {
 public:
  KVFOLD_INLINE void add(float x) {
    if (x > 0) bits_ += load<uint32_t>(&x), ++count_;
  }
  KVFOLD_INLINE float value() const {
    const uint32_t mean = count_ ? uint32_t(bits_ / count_) : 0x7f800000u;
    return load<float>(&mean);
  }

 private:
  uint64_t bits_ = 0, count_ = 0;
};

KVFOLD_INLINE float largest_of(const float* x) {
  Floats largest{};
  KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) largest = maximum(magnitude(load(x + i)), largest);
  return max_lanes(largest);
}

// `left` gets what the rounding leaves. The scale is NaN if an input is not finite.
template <int kBits> KVFOLD_INLINE void round_block(const float* x, float largest, Rounding how, InputBlock<kBits>& to, float* left) {
  constexpr float kRange = (1 << (kBits - 1)) - 1;
  const float unit = greater(largest, 0x1p-100f) * (1 / kRange);
  Floats halves[2] = {};
  std::conditional_t<kBits == 8, int8_t, int16_t> codes[kBlock];
  KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    const Floats given = load(x + i), shifted = fused(given, splat(1 / unit), splat(kRounder)), level = shifted - kRounder;
    if constexpr (kBits == 8) store(codes + i, __builtin_convertvector(narrow((Words)shifted), Bytes));
    else store(codes + i, narrow((Words)shifted));
    halves[2 * i / kBlock] += level;
    store(left + i, given - level * unit);
  }
  // Pairs are a quad's even bytes and then its odd ones, which crosses them once more.
  if (how.is_crossed == (kBits == 8))
    for (int i = 0; i < kBlock; i += 4) {
      const auto second = codes[i + 1];
      codes[i + 1] = codes[i + 2], codes[i + 2] = second;
    }
  memcpy(to.words, codes, sizeof codes);
  const float sum = sum_lanes(halves[0] + halves[1]);
  const auto start = [&](float part) { return sum == sum ? -how.zero * int32_t(part) : 0; };
  to.scale = sum == sum ? unit : sum;
  if (how.has_halves) to.start = start(sum_lanes(halves[0])), to.second_start = start(sum_lanes(halves[1]));
  else to.start = start(sum), to.sum = sum * unit;
}

template <int kBits> __attribute__((noinline)) void round_row(int inputs, const float* x, Rounding how, uint8_t* prepared) {
  const int blocks = (inputs + kBlock - 1) / kBlock;
  const InputRow<kBits> row(prepared, blocks);
  Usual usual_largest, usual_other;
  for (int block = 0; block < blocks; ++block) {
    Floats sizes{};
    KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) sizes += magnitude(load(x + block * kBlock + i));
    const float largest = row.blocks[block].scale = largest_of(x + block * kBlock);
    usual_largest.add(largest), usual_other.add(sum_lanes(sizes) - largest);
  }
  const float limit = lesser(kAboveLargest * usual_largest.value(), kAboveOthers / (kBlock - 1) * usual_other.value()) * (kBits == 8 ? 1 : 32);
  int count = 0;
  for (int block = 0; block < blocks; ++block) {
    alignas(64) float left[kBlock];
    const float largest = row.blocks[block].scale;
    round_block(x + block * kBlock, largest, how, row.blocks[block], left);
    if (largest > limit) round_block(left, largest_of(left), how, row.remainders[count], left), row.numbers[count++] = block;
  }
  *row.count = count;
}

}  // namespace kvfold::KVFOLD_BUILD::linear
