#include "io/reader.h"

#include <system_error>
#include <utility>

#include "core/errors.h"

namespace colibri::io {

Reader::Reader(int threads, bool unbuffered) : unbuffered_(unbuffered) {
  require(threads > 0, "reader", "at least one thread, got ", threads);
  try {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back(&Reader::work, this);
    }
  } catch (const std::system_error& error) {
    stop();
    throw ComputeError(concat("could not start ", threads, " reader threads: ", error.what()));
  }
}

Reader::~Reader() {
  stop();
}

void Reader::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  submitted_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void Reader::submit(Index ticket, std::vector<Transfer> transfers) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back({ticket, std::move(transfers)});
  }
  submitted_.notify_one();
}

std::vector<Index> Reader::collect(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, patience, [&] { return !finished_.empty() || failure_; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return std::exchange(finished_, {});
}

void Reader::cancel() {
  std::unique_lock lock(mutex_);
  waiting_.clear();
  ended_.wait(lock, [&] { return running_ == 0; });
  finished_.clear();
  failure_ = nullptr;
}

Counters Reader::counters() const {
  const std::lock_guard lock(mutex_);
  return counters_;
}

void Reader::work() {
  Courier courier;
  std::unique_lock lock(mutex_);
  while (true) {
    submitted_.wait(lock, [&] { return !waiting_.empty() || stopping_; });
    if (stopping_) {
      return;
    }
    const Job job = std::move(waiting_.front());
    waiting_.pop_front();
    ++running_;
    try {
      for (const Transfer& transfer : job.transfers) {
        lock.unlock();
        const bool was_unbuffered = courier.deliver(transfer, unbuffered_);
        lock.lock();
        counters_["disk_bytes"] += transfer.size;
        counters_["disk_reads"] += 1;
        counters_["unbuffered_reads"] += was_unbuffered ? 1 : 0;
      }
      finished_.push_back(job.ticket);
    } catch (...) {
      if (!lock.owns_lock()) {
        lock.lock();
      }
      failure_ = failure_ ? failure_ : std::current_exception();
    }
    --running_;
    ended_.notify_all();
  }
}

}  // namespace colibri::io
