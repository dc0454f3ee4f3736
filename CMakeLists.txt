cmake_minimum_required(VERSION 3.24)
project(colibri LANGUAGES CXX)

option(COLIBRI_WERROR "Treat compiler warnings as errors" OFF)
set(COLIBRI_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# What all of our own code is compiled with.
add_library(colibri_options INTERFACE)
target_include_directories(colibri_options INTERFACE csrc .)
target_link_libraries(colibri_options INTERFACE Threads::Threads)
set(cxx_options
  -Wall -Wextra -Wno-psabi $<$<BOOL:${COLIBRI_WERROR}>:-Werror>
  # Equal bits everywhere: a product is fused with a sum only where the source says fma.
  -ffp-contract=off
  # These change no result, and let loops with selects and roots be vectorised.
  -fno-math-errno -fno-trapping-math)
if(COLIBRI_SANITIZE)
  list(APPEND cxx_options -fsanitize=${COLIBRI_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(colibri_options INTERFACE -fsanitize=${COLIBRI_SANITIZE})
endif()
target_compile_options(colibri_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

# Most of a small file's time goes into the standard headers, so several files are compiled as one.
function(compile_together target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp csrc/gpu/*.cpp csrc/io/*.cpp csrc/python/*.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(_native PRIVATE colibri_options)
compile_together(_native)
install(TARGETS _native LIBRARY DESTINATION colibri_py)

# Builds the CPU kernels for one instruction set, with the given compiler flags. The linker keeps
# the first copy of an inline function that it meets, so the plainest set must be added first.
function(add_cpu_kernels name)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp csrc/cpu/kernels/${name}/*.cpp)
  add_library(kernels_${name} STATIC ${sources})
  target_compile_definitions(kernels_${name} PRIVATE COLIBRI_ISA=${name} COLIBRI_ISA_NAME="${name}")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE colibri_options)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_cpu_kernels(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" COLIBRI_TARGETS_X86)
if(COLIBRI_TARGETS_X86)
  include(cmake/cpu_x86.cmake)
else()
  include(cmake/cpu_arm.cmake)
endif()

# Only this file learns which backends are built, so a compiler's cache can share the others.
set(backend_list csrc/gpu/gpu_backend.cpp)

# Leaves a backend's file: with an error under ON, and otherwise with a reason for the first run.
macro(give_up_on backend reason)
  string(TOUPPER "${COLIBRI_${backend}}" choice)
  if(choice AND NOT choice STREQUAL "AUTO")
    message(FATAL_ERROR "COLIBRI_${backend} is ${COLIBRI_${backend}}, but ${reason}")
  endif()
  message(STATUS "Building without ${backend}: ${reason}")
  set_property(SOURCE ${backend_list} APPEND PROPERTY
    COMPILE_DEFINITIONS "COLIBRI_WHY_NO_${backend}=\"${reason}\"")
  return()
endmacro()

include(cmake/cuda.cmake)
include(cmake/metal.cmake)
include(cmake/vulkan.cmake)
