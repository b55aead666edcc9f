// A whole integer plane, unpacked once for the many rows of a prompt. Its products equal those of product.h.
#pragma once

#include "product.h"

namespace kvfold::KVFOLD_BUILD {

constexpr int kTileLanes = kTileVectors * kLanes;
// Fewer rows do not repay the unpacking.
constexpr int kRowsToUnpack = 16;

class Unpacked {
 public:
  static constexpr int kStepsAtOnce = 8;  // as many as `dot_quads` can sum

  static size_t vectors(int width) { return round_up(width, kLanes) / kLanes * kMaxPageTokens / 2; }

  explicit Unpacked(Words* memory = nullptr) : codes_(memory) {}

  // `lanes` is a multiple of kTileLanes, and `elements` of 32. The same plane of the `next` page is fetched meanwhile.
  void fill(Codec codec, const uint8_t* from, const uint8_t* next, int lanes, int elements) {
    with_integer_codec(codec, [&](auto traits) {
      using C = decltype(traits);
      constexpr int kSteps = C::kPerWord / (C::kIsNarrow ? 4 : 2);
      steps_ = elements / C::kPerWord * kSteps;
      Words* to = codes_;
      for (int lane = 0; lane < lanes; lane += kTileLanes)
        for (int word = 0; word < elements / C::kPerWord; ++word, to += kSteps * kTileVectors)
          KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            const int at = 4 * (word * lanes + lane + v * kLanes);
            const Words packed = load<Words>(from + at);
            if (v * kLanes % 16 == 0) fetch_line(next + at);
            KVFOLD_UNROLL for (int n = 0; n < kSteps; ++n) to[n * kTileVectors + v] = (C::kIsNarrow ? C::quad : C::pair)(packed, n);
          }
    });
  }

  // Calls `take(row, lane, sums)` for each vector of the tile that begins at `lane`.
  template <bool kIsNarrow, class Take> KVFOLD_INLINE void multiply(const RoundedRow* coefficients, int lane, Take&& take) const {
    constexpr bool kIsFinished = kIsNarrow && !kHasWideQuads;
    const Words* codes = codes_ + lane / kLanes * steps_;
    Ints totals[kTileRows][kTileVectors] = {};
    for (const uint8_t *factors = *coefficients, *end = factors + 4 * steps_; factors < end;) {
      Ints narrow_sums[kTileRows][kTileVectors] = {};
      auto& to = kIsFinished ? narrow_sums : totals;
      KVFOLD_UNROLL for (int n = 0; n < kStepsAtOnce; ++n, factors += 4, codes += kTileVectors)
        KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r) {
          const Words given = Words{} + load<uint32_t>(factors + r * sizeof(RoundedRow));
          KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) to[r][v] = dot<kIsNarrow>(to[r][v], codes[v], given, kIsFinished && n == 0);
        }
      if (kIsFinished)
        KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r)
          KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[r][v] += finish_quads(narrow_sums[r][v]);
    }
    KVFOLD_UNROLL for (int r = 0; r < kTileRows; ++r)
      KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) take(r, lane + v * kLanes, to_floats(totals[r][v]));
  }

 private:
  Words* codes_;
  int steps_ = 0;
};

}  // namespace kvfold::KVFOLD_BUILD
