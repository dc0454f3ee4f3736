# The CUDA backend: the kernels of metal/, translated for nvcc, and the device in csrc/gpu/cuda.

set(COLIBRI_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (where nvcc works)")
set_property(CACHE COLIBRI_CUDA PROPERTY STRINGS AUTO ON OFF)
set(COLIBRI_CUDA_ARCHITECTURES "" CACHE STRING
  "GPUs to compile for, written as for CMAKE_CUDA_ARCHITECTURES. By default this machine's, or all")

if(NOT COLIBRI_CUDA)
  give_up_on(CUDA "COLIBRI_CUDA was OFF")
endif()

# NVIDIA's installer does not put nvcc on the PATH.
find_program(COLIBRI_NVCC nvcc PATHS /usr/local/cuda/bin /opt/cuda/bin NO_CACHE)
if(COLIBRI_NVCC AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${COLIBRI_NVCC})
endif()

# This tries nvcc in a project of its own, where a failure is not fatal.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
  give_up_on(CUDA "no nvcc was found that works with the host compiler")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cudart_static)
  give_up_on(CUDA "it needs the toolkit of CUDA 12.0 or later, with its static runtime")
endif()

set(CMAKE_CUDA_STANDARD 17)
# Turing, Ampere with Ada, Hopper, and both kinds of Blackwell. The last also gives the PTX that the
# driver compiles for later cards.
set(architectures 75-real 80-real 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  set(architectures 75-real 80-real 90-real 100-real 120)
endif()
# Each takes as long as the rest of the build, so a machine with cards gets only their own, and PTX.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE own_cards RESULT_VARIABLE no_cards ERROR_QUIET)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known_cards)
string(REPLACE "." "" own_cards "${own_cards}")
string(REGEX MATCHALL "[0-9]+" own_cards "${own_cards}")
list(REMOVE_DUPLICATES own_cards)
foreach(card ${own_cards})
  if(card LESS 75 OR NOT known_cards MATCHES "compute_${card}\n")
    set(no_cards TRUE)
  endif()
endforeach()
if(COLIBRI_CUDA_ARCHITECTURES)
  set(architectures ${COLIBRI_CUDA_ARCHITECTURES})
elseif(own_cards AND NOT no_cards)
  set(architectures ${own_cards})
endif()
message(STATUS "Building CUDA for ${architectures}")
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# An nvcc that passed so far may still not know an architecture, or the host's C++ library.
try_compile(cuda_compiles ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe
  ${PROJECT_SOURCE_DIR}/csrc/gpu/cuda/probe.cu
  CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/csrc)
if(NOT cuda_compiles)
  give_up_on(CUDA "nvcc cannot compile our headers")
endif()

set(translator ${PROJECT_SOURCE_DIR}/cmake/translate_metal.py)
set(cuda_kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/metal/*)
add_custom_command(OUTPUT ${cuda_kernels}
  COMMAND Python::Interpreter ${translator} cuda ${PROJECT_SOURCE_DIR}/metal/library.metal
          ${cuda_kernels}
  DEPENDS ${translator} ${kernel_sources} ${PROJECT_SOURCE_DIR}/csrc/core/elementary.h
  COMMENT "Translating the kernels for nvcc"
  VERBATIM)

file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/gpu/cuda/*.cpp)
add_library(colibri_cuda STATIC ${cuda_sources} ${cuda_kernels})
compile_together(colibri_cuda)
set(nvcc_options
  # The CPU's bits: denormals are flushed, and only fma fuses.
  -ftz=true -fmad=false
  --threads=0
  --diag-suppress=177  # the text shared with the CPU has functions that no kernel calls
  $<$<BOOL:${COLIBRI_WERROR}>:--Werror=all-warnings>)
target_compile_options(colibri_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
# The static runtime looks for the driver when first used, so the module imports without one.
target_link_libraries(colibri_cuda PRIVATE colibri_options CUDA::cudart_static)

target_link_libraries(_native PRIVATE colibri_cuda)
set_property(SOURCE ${backend_list} APPEND PROPERTY COMPILE_DEFINITIONS COLIBRI_HAS_CUDA)
