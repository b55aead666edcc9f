#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <unordered_map>

#include "../runtime.h"

namespace kvfold {
namespace {

// As many rows as keep their queries and outputs in the first-level cache beside a page.
int rows_per_task(const Softmax& softmax) {
  return std::clamp(8192 / (softmax.query_width + softmax.value_width) / 16 * 16, 32, 64);
}

// Depends on the stream alone, so that results do not vary with the batch or the thread count. There are few
// sizes, so that streams with a common prefix are cut alike.
int64_t tokens_per_task(int64_t tokens) { return tokens < 3000 ? 512 : tokens < 6000 ? 1024 : tokens < 24000 ? 2048 : 4096; }

// The tasks that cover the same rows. Whichever finishes last merges them.
struct Split {
  int64_t partials;  // offset, in floats
  int count;
};

struct Planned {
  Task task;
  int split;  // -1 if the task covers its rows alone
  int part;
};

// Tasks of different streams over the same pages, which run as one so that those are read once.
struct Joint {
  std::vector<const Planned*> members;
  std::vector<const Stream*> streams;
  int rows = 0;
};

// Whether two streams have the same pages for the task's tokens.
bool share_pages(const Task& task, const Stream& other) {
  int64_t offset = 0;
  for (int i = 0; offset < task.end; ++i) {
    if (i >= other.run_count) return false;
    const Run &a = task.stream->runs[i], &b = other.runs[i];
    const int64_t begin = a.start + std::max<int64_t>(task.begin - offset, 0), end = std::min(a.stop, a.start + task.end - offset);
    offset += a.stop - a.start;
    if (a.start != b.start || (offset < task.end ? a.stop != b.stop : b.stop < end)) return false;
    if (begin >= end) continue;
    const int tokens = a.layout->page_tokens;
    if (tokens != b.layout->page_tokens || !std::equal(a.pages + begin / tokens, a.pages + (end - 1) / tokens + 1, b.pages + begin / tokens))
      return false;
    if (!a.channels != !b.channels || (a.channels && !std::equal(a.channels, a.channels + a.layout->keys.width, b.channels))) return false;
  }
  return true;
}

const uint8_t* last_page(const Task& task) {
  int64_t token = task.end - 1;
  const Run* run = task.stream->runs;
  for (; token >= run->stop - run->start; ++run) token -= run->stop - run->start;
  return run->pages[(run->start + token) / run->layout->page_tokens];
}

std::vector<Joint> join_tasks(const Softmax& softmax, const std::vector<Planned>& plan, int most_rows) {
  std::vector<Joint> joints;
  std::unordered_map<const uint8_t*, size_t> by_page;
  for (const Planned& planned : plan) {
    const Task& task = planned.task;
    const Stream& stream = *task.stream;
    size_t index = joints.size();
    if (planned.split >= 0 && !softmax.window && task.rows == stream.queries * softmax.group && task.end <= stream.tokens - stream.queries) {
      size_t& known = by_page.try_emplace(last_page(task), index).first->second;
      const Task& first = known < index ? joints[known].members[0]->task : task;
      const bool fits = known < index && joints[known].rows + task.rows <= most_rows && first.begin == task.begin && first.end == task.end;
      index = known = fits && share_pages(first, stream) ? known : index;
    }
    Joint& joint = index < joints.size() ? joints[index] : joints.emplace_back();
    joint.members.push_back(&planned), joint.streams.push_back(&stream), joint.rows += task.rows;
  }
  return joints;
}

}  // namespace

Task whole_task(const Softmax& softmax, const Stream& stream, int64_t first, int block_rows) {
  const int count = int(std::min<int64_t>(block_rows, stream.queries * softmax.group - first));
  const int64_t past = stream.tokens - stream.queries;
  const int64_t oldest = softmax.window ? past + first / softmax.group + 1 - softmax.window : 0;
  const int64_t end = past + (first + count - 1) / softmax.group + 1;
  return {&stream, first, count, std::max<int64_t>(0, oldest), std::max<int64_t>(0, end), nullptr};
}

Layout make_layout(Codec keys, int key_width, Codec values, int value_width, int page_tokens, bool has_biases, bool summarises) {
  auto is_integer = [](Codec codec) { return codec >= Codec::int8; };
  int size = 0;
  auto take = [&](bool wanted, int bytes, int step) {
    if (!wanted) return -1;
    const int start = size;
    size = (size + bytes + step - 1) / step * step;
    return start;
  };
  auto plane = [&](Codec codec, int width, int step) {
    const int padded = (width + step - 1) / step * step, bytes = padded * page_tokens * kCodecBits[int(codec)] / 8;
    return Plane{codec, width, padded, bytes, take(true, bytes, 64), -1, -1, -1};
  };
  Layout layout{};
  layout.keys = plane(keys, key_width, is_integer(keys) ? 32 / kCodecBits[int(keys)] : 1);
  layout.values = plane(values, value_width, 4);
  for (Plane* p : {&layout.keys, &layout.values}) p->scales = take(p->codec >= Codec::scaled_f16, 2 * page_tokens, 4);
  layout.keys.centre = take(is_integer(keys), 2 * key_width, 4);
  for (Plane* p : {&layout.keys, &layout.values})
    p->page_scale = take(p->codec == Codec::e4m3 || p->codec == Codec::e5m2, 4, 4);
  layout.biases = take(has_biases, 2 * page_tokens, 4);
  layout.members = take(summarises, 2 * kBundleTokens, 4);
  layout.spreads = take(summarises, 4 * page_tokens, 4);
  layout.profile = take(summarises, (key_width + value_width + 15) / 16 * 64, 4);
  layout.page_tokens = page_tokens;
  layout.page_bytes = (size + 63) / 64 * 64;
  return layout;
}

void run_appends(const std::vector<Append>& appends) {
  double operations = 0;
  for (const Append& job : appends) {
    const Plane& plane = job.is_keys ? job.layout->keys : job.layout->values;
    // Quantising one token costs as much as a full vector of them.
    operations += 32.0 * plane.width * (plane.scales < 0 ? job.count : std::max<int64_t>(job.count, 8));
  }
  const AttentionKernels& kernels = current_build().attention;
  parallel_for(appends.size(), worker_count(appends.size(), operations), [&](int64_t task, int) {
    const Append& job = appends[task];
    if (const int64_t count = kernels.append(job); count && job.clipped) __atomic_fetch_add(job.clipped, count, __ATOMIC_RELAXED);
  });
}

void run_attention(const Softmax& softmax, const std::vector<Stream>& streams) {
  const int block_rows = rows_per_task(softmax);
  const int64_t row_floats = kPartialHeader + softmax.value_width;
  std::vector<Planned> plan;
  std::vector<Split> splits;
  int64_t split_floats = 0;
  double operations = 0;
  for (const Stream& stream : streams) {
    const int64_t rows = stream.queries * softmax.group;
    // Last rows first: they see the most keys, and long tasks should start early.
    for (int64_t block = (rows + block_rows - 1) / block_rows - 1; block >= 0; --block) {
      const Task whole = whole_task(softmax, stream, block * block_rows, block_rows);
      const int64_t first = whole.first_row, begin = whole.begin, end = whole.end;
      const int count = whole.rows;
      const int64_t size = tokens_per_task(end - begin);
      const int64_t parts = rows > 2 * block_rows ? 1 : std::max<int64_t>(1, (end - begin + size / 2) / size);
      // Cuts fall on the page boundaries of the longest run, so that no page is read twice.
      int64_t phase = 0, longest = 0, offset = 0;
      for (const Run* run = stream.runs; run < stream.runs + stream.run_count; offset += run->stop - run->start, ++run)
        if (run->stop - run->start > longest) longest = run->stop - run->start, phase = (offset - run->start) & 63;
      auto cut = [&](int64_t part) {
        if (part == 0 || part == parts) return part ? end : begin;
        return ((begin + size * part - phase) & ~int64_t(63)) + phase;
      };
      for (int part = 0; part < parts; ++part)
        plan.push_back({{&stream, first, count, cut(part), cut(part + 1), nullptr}, parts > 1 ? int(splits.size()) : -1, part});
      if (parts > 1) {
        splits.push_back({split_floats, int(parts)});
        split_floats += parts * count * row_floats;
      }
      operations += double(std::max(count, 4)) * (end - begin + 64) * (softmax.query_width + softmax.value_width);
    }
  }

  const AttentionKernels& kernels = current_build().attention;
  const std::vector<Joint> joints = join_tasks(softmax, plan, block_rows);
  int most_rows = 0;
  for (const Joint& joint : joints) most_rows = std::max(most_rows, joint.rows);
  const int workers = worker_count(joints.size(), operations);
  const size_t scratch_floats = kernels.scratch_bytes(softmax, most_rows) / sizeof(float) + 1;
  const size_t worker_floats = scratch_floats + most_rows * row_floats + 32;
  const std::unique_ptr<float[]> memory(new float[workers * worker_floats + split_floats]);
  std::vector<std::atomic<int>> finished(splits.size());

  parallel_for(joints.size(), workers, [&](int64_t index, int worker) {
    const Joint& joint = joints[index];
    float *scratch = memory.get() + worker * worker_floats, *result = scratch + scratch_floats;
    Task all = joint.members[0]->task;
    all.rows = joint.rows, all.sharers = joint.streams.data();
    kernels.attend(softmax, all, scratch, result);
    for (const Planned* member : joint.members) {
      const auto& [task, split, part] = *member;
      if (split < 0) return kernels.merge(softmax, task, result, 1);
      float* partials = memory.get() + workers * worker_floats + splits[split].partials;
      std::copy_n(result, task.rows * row_floats, partials + part * task.rows * row_floats);
      result += task.rows * row_floats;
      if (++finished[split] == splits[split].count) kernels.merge(softmax, task, partials, splits[split].count);
    }
  });
}

void run_weighing(const Softmax& softmax, const std::vector<Stream>& streams, bool by_maximum) {
  constexpr int64_t kRangeTokens = 512;
  const int block_rows = rows_per_task(softmax);
  // A range of tokens meets every block of rows in order, so its sums do not depend on the threads.
  struct Range {
    size_t first_block, last_block;
    int64_t begin;
  };
  std::vector<Task> blocks;
  std::vector<Range> ranges;
  double operations = 0;
  for (const Stream& stream : streams) {
    const size_t first_block = blocks.size();
    for (int64_t row = 0; row < stream.queries * softmax.group; row += block_rows)
      blocks.push_back(whole_task(softmax, stream, row, block_rows));
    for (int64_t begin = 0; begin < stream.tokens; begin += kRangeTokens) ranges.push_back({first_block, blocks.size(), begin});
    operations += double(stream.queries) * softmax.group * stream.tokens * softmax.query_width;
  }
  if (blocks.empty()) return;

  const AttentionKernels& kernels = current_build().attention;
  const int workers = worker_count(std::max(blocks.size(), ranges.size()), operations);
  const size_t scratch_bytes = kernels.scratch_bytes(softmax, block_rows);
  const std::unique_ptr<uint8_t[]> scratch(new uint8_t[workers * scratch_bytes]);
  std::vector<float> normalisers(2 * blocks.size() * block_rows);
  parallel_for(blocks.size(), workers, [&](int64_t block, int worker) {
    kernels.normalise(softmax, blocks[block], &scratch[worker * scratch_bytes], &normalisers[2 * block * block_rows]);
  });
  parallel_for(ranges.size(), workers, [&](int64_t index, int worker) {
    const Range& range = ranges[index];
    for (size_t block = range.first_block; block < range.last_block; ++block) {
      Task task = blocks[block];
      task.begin = std::max(task.begin, range.begin);
      task.end = std::min(task.end, range.begin + kRangeTokens);
      kernels.weigh(softmax, task, &scratch[worker * scratch_bytes], &normalisers[2 * block * block_rows], by_maximum);
    }
  });
}

}  // namespace kvfold
