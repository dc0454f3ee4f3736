// Threads that read from disk while the caller computes.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "io/schedule.h"

namespace colibri::io {

// A job is some transfers, known to the caller by a ticket. On each drive, jobs start in the order
// submitted. The transfers of one job may run at the same time, so their targets must not overlap.
class Reader {
 public:
  // Each drive of `shards` gets `threads` readers of its own.
  Reader(int threads, bool unbuffered, const std::vector<Copies>& shards);
  ~Reader();

  // The reads of a background job start only while no other job waits.
  void submit(Index ticket, const std::vector<Transfer>& transfers, bool background);

  // Makes a background job an ordinary one, the last in line.
  void promote(Index ticket);

  // Drops a job that has not started, and returns whether it did.
  bool withdraw(Index ticket);

  // The tickets of the jobs finished since the last call, waiting up to `patience` for the first.
  // Once a job has failed this throws its error, until `cancel`.
  std::vector<Index> collect(std::chrono::milliseconds patience);

  // Drops the waiting reads, lets the running ones end, and forgets all results.
  void cancel();

  Counters counters() const;

 private:
  void work(int drive);
  void carry_out(const Read& read, int drive, Courier& courier);
  void stop();

  const bool unbuffered_;
  std::vector<std::thread> threads_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable schedule_changed_;
  std::condition_variable ended_;
  Schedule schedule_;
  std::vector<Index> finished_;
  std::exception_ptr failure_;
  Index unbuffered_reads_ = 0;
  bool stopping_ = false;
};

}  // namespace colibri::io
