// Binds a program, joins neighbouring operations, and runs them.
#include "program.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

namespace kvfold::program {
namespace {

constexpr size_t kMostSpareBytes = size_t(96) << 20;
constexpr auto kLongestRun = std::chrono::milliseconds(100);

// The end of a layer. It does nothing but let Python look.
struct Mark : StepOperation {
  void run(Run&) const override {}
};

// Drops the tokens whose results nobody wants, once they have been cached.
struct Narrow : StepOperation {
  std::vector<View> values;
  explicit Narrow(Fields& fields) {
    for (nb::handle value : fields.get<nb::tuple>("values")) values.push_back(fields.view(value));
  }
  void run(Run& run) const override {
    if (run.kept.empty() || run.is_narrowed) return;
    run.rows = run.kept_tokens.size(), run.is_narrowed = true;
    for (const View& x : values)
      for (int64_t row = 0; row < run.rows; ++row) memmove(run.all.at(x, row), run.all.at(x, run.kept_tokens[row]), 4 * size_t(x.width));
  }
};

}  // namespace

// Consecutive token operations and products, which take the tokens through a tile at a time.
class Program::Tiled : public StepOperation {
 public:
  void add(std::unique_ptr<TokenOperation> operation) {
    if (stages_.empty() || !stages_.back().groups.empty()) stages_.emplace_back();
    stages_.back().operations.push_back(std::move(operation));
  }

  void add(const View& x, const Matrix& matrix, const View& to) {
    require(x.width == matrix.inputs && to.width == matrix.outputs, "a product's widths disagree");
    if (stages_.empty() || !(stages_.back().groups.empty() || stages_.back().x == x)) stages_.emplace_back();
    Stage& stage = stages_.back();
    const auto fits = [&](const Group& group) { return group.size() < kMostInGroup && shares_input(*group[0].matrix, matrix); };
    const auto group = std::find_if(stage.groups.begin(), stage.groups.end(), fits);
    (group == stage.groups.end() ? stage.groups.emplace_back() : *group).push_back({&matrix, to});
    stage.x = x, stage.outputs += matrix.outputs;
    widest_ = std::max(widest_, stage.outputs), weights_ += double(matrix.inputs) * matrix.outputs;
  }

  void use(const Program& program, const std::vector<int>& buffers) {
    for (const int buffer : buffers) {
      if (std::count(used_.begin(), used_.end(), buffer)) continue;
      used_.push_back(buffer), widest_ = std::max<int64_t>(widest_, program.buffers[buffer].width);
      if (program.buffers[buffer].is_local) local_floats_ += program.buffers[buffer].stride();
    }
  }

  void run(Run& run) const override {
    if (!run.rows) return;
    size_t prepared = 0;
    for (const Stage& stage : stages_) {
      for (const auto& operation : stage.operations) operation->check(run);
      size_t bytes = 0;
      for (const Group& group : stage.groups) bytes += whole_lines(prepared_bytes(run.build, *group[0].matrix));
      prepared = std::max(prepared, bytes);
    }
    // Where rows are narrow, passing them between cores costs more than it does for each to read all the weights.
    const int64_t rows = run.rows, workers = worker_count(rows, 4.0 * rows * (weights_ + widest_));
    const int apart = widest_ <= kNarrowOutputs && rows >= workers * kFewestRowsAlone ? workers : 1;
    const int64_t most = apart > 1 ? apart * kMostRowsAlone : kRowsAtOnce, tiles = (rows + most - 1) / most * apart;
    const int64_t size = std::min(((rows + tiles - 1) / tiles + 7) / 8 * 8, rows);
    const size_t share = size * (4 * local_floats_ + prepared);
    uint8_t* const memory = run.scratch(apart * share);
    parallel_for((rows + size - 1) / size, apart, [&](int64_t index, int worker) {
      Tile tile;
      tile.first = index * size;
      float* next = reinterpret_cast<float*>(memory + worker * share);
      for (const int number : used_) {
        const Buffer& buffer = run.program.buffers[number];
        tile.buffers[number] = buffer.is_local ? next : run.all.buffers[number] + tile.first * buffer.stride();
        if (buffer.is_local) next += size * buffer.stride();
      }
      for (const Stage& stage : stages_)
        run_stage(run, stage, tile, int(std::min(size, rows - tile.first)), reinterpret_cast<uint8_t*>(next), apart > 1);
    });
  }

 private:
  static constexpr int kNarrowOutputs = 8192, kFewestRowsAlone = 48, kMostRowsAlone = 128;
  static constexpr size_t kMostInGroup = 8;
  struct Product {
    const Matrix* matrix;
    View to;
  };
  using Group = std::vector<Product>;  // that take their input in one form
  // Token operations, and then products of one input.
  struct Stage {
    std::vector<std::unique_ptr<TokenOperation>> operations;
    View x;
    std::vector<Group> groups;
    int64_t outputs = 0;
  };

  void run_stage(const Run& run, const Stage& stage, const Tile& tile, int count, uint8_t* memory, bool is_alone) const {
    const auto each_group = [&](auto&& visit) {
      uint8_t* prepared = memory;
      for (const Group& group : stage.groups) {
        const size_t bytes = prepared_bytes(run.build, *group[0].matrix);
        visit(group, prepared, bytes);
        prepared += count * whole_lines(bytes);
      }
    };
    parallel_for(count, is_alone ? 1 : worker_count(count, 8.0 * count * widest_), [&](int64_t row, int) {
      for (const auto& operation : stage.operations) operation->run(run, tile, row);
      each_group([&](const Group& group, uint8_t* prepared, size_t bytes) {
        prepare_row(run.build, *group[0].matrix, tile.at(stage.x, row), prepared + row * bytes);
      });
    });
    each_group([&](const Group& group, uint8_t* prepared, size_t) {
      Multiplication products[kMostInGroup];
      for (size_t i = 0; i < group.size(); ++i) products[i] = {group[i].matrix, tile.rows(group[i].to)};
      multiply(run.build, products, group.size(), prepared, count, is_alone);
    });
  }

  std::vector<Stage> stages_;
  std::vector<int> used_;
  int64_t widest_ = 0, local_floats_ = 0;
  double weights_ = 0;
};

Program::Program(const nb::tuple& operations, const std::vector<int>& homes, const std::vector<std::pair<int, bool>>& given, int dtype)
    : homes_(homes), dtype_(Codec(dtype)) {
  require(0 <= dtype && dtype <= int(Codec::f16) && given.size() <= kMaxBuffers, "a program's dtype or buffers are out of range");
  for (const auto& [width, is_local] : given) {
    require(0 < width && width <= 1 << 24, "a buffer's width is out of range");
    buffers.push_back({width, is_local});
  }
  Tiled* open = nullptr;
  for (size_t index = 0; index < operations.size(); ++index) {
    const nb::object given = operations[index];
    const std::string kind = nb::str(given.type().attr("__name__")).c_str();
    Fields fields(*this, given);
    if (auto operation = token_operation(kind, fields); operation || kind == "Product") {
      if (!open) parts_.push_back({index, std::make_unique<Tiled>()}), open = static_cast<Tiled*>(parts_.back().operation.get());
      if (operation) open->add(std::move(operation));
      else open->add(fields.view("x"), fields.matrix(fields["matrix"]), fields.view("to"));
      open->use(*this, fields.buffers);
      continue;
    }
    std::unique_ptr<StepOperation> operation = mixing_operation(kind, fields);
    if (!operation) operation = experts_operation(kind, fields);
    if (kind == "Narrow") operation = std::make_unique<Narrow>(fields);
    if (kind == "Mark") operation = std::make_unique<Mark>();
    require(operation || kind == "Call", "an operation is unknown");
    for (const int buffer : fields.buffers) require(!buffers[buffer].is_local, "a step's operation cannot use a local buffer");
    parts_.push_back({index, std::move(operation)}), open = nullptr;
  }
  parts_.push_back({operations.size(), nullptr});
}

size_t Program::advance(Run& run, size_t start, size_t stop) const {
  auto part = std::find_if(parts_.begin(), parts_.end(), [&](const Part& each) { return each.start == start; });
  require(part != parts_.end() && stop <= parts_.back().start, "a program cannot start or stop there");
  const auto deadline = std::chrono::steady_clock::now() + kLongestRun;
  with_team(4.0 * run.tokens * weight_count_ + (run.step ? 1e6 : 0), [&] {
    while (part->start < stop) {
      require(bool(part->operation), "only Python can call a module");
      (part++)->operation->run(run);
      if (std::chrono::steady_clock::now() > deadline) break;
    }
  });
  return part->start;
}

View Program::view(nb::handle value) const {
  const nb::tuple parts = tuple_of(value, 3);
  const size_t number = nb::cast<size_t>(parts[0]);
  const int offset = nb::cast<int>(parts[1]), width = nb::cast<int>(parts[2]);
  require(number < homes_.size() && size_t(homes_[number]) < buffers.size(), "a value has no buffer");
  const Buffer& buffer = buffers[homes_[number]];
  require(0 <= offset && 0 < width && offset <= buffer.width - width, "a value lies outside its buffer");
  return {homes_[number], offset, width, buffer.stride()};
}

int Fields::size(const char* name, int least, int most) const {
  const int value = get<int>(name);
  require(least <= value && value <= most, "a number of an operation is out of range");
  return value;
}

Gating Fields::gating() const {
  const nb::object given = (*this)["gating"];
  const Fields parts(program_, given);
  return {parts.choice<Activation>("activation"), parts.get<float>("alpha"), parts.get<float>("limit")};
}

View Fields::view(nb::handle value) {
  const View found = program_.view(value);
  buffers.push_back(found.buffer);
  return found;
}

Rows Fields::tensor(const char* name, int64_t count, int64_t width) {
  const Operand& found = program_.tensors_.emplace_back(nb::cast<Operand>((*this)[name], false));
  require(int64_t(found.size()) == count, "a weight has the wrong size");
  program_.weight_count_ += count;
  return rows_of(found, width ? width : count);
}

const Matrix& Fields::matrix(nb::handle matrix) {
  const Matrix& found = program_.weights_.emplace_back(matrix).matrix;
  program_.weight_count_ += double(found.inputs) * found.outputs;
  return found;
}

Codec Fields::dtype() const { return program_.dtype_; }

void prepare_row(const Build& build, const Matrix& matrix, const float* x, uint8_t* prepared) {
  if (matrix.inputs % kBlock == 0) return build.linear.prepare(matrix.format, matrix.inputs, x, prepared);
  thread_local std::vector<float> row;
  row.assign(x, x + matrix.inputs), row.resize(padded(matrix.inputs));
  build.linear.prepare(matrix.format, matrix.inputs, row.data(), prepared);
}

// A run takes the memory for itself, because a module that it calls may start another.
Arena::Arena(int kind) : kind_(kind), memory_(std::exchange(spare(kind), {})) {}

Arena::~Arena() {
  if (memory_.bytes <= kMostSpareBytes) spare(kind_) = std::move(memory_);
}

Arena::Memory& Arena::spare(int kind) {
  thread_local Memory memories[2];
  return memories[kind];
}

uint8_t* Arena::reserve(size_t bytes) {
  if (bytes >= memory_.bytes) {
    memory_ = {};
    memory_ = {std::unique_ptr<Line[]>(new Line[bytes / sizeof(Line) + 1]), bytes + 1};
  }
  return memory_.lines[0].bytes;
}

}  // namespace kvfold::program
