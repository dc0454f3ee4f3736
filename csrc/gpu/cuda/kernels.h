// The kernels of metal/, as the build translates them for nvcc.
#pragma once

#include <cstddef>
#include <type_traits>
#include <vector>

namespace colibri::gpu::cuda {

struct Kernel {
  const char* name;
  // Takes whether it may run beside the launches before it, its arguments by value, and then a
  // pointer for each binding.
  void* function;
  std::size_t argument_bytes;
  std::vector<bool> written;  // by binding
  bool can_overlap = false;   // it was compiled to wait for the launch before it by itself
};

template <typename Arguments, typename... Elements>
Kernel describe(const char* name, void (*function)(bool, Arguments, Elements*...)) {
  return {
      name, reinterpret_cast<void*>(function), sizeof(Arguments), {!std::is_const_v<Elements>...}};
}

// Defined in the translated text.
std::vector<Kernel> compiled_kernels();

}  // namespace colibri::gpu::cuda
