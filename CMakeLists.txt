cmake_minimum_required(VERSION 3.25)
project(torch_tpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/StructuredOps.cmake)

function(ask_python variable code)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.metadata, importlib.util, sys; print(${code})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

function(find_python_package variable name)
  ask_python(folder "importlib.util.find_spec('${name}').submodule_search_locations[0]")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(TORCH_DIR torch)
find_python_package(PLUGIN_DIR xla_plugins.xla_cpu_pjrt)
ask_python(TORCH_VERSION "importlib.metadata.version('torch').partition('+')[0]")

# A wheel of torch holds its headers. conda puts them with the environment's others.
ask_python(ENVIRONMENT_DIR "sys.prefix")
find_path(TORCH_HEADERS ATen/ATen.h PATHS "${TORCH_DIR}/include" "${ENVIRONMENT_DIR}/include"
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

set(GENERATED "${CMAKE_BINARY_DIR}/generated")
write_structured_ops("${TORCH_HEADERS}" "${GENERATED}/structured_ops.h")
file(CONFIGURE OUTPUT "${GENERATED}/_build.py" CONTENT "TORCH_VERSION = \"${TORCH_VERSION}\"\n")

include_directories(csrc)
include_directories(SYSTEM "${GENERATED}" "${TORCH_HEADERS}" "${TORCH_DIR}/include/kineto"
                    "${PLUGIN_DIR}/include")
add_compile_options(-Wall -Wno-missing-field-initializers "-fmacro-prefix-map=${CMAKE_SOURCE_DIR}/=")

# Parsing PyTorch's headers takes most of a build. So each target is compiled as two large
# files. With this option off, a target shares one precompiled header, which is quicker after a small
# change.
option(TORCH_TPU_UNITY "Compile each target as two large files" ON)

function(share_headers target)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" TABLE HEADERS)
  if(NOT TORCH_TPU_UNITY)
    target_precompile_headers(${target} PRIVATE ${layer_HEADERS})
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  math(EXPR half "(${count} + 1) / 2")
  # The files of a family all give their table the same name, which a macro then makes unique.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${half}
                                             UNITY_BUILD_UNIQUE_ID "${layer_TABLE}")
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS
     csrc/base/*.cc csrc/pjrt/*.cc csrc/hlo/*.cc csrc/cache/*.cc csrc/padding/*.cc
     csrc/padding/rules/*.cc csrc/sharding/*.cc csrc/vote/*.cc csrc/tape/*.cc
     csrc/padding_policy/*.cc csrc/execute/*.cc)
add_library(core OBJECT ${core_sources})
share_headers(core TABLE kRules HEADERS <c10/core/Scalar.h> <algorithm> <functional> <vector>)

# Lowerings run once per shape, so the time to build them matters more than their speed.
file(GLOB lower_sources CONFIGURE_DEPENDS csrc/lower/*.cc csrc/lower/ops/*.cc)
add_library(lower OBJECT ${lower_sources})
target_compile_options(lower PRIVATE -Og)
share_headers(lower TABLE kOps HEADERS <c10/core/Scalar.h> <algorithm> <functional> <variant>)

file(GLOB torch_sources CONFIGURE_DEPENDS
     csrc/device/*.cc csrc/trace/*.cc csrc/dispatch/*.cc csrc/distributed/*.cc csrc/tools/*.cc
     csrc/python/*.cc)
python_add_library(_C MODULE WITH_SOABI ${torch_sources})
share_headers(_C HEADERS <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
# No search path is recorded: importing torch has loaded these libraries by the time we need them.
target_link_directories(_C PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE core lower c10 torch_cpu torch_python ${CMAKE_DL_LIBS})

install(TARGETS _C DESTINATION torch_tpu)
install(FILES "${GENERATED}/_build.py" DESTINATION torch_tpu)

add_subdirectory(tests/unit)
