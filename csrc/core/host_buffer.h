// Zero-filled memory of this process, aligned to a page.
#pragma once

#include "core/buffer.h"

namespace colibri {

// Large ones are mapped, so they cost nothing until touched and go back to the system when freed.
class HostBuffer : public Buffer {
 public:
  explicit HostBuffer(Index size);
  ~HostBuffer() override;

 private:
  void* mapping_ = nullptr;
  std::size_t mapping_size_ = 0;
};

// Working memory that grows to the largest request and is then reused.
class Scratch {
 public:
  // What an earlier call returned is no longer valid, and the content is arbitrary.
  template <typename T>
  T* get(Index count) {
    return reinterpret_cast<T*>(buffer(count * static_cast<Index>(sizeof(T)))->host());
  }

  // The same, for a Tensor.
  const std::shared_ptr<Buffer>& buffer(Index size) {
    if (!buffer_ || buffer_->size() < size) {
      buffer_.reset();
      buffer_ = std::make_shared<HostBuffer>(size);
    }
    return buffer_;
  }

 private:
  std::shared_ptr<Buffer> buffer_;
};

}  // namespace colibri
