// The kernels of metal/, as the build translates them for nvcc.
#pragma once

#include <cstddef>
#include <vector>

namespace colibri::gpu::cuda {

struct Kernel {
  const char* name;
  void* function;  // takes its arguments by value, then a pointer for each binding
  std::size_t argument_bytes;
  std::size_t bindings;
};

template <typename Arguments, typename... Pointers>
Kernel describe(const char* name, void (*function)(Arguments, Pointers...)) {
  return {name, reinterpret_cast<void*>(function), sizeof(Arguments), sizeof...(Pointers)};
}

// Defined in the translated text.
std::vector<Kernel> compiled_kernels();

}  // namespace colibri::gpu::cuda
