#include "runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace kvfold {

namespace portable { extern const Build build; }
namespace neon { extern const Build build; }
namespace avx2 { extern const Build build; }
namespace avx512 { extern const Build build; }

namespace {

std::vector<const Build*> runnable() {
  std::vector<const Build*> builds;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned a, b, features, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vnni"))
    builds.push_back(&avx512::build);
  if (has_avx2) builds.push_back(&avx2::build);
#elif defined(__aarch64__)
  builds.push_back(&neon::build);
#endif
  builds.push_back(&portable::build);
  return builds;
}

std::atomic<const Build*> selected{runnable().front()};

// From PyTorch's stable C interface, 2.10 and later.
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
int32_t (*torch_get_num_threads)(uint32_t*);

constexpr double kOperationsPerWorker = 1 << 17;

}  // namespace

std::vector<std::string> supported_builds() {
  std::vector<std::string> names;
  for (const Build* build : runnable()) names.emplace_back(build->name);
  return names;
}

void select_build(const std::string& name) {
  for (const Build* build : runnable())
    if (name == build->name) return selected.store(build);
  throw std::invalid_argument("this processor cannot run the build '" + name + "'");
}

const Build& current_build() { return *selected.load(); }

bool use_torch_threads(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  void* loop = handle ? dlsym(handle, "torch_parallel_for") : nullptr;
  void* count = handle ? dlsym(handle, "torch_get_num_threads") : nullptr;
  if (!loop || !count) return false;
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(loop);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(count);
  return true;
}

int worker_count(int64_t tasks, double operations) {
  uint32_t threads = 1;
  if (!torch_get_num_threads || torch_get_num_threads(&threads) != 0) return 1;
  return int(std::max(1.0, std::min({double(threads), double(tasks), operations / kOperationsPerWorker})));
}

void parallel_for(int64_t tasks, int workers, const std::function<void(int64_t, int)>& run) {
  std::atomic<int64_t> next{0};
  auto work = [&](int64_t worker) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(task, int(worker));
  };
  if (workers > 1) {
    auto enter = [](int64_t worker, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(worker); };
    torch_parallel_for(0, workers, 1, enter, &work);
  }
  work(0);  // everything if serial, or if the pool reported an error
}

uint8_t* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize((bytes + sizeof(Line) - 1) / sizeof(Line));
  return reinterpret_cast<uint8_t*>(lines.data());
}

}  // namespace kvfold
