// The orthonormal basis of the integer codecs; `kvfold/formats/rotation.py` defines it.
// T is a float for one vector, or Floats for one vector in each lane.
#pragma once

#include "../simd/vectors.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD {

struct Signs {
  float of[kMaxWidth];
  constexpr Signs() : of() {
    uint32_t state = 1;
    for (float& sign : of) {
      state = state * 1664525u + 1013904223u;
      sign = state >> 31 ? -1.0f : 1.0f;
    }
  }
};
constexpr Signs kSigns;

template <class T> KVFOLD_INLINE void butterflies(T* x, int size, int first_span) {
  for (int span = first_span; span < size; span *= 2)
    for (int start = 0; start < size; start += 2 * span)
      for (int i = start; i < start + span; ++i) {
        const T a = x[i], b = x[i + span];
        x[i] = a + b;
        x[i + span] = a - b;
      }
}

inline void hadamard(Floats* x, int size) { butterflies(x, size, 1); }

// With a size that is known when it is compiled, the vectors stay in registers.
template <int kSize = 0> KVFOLD_INLINE void hadamard_of_vectors(float* x, int size) {
  const int count = (kSize ? kSize : size) / kLanes;
  Floats vectors[(kSize ? kSize : kMaxWidth) / kLanes];
  for (int v = 0; v < count; ++v) {
    Floats lanes = load(x + v * kLanes);
    KVFOLD_UNROLL
    for (int span = 1; span < kLanes; span *= 2) {
      const Floats partner = swap_lanes(lanes, span);
      lanes = (lane_numbers() & span) == 0 ? lanes + partner : partner - lanes;
    }
    vectors[v] = lanes;
  }
  butterflies(vectors, count, 1);
  for (int v = 0; v < count; ++v) store(x + v * kLanes, vectors[v]);
}

inline void hadamard(float* x, int size) {
  if (size == 64) return hadamard_of_vectors<64>(x, size);
  if (size == 128) return hadamard_of_vectors<128>(x, size);
  size < kLanes ? butterflies(x, size, 1) : hadamard_of_vectors(x, size);
}

template <class T> KVFOLD_INLINE void flip_and_normalise(T* x, int size) {
  const float norm = float(1.0 / __builtin_sqrt(size));
  for (int i = 0; i < size; ++i) x[i] = x[i] * (kSigns.of[i] * norm);
}

KVFOLD_INLINE int block_size(int width) { return 1 << (31 - __builtin_clz(width)); }

template <class T> void rotate(T* x, int width) {
  const int size = block_size(width);
  flip_and_normalise(x, size);
  hadamard(x, size);
  if (size == width) return;
  flip_and_normalise(x + width - size, size);
  hadamard(x + width - size, size);
}

inline void unrotate(float* x, int width) {
  const int size = block_size(width);
  if (size != width) {
    hadamard(x + width - size, size);
    flip_and_normalise(x + width - size, size);
  }
  hadamard(x, size);
  flip_and_normalise(x, size);
}

}  // namespace kvfold::KVFOLD_BUILD
