#include "io/transfer.h"

#include "core/errors.h"
#include "cpu/instruction_sets.h"
#include "io/file.h"

namespace colibri::io {
namespace {

// A transfer's range in the file, widened to aligned bounds.
struct Widened {
  explicit Widened(const Transfer& transfer)
      : lead(transfer.offset % kReadAlignment),
        needed(lead + transfer.size),
        size(round_up(needed, kReadAlignment)) {}

  Index lead;  // bytes before the first wanted one
  Index needed;
  Index size;
};

}  // namespace

Transfer Transfer::copy(std::filesystem::path path, Index offset, Index size,
                        std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  buffer->check_range(buffer_offset, size);
  Transfer transfer{std::move(path), offset, size, std::move(buffer), buffer_offset, padded, {}};
  if (padded) {
    const Widened range(transfer);
    transfer.buffer->check_range(buffer_offset - range.lead, range.size);
  }
  return transfer;
}

Transfer Transfer::convert(std::filesystem::path path, Index offset, Format stored_format,
                           const Matrix& target, std::string name) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  const auto stored =
      MatrixLayout::packed(stored_format, target.layout.rows, target.layout.cols, 0);
  const Conversion conversion{stored, target.layout, std::move(name)};
  return {std::move(path), offset, stored.end(), target.buffer, 0, false, conversion};
}

bool Courier::deliver(const Transfer& transfer, bool unbuffered) {
  File file(transfer.path.string(), unbuffered);
  const Widened range(transfer);
  if (!transfer.conversion && transfer.buffer->host() != nullptr) {
    std::uint8_t* target = transfer.buffer->host() + transfer.buffer_offset;
    if (!file.unbuffered()) {
      file.read(transfer.offset, Bytes(target, transfer.size), transfer.size);
      return false;
    }
    const Index misalignment = reinterpret_cast<std::uintptr_t>(target) % kReadAlignment;
    if (transfer.padded && misalignment == range.lead) {
      file.read(transfer.offset - range.lead, Bytes(target - range.lead, range.size), range.needed);
      return file.unbuffered();
    }
  }

  std::uint8_t* landing = stored_.get<std::uint8_t>(range.size);
  file.read(transfer.offset - range.lead, Bytes(landing, range.size), range.needed);
  if (transfer.conversion) {
    convert(transfer, landing + range.lead);
  } else {
    transfer.buffer->store(transfer.buffer_offset, ConstBytes(landing + range.lead, transfer.size));
  }
  return file.unbuffered();
}

void Courier::convert(const Transfer& transfer, const std::uint8_t* stored) {
  const auto& [stored_layout, held, name] = *transfer.conversion;
  const auto packed = MatrixLayout::packed(held.format, held.rows, held.cols, held.group);
  const MutableMatrixView converted(converted_.get<std::uint8_t>(packed.end()), packed);
  try {
    cpu::best_kernels().convert({stored, stored_layout}, converted);
  } catch (const InputError& error) {
    throw CheckpointError(concat(transfer.path.string(), ": tensor ", name, ": ", error.what()));
  }
  transfer.buffer->store(held.codes, ConstBytes(converted.codes(0), converted.codes(held.rows)));
  transfer.buffer->store(held.scales, ConstBytes(converted.scales(0), converted.scales(held.rows)));
}

}  // namespace colibri::io
