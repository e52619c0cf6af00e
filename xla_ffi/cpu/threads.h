// Parallel loops on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxsparse::cpu {

class Threads {
 public:
  using Job = std::function<void()>;
  using Schedule = void (*)(void* pool, Job job);

  Threads(int64_t pool_size, Schedule schedule, void* pool);

  // Makes every later loop use `count` threads, or the pool's size if it is zero.
  static void Override(int count);

  // How many threads share a loop of `tasks`.
  int Workers(int64_t tasks) const;

  // Calls `body(task, worker)` for each task, starting them in order. No two calls in progress have
  // the same `worker`, which is below Workers(tasks). `body` must not throw.
  template <class Body>
  void For(int64_t tasks, const Body& body) const {
    Spread(tasks, &body, [](const void* erased, int64_t task, int worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    });
  }

  // Calls `body(begin, end)` on consecutive ranges of `step` that cover [0, size).
  template <class Body>
  void ForRanges(int64_t size, int64_t step, const Body& body) const {
    For((size + step - 1) / step, [&](int64_t task, int) {
      const int64_t begin = task * step;
      body(begin, size - begin < step ? size : begin + step);
    });
  }

 private:
  using Thunk = void (*)(const void* body, int64_t task, int worker);
  void Spread(int64_t tasks, const void* body, Thunk thunk) const;

  int count_;
  Schedule schedule_;
  void* pool_;
};

}  // namespace jaxsparse::cpu
