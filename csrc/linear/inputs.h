// Rounds a row of input for products with integer codes. With 8 bits each block has a scale of its own, and with 16
// the row has one.
//
// Trained models have a few channels far larger than the rest, and rounding to such a channel's scale would wipe out
// its neighbours. So a block that stands out from its row is multiplied twice: once rounded, and once more for what
// that rounding left.
#pragma once

#include "layouts.h"

namespace kvfold::KVFOLD_BUILD::linear {

// A block stands out if its largest input is so many times the row's usual largest, or its usual other input.
constexpr float kAboveLargest = 4, kAboveOthers = 40;

template <int kBits> struct InputBlock {
  uint32_t words[kBlock * kBits / 32];
  // A part's integer sum begins at its start, is read as a float, and becomes `sum * scale + offset`.
  float scale, offset;
  int32_t start;
  union {
    int32_t second_start;
    float sum;  // of the rounded inputs
  };
};

// A prepared row is a block for each of the input's, and then the numbers and second blocks of those that stand out.
template <int kBits> struct InputRow {
  using Block = InputBlock<kBits>;
  // An odd number of lines, so that rows avoid each other's sets in the cache.
  static size_t bytes(int blocks) { return round_up(blocks * (2 * sizeof(Block) + 4) + 8, 128) + 64; }

  Block* blocks;
  float* unit;  // of the row's sums
  int32_t *count, *numbers;
  Block* seconds;

  KVFOLD_INLINE InputRow(const uint8_t* row, int size)
      : blocks((Block*)row), unit((float*)(blocks + size)), count((int32_t*)(unit + 1)), numbers(count + 1), seconds((Block*)(numbers + size)) {}
};

struct Rounding {
  int zero;  // of the codes, which the starts take off, or else the offset
  bool has_starts, is_crossed, has_halves;
};

typedef int32_t FourInts __attribute__((vector_size(16)));

// The geometric mean of the values above zero, roughly, since a float's bits are nearly its logarithm.
class Usual {
 public:
  KVFOLD_INLINE void add(Four x) { logarithms_ += (FourInts)x >> 20 & (x > 0), counts_ -= x > 0; }
  KVFOLD_INLINE float value() const {
    const int32_t count = total(counts_), bits = count ? total(logarithms_) / count << 20 : 0x7f800000;
    return load<float>(&bits);
  }

 private:
  static KVFOLD_INLINE int32_t total(FourInts x) { return x[0] + x[1] + x[2] + x[3]; }
  FourInts logarithms_{}, counts_{};
};

constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

KVFOLD_INLINE Floats largest_lanes(const float* x) {
  Floats largest = magnitude(load(x));
  KVFOLD_UNROLL for (int i = kLanes; i < kBlock; i += kLanes) largest = maximum(magnitude(load(x + i)), largest);
  return largest;
}

// Blocks go four at a time, since their lanes are then reduced together. The last ones repeat, up to four.
template <int kBits> class RowRounder {
 public:
  static __attribute__((noinline)) void round(int inputs, const float* x, Rounding how, uint8_t* prepared) {
    const int blocks = (inputs + kBlock - 1) / kBlock;
    const InputRow<kBits> row(prepared, blocks);
    const auto largest = [&](int block) { return load<float>(row.numbers + block); };  // until the numbers take its place
    Usual usual_largest, usual_other;
    Four poison{};  // NaN if an input is not finite
    for (int first = 0; first < blocks; first += 4) {
      Floats peaks[4], sizes[4] = {};
      KVFOLD_UNROLL for (int n = 0; n < 4; ++n) {
        const float* block = x + lesser(first + n, blocks - 1) * kBlock;
        peaks[n] = largest_lanes(block);
        KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) sizes[n] += magnitude(load(block + i));
      }
      const Four most = reduce_four(peaks, kLarger), others = reduce_four(sizes, kSum) - most;
      usual_largest.add(most), usual_other.add(others), poison += others * 0;
      store(row.numbers + first, most);
      if (kBits == 8) round_four(x + first * kBlock, units_for(most), 1, lesser(blocks - first, 4), how, row.blocks + first);
    }
    const float limit = lesser(kAboveLargest * usual_largest.value(), kAboveOthers / (kBlock - 1) * usual_other.value()) * (kBits == 8 ? 1 : 16);
    float unit = 1;
    if constexpr (kBits == 16) {
      float range = 0;
      for (int block = 0; block < blocks; ++block) range = greater(largest(block) * (largest(block) > limit ? 1 / kRange : 1), range);
      unit = units_for(Four{} + range)[0];
      for (int first = 0; first < blocks; first += 4) round_four(x + first * kBlock, Four{} + unit, unit, lesser(blocks - first, 4), how, row.blocks + first);
    }
    int count = 0;
    for (int block = 0; block < blocks; ++block) {
      if (!(largest(block) > limit)) continue;
      alignas(64) float left[kBlock];
      const Four coarse = units_for(Four{} + largest(block));
      KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats given = load(x + block * kBlock + i);
        store(left + i, given - (shifted(given, 1 / coarse[0]) - kRounder) * coarse[0]);
      }
      if constexpr (kBits == 8) {
        round_four(left, units_for(Four{} + max_lanes(largest_lanes(left))), 1, 1, how, row.seconds + count);
      } else {
        round_four(left, Four{} + unit, unit, 1, how, row.blocks + block);
        round_four(x + block * kBlock, coarse, unit, 1, how, row.seconds + count);
      }
      store(row.numbers + count++, block);
    }
    *row.count = count, *row.unit = unit + (poison[0] + poison[1] + poison[2] + poison[3]);
  }

 private:
  static constexpr float kRange = (1 << (kBits - 1)) - 1;

  static KVFOLD_INLINE Floats shifted(Floats x, float inverse) { return fused(x, splat(inverse), splat(kRounder)); }

  // Without its last two bits, a unit's product with kRounder is exact.
  static KVFOLD_INLINE Four units_for(Four largest) { return (Four)((FourInts)(kLarger(largest, Four{} + 0x1p-100f) * (1 / kRange)) & ~3); }

  static __attribute__((noinline)) void round_four(const float* x, Four units, float row_unit, int count, Rounding how, InputBlock<kBits>* to) {
    const Four inverses = 1 / units, scales = units / row_unit;
    Floats halves[2][4] = {};
    Ints levels[4 * kBlock / kLanes];
    KVFOLD_UNROLL for (int n = 0; n < 4; ++n)
      KVFOLD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats level = shifted(load(x + lesser(n, count - 1) * kBlock + i), inverses[n]);
        levels[(n * kBlock + i) / kLanes] = (Ints)((Words)level - (Words)splat(kRounder));
        halves[2 * i / kBlock][n] += level - kRounder;
      }
    // Pairs are a quad's even bytes and then its odd ones, which crosses them once more.
    static constexpr uint8_t bytes[16] = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
    static constexpr uint8_t pairs[16] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
    uint8_t codes[4 * sizeof to->words];
    KVFOLD_UNROLL for (int at = 0; at < int(sizeof codes); at += 4 * kLanes) {
      const Words packed = kBits == 8 ? as_quads(levels + at / kLanes) : as_pairs(levels + at / kLanes / 2);
      store(codes + at, how.is_crossed == (kBits == 8) ? shuffle_bytes(packed, kBits == 8 ? bytes : pairs) : packed);
    }
    const Four first = reduce_four(halves[0], kSum), second = reduce_four(halves[1], kSum), sums = first + second;
    // Sums of bytes are kept in the low bits of kRounder, where they are floats already.
    const auto start = [&](Four part) {
      part = part == part ? -float(how.zero) * part : Four{};
      return kBits == 8 ? (FourInts)(kRounder + part) : __builtin_convertvector(part, FourInts);
    };
    const FourInts starts = start(how.has_halves ? first : sums), others = how.has_halves ? start(second) : (FourInts)(sums * scales);
    const Four offsets = how.has_starts ? -kRounder * scales : -float(how.zero) * sums * scales;
    KVFOLD_UNROLL for (int n = 0; n < 4; ++n)
      if (n < count) {
        memcpy(to[n].words, codes + n * sizeof to->words, sizeof to->words);
        to[n].scale = scales[n], to[n].offset = offsets[n];
        to[n].start = starts[n], to[n].second_start = others[n];
      }
  }
};

}  // namespace kvfold::KVFOLD_BUILD::linear
