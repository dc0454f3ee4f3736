# The instruction sets of x86-64, plainest first. One that the compiler does not know is left out.
include(CheckCXXCompilerFlag)

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
                 -mprefer-vector-width=512)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # Its own AVX-512 header sets these off.
  list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
endif()
set(amx_flags ${avx512_flags} -mavx512bf16 -mamx-tile -mamx-bf16)

target_sources(_native PRIVATE csrc/cpu/x86/processor.cpp)
add_cpu_kernels(avx2 ${avx2_flags})

foreach(name avx512 amx)
  string(TOUPPER COLIBRI_BUILDS_${name} builds)
  list(JOIN ${name}_flags " " flags)
  check_cxx_compiler_flag("${flags}" ${builds})
  if(${builds})
    add_cpu_kernels(${name} ${${name}_flags})
    set_property(SOURCE csrc/cpu/x86/processor.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${builds})
  endif()
endforeach()

if(COLIBRI_BUILDS_AMX)
  target_sources(kernels_amx PRIVATE csrc/cpu/kernels/avx512/integer_product.cpp)
endif()
