// The counters of macOS from which Activity Monitor works out the memory that is in use.
#pragma once

#include <optional>

#include "core/formats.h"

namespace colibri::gpu {

// In bytes.
struct MacMemory {
  Index total;
  Index anonymous;  // what no file backs
  Index purgeable;  // of that, what its owner lets the system drop
  Index wired;
  Index compressor;
};

// Defined only in a build that has Metal.
std::optional<MacMemory> read_mac_memory();

}  // namespace colibri::gpu
