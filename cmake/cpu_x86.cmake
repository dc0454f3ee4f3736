# The instruction sets of x86-64, plainest first.
target_sources(_native PRIVATE csrc/cpu/x86/processor.cpp)
add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
