// Moves a bundle's tokens into clusters of similar keys, and back. `kvfold/formats/clusters.py` defines the bytes.
#pragma once

#include "append.h"
#include "scores.h"

namespace kvfold::KVFOLD_BUILD {

KVFOLD_INLINE int lane_bytes(const Plane& keys) { return is_integer(keys.codec) ? 4 : kCodecBits[int(keys.codec)] / 8; }

template <class Lane> KVFOLD_INLINE void copy_lanes(const uint8_t* from, int from_step, uint8_t* to, int to_step, int count) {
  for (int i = 0; i < count; ++i) store(to + i * to_step * sizeof(Lane), load<Lane>(from + i * from_step * sizeof(Lane)));
}

// Copies one token's codes and scales, from an ordinary bundle to a clustered one or back.
inline void move_token(const Layout& layout, const uint8_t* from, int from_token, uint8_t* to, int to_token, bool is_clustering) {
  const Plane &keys = layout.keys, &values = layout.values;
  from += from_token / kMaxPageTokens * layout.page_bytes, to += to_token / kMaxPageTokens * layout.page_bytes;
  const int from_slot = from_token % kMaxPageTokens, to_slot = to_token % kMaxPageTokens;
  const int lane = lane_bytes(keys), rows = keys.code_bytes / (kMaxPageTokens * lane);
  const int from_step = is_clustering ? kMaxPageTokens : kClusterTokens, to_step = is_clustering ? kClusterTokens : kMaxPageTokens;
  const auto first_lane = [&](int slot, int step) { return keys.codes + (slot / step * rows * step + slot % step) * lane; };
  (lane == 4 ? copy_lanes<uint32_t> : lane == 2 ? copy_lanes<uint16_t> : copy_lanes<uint8_t>)(
      from + first_lane(from_slot, from_step), from_step, to + first_lane(to_slot, to_step), to_step, rows);
  with_codec(values.codec, [&](auto traits) {
    using C = decltype(traits);
    const int row_bytes = values.padded_width * C::kBytes;
    if constexpr (C::kInteger) {
      const uint8_t* __restrict source = from + values.codes + from_slot / C::kPerWord * row_bytes;
      uint8_t* __restrict target = to + values.codes + to_slot / C::kPerWord * row_bytes;
      const int down = C::shift_of(from_slot), up = C::shift_of(to_slot);
      for (int at = 0; at < row_bytes; at += 4)
        store(target + at, (load<uint32_t>(target + at) & ~(C::kMask << up)) | (load<uint32_t>(source + at) >> down & C::kMask) << up);
    } else {
      memcpy(to + values.codes + to_slot * row_bytes, from + values.codes + from_slot * row_bytes, row_bytes);
    }
  });
  const int both[] = {keys.scales, values.scales};
  for (const int scales : both)
    if (scales >= 0) memcpy(to + scales + 2 * to_slot, from + scales + 2 * from_slot, 2);
}

// A full page's keys or values in the caller's basis, each filled with zeros up to a whole number of lanes.
inline void decode_page(const Plane& plane, bool is_keys, const uint8_t* page, float* to, int stride) {
  Floats scales[kPageVectors], centred[kPageVectors];
  load_scales(plane, {page, page, 0, kMaxPageTokens, 0, {}}, scales, centred);
  const uint8_t* codes = page + plane.codes;
  with_codec(plane.codec, [&](auto traits) {
    using C = decltype(traits);
    const auto level = [&](int lanes, int element, int lane) __attribute__((always_inline)) {
      if constexpr (C::kInteger) return C::level(load<Words>(codes + (element / C::kPerWord * lanes + lane) * 4), element);
      else return C::decode(codes + (element * lanes + lane) * C::kBytes);
    };
    for (int c = 0; is_keys && c < plane.width; ++c) {
      const Floats centre = plane.centre < 0 ? Floats{} : from_bf16(Halves{} + load<uint16_t>(page + plane.centre + 2 * c));
      for (int v = 0; v < kPageVectors; ++v) {
        const Floats x = fused(level(kMaxPageTokens, c, v * kLanes), scales[v], centred[v] * centre);
        for (int i = 0; i < kLanes; ++i) to[(v * kLanes + i) * stride + c] = x[i];
      }
    }
    for (int t = 0; !is_keys && t < kMaxPageTokens; ++t)
      for (int c = 0; c < plane.width; c += kLanes)
        store(to + t * stride + c, level(plane.padded_width, t, c) * scales[t / kLanes][t % kLanes]);
  });
  for (int t = 0; t < kMaxPageTokens; ++t, to += stride) {
    for (int c = plane.width; c % kLanes; ++c) to[c] = 0;
    if (is_integer(plane.codec)) unrotate(to, plane.width);
  }
}

// Halves a run of points along its main direction, again and again. The points end as offsets from their clusters' means.
class Splitter {
 public:
  uint16_t members[kBundleTokens];

  // A point is `width` floats, a whole number of vectors, and `stride` from the next. So is each of the `means`.
  Splitter(float* points, float* means, int width, int stride) : points_(points), means_(means), width_(width), stride_(stride) {
    for (int t = 0; t < kBundleTokens; ++t) members[t] = uint16_t(t);
    memset(means, 0, sizeof(float) * kMaxPageTokens * stride);
    for (int size = kBundleTokens; size >= kClusterTokens; size /= 2)
      for (int first = 0; first < kBundleTokens; first += size) {
        subtract_mean(first, size);
        if (size > kClusterTokens) halve(members + first, size);
      }
  }

 private:
  static constexpr int kIterations = 3;

  float* point(int token) const { return points_ + token * stride_; }

  void subtract_mean(int first, int size) {
    for (int c = 0; c < width_; c += kLanes) {
      Floats mean{};
      for (int i = first; i < first + size; ++i) mean = fused(load(point(members[i]) + c), splat(1.0f / size), mean);
      for (int i = first; i < first + size; ++i) store(point(members[i]) + c, load(point(members[i]) + c) - mean);
      for (int i = first / kClusterTokens; i < (first + size) / kClusterTokens; ++i)
        store(means_ + i * stride_ + c, load(means_ + i * stride_ + c) + mean);
    }
  }

  // Each token's product with `direction`, or with itself if that is null.
  void project(const uint16_t* tokens, int size, const float* direction) {
    for (int i = 0; i < size; i += 4) {
      Floats sums[4] = {};
      for (int c = 0; c < width_; c += kLanes)
        KVFOLD_UNROLL for (int n = 0; n < 4; ++n) {
          const Floats x = load(point(tokens[i + n]) + c);
          sums[n] = fused(x, direction ? load(direction + c) : x, sums[n]);
        }
      store(along_ + i, reduce_four(sums, [](auto a, auto b) { return a + b; }));
    }
  }

  // Power iteration, from the point that lies farthest out.
  void project_on_main_direction(const uint16_t* tokens, int size) {
    project(tokens, size, nullptr);
    int farthest = 0;
    for (int i = 1; i < size; ++i) farthest = along_[i] > along_[farthest] ? i : farthest;
    project(tokens, size, point(tokens[farthest]));
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      float direction[2 * kMaxWidth];
      Floats largest{};
      for (int c = 0; c < width_; c += kLanes) {
        Floats sums[4] = {};
        for (int i = 0; i < size; i += 4)
          KVFOLD_UNROLL for (int n = 0; n < 4; ++n) sums[n] = fused(load(point(tokens[i + n]) + c), splat(along_[i + n]), sums[n]);
        store(direction + c, (sums[0] + sums[1]) + (sums[2] + sums[3]));
        largest = maximum(magnitude(load(direction + c)), largest);
      }
      const float gain = 1 / greater(max_lanes(largest), kSmallestScale);
      for (int c = 0; c < width_; ++c) direction[c] *= gain;
      project(tokens, size, direction);
    }
  }

  void halve(uint16_t* tokens, int size) {
    project_on_main_direction(tokens, size);
    // Integers that sort as the floats do, and end with the token. No two are equal, even if all the floats are NaN.
    uint32_t ranks[kBundleTokens], median = 0;
    for (int i = 0; i < size; ++i) {
      const uint32_t bits = load<uint32_t>(along_ + i);
      ranks[i] = (bits >> 31 ? ~bits : bits | 1u << 31) / kBundleTokens * kBundleTokens + tokens[i];
    }
    for (uint32_t bit = 1u << 31; bit; bit /= 2) {
      int below = 0;
      for (int i = 0; i < size; ++i) below += ranks[i] < (median | bit);
      median |= below <= size / 2 ? bit : 0;
      if (below == size / 2) break;
    }
    int next[2] = {0, size / 2};
    for (int i = 0; i < size; ++i) tokens[next[ranks[i] >= median]++] = uint16_t(ranks[i] % kBundleTokens);
  }

  float *const points_, *const means_;
  const int width_, stride_;
  float along_[kBundleTokens];
};

// A row of decoded numbers has a key and then a value.
struct BundleScratch {
  int value_at, stride;
  uint8_t* pages;
  float *tokens, *means;

  BundleScratch(const Layout& layout, Arena& arena)
      : value_at(round_up(layout.keys.width, kLanes)),
        // An odd number of lines, or a channel of all the tokens would share a few sets of the processor's cache.
        stride(round_up(value_at + layout.values.width, 32) + 16),
        pages(arena.take<uint8_t>(size_t(kBundlePages) * layout.page_bytes + kSlabSlack)),
        tokens(arena.take<float>(kBundleTokens * stride)),
        means(arena.take<float>(kMaxPageTokens * stride)) {}
};

inline size_t bundle_scratch_bytes(const Layout& layout) {
  Arena arena{0};
  BundleScratch(layout, arena);
  return arena.next + 64;
}

// Writes each cluster's spread, and each channel's share of them all. `members` are offsets from their clusters' means.
inline void write_spreads(const Bundle& bundle, const BundleScratch& scratch, const uint16_t* members, int width) {
  float profile[2 * kMaxWidth] = {}, total = 0;
  for (int cluster = 0; cluster < kMaxPageTokens; ++cluster) {
    Floats own{};
    for (int c = 0; c < width; c += kLanes) {
      Floats variance{};
      for (int i = 0; i < kClusterTokens; ++i) {
        const Floats x = load(scratch.tokens + members[cluster * kClusterTokens + i] * scratch.stride + c);
        variance = fused(x, x * (1.0f / kClusterTokens), variance);
      }
      store(profile + c, load(profile + c) + variance), own += variance;
    }
    store(bundle.summary + bundle.summary_layout->spreads + 4 * cluster, __builtin_sqrtf(sum_lanes(own)));
    total += sum_lanes(own);
  }
  const int key_width = bundle.layout->keys.width;
  for (int c = 0; c < key_width + bundle.layout->values.width; ++c)
    store(bundle.summary + bundle.summary_layout->profile + 4 * c,
          profile[c < key_width ? c : c - key_width + scratch.value_at] / greater(total, kSmallestScale));
}

inline void cluster(const Bundle& bundle, bool latent, void* memory) {
  const Layout& layout = *bundle.layout;
  Arena arena{reinterpret_cast<uintptr_t>(memory)};
  const BundleScratch scratch(layout, arena);
  const int stride = scratch.stride, value_at = scratch.value_at;
  memcpy(scratch.pages, bundle.pages, size_t(kBundlePages) * layout.page_bytes);
  for (int page = 0; page < kBundlePages; ++page) {
    float* rows = scratch.tokens + page * kMaxPageTokens * stride;
    decode_page(layout.keys, true, scratch.pages + page * layout.page_bytes, rows, stride);
    decode_page(layout.values, false, scratch.pages + page * layout.page_bytes, rows + value_at, stride);
  }
  const int width = value_at + (latent ? round_up(layout.values.width, kLanes) : 0);
  const Splitter splitter(scratch.tokens, scratch.means, width, stride);
  for (int t = 0; t < kBundleTokens; ++t) {
    move_token(layout, scratch.pages, splitter.members[t], bundle.pages, t, true);
    float* mean = scratch.means + t / kClusterTokens * stride + value_at;
    const float* value = scratch.tokens + splitter.members[t] * stride + value_at;
    for (int c = 0; !latent && c < layout.values.width; c += kLanes)
      store(mean + c, fused(load(value + c), splat(1.0f / kClusterTokens), load(mean + c)));
  }
  memcpy(bundle.summary + bundle.summary_layout->members, splitter.members, sizeof splitter.members);
  write_spreads(bundle, scratch, splitter.members, width);

  float centre[kMaxWidth] = {};
  for (int cluster = 0; cluster < kMaxPageTokens; ++cluster)
    for (int c = 0; c < layout.keys.width; ++c) centre[c] += scratch.means[cluster * stride + c] / kMaxPageTokens;
  rotate(centre, layout.keys.width);
  for (int is_keys = 0; is_keys < 2; ++is_keys) {
    const Rows means{reinterpret_cast<uint8_t*>(scratch.means + (is_keys ? 0 : value_at)), Codec::f32, 0, 4 * stride, 4};
    append({bundle.summary_layout, bool(is_keys), &bundle.summary, 0, kMaxPageTokens, means, 0, centre, nullptr});
  }
}

inline void uncluster(const Bundle& bundle, void* memory) {
  uint8_t* const clustered = static_cast<uint8_t*>(memory);
  memcpy(clustered, bundle.pages, size_t(kBundlePages) * bundle.layout->page_bytes);
  const uint8_t* members = bundle.summary + bundle.summary_layout->members;
  for (int t = 0; t < kBundleTokens; ++t)
    move_token(*bundle.layout, clustered, t, bundle.pages, load<uint16_t>(members + 2 * t) % kBundleTokens, false);
}

}  // namespace kvfold::KVFOLD_BUILD
