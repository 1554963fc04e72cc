# Decides whether to build the CUDA provider, with which compiler, and for which GPUs.

string(TOUPPER "${INFINIOPS_CUDA}" INFINIOPS_CUDA)
if(NOT INFINIOPS_CUDA MATCHES "^(|AUTO|ON|OFF)$")
  message(FATAL_ERROR "INFINIOPS_CUDA must be AUTO, ON or OFF, got '${INFINIOPS_CUDA}'.")
elseif(INFINIOPS_CUDA STREQUAL "OFF")
  return()
endif()

# The compute capabilities of this machine's GPUs that the kernels can run on, such as 90.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE reported ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" local_gpus "${reported}")
list(TRANSFORM local_gpus REPLACE "\\." "")
list(FILTER local_gpus EXCLUDE REGEX "^[0-7][0-9]$")
list(REMOVE_DUPLICATES local_gpus)

# NVIDIA's compiler wheels come first: INFINIOPS_CUDA=ON in the environment makes pip bring them.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  infiniops_python(wheel_folders "import sys\nprint(*(p + '/nvidia/cu13/bin' for p in sys.path), sep=chr(59))")
  find_program(nvcc nvcc NO_CACHE HINTS ${wheel_folders} PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
  endif()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  if(INFINIOPS_CUDA STREQUAL "ON")
    message(FATAL_ERROR "INFINIOPS_CUDA is ON, but there is no nvcc. Install the CUDA toolkit, or "
      "set INFINIOPS_CUDA=ON in the environment of an isolated pip build, which then brings one.")
  endif()
  message(STATUS "No nvcc: leaving the CUDA provider out.")
  return()
elseif(NOT INFINIOPS_CUDA STREQUAL "ON" AND NOT local_gpus)
  message(STATUS "No GPU of sm_80 or later: leaving the CUDA provider out.")
  return()
endif()

set(requested "${CMAKE_CUDA_ARCHITECTURES}")
if(requested MATCHES "^(|native)$" AND local_gpus)
  list(TRANSFORM local_gpus APPEND "-real" OUTPUT_VARIABLE requested)
elseif(requested STREQUAL "")
  set(requested 80 90)
endif()
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(architecture IN LISTS requested)
  if(NOT architecture MATCHES "^([89][0-9]|[1-9][0-9][0-9])[af]?(-real|-virtual)?$")
    message(FATAL_ERROR "A CUDA architecture must be 80 or later, such as 86-real or 90, got "
      "'${architecture}'. Set CUDAARCHS or CMAKE_CUDA_ARCHITECTURES.")
  endif()
  # Hopper's own instructions need sm_90a, whose PTX no other GPU can use.
  string(REGEX REPLACE "^90(-real)?$" "90a-real" architecture "${architecture}")
  list(APPEND CMAKE_CUDA_ARCHITECTURES "${architecture}")
endforeach()
message(STATUS "Building the CUDA provider for ${CMAKE_CUDA_ARCHITECTURES}.")

# The wheels keep their libraries in lib, and nvcc looks in lib64.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${CMAKE_MATCH_1}/lib\"")
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
unset(CMAKE_CUDA_ARCHITECTURES CACHE)
message(STATUS "CUDA compiler: ${CMAKE_CUDA_COMPILER}")

infiniops_sources(CUDA_SOURCES csrc/providers/cuda/*.cu)
infiniops_add_module(_cuda csrc/ffi/cuda_module.cc ${CUDA_SOURCES})
string(JOIN "," built ${CMAKE_CUDA_ARCHITECTURES})
target_compile_definitions(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:INFINIOPS_CUDA_ARCHITECTURES="${built}">)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
