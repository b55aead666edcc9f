// What the kernels run on: the build for this processor, and PyTorch's threads.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "build.h"

namespace kvfold {

// The builds that this processor can run, fastest first.
std::vector<std::string> supported_builds();
void select_build(const std::string& name);
const Build& current_build();

// Finds PyTorch's thread pool in a library that is already loaded. Until then, work is serial.
bool use_torch_threads(const std::string& library);

// How many workers are worth waking for `tasks` tasks of about `operations` multiplications in all.
int worker_count(int64_t tasks, double operations);

// Calls `run(task, worker)` for each task. A worker takes consecutive tasks from a share of its own, so that its reads
// follow each other, and then from the others' shares. It must not throw.
void parallel_for(int64_t tasks, int workers, const std::function<void(int64_t, int)>& run);

// Runs `lead` on this thread while the others stand by for its loops. A loop then ends when its tasks do, and never
// waits for a thread that has lost its core to another process.
void with_team(double operations, const std::function<void()>& lead);

// The calling thread's own, aligned to 64. It is kept between calls: fresh memory would cost a decoding step more in
// page faults than its arithmetic takes.
uint8_t* thread_scratch(size_t bytes);

}  // namespace kvfold
