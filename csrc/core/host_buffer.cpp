#include "core/host_buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/errors.h"

namespace colibri {
namespace {

constexpr Index kPage = 4096;
constexpr Index kHugePage = 2 << 20;
constexpr Index kLeastMapped = 256 << 10;

[[noreturn]] void out_of_memory(Index size) {
  throw ComputeError(concat("out of memory: could not allocate ", size, " bytes"));
}

}  // namespace

HostBuffer::HostBuffer(Index size) : Buffer(size) {
  require(size >= 0 && size < Index{1} << 60, "allocate", "a size from 0 to 2^60, got ", size);
  if (size < kLeastMapped) {
    void* memory = nullptr;
    if (posix_memalign(&memory, kPage, std::max<Index>(size, 1)) != 0) {
      out_of_memory(size);
    }
    host_ = static_cast<std::uint8_t*>(std::memset(memory, 0, size));
  } else {
    mapping_size_ = size + kHugePage;
    mapping_ = mmap(nullptr, mapping_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping_ == MAP_FAILED) {
      out_of_memory(size);
    }
    const auto start = static_cast<Index>(reinterpret_cast<std::uintptr_t>(mapping_));
    host_ = static_cast<std::uint8_t*>(mapping_) + (round_up(start, kHugePage) - start);
#ifdef MADV_HUGEPAGE
    // Streaming weights through small pages is bound by address translation.
    madvise(host_, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  }
  address_ = reinterpret_cast<std::uintptr_t>(host_);
}

HostBuffer::~HostBuffer() {
  if (mapping_ != nullptr) {
    munmap(mapping_, mapping_size_);
  } else {
    std::free(host_);
  }
}

}  // namespace colibri
