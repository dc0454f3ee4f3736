// Copies from the host's memory to a discrete card, beside the work that the card is doing.
#pragma once

#include "core/buffer.h"

namespace colibri {

// To be used by the thread that uses its backend. It keeps alive every buffer that it was given.
class Uploader {
 public:
  virtual ~Uploader() = default;

  // Returns at once. The copy starts when the backend's earlier work is done. `source` is from
  // `allocate_pinned`, and neither range may be changed until the work after `join` is done.
  virtual void start(const std::shared_ptr<Buffer>& source, Index source_offset,
                     const std::shared_ptr<Buffer>& target, Index target_offset, Index size) = 0;

  // Makes the backend's later work wait for the copies started so far. The caller does not wait.
  virtual void join() = 0;
};

}  // namespace colibri
