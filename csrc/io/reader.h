// Threads that read from disk while the caller computes.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/backend.h"
#include "io/transfer.h"

namespace colibri::io {

// Jobs start in the order submitted. A job is some transfers, known to the caller by a ticket.
class Reader {
 public:
  Reader(int threads, bool unbuffered);
  ~Reader();

  void submit(Index ticket, std::vector<Transfer> transfers);

  // The tickets of the jobs finished since the last call, waiting up to `patience` for the first.
  // Once a job has failed this throws its error, until `cancel`.
  std::vector<Index> collect(std::chrono::milliseconds patience);

  // Drops the waiting jobs, lets the running ones end, and forgets all results.
  void cancel();

  Counters counters() const;

 private:
  struct Job {
    Index ticket;
    std::vector<Transfer> transfers;
  };

  void work();
  void stop();

  const bool unbuffered_;
  std::vector<std::thread> threads_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable submitted_;
  std::condition_variable ended_;
  std::deque<Job> waiting_;
  std::vector<Index> finished_;
  std::exception_ptr failure_;
  int running_ = 0;
  bool stopping_ = false;
  Counters counters_{{"disk_bytes", 0}, {"disk_reads", 0}, {"unbuffered_reads", 0}};
};

}  // namespace colibri::io
