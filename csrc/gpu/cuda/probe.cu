// Compiled when the build is configured, to learn whether this nvcc will take the kernels.
#include "gpu/cuda/kernels.h"
#include "gpu/cuda/msl_cuda.h"
#include "gpu/cuda/overlap.h"

__global__ void square(bool, const __grid_constant__ msl::half2 x, msl::half2* out) {
  *out = x * x;
}

int main() {
  return colibri::gpu::cuda::describe("square", square).written.size() == 1 ? 0 : 1;
}
