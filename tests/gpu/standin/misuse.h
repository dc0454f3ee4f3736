// How the stand-in answers what real Metal might answer with wrong numbers, a hang or a crash.
#pragma once

#include <cstdlib>
#include <iostream>

namespace standin {

template <typename... Parts>
[[noreturn]] void misuse(const Parts&... parts) {
  ((std::cerr << "Metal stand-in: ") << ... << parts) << std::endl;
  std::abort();
}

template <typename... Parts>
void expect(bool condition, const Parts&... complaint) {
  if (!condition) {
    misuse(complaint...);
  }
}

}  // namespace standin
