// A program, as `kvfold.backends.operations` describes it, and one run of it. Each operation checks its shapes when it
// is made, so the kernels can trust them. It holds the model's own tensors, and copies none.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "../attention/step.h"
#include "../linear/schedule.h"
#include "../linear/weights.h"

namespace kvfold::program {

using Result = nb::ndarray<nb::c_contig, nb::device::cpu>;

constexpr int kMaxBuffers = 256;

// Float32 activations, with a row for each token. A local buffer holds only a tile of them, and so stays in the cache.
struct Buffer {
  int width;
  bool is_local;
  int64_t stride() const { return (width + 15) / 16 * 16 + 16; }
};

// Some channels of a buffer. A width of 0 is no value.
struct View {
  int buffer = 0, offset = 0, width = 0;
  int64_t stride = 0;
  bool operator==(const View& other) const { return buffer == other.buffer && offset == other.offset && width == other.width; }
};

// The rows from `first` of every buffer.
struct Tile {
  int64_t first;
  float* buffers[kMaxBuffers];
  float* at(const View& view, int64_t row) const { return view.width ? buffers[view.buffer] + row * view.stride + view.offset : nullptr; }
  Rows rows(const View& view, int64_t row = 0, int64_t head_width = 0) const { return float_rows(at(view, row), view.stride, head_width); }
  static Rows float_rows(float* x, int64_t stride, int64_t head_width = 0) {
    return {reinterpret_cast<uint8_t*>(x), Codec::f32, 4 * head_width, 4 * stride, 4};
  }
};

// Memory that a thread keeps from one run to the next, because page faults would cost a step more than its arithmetic.
class Arena {
 public:
  explicit Arena(int kind);
  ~Arena();
  uint8_t* reserve(size_t bytes);  // aligned to 64; what it held may be lost

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  struct Memory {
    std::unique_ptr<Line[]> lines;
    size_t bytes = 0;
  };
  static Memory& spare(int kind);
  const int kind_;
  Memory memory_;
};

class Program;

// One step through a program.
struct Run {
  // Token t turns by row `t % count`.
  struct Table {
    Operand cos, sin;
    Rows cosines, sines;
    int64_t count;
    int width;
  };
  // Some tokens of one sequence, and the recurrent states before and after them: which of `states`, and the row there.
  struct Stretch {
    int64_t first, count, source, source_row, target, target_row;
  };

  Run(const Program& program, nb::handle inputs);
  uint8_t* scratch(size_t bytes) { return scratch_.reserve(bytes); }
  int64_t token_of(int64_t row) const { return is_narrowed ? kept_tokens[row] : row; }

  const Program& program;
  const Build& build = current_build();
  const int64_t tokens;
  int64_t rows;  // the tokens that are still wanted
  Tile all;      // of the buffers that are not local
  nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu> ids;
  std::vector<Table> tables;
  Step* step = nullptr;
  std::unordered_map<int, Array<float, 2>> key_gains;  // by layer
  std::vector<std::vector<Result>> states;             // a convolution's inputs and a matrix for each recurrent layer
  std::vector<std::vector<Stretch>> stretches;         // of each sequence, in order
  std::vector<int64_t> kept, kept_tokens;              // how many of each sequence's last tokens are wanted, and which
  bool is_narrowed = false;
  Result output;

 private:
  nb::object inputs_;
  Arena activations_{0}, scratch_{1};
};

// Needs no other token, so it runs on a tile of them with its neighbours.
struct TokenOperation {
  virtual ~TokenOperation() = default;
  virtual void check(const Run&) const {}  // `run` must not throw
  virtual void run(const Run&, const Tile&, int64_t row) const = 0;
};

// Takes all of a step's tokens at once.
struct StepOperation {
  virtual ~StepOperation() = default;
  virtual void run(Run&) const = 0;
};

// An operation as Python gives it.
class Fields {
 public:
  Fields(Program& program, nb::handle operation) : program_(program), operation_(operation) {}
  nb::object operator[](const char* name) const { return operation_.attr(name); }
  template <class T> T get(const char* name) const { return nb::cast<T>((*this)[name]); }
  int size(const char* name, int least = 1, int most = kMaxLinearInputs) const;
  template <class T> T choice(const char* name) const { return T(size(name, 0, int(T::count) - 1)); }
  Gating gating() const;

  View view(nb::handle value);
  View view(const char* name) { return view((*this)[name]); }
  View optional_view(const char* name) { return (*this)[name].is_none() ? View{} : view(name); }
  // Of `count` elements, in rows of `width`. An optional one that is missing has null data.
  Rows tensor(const char* name, int64_t count, int64_t width = 0);
  Rows optional_tensor(const char* name, int64_t count) { return (*this)[name].is_none() ? Rows{} : tensor(name, count); }
  const Matrix& matrix(nb::handle matrix);
  Codec dtype() const;

  std::vector<int> buffers;  // that were asked for

 private:
  Program& program_;
  nb::handle operation_;
};

// These give null for another kind.
std::unique_ptr<TokenOperation> token_operation(std::string_view kind, Fields& fields);
std::unique_ptr<StepOperation> mixing_operation(std::string_view kind, Fields& fields);
std::unique_ptr<StepOperation> experts_operation(std::string_view kind, Fields& fields);

class Program {
 public:
  // `homes` has the buffer of each value.
  Program(const nb::tuple& operations, const std::vector<int>& homes, const std::vector<std::pair<int, bool>>& buffers, int dtype);
  Program(const Program&) = delete;

  // Runs the operations from `start` towards `stop`, and returns how far it came: a long run lets Python see signals.
  size_t advance(Run& run, size_t start, size_t stop) const;
  View view(nb::handle value) const;

  std::vector<Buffer> buffers;

 private:
  friend class Fields;
  class Tiled;
  struct Part {
    size_t start;
    std::unique_ptr<StepOperation> operation;  // null for one that only Python runs
  };

  std::vector<int> homes_;
  Codec dtype_;
  std::vector<Part> parts_;
  std::deque<Weights> weights_;
  std::deque<Operand> tensors_;
  double weight_count_ = 0;
};

// A row of input as the matrix wants it.
void prepare_row(const Build& build, const Matrix& matrix, const float* x, uint8_t* prepared);
inline size_t prepared_bytes(const Build& build, const Matrix& matrix) { return build.linear.row_bytes(matrix.format, matrix.inputs); }
constexpr size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace kvfold::program
