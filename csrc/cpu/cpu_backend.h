#pragma once

#include "core/backend.h"

namespace colibri::cpu {

// The names that `make_backend` takes on this processor, the fastest first.
std::vector<std::string> instruction_sets();

std::shared_ptr<Backend> make_backend(int threads, bool exact, const std::string& instruction_set);

}  // namespace colibri::cpu
