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

# One extension module a provider, so that one which cannot load leaves the others working.
function(infiniops_add_module name)
  nanobind_add_module(${name} NOMINSIZE ${ARGN})
  target_include_directories(${name} PRIVATE csrc "${PROJECT_BINARY_DIR}/generated")
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_definitions(${name} PRIVATE
    INFINIOPS_MODULE_NAME=${name} INFINIOPS_JAXLIB_VERSION="${JAXLIB_VERSION}")
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)
  install(TARGETS ${name} LIBRARY DESTINATION infiniops_jax)
endfunction()

infiniops_sources(CPU_SOURCES csrc/providers/cpu/*.cc)
infiniops_add_module(_cpu_baseline csrc/ffi/cpu_module.cc ${CPU_SOURCES})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  infiniops_add_module(_cpu_avx2 csrc/ffi/cpu_module.cc ${CPU_SOURCES})
  target_compile_options(_cpu_avx2 PRIVATE -mavx2 -mfma -mf16c -ffp-contract=fast)
endif()

include(cmake/nvcc.cmake)
include(cmake/cuda.cmake)
include(cmake/flash_attn.cmake)
