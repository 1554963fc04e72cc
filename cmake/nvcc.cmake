# The CUDA compiler, for the providers that run on a GPU.

# Sets HAS_NVCC. Without one, it stops the build if the option `switch` is ON.
function(infiniops_find_nvcc switch)
  # NVIDIA's compiler wheels come first: ON in the environment makes pip bring them.
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    infiniops_python(wheel_folders "import sys\nprint(*(p + '/nvidia/cu13/bin' for p in sys.path), sep=chr(59))")
    find_program(nvcc nvcc NO_CACHE HINTS ${wheel_folders} PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
    if(nvcc)
      set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
    endif()
  endif()
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(HAS_NVCC TRUE PARENT_SCOPE)
  elseif(${switch} STREQUAL "ON")
    message(FATAL_ERROR "${switch} is ON, but there is no nvcc. Install the CUDA toolkit, or "
      "set ${switch}=ON in the environment of an isolated pip build, which then brings one.")
  endif()
endfunction()

macro(infiniops_enable_cuda)
  # The wheels keep their libraries in lib, and nvcc looks in lib64. It goes in CUDAFLAGS, since
  # CMake tests the compiler with that alone when it is set.
  if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${CMAKE_MATCH_1}/lib\"")
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  unset(CMAKE_CUDA_ARCHITECTURES CACHE)
  message(STATUS "CUDA compiler: ${CMAKE_CUDA_COMPILER}")
endmacro()

function(infiniops_add_cuda_module name)
  infiniops_add_module(${name} ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endfunction()
