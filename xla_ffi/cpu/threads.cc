#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxsparse::cpu {
namespace {

// Waking from sleep costs about this much, so shorter waits stay awake.
constexpr std::chrono::microseconds kSpin{200};

std::atomic<int> override_count{0};

// Outlives its loop, for pool threads that start after the last task was claimed.
struct Progress {
  std::atomic<int64_t> claimed{0}, finished{0};
  std::fenv_t float_mode;
  std::mutex mutex;
  std::condition_variable all_finished;
};

}  // namespace

Threads::Threads(int64_t pool_size, Schedule schedule, void* pool)
    : count_(override_count), schedule_(schedule), pool_(pool) {
  if (count_ <= 0) count_ = static_cast<int>(std::max<int64_t>(pool_size, 1));
}

void Threads::Override(int count) { override_count = count; }

int Threads::Workers(int64_t tasks) const {
  return static_cast<int>(std::clamp<int64_t>(tasks, 1, count_));
}

// The caller claims tasks beside the pool, and waits only for tasks that are running. Waiting for
// the pool itself would deadlock when every one of its threads is a caller, as under shard_map.
void Threads::Spread(int64_t tasks, const void* body, Thunk thunk) const {
  const int workers = Workers(tasks);
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) thunk(body, task, 0);
    return;
  }
  const auto progress = std::make_shared<Progress>();
  std::fegetenv(&progress->float_mode);
  const auto work = [=](int worker) {
    for (int64_t task; (task = progress->claimed++) < tasks;) {
      thunk(body, task, worker);
      if (++progress->finished == tasks) {
        const std::lock_guard lock(progress->mutex);
        progress->all_finished.notify_one();
      }
    }
  };
  for (int worker = 1; worker < workers; ++worker) {
    try {
      schedule_(pool_, [=] {
        // Whether denormals flush must not depend on which thread takes a task.
        std::fenv_t own;
        std::fegetenv(&own);
        std::fesetenv(&progress->float_mode);
        work(worker);
        std::fesetenv(&own);
      });
    } catch (const std::bad_alloc&) {
      break;  // unwinding would free what the queued jobs use, and the caller can do the rest
    }
  }
  work(0);

  const auto done = [&] { return progress->finished == tasks; };
  const auto until = std::chrono::steady_clock::now() + kSpin;
  while (!done() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
  if (done()) return;
  std::unique_lock lock(progress->mutex);
  progress->all_finished.wait(lock, done);
}

}  // namespace jaxsparse::cpu
