# The Vulkan backend: the kernels of metal/ as SPIR-V, and the device in csrc/gpu/vulkan.

set(COLIBRI_VULKAN AUTO CACHE STRING
  "Build the Vulkan backend: ON, OFF, or AUTO (on Linux, where slangpy works)")
set_property(CACHE COLIBRI_VULKAN PROPERTY STRINGS AUTO ON OFF)

string(TOUPPER "${COLIBRI_VULKAN}" vulkan_choice)

# Leaves this file: with an error under ON, and otherwise with a reason for the first run to give.
macro(give_up_on_vulkan reason)
  if(vulkan_choice AND NOT vulkan_choice STREQUAL "AUTO")
    message(FATAL_ERROR "COLIBRI_VULKAN is ${COLIBRI_VULKAN}, but ${reason}")
  endif()
  message(STATUS "Building without Vulkan: ${reason}")
  set_property(SOURCE csrc/gpu/gpu_backend.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS "COLIBRI_WHY_NO_VULKAN=\"${reason}\"")
  return()
endmacro()

if(NOT vulkan_choice)
  give_up_on_vulkan("COLIBRI_VULKAN was OFF")
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  give_up_on_vulkan("it is built on Linux")
endif()
give_up_on_vulkan("this checkout has no Vulkan device")
