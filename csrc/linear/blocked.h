// Products with quantised weights. Within a block the sums are exact integers, and every path scales and adds them in
// the same order, so that a row's result does not depend on the rows beside it.
#pragma once

#include "inputs.h"

namespace kvfold::KVFOLD_BUILD::linear {

#if defined(__AVX2__) || defined(KVFOLD_NEON)
constexpr bool kIsPortable = false;
#else
constexpr bool kIsPortable = true;
#endif
// Whether the products of four whole bytes are added in 32 bits.
constexpr bool kHasByteDots = kHasWideQuads || kHasSignedCodes || kIsPortable;

template <WeightFormat kFormat, class Codes, class Scales> struct Blocked {
  // Otherwise products of whole bytes would saturate. They take pairs of 16 bits instead.
  static constexpr bool kInPairs = !kHasByteDots && Codes::kWidth == 8, kSumsIn16Bits = !kHasByteDots && Codes::kWidth == 4;
  static constexpr int kInputBits = kInPairs ? 16 : 8, kParts = Scales::kParts, kPartSteps = kSteps / kParts;
  static constexpr int kRows = kLanes == 16 ? 6 : 4;
  using Row = InputRow<kInputBits>;
  using Input = typename Row::Block;
  using Weights = Panels<kFormat>;

  static size_t row_bytes(int inputs) { return Row::bytes((inputs + kBlock - 1) / kBlock); }

  static void prepare(int inputs, const float* row, uint8_t* prepared) {
    RowRounder<kInputBits>::round(inputs, row, {Codes::kZero, !kSumsIn16Bits, Codes::kIsCrossed, kParts == 2}, prepared);
  }

  static KVFOLD_INLINE Ints begin(const Input& x, int part) { return kSumsIn16Bits ? Ints{} : Ints{} + (part ? x.second_start : x.start); }

  // Whether a step's two quads go in together. Apart, they need fewer registers.
  static constexpr bool kTakesSteps = kHasSignedCodes || !(kHasByteDots || kInPairs || kSumsIn16Bits);
  static constexpr int kWordsOfQuad = kInputBits / 8;

  static KVFOLD_INLINE Words operand(Words quad, int word) { return kInPairs ? Int8::pair(quad, word % 2) : quad; }

  static KVFOLD_INLINE Ints add_word(Ints total, Words codes, const Input& x, int word) {
    return dot<!kInPairs>(total, codes, Words{} + x.words[word], kSumsIn16Bits && word == 0);
  }

  static KVFOLD_INLINE Ints add_step(Ints total, Words low, Words high, const Input& x, int step) {
#if defined(KVFOLD_DOTPROD)
    const int8x8_t eight = load<int8x8_t>(x.words + 2 * step);
    return vdotq_lane_s32(vdotq_lane_s32(total, (int8x16_t)low, eight, 0), (int8x16_t)high, eight, 1);
#endif
    if constexpr (kTakesSteps) {  // 16 bits hold no more than this
      const Ints first = dot<true>(total, low, Words{} + x.words[2 * step], true);
      return in_register(total + finish_quads(add_word(first, high, x, 2 * step + 1)));
    }
    KVFOLD_UNROLL for (int i = 0; i < 2 * kWordsOfQuad; ++i)
      total = add_word(total, operand(i < kWordsOfQuad ? low : high, i), x, 2 * kWordsOfQuad * step + i);
    return total;
  }

  struct Factors {
    Floats scale, drop;
  };

  static KVFOLD_INLINE Factors factors(Head head, int part) {
    if constexpr (Scales::kHasDrop) return {Scales::scale(head, part), Scales::drop(head)};
    else return {Scales::scale(head, part), Floats{}};
  }

  // Of pairs, only a second block's scale is not 1.
  template <bool kMayBeSecond> static KVFOLD_INLINE Floats add_part(Floats sum, Ints total, const Factors& w, const Input& x) {
    const Floats exact = kInPairs ? to_floats(total) : kSumsIn16Bits ? to_floats(finish_quads(total)) : (Floats)total;
    const Floats scaled = kInPairs      ? exact * (kMayBeSecond ? x.scale : 1)
                          : kIsPortable ? (exact - kRounder) * x.scale  // its `fused` rounds twice
                                        : fused(exact, splat(x.scale), splat(x.offset));
    sum = fused(scaled, w.scale, sum);
    return Scales::kHasDrop ? fused(-w.drop, splat(x.sum), sum) : sum;
  }

  // One block of one panel. Its codes are unpacked once, and the rows take turns.
  static KVFOLD_INLINE void add_block(Place place, int64_t panel, const Input* x, size_t apart, int rows, float* to) {
    KVFOLD_LOOP for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words quads[2 * kSteps];
      Factors w[kParts];
      KVFOLD_UNROLL for (int i = 0; i < 2 * kSteps; ++i) quads[i] = Codes::quad(place.codes + panel + 4 * lane, i);
      KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) w[part] = factors(place.head(panel, lane), part);
      KVFOLD_LOOP for (int r = 0; r < rows; ++r) {
        const Input& given = *(const Input*)((const uint8_t*)x + r * apart);
        Floats sum = load(to + r * kMaxTaskOutputs + lane);
        KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) {
          Ints total = begin(given, part);
          KVFOLD_UNROLL for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step)
            total = add_step(total, quads[2 * step], quads[2 * step + 1], given, step);
          sum = add_part<true>(sum, total, w[part], given);
        }
        store(to + r * kMaxTaskOutputs + lane, sum);
      }
    }
  }

  // Any rows and panels, at `count` blocks. Those are the first ones, unless there are `numbers`.
  static __attribute__((noinline)) void loose(const Weights w, int panels, Streams streams, const Input* x, int rows, const int32_t* numbers,
                                              int count, float* to) {
    const Fetcher fetch;
    const size_t apart = Row::bytes(w.blocks);
    for (int i = 0; i < count; ++i, streams.advance()) {
      const Place place = w.place(numbers ? numbers[i] : i);
      for (int panel = 0; panel < panels; ++panel) {
        if (streams.step) w.fetch_block(fetch, panel * w.stride + streams.at);
        add_block(place, panel * w.stride, x + i, apart, rows, to + panel * kPanel);
      }
    }
  }

  // R rows and N panels.
  template <int R, int N> static __attribute__((noinline)) void tile(const Weights w, Streams streams, const uint8_t* prepared, float* to) {
    constexpr int V = N * kVectors;
    const Fetcher fetch(R < kRows || kLanes == 16);
    const size_t apart = Row::bytes(w.blocks);
    Floats sums[R][V] = {};
    Place place = w.place(0);
    for (int block = 0; block < w.blocks; ++block, w.advance(place), prepared += sizeof(Input), streams.advance()) {
      const auto x = [&](int r) -> const Input& { return *(const Input*)(prepared + r * apart); };
      const uint8_t* codes[N];
      KVFOLD_UNROLL for (int n = 0; n < N; ++n) codes[n] = opaque(place.codes + n * w.stride);
      const uintptr_t ahead = opaque(streams.at - uintptr_t(place.codes));
      const auto quad = [&](int v, int i, bool is_again = false) __attribute__((always_inline)) {
        // A single row is as fast as its weights arrive, and that is fastest with the fetches spread evenly.
        if (R == 1 && v == 0 && !is_again)
          KVFOLD_UNROLL for (int line = i * Weights::kLinesOfBlock / 8; line < (i + 1) * Weights::kLinesOfBlock / 8; ++line)
            fetch.each<N>([&](int n) { return uintptr_t(codes[n]) + ahead + 64 * line; });
        return Codes::quad(codes[v / kVectors] + 4 * (v % kVectors * kLanes), i);
      };
      if constexpr (R > 1) {
        int at = 0;
        do fetch.each<N>([&](int n) { return streams.at + n * w.stride + at; });
        while ((at += 64) < streams.step);
      } else if constexpr (kRegisters == 16) {
        asm volatile("" : "+m"(sums));  // or GCC spills what is needed more often
      }
      KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) {
        Ints totals[R][V];
        add_steps(totals, quad, x, part);
        Factors scales[V];
        KVFOLD_UNROLL for (int r = 0; r < R; ++r)
          KVFOLD_UNROLL for (int v = 0; v < V; ++v) {
            if (r == 0) scales[v] = factors(place.head(v / kVectors * w.stride, v % kVectors * kLanes), part);
            sums[r][v] = add_part<false>(sums[r][v], totals[r][v], scales[v], x(r));
          }
      }
    }
    KVFOLD_UNROLL for (int r = 0; r < R; ++r)
      KVFOLD_UNROLL for (int v = 0; v < V; ++v) store(to + r * kMaxTaskOutputs + v * kLanes, sums[r][v]);
  }

  template <int R, int V, class Quad, class Given> static KVFOLD_INLINE void add_steps(Ints (&totals)[R][V], Quad quad, Given x, int part) {
    KVFOLD_UNROLL for (int r = 0; r < R; ++r)
      KVFOLD_UNROLL for (int v = 0; v < V; ++v) totals[r][v] = begin(x(r), part);
#if defined(KVFOLD_I8MM)
    if constexpr (R % 2 == 0) return add_squares(totals, quad, x, part);
#endif
    // Several rows take all the vectors at once, and a single row one after the other.
    constexpr int kAtOnce = R == 1 ? 1 : V, kWords = kTakesSteps ? 2 : 1, kPartWords = 2 * kPartSteps * kWordsOfQuad;
    KVFOLD_UNROLL for (int word = part * kPartWords; word < (part + 1) * kPartWords; word += kWords * (R == 1 ? 2 : 1))
      KVFOLD_UNROLL for (int first = 0; first < V; first += kAtOnce)
        KVFOLD_UNROLL for (int at = word; at < word + kWords * (R == 1 ? 2 : 1); at += kWords) {
          Words codes[kAtOnce][kWords];
          KVFOLD_UNROLL for (int v = 0; v < kAtOnce; ++v)
            KVFOLD_UNROLL for (int i = 0; i < kWords; ++i) codes[v][i] = operand(quad(first + v, (at + i) / kWordsOfQuad, (at + i) % kWordsOfQuad), at);
          KVFOLD_UNROLL for (int r = 0; r < R; ++r)
            KVFOLD_UNROLL for (int v = 0; v < kAtOnce; ++v) {
              Ints& total = totals[r][first + v];
              total = kTakesSteps ? add_step(total, codes[v][0], codes[v][kWords - 1], x(r), at / 2) : add_word(total, codes[v][0], x(r), at);
            }
        }
  }

#if defined(KVFOLD_I8MM)
  // One instruction takes eight inputs of two rows and of two outputs.
  template <int R, int V, class Quad, class Given> static KVFOLD_INLINE void add_squares(Ints (&totals)[R][V], Quad quad, Given x, int part) {
    KVFOLD_UNROLL for (int v = 0; v < V; ++v) {
      int32x4_t squares[R / 2][2] = {};
      KVFOLD_UNROLL for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step) {
        const uint32x4_t low = quad(v, 2 * step), high = quad(v, 2 * step + 1);
        KVFOLD_UNROLL for (int r = 0; r < R; r += 2) {
          const int8x16_t given = vcombine_s8(load<int8x8_t>(x(r).words + 2 * step), load<int8x8_t>(x(r + 1).words + 2 * step));
          squares[r / 2][0] = vmmlaq_s32(squares[r / 2][0], given, (int8x16_t)vzip1q_u32(low, high));
          squares[r / 2][1] = vmmlaq_s32(squares[r / 2][1], given, (int8x16_t)vzip2q_u32(low, high));
        }
      }
      KVFOLD_UNROLL for (int r = 0; r < R; ++r) {
        const int64x2_t left = (int64x2_t)squares[r / 2][0], right = (int64x2_t)squares[r / 2][1];
        totals[r][v] += (Ints)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
      }
    }
  }
#endif

  // Takes some of the rows that are `left`, and says how many.
  static int take(const Matrix& m, const uint8_t* prepared, int done, int left, int64_t first, int count, Sums* to) {
    const Weights w(m, first);
    const int rows = kLanes == 8 && left == 3 ? 2 : lesser(left, kRows), panels = (count + kPanel - 1) / kPanel;
    // Each pass over these weights fetches its share of the next task's. Nothing has fetched the first task's.
    const int passes = (done + left - 1) / kRows + 1;
    const auto streams = [&](const Weights& own, int side_by_side) -> Streams {
      if (passes == 1 || first + done == 0) return {own, side_by_side == 1 ? kLoneLead : kBlockedLead, w.block_bytes(), side_by_side};
      return {own, kBlockedLead + w.stride + w.stride / passes * (done / kRows - 1), w.block_bytes() / passes + 1, panels};
    };
    int panel = 0;
    [[maybe_unused]] const auto tiles = [&](auto of_rows, int side_by_side) {
      for (; panel + side_by_side <= panels; panel += side_by_side) {
        const Weights own(m, first + panel * kPanel);
        of_rows(own, streams(own, side_by_side), prepared, to[0] + panel * kPanel);
      }
    };
    if constexpr (!kIsPortable) {
      if (rows == kRows) tiles(tile<kRows, kTilePanels>, kTilePanels);
      if (rows == 1) tiles(tile<1, kLonePanels>, kLonePanels);
    }
    if constexpr (kLanes == 8)
      if (rows == 2) tiles(tile<2, 1>, 1);
    if (panel < panels) {
      const Weights own(m, first + panel * kPanel);
      for (int r = 0; r < rows; ++r) memset(to[r] + panel * kPanel, 0, sizeof(float) * (panels - panel) * kPanel);
      loose(own, panels - panel, streams(own, panels - panel), (const Input*)prepared, rows, nullptr, w.blocks, to[0] + panel * kPanel);
    }
    for (int r = 0; r < rows; ++r) {
      const Row row(prepared + r * Row::bytes(w.blocks), w.blocks);
      if (*row.count) loose(w, panels, {}, row.seconds, 1, row.numbers, *row.count, to[r]);
      if (const float unit = *row.unit; unit != 1)
        for (int column = 0; column < count; column += kLanes) store(to[r] + column, load(to[r] + column) * unit);
    }
    return rows;
  }

  static void decode(const Matrix& m, int64_t row, float* to) {
    const Weights w(m, row);
    const int lane = row % kPanel / kLanes * kLanes, own = row % kLanes;
    for (int block = 0; block < w.blocks; ++block)
      KVFOLD_LOOP for (int i = 0; i < 2 * kSteps; ++i) {
        const Factors scales = factors(w.place(block).head(0, lane), i * kParts / (2 * kSteps));
        const uint32_t quad = Codes::quad(w.place(block).codes + 4 * lane, i)[own];
        KVFOLD_LOOP for (int j = 0; j < 4; ++j) {
          const uint8_t code = uint8_t(quad >> 8 * (Codes::kIsCrossed ? j % 2 * 2 + j / 2 : j));
          *to++ = float((kHasSignedCodes ? int8_t(code) : code) - Codes::kZero) * scales.scale[own] - scales.drop[own];
        }
      }
  }
};

// FP8 codes fit no small integer, so they are multiplied as floats.
struct Minifloats {
  static constexpr int kRows = 8;
  using Weights = Panels<WeightFormat::fp8>;

  static size_t row_bytes(int inputs) { return sizeof(float) * round_up(inputs, kBlock); }
  static void prepare(int inputs, const float* row, uint8_t* prepared) { memcpy(prepared, row, row_bytes(inputs)); }

  static int take(const Matrix& m, const uint8_t* prepared, int, int left, int64_t first, int count, Sums* to) {
    const Weights w(m, first);
    const Fetcher fetch;
    Streams streams(w, kBlockedLead, w.block_bytes(), (count + kPanel - 1) / kPanel);
    const int rows = lesser(left, kRows);
    for (int r = 0; r < rows; ++r) memset(to[r], 0, sizeof(Sums));
    for (int block = 0; block < w.blocks; ++block, streams.advance())
      for (int column = 0; column < count; column += kLanes) {
        const int64_t panel = column / kPanel * w.stride;
        if (column % kPanel == 0) w.fetch_block(fetch, panel + streams.at);
        const Floats scale = FloatScales::scale(w.place(block).head(panel, column % kPanel), 0) * E4M3::kGain;
        KVFOLD_LOOP for (int at = 0; at < kBlock; at += kAtOnce) {
          Floats weights[kAtOnce];
          KVFOLD_UNROLL for (int i = 0; i < kAtOnce; ++i) weights[i] = E4M3::decode(w.place(block).codes + panel + (at + i) * kPanel + column % kPanel);
          for (int r = 0; r < rows; ++r) {
            const float* x = reinterpret_cast<const float*>(prepared) + (int64_t(r) * w.blocks + block) * kBlock + at;
            Floats totals[2] = {};
            KVFOLD_UNROLL for (int i = 0; i < kAtOnce; ++i) totals[i % 2] = fused(weights[i], splat(x[i]), totals[i % 2]);
            store(to[r] + column, fused(totals[0] + totals[1], scale, load(to[r] + column)));
          }
        }
      }
    return rows;
  }

  static void decode(const Matrix& m, int64_t row, float* to) {
    const Weights w(m, row);
    const int lane = row % kPanel / kLanes * kLanes, own = row % kLanes;
    for (int block = 0; block < w.blocks; ++block)
      KVFOLD_LOOP for (int i = 0; i < kBlock; ++i)
        *to++ = (E4M3::decode(w.place(block).codes + i * kPanel + lane) * E4M3::kGain * FloatScales::scale(w.place(block).head(0, lane), 0))[own];
  }

 private:
  static constexpr int kAtOnce = kRegisters / 2;
};

}  // namespace kvfold::KVFOLD_BUILD::linear
