// Stands in for Apple's compiler, by way of build_library.py.
#pragma once

#include <string>
#include <string_view>

#include "../emulator/emulator.h"

namespace standin {

struct Compilation {
  const emulator::KernelTable* table;  // stays loaded for good; null on failure
  std::string errors;
};

Compilation compile(std::string_view source);

}  // namespace standin
