// Plain descriptors passed between the binding and the per-instruction-set kernels.
// No function bodies here: an inline function shared by two builds could link as the wider one.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kvfold {

// The order is that of `kvfold.formats.CODECS`.
enum class Codec : int32_t { f32, bf16, f16, scaled_f16, e4m3, e5m2, int8, int4, int2 };
constexpr int kCodecBits[] = {32, 16, 16, 16, 8, 8, 8, 4, 2};
constexpr int kCodecs = sizeof kCodecBits / sizeof(int);

// [heads, tokens, channels] of one batch row. Strides are in bytes.
struct Rows {
  uint8_t* data;
  Codec dtype;
  int64_t head_stride, token_stride, channel_stride;
};

}  // namespace kvfold
