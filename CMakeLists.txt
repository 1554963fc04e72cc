cmake_minimum_required(VERSION 3.26)
project(infiniops_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/options.cmake)
include(cmake/operators.cmake)
configure_file(cmake/build_options.h.in generated/build_options.h @ONLY)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Sets `variable` to what a Python snippet prints.
function(infiniops_python variable snippet)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${snippet}"
    OUTPUT_VARIABLE printed OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${printed}" PARENT_SCOPE)
endfunction()

infiniops_python(JAXLIB_DIR "import jaxlib\nprint(jaxlib.__path__[0])")
infiniops_python(JAXLIB_VERSION "import jaxlib.version\nprint(jaxlib.version.__version__)")

function(infiniops_compile_settings target)
  target_include_directories(${target} PRIVATE csrc "${PROJECT_BINARY_DIR}/generated")
  target_include_directories(${target} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_definitions(${target} PRIVATE INFINIOPS_JAXLIB_VERSION="${JAXLIB_VERSION}")
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)
endfunction()

# One extension module a provider, so that one which cannot load leaves the others working.
function(infiniops_add_module name)
  nanobind_add_module(${name} NOMINSIZE ${ARGN})
  infiniops_compile_settings(${name})
  target_compile_definitions(${name} PRIVATE INFINIOPS_MODULE_NAME=${name})
  install(TARGETS ${name} LIBRARY DESTINATION infiniops_jax)
endfunction()

include(cmake/cpu.cmake)
include(cmake/nvcc.cmake)
include(cmake/cuda.cmake)
include(cmake/flash_attn.cmake)
