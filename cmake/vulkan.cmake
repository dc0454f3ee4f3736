# The Vulkan backend: the kernels of metal/ as SPIR-V, and the device in csrc/gpu/vulkan.

set(COLIBRI_VULKAN AUTO CACHE STRING
  "Build the Vulkan backend: ON, OFF, or AUTO (on Linux, where slangpy works)")
set_property(CACHE COLIBRI_VULKAN PROPERTY STRINGS AUTO ON OFF)

if(NOT COLIBRI_VULKAN)
  give_up_on(VULKAN "COLIBRI_VULKAN was OFF")
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  give_up_on(VULKAN "it is built on Linux")
endif()
# build_backend.py has pip install these, where they exist.
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "from importlib.metadata import version; version('slangpy'); version('vulkan-object')"
  RESULT_VARIABLE no_tools OUTPUT_QUIET ERROR_QUIET)
if(no_tools)
  string(CONCAT needs "its build needs the packages slangpy and vulkan-object, "
    "and slangpy needs glibc 2.34 or later and Python 3.14 or earlier")
  give_up_on(VULKAN "${needs}")
endif()

set(vulkan_folder ${CMAKE_CURRENT_BINARY_DIR}/vulkan)
file(MAKE_DIRECTORY ${vulkan_folder})
add_custom_command(OUTPUT ${vulkan_folder}/vulkan_core.h
  COMMAND Python::Interpreter cmake/make_vulkan_header.py ${vulkan_folder}/vulkan_core.h
  DEPENDS cmake/make_vulkan_header.py
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Writing Vulkan's header"
  VERBATIM)

file(GLOB shader_inputs CONFIGURE_DEPENDS
  metal/* cmake/*.py csrc/gpu/vulkan/slang/* csrc/core/elementary.h csrc/core/format_table.h)
add_custom_command(OUTPUT ${vulkan_folder}/shaders.cpp
  COMMAND Python::Interpreter cmake/make_spirv.py ${vulkan_folder}/shaders.cpp
  DEPENDS ${shader_inputs}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Compiling the kernels to SPIR-V"
  VERBATIM)

file(GLOB vulkan_sources CONFIGURE_DEPENDS csrc/gpu/vulkan/*.cpp)
add_library(colibri_vulkan STATIC
  ${vulkan_sources} ${vulkan_folder}/shaders.cpp ${vulkan_folder}/vulkan_core.h)
compile_together(colibri_vulkan)
set_source_files_properties(${vulkan_folder}/shaders.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(colibri_vulkan PRIVATE ${vulkan_folder})
# Most fields of Vulkan's structures are meant to be left zero.
target_compile_options(colibri_vulkan PRIVATE -Wno-missing-field-initializers)
target_link_libraries(colibri_vulkan PRIVATE colibri_options ${CMAKE_DL_LIBS})

target_link_libraries(_native PRIVATE colibri_vulkan)
set_property(SOURCE ${backend_list} APPEND PROPERTY COMPILE_DEFINITIONS COLIBRI_HAS_VULKAN)
