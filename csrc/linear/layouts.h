// Reads the layouts of `kvfold/formats/weights.py`. The lanes of a vector are outputs. A layout is codes and scales.
#pragma once

#include "streams.h"

namespace kvfold::KVFOLD_BUILD::linear {

constexpr int kVectors = kPanel / kLanes, kLine = 4 * kPanel;
// A block is read in steps of eight inputs: two quads, each with four codes in a lane's bytes.
constexpr int kSteps = kBlock / 8;
constexpr uint32_t kEachByte = 0x01010101u;

// Arm multiplies signed bytes by signed ones, and x86 unsigned ones by signed ones.
#if defined(KVFOLD_DOTPROD)
constexpr bool kHasSignedCodes = true;
#else
constexpr bool kHasSignedCodes = false;
#endif

KVFOLD_INLINE Words nibbles(const uint8_t* codes, int quad) { return load<Words>(codes + quad / 2 * kLine) >> quad % 2 * 4 & 0x0f * kEachByte; }

// A quad's bytes are the codes plus kZero. They fit kWidth bits.
template <int kBits, int kCentre = 1 << (kBits - 1)> struct Levels {
  static constexpr int kWidth = kBits, kZero = kBits == 8 && kHasSignedCodes ? 0 : kCentre;
  static constexpr bool kIsCrossed = kBits == 8;  // whether the bytes are inputs 0, 2, 1 and 3

  static KVFOLD_INLINE Words quad(const uint8_t* codes, int quad) {
    if constexpr (kBits == 8) return load<Words>(codes + quad * kLine) ^ (kHasSignedCodes ? 0x80 * kEachByte : 0);
    else if constexpr (kBits == 4) return nibbles(codes, quad);
    else {
      const int at = quad * (kBits - 4) % 8;
      const Words upper = load<Words>(codes + (4 + quad * (kBits - 4) / 8) * kLine);
      return nibbles(codes, quad) | ((at < 4 ? upper << (4 - at) : upper >> (at - 4)) & ((1 << kBits) - 16) * kEachByte);
    }
  }
};

template <int kBits, int... kValues> struct Table {
  static constexpr int kWidth = kBits, kZero = kHasSignedCodes ? 0 : 1 << (kBits - 1);
  static constexpr bool kIsCrossed = false;

  static KVFOLD_INLINE Words quad(const uint8_t* codes, int quad) {
    static constexpr uint8_t values[16] = {uint8_t(kValues + kZero)...};
    return look_up_bytes(values, nibbles(codes, quad));
  }
};
using NonLinear = Table<8, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using DoubledE2M1 = Table<5, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

// One vector's share of a span's head, for one of its blocks.
struct Head {
  const uint8_t* start;
  int block, lane;

  // Of the field that begins `at` so many bytes an output.
  KVFOLD_INLINE Floats halves(int at) const { return from_f16(load<Halves>(start + at * kPanel + 2 * lane)); }
  KVFOLD_INLINE Words words(int at) const { return load<Words>(start + at * kPanel + 4 * lane); }
  KVFOLD_INLINE Ints bytes(int at) const { return widen_bytes(start + at * kPanel + lane); }
};

// A weight is `code * scale - drop`. With two parts, each half of a block has its own scale.
struct PlainScales {
  static constexpr int kParts = 1;
  static constexpr bool kHasDrop = false;
};

struct HalfScales : PlainScales {
  static KVFOLD_INLINE Floats scale(Head head, int) { return head.halves(0); }
};

struct FloatScales : PlainScales {
  static KVFOLD_INLINE Floats scale(Head head, int) { return (Floats)head.words(0); }
};

struct HalvedPowers : PlainScales {
  static KVFOLD_INLINE Floats scale(Head head, int) {
    const Words exponent = (Words)head.bytes(0) & 0xff;
    return (Floats)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

template <int kCount> struct ByteScales : PlainScales {
  static constexpr int kParts = kCount;
  static KVFOLD_INLINE Floats scale(Head head, int part) { return head.halves(0) * to_floats(head.bytes(2 + kParts * head.block + part)); }
};

struct SixBitScales : PlainScales {
  static constexpr bool kHasDrop = true;
  static KVFOLD_INLINE Floats scale(Head head, int) { return head.halves(0) * to_floats(head.bytes(8 + head.block) & 63); }
  static KVFOLD_INLINE Floats drop(Head head) {
    const Words level = ((Words)head.bytes(8 + head.block) >> 6 & 3) | (head.words(4) >> 4 * head.block & 15) << 2;
    return head.halves(2) * to_floats((Ints)level);
  }
};

struct ZeroPoints : FloatScales {
  static constexpr bool kHasDrop = true;
  static KVFOLD_INLINE Floats drop(Head head) { return scale(head, 0) * to_floats(head.bytes(4)); }
};

// A block of the first of some panels. The same block of the next lies a stride further.
struct Place {
  const uint8_t *span, *codes;
  int within;

  KVFOLD_INLINE Head head(int64_t apart, int lane) const { return {span + apart, within, lane}; }
};

// Finds the blocks of a matrix, from its output `first` on.
template <WeightFormat kFormat> struct Panels {
  static constexpr WeightSizes kSizes = kWeightSizes[int(kFormat)];
  static constexpr int kCodeBytes = kPanel * kBlock * kSizes.bits / 8, kLinesOfBlock = kCodeBytes / 64 + 1;

  const int shift, head_bytes, span_bytes, blocks;
  const int64_t stride;
  const uint8_t* const start;

  KVFOLD_INLINE Panels(const Matrix& m, int64_t first)
      : shift(m.span_shift),
        head_bytes(kPanel * (kSizes.span_head + (kSizes.block_head << shift))),
        span_bytes(head_bytes + (kCodeBytes << shift)),
        blocks((m.inputs + kBlock - 1) / kBlock),
        stride(int64_t(((blocks - 1) >> shift) + 1) * span_bytes),
        start(m.weight + first / kPanel * stride) {}

  KVFOLD_INLINE Place place(int block) const {
    const uint8_t* span = start + int64_t(block >> shift) * span_bytes;
    const int within = block & ((1 << shift) - 1);
    return {span, span + head_bytes + within * kCodeBytes, within};
  }

  KVFOLD_INLINE void advance(Place& place) const {
    place.codes += kCodeBytes;
    if (++place.within == 1 << shift) place = {place.codes, place.codes + head_bytes, 0};
  }

  KVFOLD_INLINE void fetch_block(const Fetcher& fetch, uintptr_t at) const {
    fetch.each<kLinesOfBlock>([&](int line) { return at + 64 * line; });
  }

  // A block's bytes, with its share of the head.
  KVFOLD_INLINE int block_bytes() const { return span_bytes >> shift; }
};

// Each of some panels is fetched as a stream of its own, `step` bytes at every block. After its end, a stream goes on
// in the next so many panels. The addresses are integers, because they may pass the end of the weights.
struct Streams {
  uintptr_t at = 0, end = 0;
  int64_t jump = 0;
  int step = 0;

  Streams() = default;
  template <class Weights> KVFOLD_INLINE Streams(const Weights& w, int64_t lead, int step, int panels)
      : at(uintptr_t(w.start) + lead - step), end(uintptr_t(w.start) + w.stride), jump((panels - 1) * w.stride), step(step) {
    advance();
  }

  KVFOLD_INLINE void advance() {
    if (__builtin_expect((at += step) >= end, 0)) at += jump, end = UINTPTR_MAX;
  }
};

}  // namespace kvfold::KVFOLD_BUILD::linear
