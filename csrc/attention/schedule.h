// Splits checked calls into tasks and runs them. Nothing here touches Python.
#pragma once

#include <vector>

#include "types.h"

namespace kvfold {

Layout make_layout(Codec keys, int key_width, Codec values, int value_width, int page_tokens, bool has_biases = false,
                   bool summarises = false);

// Up to `block_rows` rows from `first`, over all the tokens that any of them sees.
Task whole_task(const Softmax& softmax, const Stream& stream, int64_t first, int block_rows);

void run_appends(const std::vector<Append>& appends);

void run_attention(const Softmax& softmax, const std::vector<Stream>& streams);

// For streams that have clusters, and queries.
void run_sparse_attention(const Softmax& softmax, const std::vector<Stream>& streams);

// Both work in place, on `count` bundles that follow each other, as their summaries do.
void run_clustering(const Bundle& first, int64_t count, bool latent);
void run_unclustering(Bundle first, int64_t count);

// Each stream's output is a float32 for each of its tokens, and starts at zero.
void run_weighing(const Softmax& softmax, const std::vector<Stream>& streams, bool by_maximum);

}  // namespace kvfold
