#include "io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace colibri::io {
namespace {

constexpr Index kLargestRead = 1 << 30;  // macOS refuses 2 GiB and more
constexpr int kOpenFlags = O_RDONLY | O_CLOEXEC;

// Negative if refused.
int open_unbuffered(const std::string& path) {
#ifdef O_DIRECT
  return ::open(path.c_str(), kOpenFlags | O_DIRECT);
#else
  const int descriptor = ::open(path.c_str(), kOpenFlags);
  if (descriptor >= 0 && fcntl(descriptor, F_NOCACHE, 1) != 0) {
    close(descriptor);
    return -1;
  }
  return descriptor;
#endif
}

FileError failure(const std::string& path) {
  return FileError(concat("cannot read ", path, ": ", std::generic_category().message(errno)));
}

}  // namespace

File::File(std::string path, bool unbuffered) : path_(std::move(path)), unbuffered_(unbuffered) {
  open();
}

File::~File() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

void File::open() {
  descriptor_ = unbuffered_ ? open_unbuffered(path_) : -1;
  if (descriptor_ < 0) {
    unbuffered_ = false;
    descriptor_ = ::open(path_.c_str(), kOpenFlags);
  }
  if (descriptor_ < 0) {
    throw failure(path_);
  }
}

void File::read(Index offset, Bytes target, Index needed) {
  for (Index done = 0; done < needed;) {
    const Index wanted = std::min(std::ssize(target) - done, kLargestRead);
    const ssize_t got = pread(descriptor_, target.data() + done, wanted, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      throw FileError(concat(path_, " is cut short: it has no byte ", offset + done, ", and ",
                             offset + needed, " are needed"));
    } else if (unbuffered_ && (errno == EINVAL || errno == EFAULT)) {
      // Some file systems accept the flag and refuse the read, and some memory cannot take one.
      close(descriptor_);
      unbuffered_ = false;
      open();
    } else if (errno != EINTR) {
      throw failure(path_);
    }
  }
}

}  // namespace colibri::io
