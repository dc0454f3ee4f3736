#include "core/buffer.h"

#include <algorithm>

#include "core/errors.h"

namespace colibri {

void Buffer::store(Index offset, ConstBytes bytes) {
  check_range(offset, std::ssize(bytes));
  require(host_ != nullptr, "buffer", "a buffer that has memory");
  std::copy(bytes.begin(), bytes.end(), host_ + offset);
}

void Buffer::check_range(Index offset, Index length) const {
  require(offset >= 0 && length >= 0 && length <= size_ - offset, "buffer", "a range within ",
          size_, " bytes, got ", length, " from ", offset);
}

Tensor::Tensor(std::shared_ptr<Buffer> buffer, Index offset, Index rows, Index cols, Index stride)
    : buffer(std::move(buffer)), offset(offset), rows(rows), cols(cols), stride(stride) {
  constexpr Index kMaxSide = Index{1} << 30;
  require(rows > 0 && rows < kMaxSide && cols > 0 && cols <= stride && stride < kMaxSide, "tensor",
          "sides from 1 to 2^30, got ", rows, " by ", cols, " with stride ", stride);
  require(offset % 4 == 0, "tensor", "an offset that is a multiple of 4, got ", offset);
  this->buffer->check_range(offset, 4 * ((rows - 1) * stride + cols));
}

Matrix::Matrix(std::shared_ptr<Buffer> buffer, const MatrixLayout& layout)
    : buffer(std::move(buffer)), layout(layout) {
  this->buffer->check_range(0, layout.end());
}

}  // namespace colibri
