#include "cpu/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "core/errors.h"
#include "cpu/float_mode.h"

namespace colibri::cpu {
namespace {

// Longer than Python takes between two tokens, shorter than a read from disk.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kSpinsPerCheck = 256;

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::work, this, thread);
    }
  } catch (const std::system_error& error) {
    stop();
    throw ComputeError(concat("could not start ", threads, " threads: ", error.what()));
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadPool::run(Index tasks, const void* body, Invoke invoke) {
  if (tasks <= 1 || workers_.empty()) {
    for (Index task = 0; task < tasks; ++task) {
      invoke(body, task, 0);
    }
    return;
  }
  body_ = body;
  invoke_ = invoke;
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(tasks * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = tasks * (thread + 1) / size();
  }
  ++epoch_;
  if (sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  ++epoch_;
  for (int spins = 1; joined_ > 0; ++spins) {
    spin_pause();
    if (spins % kSpinsPerCheck == 0) {
      std::this_thread::yield();
    }
  }
  if (failure_) {
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::drain(int thread) {
  try {
    for (int step = 0; step < size(); ++step) {
      Share& share = shares_[(thread + step) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const Index task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) {
          invoke_(body_, task, thread);
        }
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

void ThreadPool::work(int thread) {
  const FlushDenormals flush;
  std::uint64_t finished = 0;
  while (await_loop_after(finished)) {
    // Join first and look again after: either the caller waits for us, or we see the loop closed.
    ++joined_;
    finished = epoch_;
    if (finished % 2 == 1) {
      drain(thread);
    }
    --joined_;
  }
}

// False when the pool is stopping.
bool ThreadPool::await_loop_after(std::uint64_t finished) {
  const auto ready = [&] {
    const std::uint64_t epoch = epoch_;
    return (epoch % 2 == 1 && epoch != finished) || stopping_;
  };
  auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; !ready(); ++spins) {
    spin_pause();
    if (spins % kSpinsPerCheck == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      // Any new loop ends the sleep, even one that is over by now: more are likely to follow.
      const std::uint64_t last = epoch_;
      wake_.wait(lock, [&] { return epoch_ != last || ready(); });
      --sleeping_;
      deadline = std::chrono::steady_clock::now() + kSpinTime;
    }
  }
  return !stopping_;
}

}  // namespace colibri::cpu
