// Usage: run KERNEL forward|reversed. Runs two groups of 64 threads over 128 floats that start as
// 0, 1, 2, ..., and prints them afterwards.
#include <cstdio>
#include <numeric>
#include <string_view>

#include "../emulator.h"

int main(int count, char** arguments) {
  if (count != 3) {
    return 2;
  }
  const std::string_view name = arguments[1];
  const bool reversed = std::string_view(arguments[2]) == "reversed";
  alignas(16) float data[128];
  std::iota(std::begin(data), std::end(data), 0.0f);
  void* bindings[emulator::kBufferIndices] = {nullptr, data};

  const emulator::KernelTable& table = *colibri_kernel_table();
  for (std::size_t index = 0; index < table.count; ++index) {
    if (table.kernels[index].name == name) {
      emulator::dispatch(table.kernels[index], bindings, 2, 64, reversed);
      for (float value : data) {
        std::printf("%.17g\n", value);
      }
      return 0;
    }
  }
  return 2;
}
