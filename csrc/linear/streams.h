// What the products share. For a few rows the time is that of reading the weights, and a core reads several streams
// side by side much faster than one.
#pragma once

#include <type_traits>

#include "../simd/codecs.h"
#include "types.h"

namespace kvfold::KVFOLD_BUILD::linear {

// How far ahead each stream is fetched, in bytes.
constexpr int kDenseLead = kLanes == 16 ? 768 : 256, kBlockedLead = kLanes == 16 ? 1536 : 576;
// A broadcast input has to serve several vectors, and with 16 lanes a panel is only one.
constexpr int kLonePanels = kLanes == 16 ? 6 : 3, kTilePanels = kLanes == 16 ? 3 : 1;
typedef float Sums[kMaxTaskOutputs];

class Fetcher {
 public:
  // The address is an integer, because it may pass the end of the weights.
  KVFOLD_INLINE void operator()(const uint8_t* from, int64_t ahead) const {
    const void* line = (const void*)(uintptr_t(from) + ahead);
    bypasses_ ? __builtin_prefetch(line, 0, 0) : fetch_line(line);
  }

 private:
  // AVX2 is tuned on AMD, with weights that bypass the outer caches. That halves the speed of Intel's processors.
#if defined(__AVX2__) && !defined(__AVX512F__)
  const bool bypasses_ = __builtin_cpu_is("amd");
#else
  const bool bypasses_ = false;
#endif
};

}  // namespace kvfold::KVFOLD_BUILD::linear
