// A forked child has its parent's objects, but none of their threads, and no use of their GPU.
#pragma once

#include <unistd.h>

#include <memory>

namespace colibri {

// Only the process that calls this will destroy the object. In a child, the destructor would wait
// for ever on a thread, a lock or a GPU's queue.
template <typename T>
std::shared_ptr<T> owned_by_this_process(std::unique_ptr<T> object) {
  const auto destroy = [owner = getpid()](T* owned) {
    if (getpid() == owner) {
      delete owned;
    }
  };
  return {object.release(), destroy};
}

}  // namespace colibri
