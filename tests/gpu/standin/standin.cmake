# The stand-in framework and the emulator as one shared library, colibri_standin, with the tools
# that it runs laid out beside it as they are in the source tree.
find_program(COLIBRI_CLANG clang++-19)
if(NOT COLIBRI_CLANG)
  message(FATAL_ERROR "COLIBRI_METAL_STANDIN needs clang++-19 on the PATH (Debian: clang-19).")
endif()

set(standin_source ${CMAKE_CURRENT_LIST_DIR})
set(standin_output ${PROJECT_BINARY_DIR}/standin)

# Only clang has ARC, and CMake's own OBJCXX support would have it link the target too.
function(add_objective_cxx target)
  set(flags -std=c++20 -O2 -fPIC -fobjc-runtime=objfw -fobjc-arc ${cxx_options}
    -I${standin_source}/include -I${standin_source}/system -I${PROJECT_SOURCE_DIR}/csrc)
  # A stand-in method need not use all that Apple's is given.
  list(APPEND flags -Wno-unused-parameter)
  if(COLIBRI_SANITIZE)
    # The sanitizers' runtime is gcc's, which lacks this check.
    list(APPEND flags -fno-sanitize=function)
  endif()
  foreach(source ${ARGN})
    cmake_path(GET source STEM name)
    set(object ${PROJECT_BINARY_DIR}/${target}_${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${COLIBRI_CLANG} "${flags}"
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
endfunction()

file(GLOB standin_cxx CONFIGURE_DEPENDS ${standin_source}/*.cpp tests/gpu/emulator/*.cpp)
file(GLOB standin_objective_cxx CONFIGURE_DEPENDS ${standin_source}/*.mm)
add_library(colibri_standin SHARED ${standin_cxx})
add_objective_cxx(colibri_standin ${standin_objective_cxx})
set_target_properties(colibri_standin PROPERTIES
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${standin_output})
target_compile_definitions(colibri_standin PRIVATE
  STANDIN_PYTHON="${Python_EXECUTABLE}" STANDIN_SANITIZE="${COLIBRI_SANITIZE}")
target_link_libraries(colibri_standin PRIVATE colibri_options ${CMAKE_DL_LIBS})
install(TARGETS colibri_standin LIBRARY DESTINATION colibri_py/standin)

file(GLOB standin_tools CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  cmake/*.py
  csrc/gpu/cuda/msl_types.h
  tests/gpu/checker/*.py
  tests/gpu/checker/metal_stdlib
  tests/gpu/emulator/*.h
  tests/gpu/emulator/*.py
  tests/gpu/standin/build_library.py)
foreach(tool ${standin_tools})
  cmake_path(GET tool PARENT_PATH folder)
  configure_file(${tool} ${standin_output}/${tool} COPYONLY)
  install(FILES ${tool} DESTINATION colibri_py/standin/${folder})
endforeach()
