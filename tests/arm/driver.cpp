// Runs one build's kernels with no Python, so that an emulator can: `driver BUILD attend|delta|linear|round SIZE...`.
// With no arguments it names the build that the processor gets.
// Tensors come on standard input and results go to standard output, as raw bytes.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "attention/schedule.h"
#include "linear/schedule.h"

using namespace kvfold;

static Rows allocate(Codec dtype, int heads, int tokens, int width) {
  const int size = dtype == Codec::f32 ? 4 : 2;
  return {static_cast<uint8_t*>(calloc(heads * tokens * width, size)), dtype, tokens * width * size, width * size, size};
}

static Rows read(Codec dtype, int heads, int tokens, int width) {
  const Rows rows = allocate(dtype, heads, tokens, width);
  if (fread(rows.data, rows.head_stride, heads, stdin) != size_t(heads)) exit(2);
  return rows;
}

// Writes the pages, the output, and the attention that each token receives.
static void attend(const std::vector<int>& n) {
  const Codec dtype = Codec(n[0]);
  const int key_width = n[3], value_width = n[4], tokens = n[5], queries = n[6], group = n[7], latent = n[8];
  const Layout layout = make_layout(Codec(n[1]), key_width, Codec(n[2]), value_width, 64);
  const Softmax softmax{group, key_width + latent * value_width, value_width, bool(latent), 0.25f, float(n[9]), n[10]};
  const Rows keys = read(dtype, 1, tokens, key_width), values = read(dtype, 1, tokens, value_width);
  const Rows query = read(dtype, group, queries, softmax.query_width);

  std::vector<uint8_t*> pages((tokens + 63) / 64);
  for (uint8_t*& page : pages) page = static_cast<uint8_t*>(calloc(layout.page_bytes + kSlabSlack, 1));
  run_appends({{&layout, true, pages.data(), 0, tokens, keys, 0, nullptr, nullptr},
               {&layout, false, pages.data(), 0, tokens, values, 0, nullptr, nullptr}});
  const Run run{&layout, pages.data(), 0, tokens, nullptr};
  const Rows output = allocate(dtype, group, queries, value_width), weights = allocate(Codec::f32, 1, 1, tokens);
  run_attention(softmax, {{&run, 1, tokens, queries, query, output, nullptr}});
  run_weighing(softmax, {{&run, 1, tokens, queries, query, weights, nullptr}}, false);

  for (const uint8_t* page : pages) fwrite(page, layout.page_bytes, 1, stdout);
  fwrite(output.data, output.head_stride, group, stdout);
  fwrite(weights.data, weights.head_stride, 1, stdout);
}

// Writes the output and the final state of one head.
static void delta(const DeltaKernel& kernel, const std::vector<int>& n) {
  const int tokens = n[0], key_width = n[1], value_width = n[2], gate_width = n[3];
  auto floats = [&](int width) { return read(Codec::f32, 1, tokens, width); };
  const Rows q = floats(key_width), k = floats(key_width), v = floats(value_width), g = floats(gate_width), beta = floats(1);
  const Rows output = allocate(Codec::f32, 1, tokens, value_width), state = allocate(Codec::f32, 1, key_width, value_width);
  kernel.run({tokens, key_width, value_width, 0.25f, gate_width > 1, true},
             {q, k, v, g, beta, output, nullptr, reinterpret_cast<float*>(state.data), value_width},
             aligned_alloc(64, kernel.scratch_bytes(key_width, value_width)));
  for (const Rows& rows : {output, state}) fwrite(rows.data, rows.head_stride, 1, stdout);
}

// Writes the output, and then the last row of the weights.
static void linear(const std::vector<int>& n) {
  const Codec dtype = Codec(n[0]);
  const int rows = n[3], inputs = n[4], outputs = n[5], weight_bytes = n[6];
  const Rows x = read(dtype, 1, rows, inputs), weight = read(Codec::f16, 1, 1, weight_bytes / 2), bias = read(dtype, 1, 1, outputs);
  const Rows output = allocate(dtype, 1, rows, outputs);
  const Matrix matrix{WeightFormat(n[1]), inputs, outputs, weight.data, bias, n[2]};
  std::vector<float> last(padded(inputs));
  run_linear(matrix, x, rows, output);
  decode_row(matrix, outputs - 1, last.data());
  fwrite(output.data, output.head_stride, 1, stdout);
  fwrite(last.data(), sizeof(float), inputs, stdout);
}

// Writes one panel.
static void round_weights(const LinearKernel& kernel, const std::vector<int>& n) {
  std::vector<uint8_t> panel(n[3]);
  if (!kernel.round_panel(WeightFormat(n[0]), read(Codec::f32, 1, n[1], n[2]), n[1], n[2], panel.data())) exit(3);
  fwrite(panel.data(), 1, panel.size(), stdout);
}

int main(int count, char** arguments) {
  if (count == 1) return printf("%s", current_build().name) < 0;
  const std::string build = arguments[1], kernel = arguments[2];
  std::vector<int> sizes;
  for (int i = 3; i < count; ++i) sizes.push_back(atoi(arguments[i]));
  select_build(build);
  if (kernel == "attend") attend(sizes);
  else if (kernel == "delta") delta(current_build().delta, sizes);
  else if (kernel == "round") round_weights(current_build().linear, sizes);
  else linear(sizes);
}
