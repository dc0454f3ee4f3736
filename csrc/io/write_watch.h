// Asks the system which open files have been written to. A file's times cannot say: a writer may
// put the mtime back, and the ctime moves with a harmless rename, link or chmod too.
#pragma once

#include <memory>
#include <mutex>
#include <set>

namespace colibri::io {

class WriteWatch : public std::enable_shared_from_this<WriteWatch> {
 public:
  WriteWatch();
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  // A key for `was_written`, or a negative number if the system will not watch the file.
  int add(int descriptor);

  bool was_written(int key);

 private:
  void take_events();

  const int queue_;
  std::mutex mutex_;  // guards all below
  std::set<int> written_;
  bool lost_events_ = false;
};

}  // namespace colibri::io
