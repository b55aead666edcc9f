// Encodes tokens into pages. Each lane holds one token, so every build rounds alike and writes the
// same bytes as `kvfold/formats/codecs.py`.
#pragma once

#include "../simd/codecs.h"
#include "rotation.h"

namespace kvfold::KVFOLD_BUILD {

constexpr float kSmallestScale = 0x1p-100f;

// Up to kLanes consecutive tokens of one page, from `slot` on.
struct Block {
  const Append& job;
  const Plane& plane;
  uint8_t* page;
  int slot, count;
  int64_t source_token;
};

KVFOLD_INLINE Floats largest_magnitude(const Floats* x, int width) {
  // As integers, NaN and infinity sort above every finite magnitude.
  Ints largest{};
  for (int c = 0; c < width; ++c) largest = greater(largest, (Ints)magnitude(x[c]));
  return (Floats)largest;
}

KVFOLD_INLINE Floats round_up_to_bf16(Floats x) { return (Floats)(((Words)x + 0xffffu) & 0xffff0000u); }

// A token with a non-finite element is stored as zeros with a scale of NaN.
KVFOLD_INLINE Ints clear_non_finite(Floats* x, int width, Floats& largest) {
  const Ints finite = largest < kInfinity;
  largest = finite ? largest : Floats{};
  for (int c = 0; c < width; ++c) x[c] = finite ? x[c] : Floats{};
  return finite;
}

inline void write_scales(const Block& block, Floats scales, Ints finite) {
  const Halves codes = narrow(finite ? (Words)scales >> 16 : Words{} + 0x7fc0u);
  memcpy(block.page + block.plane.scales + 2 * block.slot, &codes, 2 * block.count);
}

template <class Element> void copy_exact(const Block& block) {
  const Rows& source = block.job.source;
  const int64_t channel_stride = source.channel_stride;
  const bool is_keys = block.job.is_keys;
  const int width = block.plane.width;
  const int token_step = is_keys ? 1 : block.plane.padded_width;
  const int channel_step = is_keys ? block.job.layout->page_tokens : 1;
  for (int t = 0; t < block.count; ++t) {
    const uint8_t* from = source.data + (block.source_token + t) * source.token_stride;
    uint8_t* to = block.page + block.plane.codes + (block.slot + t) * token_step * sizeof(Element);
    if (!is_keys && channel_stride == sizeof(Element)) {
      memcpy(to, from, width * sizeof(Element));
      continue;
    }
    for (int c = 0; c < width; ++c)
      store(to + c * channel_step * sizeof(Element), load<Element>(from + c * channel_stride));
  }
}

template <class C> int64_t encode_floats(const Block& block, Floats* x) {
  const Plane& plane = block.plane;
  const float fixed = plane.page_scale >= 0 ? block.job.fixed_scale : 0;
  if (block.slot == 0 && plane.page_scale >= 0) store(block.page + plane.page_scale, fixed > 0 ? fixed : 1.0f);

  Floats largest = largest_magnitude(x, plane.width);
  const Ints finite = clear_non_finite(x, plane.width, largest);
  const Floats dynamic = round_up_to_bf16(maximum(largest / C::kLargest, splat(kSmallestScale)));
  write_scales(block, fixed > 0 ? splat(1) : dynamic, finite);

  const Floats divisor = fixed > 0 ? splat(fixed) : dynamic;
  const int token_step = block.job.is_keys ? 1 : plane.padded_width;
  const int channel_step = block.job.is_keys ? block.job.layout->page_tokens : 1;
  uint8_t* codes = block.page + plane.codes + block.slot * token_step * C::kBytes;
  const int count = block.count;
  Ints clipped{};
  for (int c = 0, width = plane.width; c < width; ++c) {
    const Floats scaled = x[c] / divisor;
    clipped -= magnitude(scaled) > C::kLargest;
    uint32_t lanes[kLanes];
    store(lanes, C::encode(minimum(maximum(scaled, splat(-C::kLargest)), splat(C::kLargest))));
    for (int t = 0; t < count; ++t)
      memcpy(codes + (c * channel_step + t * token_step) * C::kBytes, &lanes[t], C::kBytes);
  }
  return fixed > 0 ? int64_t(sum_lanes(to_floats(clipped))) : 0;
}

// The mean of one channel over a full page of keys, summed by halving.
template <class C> float channel_mean(const Plane& plane, const uint8_t* page, int tokens, int channel) {
  const float centre = from_bf16(Halves{} + load<uint16_t>(page + plane.centre + 2 * channel))[0];
  const uint8_t* words = page + plane.codes + channel / C::kPerWord * tokens * 4;
  float decoded[kMaxPageTokens];
  for (int t = 0; t < tokens; t += kLanes) {
    const Floats scales = from_bf16(load<Halves>(page + plane.scales + 2 * t));
    const Floats offsets = (Ints)scales < 0 ? splat(centre) : Floats{};
    store(decoded + t, C::level(load<Words>(words + 4 * t), channel) * magnitude(scales) + offsets);
  }
  for (int half = tokens / 2; half > 0; half /= 2)
    for (int t = 0; t < half; ++t) decoded[t] += decoded[t + half];
  return decoded[0] / tokens;
}

template <class C> void choose_centre(const Block& block, const uint8_t* previous, const Floats* x) {
  for (int c = 0; c < block.plane.width; ++c) {
    const float centre = block.job.centre ? block.job.centre[c]
                         : previous ? channel_mean<C>(block.plane, previous, block.job.layout->page_tokens, c)
                                    : x[c][0];
    const Floats rounded = round_to_bf16(splat(centre));
    const uint16_t code = magnitude(rounded)[0] < kInfinity ? ((Words)rounded)[0] >> 16 : 0;
    store(block.page + block.plane.centre + 2 * c, code);
  }
}

// Subtracts the page's centre from the keys that it makes smaller, and returns which those are.
inline Ints subtract_centre(const Block& block, Floats* x, Floats& largest) {
  const int width = block.plane.width;
  float centre[kMaxWidth];
  for (int c = 0; c < width; c += kLanes)
    store(centre + c, from_bf16(load<Halves>(block.page + block.plane.centre + 2 * c)));
  Floats remainder{};
  for (int c = 0; c < width; ++c) remainder = maximum(remainder, magnitude(x[c] - centre[c]));
  const Ints centred = remainder < largest;
  for (int c = 0; c < width; ++c) x[c] = centred ? x[c] - centre[c] : x[c];
  largest = centred ? remainder : largest;
  return centred;
}

template <class C> KVFOLD_INLINE Floats nearest_level(Floats x) {
  return minimum(maximum(round_down(x) + 0.5f, splat(-C::kZero)), splat(C::kZero));
}

// Picks the step that fits best, then a scale that leaves dot products unbiased. The sums are over
// small integers, so they are exact in any order.
template <class C> void search_step(const Floats* x, int width, Floats largest, Floats& gain, Floats& scale) {
  constexpr int kCandidates = 6;
  constexpr float kGrid = 160;
  Floats gains[kCandidates], matches[kCandidates] = {}, powers[kCandidates] = {}, energy{};
  for (int i = 0; i < kCandidates; ++i) gains[i] = (C::kFirstReach + C::kReachStep * i) / largest;
  const Floats to_grid = kGrid / largest;
  for (int c = 0; c < width; ++c) {
    const Floats target = nearest(x[c] * to_grid);
    energy = fused(target, target, energy);
    KVFOLD_UNROLL
    for (int i = 0; i < kCandidates; ++i) {
      const Floats level = nearest_level<C>(x[c] * gains[i]);
      matches[i] = fused(level, target, matches[i]);
      powers[i] = fused(level, level, powers[i]);
    }
  }
  Floats best = splat(-1), match{};
  for (int i = 0; i < kCandidates; ++i) {
    const Floats fit = matches[i] * matches[i] / powers[i];
    const Ints better = fit > best;
    best = better ? fit : best;
    gain = better ? gains[i] : gain;
    match = better ? matches[i] : match;
  }
  scale = round_to_bf16(energy / maximum(match, splat(1)) / to_grid);
}

template <class C> void pack_keys(const Block& block, const Words* codes) {
  const int width = block.plane.width, tokens = block.job.layout->page_tokens;
  for (int first = 0; first < width; first += C::kPerWord) {
    Words words{};
    for (int c = first; c < lesser(first + C::kPerWord, width); ++c) words |= codes[c] << C::shift_of(c);
    uint8_t* to = block.page + block.plane.codes + (first / C::kPerWord * tokens + block.slot) * 4;
    if (block.count == kLanes) store(to, words);
    else for (int t = 0; t < block.count; ++t) store<uint32_t>(to + 4 * t, words[t]);
  }
}

template <class C> void pack_values(const Block& block, const Words* codes) {
  for (int t = 0, width = block.plane.width; t < block.count; ++t) {
    const int slot = block.slot + t, shift = C::shift_of(slot);
    uint8_t* row = block.page + block.plane.codes + slot / C::kPerWord * block.plane.padded_width * 4;
    for (int c = 0; c < width; ++c)
      store(row + 4 * c, (load<uint32_t>(row + 4 * c) & ~(C::kMask << shift)) | codes[c][t] << shift);
  }
}

template <class C> void encode_integers(const Block& block, const uint8_t* previous, Floats* x) {
  const int width = block.plane.width;
  rotate(x, width);
  Floats largest = largest_magnitude(x, width);
  const Ints finite = clear_non_finite(x, width, largest);
  Ints centred{};
  if (block.job.is_keys) {
    if (block.slot == 0) choose_centre<C>(block, previous, x);
    centred = subtract_centre(block, x, largest);
  }

  const Ints vanishing = largest < kSmallestScale;
  largest = maximum(largest, splat(kSmallestScale));
  Floats gain{}, scale;
  if constexpr (C::kIsNarrow) {
    search_step<C>(x, width, largest, gain, scale);
  } else {
    scale = round_up_to_bf16(largest / 128.0f);
    gain = 1.0f / scale;
  }
  write_scales(block, (Floats)((Words)(vanishing ? Floats{} : scale) | (Words)centred << 31), finite);

  Words codes[kMaxWidth];
  for (int c = 0; c < width; ++c) codes[c] = (Words)truncate(nearest_level<C>(x[c] * gain) + C::kZero);
  if (block.job.is_keys) pack_keys<C>(block, codes);
  else pack_values<C>(block, codes);
}

inline int64_t encode_block(const Block& block, const uint8_t* previous) {
  const Codec codec = block.plane.codec;
  if (codec == Codec::f32) return copy_exact<uint32_t>(block), 0;
  if (codec == Codec::bf16 || codec == Codec::f16) return copy_exact<uint16_t>(block), 0;

  const int width = block.plane.width;
  Floats x[kMaxWidth];
  if (block.count < kLanes) memset(x, 0, width * sizeof(Floats));
  for (int t = 0; t < block.count; ++t) {
    float row[kMaxWidth];
    read_row(block.job.source, 0, block.source_token + t, width, row);
    for (int c = 0; c < width; ++c) store(reinterpret_cast<float*>(x + c) + t, row[c]);
  }
  if (is_integer(codec)) return with_integer_codec(codec, [&](auto traits) { encode_integers<decltype(traits)>(block, previous, x); }), 0;
  switch (codec) {
    case Codec::e4m3: return encode_floats<E4M3>(block, x);
    case Codec::e5m2: return encode_floats<E5M2>(block, x);
    default: return encode_floats<F16>(block, x);
  }
}

inline int64_t append(const Append& job) {
  const Plane& plane = job.is_keys ? job.layout->keys : job.layout->values;
  const int tokens = job.layout->page_tokens;
  int64_t clipped = 0;
  for (int64_t done = 0; done < job.count;) {
    const int64_t index = (job.stored + done) / tokens;
    const int slot = int((job.stored + done) % tokens);
    const int count = int(lesser<int64_t>(lesser(kLanes, tokens - slot), job.count - done));
    uint8_t* page = job.pages[index];
    if (slot == 0) {
      memset(page + plane.codes, 0, plane.code_bytes);
      if (plane.scales >= 0) memset(page + plane.scales, 0, 2 * tokens);
    }
    // A slot that a crop has freed may still have the bias of its last token.
    if (job.is_keys && job.layout->biases >= 0) memset(page + job.layout->biases + 2 * slot, 0, 2 * (slot ? count : tokens));
    clipped += encode_block({job, plane, page, slot, count, done}, index > 0 ? job.pages[index - 1] : nullptr);
    done += count;
  }
  return clipped;
}

}  // namespace kvfold::KVFOLD_BUILD
