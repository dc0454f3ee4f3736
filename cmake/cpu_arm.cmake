# The instruction sets of arm64, plainest first.
target_sources(_native PRIVATE csrc/cpu/arm/processor.cpp)
add_cpu_kernels(dotprod -march=armv8.2-a+dotprod)
add_cpu_kernels(i8mm -march=armv8.2-a+dotprod+i8mm)

file(GLOB neon_sources CONFIGURE_DEPENDS csrc/cpu/kernels/neon/*.cpp)
target_sources(kernels_dotprod PRIVATE ${neon_sources})
target_sources(kernels_i8mm PRIVATE ${neon_sources})
