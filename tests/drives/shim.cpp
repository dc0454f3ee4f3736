// Preloaded into a process, this makes chosen folders behave as slow or faulty drives would.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstdarg>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Path = std::filesystem::path;

struct Drive {
  // The settings and counts that shim.py describes. Absent ones are zero.
  std::map<std::string, std::int64_t> values;
  Clock::time_point free_at;
};

struct Shim {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<Path, Drive> drives;
  std::mt19937 random;

  Drive* drive_of(const Path& file) {
    const auto found = drives.find(file.parent_path());
    return found == drives.end() ? nullptr : &found->second;
  }
};

// Never destroyed, as files are opened before and after this library's static objects live.
Shim& shim() {
  static Shim* const instance = new Shim;
  return *instance;
}

template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// The errno with which this read fails, or zero.
int fault(Drive& drive, int descriptor) {
  auto& values = drive.values;
  if (values["broken"]) {
    return EIO;
  }
  if (values["refuses_unbuffered_read"] && (fcntl(descriptor, F_GETFL) & O_DIRECT)) {
    return EINVAL;
  }
  return values["interrupts"] && values["reads"] % 2 == 1 ? EINTR : 0;
}

// A throttled drive serves one read after another.
Clock::time_point end_of_read(Drive& drive, std::int64_t size) {
  Clock::time_point end = Clock::now();
  if (const std::int64_t speed = drive.values["bytes_per_second"]) {
    end = std::max(end, drive.free_at) + std::chrono::microseconds(size * 1'000'000 / speed);
    drive.free_at = end;
  }
  std::uniform_int_distribution<std::int64_t> delay(0, drive.values["longest_delay_us"]);
  return end + std::chrono::microseconds(delay(shim().random));
}

bool refuses_unbuffered_open(const char* path) {
  std::error_code ignored;
  const Path file = std::filesystem::canonical(path, ignored);  // it may name a descriptor
  const std::lock_guard lock(shim().mutex);
  Drive* drive = shim().drive_of(file);
  if (drive == nullptr || !drive->values["refuses_unbuffered_open"]) {
    return false;
  }
  drive->values["faults"] += 1;
  return true;
}

}  // namespace

extern "C" void shim_set(const char* folder, const char* name, std::int64_t value) {
  const std::lock_guard lock(shim().mutex);
  shim().drives[folder].values[name] = value;
  shim().changed.notify_all();
}

extern "C" std::int64_t shim_get(const char* folder, const char* name) {
  const std::lock_guard lock(shim().mutex);
  return shim().drives[folder].values[name];
}

extern "C" int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(arguments, mode_t) : 0;
  va_end(arguments);
  if ((flags & O_DIRECT) && refuses_unbuffered_open(path)) {
    errno = EINVAL;
    return -1;
  }
  return original<int(const char*, int, ...)>("open")(path, flags, mode);
}

extern "C" ssize_t pread(int descriptor, void* target, size_t size, off_t offset) {
  std::error_code ignored;
  const Path file =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  Clock::time_point end;
  std::unique_lock lock(shim().mutex);
  if (Drive* drive = shim().drive_of(file)) {
    auto& values = drive->values;
    values["reads"] += 1;
    shim().changed.wait(lock, [&] { return !values["stalled"]; });
    if (const int error = fault(*drive, descriptor)) {
      values["faults"] += 1;
      errno = error;
      return -1;
    }
    if (const size_t longest = values["longest_read"]; longest > 0 && size > longest) {
      values["faults"] += 1;
      size = longest;
    }
    end = end_of_read(*drive, size);
  }
  lock.unlock();
  const auto read = original<ssize_t(int, void*, size_t, off_t)>("pread");
  const ssize_t result = read(descriptor, target, size, offset);
  const int error = errno;
  std::this_thread::sleep_until(end);
  errno = error;
  return result;
}
