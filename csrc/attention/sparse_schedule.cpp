// Splits the work on clusters into tasks.
#include <algorithm>
#include <atomic>
#include <memory>

#include "../runtime.h"
#include "schedule.h"

namespace kvfold {
namespace {

// As in schedule.cpp, this depends on the stream alone.
int64_t bundles_per_part(int64_t bundles) { return bundles <= 16 ? 4 : 8; }

// Rows that choose their clusters together. Their memory has the survey, its parts' headers, and the partial results:
// that of the tokens outside clusters, and then one for each part.
struct Rowset {
  Task exact;
  int64_t bundles, partial_floats;
  int parts;
  float* memory = nullptr;

  Rowset(const Softmax& softmax, const Stream& stream, int64_t first_row, bool is_split)
      : exact(whole_task(softmax, stream, first_row, kSparseRows)),
        bundles(stream.clusters->summaries.stop / kMaxPageTokens),
        partial_floats(exact.rows * (kPartialHeader + softmax.value_width)),
        parts(is_split ? int((bundles - 1) / bundles_per_part(bundles) + 1) : 1) {}

  int64_t headers_at(int part) const { return exact.rows * (bundles * kSurveyFloats + 2 * part); }
  int64_t partial_at(int index) const { return headers_at(parts) + index * partial_floats; }
  int64_t floats() const { return (partial_at(parts + 1) + 15) / 16 * 16; }
  Task task(int part) const { return {exact.stream, exact.first_row, exact.rows, bundles * part / parts, bundles * (part + 1) / parts, nullptr}; }
};

struct Part {
  size_t rowset;
  int index;  // -1 is the tokens outside clusters
};

}  // namespace

void run_sparse_attention(const Softmax& softmax, const std::vector<Stream>& streams) {
  const AttentionKernels& kernels = current_build().attention;
  // A few rows are split along their tokens, in two rounds. A prompt has tasks enough, and would need much memory for that.
  std::vector<Rowset> split, whole;
  int64_t split_floats = 0, whole_floats = 0;
  size_t scratch_bytes = 0;
  double operations = 0;
  for (const Stream& stream : streams) {
    const int64_t rows = stream.queries * softmax.group;
    const bool is_split = rows <= 2 * kSparseRows;
    for (int64_t first = 0; first < rows; first += kSparseRows) {
      const Rowset& rowset = (is_split ? split : whole).emplace_back(softmax, stream, first, is_split);
      if (is_split) split_floats += rowset.floats();
      else whole_floats = std::max(whole_floats, rowset.floats());
      if (!first) scratch_bytes = std::max(scratch_bytes, kernels.sparse_scratch_bytes(softmax, *stream.clusters, rowset.exact.rows));
      operations += double(std::max(rowset.exact.rows, 4)) * (stream.tokens + 256 * rowset.bundles) * (softmax.query_width + softmax.value_width);
    }
  }
  std::vector<Part> surveys, reads;
  for (size_t i = 0; i < split.size(); ++i)
    for (int part = -1; part < split[i].parts; ++part) {
      surveys.push_back({i, part});
      if (part >= 0) reads.push_back({i, part});
    }
  const int workers = worker_count(std::max(surveys.size(), whole.size()), operations);
  const int64_t worker_floats = whole_floats + (scratch_bytes / 64 + 1) * 16;
  const std::unique_ptr<float[]> memory(new float[workers * worker_floats + split_floats + 16]);
  float* const aligned = memory.get() + -uintptr_t(memory.get()) % 64 / sizeof(float);
  float* next = aligned + workers * worker_floats;
  for (Rowset& rowset : split) rowset.memory = next, next += rowset.floats();

  std::vector<std::atomic<int64_t>> read(streams.size());  // clusters, once for each row
  const auto scratch = [&](int worker) { return aligned + worker * worker_floats + whole_floats; };
  const auto look = [&](const Rowset& x, int part, int worker) {
    if (part < 0) kernels.attend(softmax, x.exact, scratch(worker), x.memory + x.partial_at(0));
    else kernels.survey(softmax, x.task(part), scratch(worker), x.memory, x.memory + x.headers_at(part));
  };
  const auto attend = [&](const Rowset& x, int part, int worker) {
    read[x.exact.stream - streams.data()] +=
        x.exact.rows * kernels.attend_clusters(softmax, x.task(part), scratch(worker), x.memory, x.memory + x.headers_at(0), x.parts,
                                               x.memory + x.partial_at(0), x.memory + x.partial_at(part + 1));
  };
  const auto merge = [&](const Rowset& x) { kernels.merge(softmax, x.exact, x.memory + x.partial_at(0), x.parts + 1); };

  parallel_for(whole.size(), workers, [&](int64_t index, int worker) {
    Rowset& x = whole[index];
    x.memory = aligned + worker * worker_floats;
    look(x, -1, worker), look(x, 0, worker), attend(x, 0, worker), merge(x);
  });
  std::vector<std::atomic<int>> finished(split.size());
  parallel_for(surveys.size(), workers, [&](int64_t i, int worker) { look(split[surveys[i].rowset], surveys[i].index, worker); });
  parallel_for(reads.size(), workers, [&](int64_t i, int worker) {
    const Rowset& x = split[reads[i].rowset];
    attend(x, reads[i].index, worker);
    if (++finished[reads[i].rowset] == x.parts) merge(x);
  });
  for (size_t i = 0; i < streams.size(); ++i) {
    const Clusters& clusters = *streams[i].clusters;
    *clusters.skipped = float(clusters.run.stop - double(read[i]) * kClusterTokens / (streams[i].queries * softmax.group));
  }
}

void run_clustering(const Bundle& first, int64_t count, bool latent) {
  const AttentionKernels& kernels = current_build().attention;
  const int workers = worker_count(count, 64.0 * count * kBundleTokens * first.layout->keys.width);
  const size_t bytes = kernels.bundle_scratch_bytes(*first.layout);
  const std::unique_ptr<uint8_t[]> scratch(new uint8_t[workers * bytes]);
  parallel_for(count, workers, [&](int64_t i, int worker) {
    Bundle bundle = first;
    bundle.pages += i * kBundlePages * first.layout->page_bytes, bundle.summary += i * first.summary_layout->page_bytes;
    kernels.cluster(bundle, latent, &scratch[worker * bytes]);
  });
}

// On one thread: the server's store is written while the model has all the cores.
void run_unclustering(Bundle bundle, int64_t count) {
  const size_t bytes = size_t(kBundlePages) * bundle.layout->page_bytes;
  const std::unique_ptr<uint8_t[]> scratch(new uint8_t[bytes]);
  for (int64_t i = 0; i < count; ++i, bundle.pages += bytes, bundle.summary += bundle.summary_layout->page_bytes)
    current_build().attention.uncluster(bundle, scratch.get());
}

}  // namespace kvfold
