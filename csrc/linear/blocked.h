// Products with quantised weights. Within a block the sums are exact integers, and every path scales and adds them in
// the same order, so that a row's result does not depend on the rows beside it.
#pragma once

#include "inputs.h"

namespace kvfold::KVFOLD_BUILD::linear {

// Whether one instruction adds the products of four bytes into 32 bits.
#if defined(__AVX512F__) || defined(KVFOLD_DOTPROD) || !(defined(__AVX2__) || defined(KVFOLD_NEON))
constexpr bool kHasByteDots = true;
#else
constexpr bool kHasByteDots = false;
#endif

template <WeightFormat kFormat, class Codes, class Scales> struct Blocked {
  // Without such an instruction, products of whole bytes would saturate. They take pairs of 16 bits instead.
  static constexpr bool kInPairs = !kHasByteDots && Codes::kWidth == 8, kSumsIn16Bits = !kHasByteDots && Codes::kWidth == 4;
  static constexpr int kInputBits = kInPairs ? 16 : 8, kParts = Scales::kParts, kPartSteps = kSteps / kParts;
  static constexpr int kRows = kVectors == 1 ? 8 : 4, kTileVectors = kTilePanels * kVectors;
  using Row = InputRow<kInputBits>;
  using Input = typename Row::Block;
  using Weights = Panels<kFormat>;

  static size_t row_bytes(int inputs) { return Row::bytes((inputs + kBlock - 1) / kBlock); }

  static void prepare(int inputs, const float* row, uint8_t* prepared) {
    round_row<kInputBits>(inputs, row, {Codes::kZero, Codes::kIsCrossed, kParts == 2}, prepared);
  }

  static KVFOLD_INLINE Ints start_of(const Input& x, int part) { return Codes::kZero ? Ints{} + (part ? x.second_start : x.start) : Ints{}; }
  static KVFOLD_INLINE Ints begin(const Input& x, int part) { return kSumsIn16Bits ? Ints{} : start_of(x, part); }

  static KVFOLD_INLINE Ints add_step(Ints total, Words low, Words high, const Input& x, int step) {
    const auto given = [&](int word) { return Words{} + x.words[step * kInputBits / 4 + word]; };
#if defined(KVFOLD_DOTPROD)
    const int8x8_t eight = load<int8x8_t>(x.words + 2 * step);
    return vdotq_lane_s32(vdotq_lane_s32(total, (int8x16_t)low, eight, 0), (int8x16_t)high, eight, 1);
#endif
    if constexpr (kInPairs) {
      KVFOLD_UNROLL for (int i = 0; i < 4; ++i) total = dot_pairs(total, Int8::pair(i < 2 ? low : high, i % 2), given(i));
      return total;
    } else if constexpr (kHasByteDots || kSumsIn16Bits) {
      return dot_quads(dot<true>(total, low, given(0), kSumsIn16Bits && step == 0), high, given(1));
    } else {
      return in_register(total + finish_quads(dot_quads(dot<true>(total, low, given(0), true), high, given(1))));
    }
  }

  struct Factors {
    Floats scale, drop;
  };

  static KVFOLD_INLINE Factors factors(Head head, int part) {
    if constexpr (Scales::kHasDrop) return {Scales::scale(head, part), Scales::drop(head)};
    else return {Scales::scale(head, part), Floats{}};
  }

  static KVFOLD_INLINE Floats add_part(Floats sum, Ints total, const Factors& w, const Input& x, int part) {
    if (kSumsIn16Bits) total = finish_quads(total) + start_of(x, part);
    sum = fused(to_floats(total), w.scale * x.scale, sum);
    return Scales::kHasDrop ? fused(-w.drop, splat(x.sum), sum) : sum;
  }

  // One block of one panel. Its codes are unpacked once, and the rows take turns.
  static KVFOLD_INLINE void add_block(const uint8_t* span, int codes, int within, const Input* x, size_t apart, int rows, float* to) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words quads[2 * kSteps];
      Factors w[kParts];
      KVFOLD_UNROLL for (int i = 0; i < 2 * kSteps; ++i) quads[i] = Codes::quad(span + codes + 4 * lane, i);
      KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) w[part] = factors({span, within, lane}, part);
      _Pragma("GCC unroll 1") for (int r = 0; r < rows; ++r) {
        const Input& given = *(const Input*)((const uint8_t*)x + r * apart);
        Floats sum = load(to + r * kMaxTaskOutputs + lane);
        KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) {
          Ints total = begin(given, part);
          KVFOLD_UNROLL for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step)
            total = add_step(total, quads[2 * step], quads[2 * step + 1], given, step);
          sum = add_part(sum, total, w[part], given, part);
        }
        store(to + r * kMaxTaskOutputs + lane, sum);
      }
    }
  }

  // The panels are streams that take turns block by block.
  static __attribute__((noinline)) void few_rows(const Weights w, int panels, const uint8_t* prepared, int rows, float* to) {
    const Fetcher fetch;
    const size_t apart = Row::bytes(w.blocks);
    for (int block = 0; block < w.blocks; ++block) {
      const int64_t lead = w.lead(block, panels);
      for (int panel = 0; panel < panels; ++panel) {
        w.fetch_block(fetch, w.start + panel * w.stride, lead);
        add_block(w.span(block) + panel * w.stride, w.codes(block), w.within(block), (const Input*)prepared + block, apart, rows, to + panel * kPanel);
      }
    }
  }

  // Of `count` blocks, which are the first ones unless there are `numbers`.
  static __attribute__((noinline)) void one_row(const Weights w, int panels, const Input* x, const int32_t* numbers, int count, float* to) {
    const Fetcher fetch;
    for (int i = 0; i < count; ++i) {
      const int block = numbers ? numbers[i] : i;
      const int64_t lead = w.lead(block, panels);
      const Input given = x[i];
      for (int panel = 0; panel < panels; ++panel) {
        if (!numbers) w.fetch_block(fetch, w.start + panel * w.stride, lead);
        add_block(w.span(block) + panel * w.stride, w.codes(block), w.within(block), &given, 0, 1, to + panel * kPanel);
      }
    }
  }

  // kRows rows and kTilePanels panels. `is_first` fetches these weights, and the others fetch from `later` on.
  static __attribute__((noinline)) void tile(const Weights w, const uint8_t* prepared, float* to) {
    const Fetcher fetch;
    const size_t apart = Row::bytes(w.blocks);
    for (int block = 0; block < w.blocks; ++block, prepared += sizeof(Input)) {
      const auto x = [&](int r) -> const Input& { return *(const Input*)(prepared + r * apart); };
      const auto span = [&](int v) { return w.span(block) + v / kVectors * w.stride; };
      KVFOLD_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) w.fetch_block(fetch, w.start + panel * w.stride, w.lead(block, kTilePanels));
      KVFOLD_UNROLL for (int part = 0; part < kParts; ++part) {
        const auto quad = [&](int v, int i) { return Codes::quad(span(v) + w.codes(block) + 4 * (v % kVectors * kLanes), i); };
        Ints totals[kRows][kTileVectors];
        add_steps(totals, quad, x, part);
        KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Factors scales = factors({span(v), w.within(block), v % kVectors * kLanes}, part);
          KVFOLD_UNROLL for (int r = 0; r < kRows; ++r) {
            float* sum = to + r * kMaxTaskOutputs + v * kLanes;
            store(sum, add_part(load(sum), totals[r][v], scales, x(r), part));
          }
        }
      }
    }
  }

#if defined(KVFOLD_I8MM)
  // One instruction takes eight inputs of two rows and of two outputs.
  template <class Quad, class Given> static KVFOLD_INLINE void add_steps(Ints (&totals)[kRows][kTileVectors], Quad quad, Given x, int part) {
    int32x4_t squares[kRows / 2][kTileVectors][2] = {};
    KVFOLD_UNROLL for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step)
      KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const uint32x4_t low = quad(v, 2 * step), high = quad(v, 2 * step + 1);
        KVFOLD_UNROLL for (int r = 0; r < kRows; r += 2) {
          const int8x16_t given = vcombine_s8(load<int8x8_t>(x(r).words + 2 * step), load<int8x8_t>(x(r + 1).words + 2 * step));
          squares[r / 2][v][0] = vmmlaq_s32(squares[r / 2][v][0], given, (int8x16_t)vzip1q_u32(low, high));
          squares[r / 2][v][1] = vmmlaq_s32(squares[r / 2][v][1], given, (int8x16_t)vzip2q_u32(low, high));
        }
      }
    KVFOLD_UNROLL for (int r = 0; r < kRows; ++r)
      KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64x2_t left = (int64x2_t)squares[r / 2][v][0], right = (int64x2_t)squares[r / 2][v][1];
        totals[r][v] = begin(x(r), part) + (Ints)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
      }
  }
#else
  template <class Quad, class Given> static KVFOLD_INLINE void add_steps(Ints (&totals)[kRows][kTileVectors], Quad quad, Given x, int part) {
    KVFOLD_UNROLL for (int r = 0; r < kRows; ++r)
      KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[r][v] = begin(x(r), part);
    KVFOLD_UNROLL for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step) {
      Words low[kTileVectors], high[kTileVectors];
      KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) low[v] = quad(v, 2 * step), high[v] = quad(v, 2 * step + 1);
      KVFOLD_UNROLL for (int r = 0; r < kRows; ++r)
        KVFOLD_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[r][v] = add_step(totals[r][v], low[v], high[v], x(r), step);
    }
  }
#endif

  // Takes some of the rows that are `left`, and says how many.
  static int take(const Matrix& m, const uint8_t* prepared, int, int left, int64_t first, int count, Sums* to) {
    const Weights w(m, first);
    const int rows = lesser(left, kRows), panels = (count + kPanel - 1) / kPanel;
    for (int r = 0; r < rows; ++r) memset(to[r], 0, sizeof(Sums));
    int panel = 0;
#if defined(__AVX2__) || defined(KVFOLD_NEON)
    for (; rows == kRows && panel + kTilePanels <= panels; panel += kTilePanels) tile({m, first + panel * kPanel}, prepared, to[0] + panel * kPanel);
#endif
    if (rows == 1) one_row(w, panels, (const Input*)prepared, nullptr, w.blocks, to[0]);
    else if (panel < panels) few_rows({m, first + panel * kPanel}, panels - panel, prepared, rows, to[0] + panel * kPanel);
    for (int r = 0; r < rows; ++r)
      if (const Row row(prepared + r * Row::bytes(w.blocks), w.blocks); *row.count) one_row(w, panels, row.remainders, row.numbers, *row.count, to[r]);
    return rows;
  }

  static void decode(const Matrix& m, int64_t row, float* to) {
    const Weights w(m, row);
    const int lane = row % kPanel / kLanes * kLanes, own = row % kLanes;
    for (int block = 0; block < w.blocks; ++block)
      _Pragma("GCC unroll 1") for (int i = 0; i < 2 * kSteps; ++i) {
        const Factors scales = factors({w.span(block), w.within(block), lane}, i * kParts / (2 * kSteps));
        const uint32_t quad = Codes::quad(w.span(block) + w.codes(block) + 4 * lane, i)[own];
        for (int j = 0; j < 4; ++j) {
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
    const int rows = lesser(left, kRows);
    for (int r = 0; r < rows; ++r) memset(to[r], 0, sizeof(Sums));
    for (int block = 0; block < w.blocks; ++block)
      for (int column = 0; column < count; column += kLanes) {
        const int64_t panel = column / kPanel * w.stride;
        if (column % kPanel == 0) w.fetch_block(fetch, w.start + panel, w.lead(block, (count + kPanel - 1) / kPanel));
        const Floats scale = FloatScales::scale({w.span(block) + panel, 0, column % kPanel}, 0) * E4M3::kGain;
        for (int at = 0; at < kBlock; at += kAtOnce) {
          Floats weights[kAtOnce];
          KVFOLD_UNROLL for (int i = 0; i < kAtOnce; ++i) weights[i] = E4M3::decode(w.span(block) + panel + w.codes(block) + (at + i) * kPanel + column % kPanel);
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
      for (int i = 0; i < kBlock; ++i)
        *to++ = (E4M3::decode(w.span(block) + w.codes(block) + i * kPanel + lane) * E4M3::kGain * FloatScales::scale({w.span(block), 0, lane}, 0))[own];
  }

 private:
  static constexpr int kAtOnce = kRegisters / 2;
};

}  // namespace kvfold::KVFOLD_BUILD::linear
