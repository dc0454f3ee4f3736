// Persistent threads that share out a loop.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "core/numbers.h"

namespace colibri::cpu {

// Each thread starts on its own contiguous share of the tasks, which keeps its memory reads
// sequential, and then helps the others. The caller never waits for a worker that has not joined
// in, so a busy machine slows a loop down without stalling it. Idle workers spin briefly, then
// sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller is one of them
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks), and rethrows what one of them throws.
  template <typename Body>
  void for_each(Index tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, Index task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* body, Index task, int thread);

  struct alignas(128) Share {
    std::atomic<Index> next;
    Index end;
  };

  void run(Index tasks, const void* body, Invoke invoke);
  void drain(int thread);
  void work(int thread);
  bool await_loop_after(std::uint64_t finished);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Invoke invoke_ = nullptr;
  std::exception_ptr failure_;

  // Odd while a loop is open to workers; each loop has a new value.
  alignas(128) std::atomic<std::uint64_t> epoch_{0};
  alignas(128) std::atomic<int> joined_{0};
  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace colibri::cpu
