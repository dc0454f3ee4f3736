# The CUDA backend: the kernels of metal/, translated for nvcc, and the device in csrc/gpu/cuda.

set(COLIBRI_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (where nvcc works)")
set_property(CACHE COLIBRI_CUDA PROPERTY STRINGS AUTO ON OFF)
set(COLIBRI_CUDA_ARCHITECTURES "80-real;90" CACHE STRING
  "GPUs to compile for, written as for CMAKE_CUDA_ARCHITECTURES")

string(TOUPPER "${COLIBRI_CUDA}" cuda_choice)
if(NOT cuda_choice)
  return()
endif()

# Leaves this file: with a note under AUTO, and with an error under ON.
macro(give_up_on_cuda reason)
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "COLIBRI_CUDA is ${COLIBRI_CUDA}, but ${reason}")
  endif()
  message(STATUS "Building without CUDA: ${reason}")
  return()
endmacro()

# This tries nvcc in a project of its own, where a failure is not fatal.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
  give_up_on_cuda("there is no nvcc that works with the host compiler")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cudart_static)
  give_up_on_cuda("it needs the toolkit of CUDA 12.0 or later, with its static runtime")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_ARCHITECTURES ${COLIBRI_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# An nvcc that passed so far may still not know an architecture, or the host's C++ library.
try_compile(cuda_compiles ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe
  ${PROJECT_SOURCE_DIR}/csrc/gpu/cuda/probe.cu
  CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/csrc)
if(NOT cuda_compiles)
  give_up_on_cuda("nvcc cannot compile our headers for ${COLIBRI_CUDA_ARCHITECTURES}")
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
set(nvcc_options
  # The CPU's bits: denormals are flushed, and only fma fuses.
  -ftz=true -fmad=false
  -lineinfo
  --diag-suppress=177  # the text shared with the CPU has functions that no kernel calls
  $<$<BOOL:${COLIBRI_WERROR}>:--Werror=all-warnings>)
target_compile_options(colibri_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
# The static runtime looks for the driver when first used, so the module imports without one.
target_link_libraries(colibri_cuda PRIVATE colibri_options CUDA::cudart_static)

target_link_libraries(_native PRIVATE colibri_cuda)
target_compile_definitions(_native PRIVATE COLIBRI_HAS_CUDA)
