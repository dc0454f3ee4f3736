// Memory that a backend owns, and typed windows onto it.
#pragma once

#include <memory>
#include <span>

#include "core/formats.h"

namespace colibri {

using Bytes = std::span<std::uint8_t>;
using ConstBytes = std::span<const std::uint8_t>;

// The base class has a size and no memory, which is all that planning needs.
//
// With enable_shared_from_this, a buffer that comes back from Python joins its native owners.
// Otherwise nanobind would give it a deleter that takes the GIL, on a reader thread too.
class Buffer : public std::enable_shared_from_this<Buffer> {
 public:
  explicit Buffer(Index size) : size_(size) {}
  virtual ~Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  Index size() const { return size_; }

  // Null where this process cannot address the memory.
  std::uint8_t* host() const { return host_; }

  // What the backend's kernels call the first byte; expert tables hold such addresses.
  std::uint64_t address() const { return address_; }

  // Copies at once, from any thread. No operation in flight may be using those bytes.
  virtual void store(Index offset, ConstBytes bytes);

  void check_range(Index offset, Index length) const;

 protected:
  std::uint8_t* host_ = nullptr;
  std::uint64_t address_ = 0;

 private:
  Index size_;
};

// [rows, cols] of 4-byte elements: float32, unless an operation says otherwise.
struct Tensor {
  Tensor(std::shared_ptr<Buffer> buffer, Index offset, Index rows, Index cols, Index stride);

  template <typename T = float>
  T* row(Index index) const {
    return reinterpret_cast<T*>(buffer->host() + offset + 4 * index * stride);
  }

  Tensor row_range(Index first, Index count) const {
    return {buffer, offset + 4 * first * stride, count, cols, stride};
  }

  Tensor columns(Index first, Index count) const {
    return {buffer, offset + 4 * first, rows, count, stride};
  }

  // For a tensor whose only row, if it has but one, stands for every row of another.
  Index repeating_stride() const { return rows == 1 ? 0 : stride; }

  bool contiguous() const { return rows == 1 || stride == cols; }

  std::shared_ptr<Buffer> buffer;
  Index offset;  // bytes
  Index rows;
  Index cols;
  Index stride;  // elements from one row to the next
};

// Weights in any format.
struct Matrix {
  Matrix(std::shared_ptr<Buffer> buffer, const MatrixLayout& layout);

  MatrixView view() const { return {buffer->host(), layout}; }

  std::shared_ptr<Buffer> buffer;
  MatrixLayout layout;
};

}  // namespace colibri
