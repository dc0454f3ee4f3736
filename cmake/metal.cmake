# The Metal backend: always on macOS, and on Linux only against the stand-in framework of the tests.
option(COLIBRI_METAL_STANDIN "On Linux, build the Metal backend to run emulated, for testing" OFF)

if(COLIBRI_METAL_STANDIN AND NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "COLIBRI_METAL_STANDIN is for Linux. A build on macOS has the real Metal.")
endif()
if(NOT APPLE AND NOT COLIBRI_METAL_STANDIN)
  return()
endif()

# The kernels travel as text and are compiled at run time, which needs no Xcode.
set(metal_text ${PROJECT_BINARY_DIR}/metal_source.cpp)
file(GLOB metal_inputs CONFIGURE_DEPENDS metal/* csrc/core/*.h)
add_custom_command(
  OUTPUT ${metal_text}
  COMMAND Python::Interpreter cmake/translate_metal.py embed metal/library.metal ${metal_text}
  DEPENDS cmake/translate_metal.py ${metal_inputs}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  VERBATIM)
target_sources(_native PRIVATE ${metal_text})
set_source_files_properties(${metal_text} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE ${backend_list} APPEND PROPERTY COMPILE_DEFINITIONS COLIBRI_HAS_METAL)

file(GLOB metal_host CONFIGURE_DEPENDS csrc/gpu/metal/*.mm)

if(APPLE)
  # gpuAddress and version 3.0 of the language came with macOS 13.
  if(NOT CMAKE_OSX_DEPLOYMENT_TARGET OR CMAKE_OSX_DEPLOYMENT_TARGET VERSION_LESS 13)
    set(CMAKE_OSX_DEPLOYMENT_TARGET 13.0 CACHE STRING "The oldest macOS to run on" FORCE)
  endif()
  enable_language(OBJCXX)
  add_library(metal_host OBJECT ${metal_host})
  set_target_properties(metal_host PROPERTIES
    OBJCXX_STANDARD 20 OBJCXX_STANDARD_REQUIRED ON OBJCXX_VISIBILITY_PRESET hidden)
  # macOS 15 deprecates fastMathEnabled, and macOS 13 lacks its successor.
  target_compile_options(metal_host PRIVATE
    ${cxx_options} -fobjc-arc -Wno-error=deprecated-declarations)
  target_link_libraries(metal_host PRIVATE colibri_options)
  # Without CoreGraphics, a command-line process may be given no device.
  target_link_libraries(_native PRIVATE
    metal_host "-framework Metal" "-framework Foundation" "-framework CoreGraphics")
else()
  include(tests/gpu/standin/standin.cmake)
  add_objective_cxx(_native ${metal_host})
  set_property(SOURCE ${backend_list} APPEND PROPERTY COMPILE_DEFINITIONS COLIBRI_METAL_STANDIN)
  target_link_libraries(_native PRIVATE colibri_standin)
  set_property(TARGET _native APPEND PROPERTY INSTALL_RPATH "$ORIGIN/standin")
endif()
