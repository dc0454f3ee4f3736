#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "io/checksum.h"

namespace colibri::io {
namespace {

constexpr Index kLargestRead = 1 << 30;  // macOS refuses 2 GiB and more
constexpr Index kStepBlocks = 64;        // are summed while their copy is in the processor's cache

// Without O_NONBLOCK, a FIFO that has taken a file's name would hold the open up for ever.
int open_file(const char* name, int flags) {
  const int descriptor = ::open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | flags);
  if (descriptor >= 0) {
    fcntl(descriptor, F_SETFL, flags);
  }
  return descriptor;
}

std::optional<File::Status> status_of(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) {
    return std::nullopt;
  }
#ifdef __APPLE__
  const timespec mtime = status.st_mtimespec, ctime = status.st_ctimespec;
#else
  const timespec mtime = status.st_mtim, ctime = status.st_ctim;
#endif
  const auto nanoseconds = [](timespec time) {  // wraps around for a date after 2262
    return static_cast<Index>(time.tv_sec * std::uint64_t{1'000'000'000} + time.tv_nsec);
  };
  return File::Status{static_cast<std::uint64_t>(status.st_dev),
                      status.st_ino,
                      status.st_size,
                      nanoseconds(mtime),
                      nanoseconds(ctime),
                      static_cast<Index>(status.st_nlink),
                      status.st_mode};
}

// Negative if refused, or if the name is now that of another file.
int open_unbuffered(const std::string& name, const File::Status& wanted) {
#ifdef O_DIRECT
  const int descriptor = open_file(name.c_str(), O_DIRECT);
  const bool bypasses = descriptor >= 0;
#else
  const int descriptor = open_file(name.c_str(), 0);
  const bool bypasses = descriptor >= 0 && fcntl(descriptor, F_NOCACHE, 1) == 0;
#endif
  const auto found = bypasses ? status_of(descriptor) : std::nullopt;
  if (found && found->device == wanted.device && found->inode == wanted.inode) {
    return descriptor;
  }
  if (descriptor >= 0) {
    close(descriptor);
  }
  return -1;
}

std::string reason() {
  return std::generic_category().message(errno);
}

}  // namespace

File::File(std::filesystem::path path, std::shared_ptr<WriteWatch> watch)
    : path_(std::move(path)), watch_(std::move(watch)) {
  struct stat named;
  if (stat(path_.c_str(), &named) == 0 && !S_ISREG(named.st_mode)) {
    fail(concat(path_.string(), " is not a regular file"));
  }
  descriptor_ = open_file(path_.c_str(), 0);
  if (descriptor_ < 0) {
    const std::string cause = errno == ENOENT ? " is missing" : " cannot be read: " + reason();
    fail(path_.string() + cause);
  }
  watch_key_ = watch_ ? watch_->add(descriptor_) : -1;
  opened_ = status_of(descriptor_).value_or(Status{});  // the first read reports a failure
}

File::~File() {
  close(descriptor_);
  if (unbuffered_descriptor_ >= 0) {
    close(unbuffered_descriptor_);
  }
}

void File::expect_checksums(Index table, std::uint32_t seed) {
  require(table > 0 && table % kChecksumBlock == 0, "checksums", "a table after whole blocks");
  table_ = table;
  seed_ = seed;
}

// Being unbuffered is a property of a descriptor, so such reads have one of their own.
bool File::offers_unbuffered() {
  const std::lock_guard lock(opening_);
  if (unbuffered_descriptor_ < 0) {
#ifdef __linux__
    const std::string name = concat("/proc/self/fd/", descriptor_);
#else
    const std::string name = path_.string();
#endif
    unbuffered_descriptor_ = open_unbuffered(name, opened_);
  }
  return unbuffered_descriptor_ >= 0;
}

bool File::read(Index offset, Bytes target, Index needed, bool unbuffered) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  unbuffered = unbuffered && offers_unbuffered();
  if (seed_) {
    read_checked(offset, target, needed, unbuffered);
    return unbuffered;
  }
  fetch(offset, target, needed, unbuffered);
  // Asked afterwards, as a write moves the file's times before it moves any byte.
  if (was_written()) {
    fail(concat(path_.string(), " has been changed since it was opened: load the model again"));
  }
  return unbuffered;
}

// Returns the number of bytes read.
Index File::fetch(Index offset, Bytes target, Index needed, bool& unbuffered) {
  Index done = 0;
  while (done < needed) {
    const Index wanted = std::min(std::ssize(target) - done, kLargestRead);
    const int descriptor = unbuffered ? unbuffered_descriptor_.load() : descriptor_;
    const ssize_t got = pread(descriptor, target.data() + done, wanted, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      fail(concat(path_.string(), " is cut short: it has no byte ", offset + done, ", and ",
                  offset + needed, " are needed"));
    } else if (unbuffered && (errno == EINVAL || errno == EFAULT)) {
      // Some file systems accept the flag and refuse the read, and some memory cannot take one.
      unbuffered = false;
    } else if (errno != EINTR) {
      const std::string cause = reason();
      fail(concat("cannot read ", path_.string(), ": ", cause));
    }
  }
  return done;
}

void File::fetch_buffered(Index offset, Bytes target) {
  bool unbuffered = false;
  fetch(offset, target, std::ssize(target), unbuffered);
}

void File::read_checked(Index offset, Bytes target, Index needed, bool& unbuffered) {
  if (offset + needed > table_) {
    fail(concat(path_.string(), " has no checksum for byte ", offset + needed - 1));
  }
  const Index first = offset / kChecksumBlock;
  const Index end = ceil_div(offset + needed, kChecksumBlock);
  target = target.first(std::min<Index>(std::ssize(target), end * kChecksumBlock - offset));

  Index landed = 0;
  if (const bool known = verified_.contains(first, end); known || unbuffered) {
    landed = fetch(offset, target, needed, unbuffered);
    if (known && status() == opened_) {
      return;
    }
  }
  std::vector<std::uint32_t> expected(end - first);
  const auto sum_bytes = static_cast<Index>(sizeof(std::uint32_t));
  fetch_buffered(table_ + first * sum_bytes, Bytes(reinterpret_cast<std::uint8_t*>(expected.data()),
                                                   (end - first) * sum_bytes));
  const Index size = std::max(landed, needed);
  for (Index block = first; block < end; block += kStepBlocks) {
    const Index start = std::max<Index>(block * kChecksumBlock - offset, 0);
    const Index stop = std::min((block + kStepBlocks) * kChecksumBlock - offset, size);
    const Bytes step = target.subspan(start, stop - start);
    if (landed == 0) {
      fetch_buffered(offset + start, step);
    }
    verify(offset + start, step, &expected[block - first]);
  }
  verified_.add(first, end);
}

// `expected` starts with the block that holds `offset`. At most kStepBlocks are touched.
void File::verify(Index offset, ConstBytes content, const std::uint32_t* expected) {
  while (!content.empty()) {
    std::array<std::uint32_t, kStepBlocks> sums;
    const Index lead = offset % kChecksumBlock;
    Index count = std::ssize(content) / kChecksumBlock;
    Index size = count * kChecksumBlock;
    if (lead == 0 && count > 0) {
      block_checksums(content.data(), *seed_, std::span(sums).first(count));
    } else {  // a part of a block, whose rest is taken from the file
      std::array<std::uint8_t, kChecksumBlock> block;
      count = 1;
      size = std::min<Index>(std::ssize(content), kChecksumBlock - lead);
      fetch_buffered(offset - lead, block);
      std::copy_n(content.data(), size, block.data() + lead);
      sums[0] = crc32c(block, *seed_);
    }
    const Index sound = std::mismatch(expected, expected + count, sums.data()).first - expected;
    if (sound < count) {
      fail(concat(path_.string(), " is damaged: the ", kChecksumBlock, " bytes from byte ",
                  offset - lead + sound * kChecksumBlock, " do not match their checksum"));
    }
    offset += size;
    expected += count;
    content = content.subspan(size);
  }
}

bool File::was_written() {
  const Status now = status();
  if (now.size != opened_.size || now.mtime_ns != opened_.mtime_ns) {
    return true;
  }
  if (now.ctime_ns == opened_.ctime_ns) {
    return false;
  }
  if (watch_key_ >= 0) {
    return watch_->was_written(watch_key_);
  }
  // With nobody to ask, a new ctime is taken for a write unless something else explains it.
  return now.links == opened_.links && now.mode == opened_.mode;
}

File::Status File::status() {
  const auto status = status_of(descriptor_);
  if (!status) {
    const std::string cause = reason();
    fail(concat("cannot read ", path_.string(), ": ", cause));
  }
  return *status;
}

void File::fail(const std::string& message) {
  has_failed_ = true;
  throw FileError(message);
}

}  // namespace colibri::io
