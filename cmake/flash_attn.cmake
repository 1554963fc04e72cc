# Decides whether to build the adapter for an installed flash-attn, and builds it against its torch.

set(is_required FALSE)
if(INFINIOPS_FLASH_ATTN STREQUAL "ON")
  set(is_required TRUE)
elseif(INFINIOPS_FLASH_ATTN STREQUAL "OFF" OR INFINIOPS_CUDA STREQUAL "OFF")
  return()
endif()

set(providers "${PROJECT_SOURCE_DIR}/infiniops_jax/providers")
set(record "${PROJECT_BINARY_DIR}/_flash_attn.json")
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -c
    "import runpy, sys\nsys.path.insert(0, sys.argv.pop(1))\nrunpy.run_module('linked.build', run_name='__main__')"
    "${providers}" "${providers}/linked/flash_attn.yaml" "${record}" ${PRUNED_OPERATORS}
  OUTPUT_VARIABLE report COMMAND_ERROR_IS_FATAL ANY)
foreach(key error warning resolved runtime_folder cxx11_abi)
  string(JSON flash_${key} ERROR_VARIABLE absent GET "${report}" ${key})
endforeach()

if(flash_error AND is_required)
  message(FATAL_ERROR "INFINIOPS_FLASH_ATTN is ON, but ${flash_error}. The build links to the "
    "flash-attn that is already in the environment: activate that, or add --no-build-isolation.")
elseif(flash_error)
  message(STATUS "Leaving the flash_attn provider out: ${flash_error}.")
  return()
elseif(NOT flash_resolved)
  message(STATUS "No operator of this build uses flash-attn.")
  return()
elseif(flash_warning)
  message(WARNING "${flash_warning}.")
endif()

infiniops_find_nvcc(INFINIOPS_FLASH_ATTN)
if(NOT NVCC)
  message(STATUS "Leaving the flash_attn provider out: ${NO_NVCC}.")
  return()
endif()
message(STATUS "Building the flash_attn provider for ${flash_resolved}.")

# Its own kernels only check indices and copy, so one build serves every GPU.
infiniops_portable_architectures(CMAKE_CUDA_ARCHITECTURES)
infiniops_enable_cuda()
infiniops_sources(sources csrc/providers/flash_attn/*.c[cu])
infiniops_add_cuda_module(_flash_attn csrc/ffi/flash_attn_module.cc csrc/providers/cuda/device.cu ${sources})

cmake_path(GET flash_runtime_folder PARENT_PATH torch)
target_include_directories(_flash_attn SYSTEM PRIVATE "${torch}/include")
target_compile_features(_flash_attn PRIVATE cxx_std_20)  # For newer torch's headers.
target_compile_definitions(_flash_attn PRIVATE _GLIBCXX_USE_CXX11_ABI=${flash_cxx11_abi})
# Torch's checks hold their file's name.
target_compile_options(_flash_attn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${torch}=torch>")
# flash-attn itself is not linked: its file has no SONAME, so its path would end up in the module.
# The loader opens it, after `import torch` has loaded these from wherever torch is.
foreach(library c10 c10_cuda torch_cpu)
  target_link_libraries(_flash_attn PRIVATE "${flash_runtime_folder}/lib${library}.so")
endforeach()
set_target_properties(_flash_attn PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
install(FILES "${record}" DESTINATION infiniops_jax)
