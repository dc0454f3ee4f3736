// Memory that a GPU's kernels need within an operation, beside its tensors.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>

#include "core/buffer.h"

namespace colibri {

// A recording would take the scratch memory beyond its limit.
struct ScratchFullError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Programs that run one at a time may share these buffers. The host keeps them with its own scratch
// memory, so that one budget counts both.
class Temporaries {
 public:
  using Key = std::pair<int, Index>;  // what a buffer is for, and which of several
  using Allocate = std::function<std::shared_ptr<Buffer>(Index size)>;

  double most_bytes = std::numeric_limits<double>::infinity();

  // The buffer that this key had last, if it is large enough.
  std::shared_ptr<Buffer> take(Key key, Index size, const Allocate& allocate) {
    std::shared_ptr<Buffer>& buffer = buffers_[key];
    if (!buffer || buffer->size() < size) {
      if (held_bytes_ + size > most_bytes) {
        throw ScratchFullError("no room for a temporary");
      }
      buffer = allocate(size);
      held_bytes_ += size;
    }
    return buffer;
  }

  // It counts the buffers that were outgrown too, since programs may still hold them.
  Index held_bytes() const { return held_bytes_; }

 private:
  std::map<Key, std::shared_ptr<Buffer>> buffers_;
  Index held_bytes_ = 0;
};

}  // namespace colibri
