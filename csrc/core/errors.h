// The native errors. The bindings turn each into the Python error of the same name.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace colibri {

struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct CheckpointError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ComputeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A GPU cannot start, or has broken down.
struct DeviceError : ComputeError {
  using ComputeError::ComputeError;
};

// The system ended some of a GPU's work for taking too long, and what was queued behind it did not
// run. Uploads did take effect. The GPU goes on, in smaller portions.
struct WatchdogError : DeviceError {
  using DeviceError::DeviceError;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws "[operation] need ..." unless the condition holds.
template <typename... Parts>
void require(bool condition, const char* operation, const Parts&... needed) {
  if (!condition) {
    throw InputError(concat("[", operation, "] need ", needed...));
  }
}

}  // namespace colibri
