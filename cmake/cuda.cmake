# Decides whether to build the CUDA provider, and for which GPUs.

if(INFINIOPS_CUDA STREQUAL "OFF")
  return()
endif()

# The compute capabilities of this machine's GPUs that the kernels can run on, such as 90.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE reported ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" local_gpus "${reported}")
list(TRANSFORM local_gpus REPLACE "\\." "")
list(FILTER local_gpus EXCLUDE REGEX "^[0-7][0-9]$")
list(REMOVE_DUPLICATES local_gpus)

infiniops_find_nvcc(INFINIOPS_CUDA)
if(NOT HAS_NVCC)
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

infiniops_enable_cuda()
infiniops_sources(CUDA_SOURCES csrc/providers/cuda/*.cu)
infiniops_add_cuda_module(_cuda csrc/ffi/cuda_module.cc ${CUDA_SOURCES})
string(JOIN "," built ${CMAKE_CUDA_ARCHITECTURES})
target_compile_definitions(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:INFINIOPS_CUDA_ARCHITECTURES="${built}">)
