// What the products share. For a few rows the time is that of reading the weights, and a core reads several streams
// side by side much faster than one.
#pragma once

#include <type_traits>

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

// How far ahead each stream is fetched, in bytes.
constexpr int kDenseLead = kLanes == 16 ? 768 : 256, kBlockedLead = kLanes == 16 ? 2304 : 576, kLoneLead = 4096;
// A broadcast input has to serve several vectors, and with 16 lanes a panel is only one.
constexpr int kLonePanels = kLanes == 16 ? 4 : 3, kTilePanels = kLanes == 16 ? 2 : 1;
typedef float Sums[kMaxTaskOutputs];

// Or GCC works out every offset from it in advance, and keeps them on the stack.
template <class T> KVFOLD_INLINE T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

// On AMD, weights come fastest straight into the first-level cache, and with AVX2 past the outer ones too. That halves
// the speed of Intel's processors.
class Fetcher {
 public:
  explicit Fetcher([[maybe_unused]] bool may_be_near = true) {
#if defined(__AVX2__)
    is_near_ = may_be_near && __builtin_cpu_is("amd");
#endif
  }

  template <int N, class Address> KVFOLD_INLINE void each(Address line) const {
    if (is_near_) KVFOLD_UNROLL for (int n = 0; n < N; ++n) __builtin_prefetch((const void*)line(n), 0, kLanes == 16 ? 3 : 0);
    else KVFOLD_UNROLL for (int n = 0; n < N; ++n) fetch_line((const void*)line(n));
  }

 private:
  bool is_near_ = false;
};

}  // namespace kvfold::KVFOLD_BUILD::linear
