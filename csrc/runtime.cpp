#include "runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kvfold {

namespace portable { extern const Build build; extern const LinearKernel linear_kernel; }
namespace neon { extern const Build build; extern const LinearKernel linear_kernel; }
namespace neon_dotprod { extern const LinearKernel linear_kernel; }
namespace neon_i8mm { extern const LinearKernel linear_kernel; }
namespace avx2 { extern const Build build; extern const LinearKernel linear_kernel; }
namespace avx512 { extern const Build build; extern const LinearKernel linear_kernel; }

namespace {

#if defined(__aarch64__) && defined(__APPLE__)
bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__aarch64__)
// HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name.
bool has_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

std::vector<Build> find_runnable() {
  std::vector<Build> builds;
  const auto add = [&](const Build& base, const LinearKernel& linear, const char* name = nullptr) {
    Build& build = builds.emplace_back(base);
    build.linear = linear, build.name = name ? name : base.name;
  };
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned a, b, features, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vnni"))
    add(avx512::build, avx512::linear_kernel);
  if (has_avx2) add(avx2::build, avx2::linear_kernel);
#elif defined(__aarch64__)
  if (has_dotprod() && has_i8mm()) add(neon::build, neon_i8mm::linear_kernel, "neon_i8mm");
  if (has_dotprod()) add(neon::build, neon_dotprod::linear_kernel, "neon_dotprod");
  add(neon::build, neon::linear_kernel);
#endif
  add(portable::build, portable::linear_kernel);
  return builds;
}

const std::vector<Build> runnable = find_runnable();
std::atomic<const Build*> selected{&runnable.front()};

// From PyTorch's stable C interface, 2.10 and later.
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
int32_t (*torch_get_num_threads)(uint32_t*);

constexpr double kOperationsPerWorker = 1 << 17, kOperationsInTeam = 1 << 15;
constexpr int kMostWorkers = 1024;

// Spins briefly, and then lets another thread have the core.
class Waiter {
 public:
  void wait() {
    if (++rounds_ > 512) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  void reset() { rounds_ = 0; }
  bool is_tired() const { return rounds_ > 4096; }

 private:
  int64_t rounds_ = 0;
};

struct Team {
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // the next task, and the end in the upper half
  };
  const int size;
  std::vector<Share> shares;
  const std::function<void(int64_t, int)>* run = nullptr;
  alignas(64) std::atomic<int64_t> done{0};

  explicit Team(int workers) : size(workers), shares(workers) {}

  void post(int64_t tasks, const std::function<void(int64_t, int)>& task) {
    run = &task;
    done.store(0, std::memory_order_relaxed);
    for (int worker = size - 1; worker >= 0; --worker)
      shares[worker].range.store(tasks * (worker + 1) / size << 32 | tasks * worker / size, std::memory_order_release);
  }

  // Whether there was anything to do. A loop is read only after one of its tasks is taken, and so while it lasts.
  bool work(int worker) {
    int64_t count = 0;
    for (int i = 0; i < size; ++i) {
      std::atomic<uint64_t>& share = shares[(worker + i) % size].range;
      for (uint64_t range = share.load(std::memory_order_relaxed); uint32_t(range) < range >> 32;) {
        // Another's tasks are taken from the end, which it has not begun to fetch.
        const uint64_t begin = uint32_t(range), end = range >> 32, taken = i ? std::min<uint64_t>((end - begin + 2) / 3, 4) : 1;
        const uint64_t rest = i ? range - (taken << 32) : range + 1, first = i ? end - taken : begin;
        if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
        for (uint64_t task = first; task < first + taken; ++task) (*run)(task, worker);
        count += taken, range = rest;
      }
    }
    if (count) done.fetch_add(count, std::memory_order_release);
    return count;
  }
};

thread_local Team* leading = nullptr;

template <class Body> void on_threads(int count, Body body) {
  auto enter = [](int64_t worker, int64_t, void* context) { (*static_cast<Body*>(context))(int(worker)); };
  torch_parallel_for(0, count, 1, enter, &body);
}

}  // namespace

std::vector<std::string> supported_builds() {
  std::vector<std::string> names;
  for (const Build& build : runnable) names.emplace_back(build.name);
  return names;
}

void select_build(const std::string& name) {
  for (const Build& build : runnable)
    if (name == build.name) return selected.store(&build);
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
  if (leading) return tasks > 1 && operations >= kOperationsInTeam ? leading->size : 1;
  uint32_t threads = 1;
  if (!torch_get_num_threads || torch_get_num_threads(&threads) != 0) return 1;
  return int(std::max(1.0, std::min({double(threads), double(tasks), operations / kOperationsPerWorker})));
}

void parallel_for(int64_t tasks, int workers, const std::function<void(int64_t, int)>& run) {
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
  } else if (leading) {
    leading->post(tasks, run);
    leading->work(0);
    for (Waiter waiter; leading->done.load(std::memory_order_acquire) < tasks;) waiter.wait();
  } else {
    Team team(workers);
    team.post(tasks, run);
    on_threads(workers, [&](int worker) { team.work(worker); });
    team.work(0);  // if the pool reported an error
  }
}

void with_team(double operations, const std::function<void()>& lead) {
  const int size = leading ? 1 : worker_count(kMostWorkers, operations);
  if (size == 1) return lead();
  Team team(size);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> next_worker{1};
  std::atomic<bool> is_over{false}, has_begun{false};
  std::exception_ptr failure;
  on_threads(size, [&](int) {
    if (std::this_thread::get_id() != caller) {
      const int worker = next_worker++;
      // A pool that does not count the caller among its threads gets no team.
      for (Waiter waiter; worker < size && !is_over.load(std::memory_order_acquire) && (has_begun || !waiter.is_tired());)
        team.work(worker) ? waiter.reset() : waiter.wait();
    } else if (!has_begun.exchange(true)) {
      leading = &team;
      try {
        lead();
      } catch (...) {
        failure = std::current_exception();
      }
      leading = nullptr;
      is_over.store(true, std::memory_order_release);
    }
  });
  if (failure) std::rethrow_exception(failure);
  if (!has_begun) lead();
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
