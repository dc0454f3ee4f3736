#include "io/reader.h"

#include <limits>
#include <system_error>
#include <utility>

#include "core/errors.h"
#include "io/file.h"

namespace colibri::io {
namespace {

// Reads that run together share the drive and end together. So small ones may use all threads,
// but large ones go two at a time, and the first of them can be computed with early.
constexpr Index kDepthPerThread = 4 << 20;

Index depth(int threads, bool unbuffered) {
  // Buffered reads are mostly copies from the page cache, which gain from every thread.
  return unbuffered ? threads * kDepthPerThread : std::numeric_limits<Index>::max();
}

}  // namespace

Reader::Reader(int threads, bool unbuffered, const std::vector<Copies>& shards)
    : unbuffered_(unbuffered), schedule_(shards, depth(threads, unbuffered)) {
  require(threads > 0, "reader", "at least one thread, got ", threads);
  try {
    for (int drive = 0; drive < schedule_.drive_count(); ++drive) {
      for (int i = 0; i < threads; ++i) {
        threads_.emplace_back(&Reader::work, this, drive);
      }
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
  schedule_changed_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void Reader::submit(Index ticket, const std::vector<Transfer>& transfers, bool background) {
  {
    const std::lock_guard lock(mutex_);
    if (transfers.empty()) {
      finished_.push_back(ticket);
    }
    schedule_.add(ticket, transfers, background);
  }
  schedule_changed_.notify_all();
}

void Reader::promote(Index ticket) {
  const std::lock_guard lock(mutex_);
  schedule_.promote(ticket);
  schedule_changed_.notify_all();
}

bool Reader::withdraw(Index ticket) {
  const std::lock_guard lock(mutex_);
  schedule_changed_.notify_all();
  return schedule_.withdraw(ticket);
}

std::vector<Index> Reader::collect(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (patience.count() > 0) {
    ended_.wait_for(lock, patience, [&] { return !finished_.empty() || failure_; });
  }
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return std::exchange(finished_, {});
}

void Reader::cancel() {
  std::unique_lock lock(mutex_);
  schedule_.drop_waiting();
  while (!schedule_.idle()) {
    ended_.wait(lock);
    schedule_.drop_waiting();  // a read that failed may have been queued again
  }
  finished_.clear();
  failure_ = nullptr;
}

Counters Reader::counters() const {
  const std::lock_guard lock(mutex_);
  Counters counters = schedule_.counters();
  counters["unbuffered_reads"] = unbuffered_reads_;
  return counters;
}

void Reader::work(int drive) {
  Courier courier;
  while (true) {
    std::unique_lock lock(mutex_);
    std::optional<Read> read;
    while (!stopping_ && !(read = schedule_.take(drive))) {
      schedule_changed_.wait(lock);
    }
    if (!read) {
      return;
    }
    lock.unlock();
    schedule_changed_.notify_all();  // another drive may now be the better one for what is left
    carry_out(*read, drive, courier);
    ended_.notify_all();
    schedule_changed_.notify_all();
  }
}

void Reader::carry_out(const Read& read, int drive, Courier& courier) {
  try {
    const bool was_unbuffered = courier.deliver(read.transfer, unbuffered_);
    const std::lock_guard lock(mutex_);
    unbuffered_reads_ += was_unbuffered ? 1 : 0;
    if (schedule_.finish(read, drive)) {
      finished_.push_back(read.job->ticket);
    }
  } catch (const FileError&) {
    const std::lock_guard lock(mutex_);
    schedule_.fail(read, drive);
    if (!schedule_.retry_elsewhere(read, drive) && !failure_) {
      failure_ = std::current_exception();
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    schedule_.fail(read, drive);
    failure_ = failure_ ? failure_ : std::current_exception();
  }
}

}  // namespace colibri::io
