// Splits checked calls into tasks and runs them. Nothing here touches Python.
#pragma once

#include <vector>

#include "types.h"

namespace kvfold {

Layout make_layout(Codec keys, int key_width, Codec values, int value_width, int page_tokens, bool has_biases = false);

void run_appends(const std::vector<Append>& appends);

void run_attention(const Softmax& softmax, const std::vector<Stream>& streams);

// Each stream's output is a float32 for each of its tokens, and starts at zero.
void run_weighing(const Softmax& softmax, const std::vector<Stream>& streams, bool by_maximum);

}  // namespace kvfold
