#include "step.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace kvfold {
namespace {

constexpr int64_t kMostTokens = int64_t(1) << 32;

struct Place {
  int64_t entry, token;
};

// Where each row's tokens begin in `x`, which holds exactly those of all rows.
std::vector<Place> places(const Tokens& x, const std::vector<int64_t>& counts) {
  std::vector<Place> found;
  int64_t first = 0;
  for (const int64_t count : counts) {
    require(0 <= count && count < kMostTokens && (x.entries == 1 || count == x.tokens), "a token count is out of range");
    found.push_back(x.entries == 1 ? Place{0, first} : Place{int64_t(found.size()), 0});
    first += count;
  }
  require(x.entries == 1 ? first == x.tokens : int64_t(counts.size()) == x.entries, "a tensor does not hold the step's tokens");
  return found;
}

}  // namespace

Step::Slots::Slots(const nb::tuple& slots)
    : Pages(nb::getattr(slots[0], "pool"), slots[1], slots[5]),
      stored(Counts(slots[2])),
      start(nb::cast<int64_t>(slots[3])),
      stop(nb::cast<int64_t>(slots[4])),
      centres(Array<float, 2>::optional(slots[6])),
      scales(Array<float, 2>::optional(slots[7])) {
  require(stored.shape(0) == streams(), "an array of counts has the wrong length");
  require(!centres.is_valid() || (centres.shape(0) == streams() && centres.shape(1) == size_t(pool.layout.keys.width)),
          "centres must be [streams, key width]");
  require(!scales.is_valid() || (scales.shape(0) == streams() && scales.shape(1) == 2), "scales must be [streams, 2]");
}

Step::Step(const std::vector<int64_t>& token_counts, const nb::list& rows) : counts(token_counts), clipped(counts.size()) {
  rows_.reserve(rows.size());
  for (nb::handle given : rows) {
    const nb::tuple parts = tuple_of(given, 6);
    Row& row = rows_.emplace_back(Row{nb::cast<size_t>(parts[0]), nb::cast<std::vector<int>>(parts[1]), {}, {}, {}, {}});
    require(row.row < counts.size(), "a row is out of range");
    for (nb::handle span : nb::cast<nb::list>(parts[2])) row.spans.emplace_back(tuple_of(span, 5));
    for (nb::handle each : nb::cast<nb::list>(parts[3])) {
      const Slots& slots = row.slots.emplace_back(tuple_of(each, 8));
      require(0 <= slots.start && slots.start <= slots.stop && slots.stop <= counts[row.row], "a token count is out of range");
    }
    for (nb::handle spans : nb::cast<nb::tuple>(parts[4])) {
      std::vector<Span>& own = row.later.emplace_back();
      for (nb::handle span : nb::cast<nb::list>(spans)) own.emplace_back(tuple_of(span, 5));
    }
    require(row.later.empty() || int64_t(row.later.size()) == counts[row.row] - 1, "each later token needs its spans");
    if (!parts[5].is_none()) row.clusters.emplace(tuple_of(parts[5], 4));
  }
}

void Step::run(Call& call, int layer, const Tokens& keys, const Tokens& values, bool append, const Asking* asking) {
  require(keys.entries == values.entries && keys.heads == values.heads && keys.tokens == values.tokens,
          "keys and values differ in shape");
  const std::vector<int64_t>& asked = asking && asking->counts ? *asking->counts : counts;
  require(asked.size() == counts.size(), "an array of counts has the wrong length");
  const std::vector<Place> fresh = places(keys, counts), queries = asking ? places(asking->queries, asked) : fresh;
  if (asking) {
    const Tokens &q = asking->queries, &out = asking->output;
    call.set_heads(q, keys.heads, out.width);
    require(out.entries == q.entries && out.heads == q.heads && out.tokens == q.tokens, "the output has the wrong shape");
    require(out.first.channel_stride == (out.first.dtype == Codec::f32 ? 4 : 2) || out.width == 1 || !out.tokens,
            "the output must be contiguous");
  }
  size_t found = 0;
  for (const Row& row : rows_) {
    const size_t place = std::find(row.layers.begin(), row.layers.end(), layer) - row.layers.begin();
    if (place == row.layers.size()) continue;
    require(row.row == found++, "a layer needs each row once, in order");
    const auto [entry, first] = fresh[row.row];
    for (int64_t head = 0; head < keys.heads; ++head) {
      const size_t stream = place * keys.heads + head;
      if (asking && !row.later.empty()) {
        const auto [at, token] = queries[row.row];
        const int64_t unasked = counts[row.row] - asked[row.row];
        require(unasked >= 0, "a token count is out of range");
        for (int64_t i = unasked; i < counts[row.row]; ++i) {
          for (const Span& span : i ? row.later[i - 1] : row.spans) call.add_span(span, stream);
          if (row.clusters) call.add_clusters(*row.clusters, stream);
          call.add_fresh(keys, values, entry, head, first + i, 1);
          call.end_stream(asking->queries.at(at, head * call.group(), token + i - unasked),
                          asking->output.at(at, head * call.group(), token + i - unasked), 1, head);
        }
      } else if (asking && asked[row.row]) {
        for (const Span& span : row.spans) call.add_span(span, stream);
        if (row.clusters) call.add_clusters(*row.clusters, stream);
        call.add_fresh(keys, values, entry, head, first, counts[row.row]);
        const auto [at, token] = queries[row.row];
        call.end_stream(asking->queries.at(at, head * call.group(), token), asking->output.at(at, head * call.group(), token),
                        asked[row.row], head);
      }
      for (size_t i = 0; append && i < row.slots.size(); ++i) {
        const Slots& slots = row.slots[i];
        require(stream < slots.streams(), "a page table needs one row for each KV head");
        const int64_t stored = slots.stored(stream);
        require(slots.start - slots.stop <= stored && stored <= slots.capacity(), "a token count is out of range");
        const int64_t start = slots.start + std::max<int64_t>(-stored, 0);
        const bool is_scaled = slots.scales.is_valid();
        call.add_append(slots, stream, keys, values,
                        {entry, head, first + start, slots.stop - start, std::max<int64_t>(stored, 0),
                         {is_scaled ? slots.scales(stream, 0) : 0, is_scaled ? slots.scales(stream, 1) : 0},
                         slots.centres.is_valid() ? &slots.centres(stream, 0) : nullptr, &clipped[row.row]});
      }
    }
  }
  require(found == counts.size(), "a layer needs each row once, in order");
  call.attend();
}

}  // namespace kvfold
