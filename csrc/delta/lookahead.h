// A head's rows lie a page or more apart, which is too far for the processor to guess. Asking for all of the next
// block's at once would stall it, so they are listed here and fetched a line at a time among the arithmetic.
#pragma once

#include "block.h"

namespace kvfold::KVFOLD_BUILD::delta {

struct Lookahead {
  static constexpr int kMaxLines = 6 * kMaxTokens * (4 * kMaxDeltaWidth / 64);
  const uint8_t* lines[kMaxLines];
  int count, fetched;

  void list(const DeltaRule& rule, const DeltaTask& task, int64_t start) {
    count = fetched = 0;
    const int64_t stop = lesser(start + kMaxTokens, rule.tokens);
    add(task.k, start, stop, rule.key_width);
    add(task.q, start, stop, rule.key_width);
    add(task.v, start, stop, task.width);
    add(task.g, start, stop, rule.channel_gate ? rule.key_width : 1);
    add(task.beta, start, stop, 1);
    add(task.output, start, stop, task.width);
  }

  KVFOLD_INLINE void add(const Rows rows, int64_t start, int64_t stop, int width) {
    if (rows.channel_stride > 4) return;
    for (int64_t token = start; token < stop; ++token)
      for (int offset = 0; offset < width * rows.channel_stride; offset += 64)
        lines[count++] = rows.data + token * rows.token_stride + offset;
  }
};

}  // namespace kvfold::KVFOLD_BUILD::delta
