# The CUDA compiler, for the providers that run on a GPU.

set(OLDEST_NVCC 12.5)

# A validator for find_program. It adds why it turns a compiler down to the property UNUSABLE_NVCCS.
function(infiniops_check_nvcc is_usable nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE printed ERROR_QUIET)
  if(printed MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS OLDEST_NVCC)
    set(problem "is version ${CMAKE_MATCH_1}")
  else()
    # A toolkit may also be too old for the host's GCC or glibc, and then an empty file fails.
    separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
    foreach(host_compiler ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})
      list(APPEND flags "-ccbin=${host_compiler}")
    endforeach()
    file(TOUCH "${PROJECT_BINARY_DIR}/empty.cu")
    execute_process(COMMAND "${nvcc}" -c empty.cu ${flags} WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE printed)
    if(NOT failed)
      return()
    endif()
    string(REGEX MATCH "[^\n;]*(error|fatal)[^\n;]*" first_error "${printed}")
    set(problem "cannot compile on this machine (${first_error})")
  endif()
  set_property(GLOBAL APPEND PROPERTY UNUSABLE_NVCCS "${nvcc} ${problem}")
  set(${is_usable} FALSE PARENT_SCOPE)
endfunction()

# Sets NVCC to a compiler that works. Without one, it stops the build if the option `switch`
# is ON, and else sets NO_NVCC to the reason.
function(infiniops_find_nvcc switch)
  set_property(GLOBAL PROPERTY UNUSABLE_NVCCS "")
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(nvcc "${CMAKE_CUDA_COMPILER}")
    if(NOT nvcc)
      get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS ignored)
    endif()
    set(is_usable TRUE)
    infiniops_check_nvcc(is_usable "${nvcc}")
    if(NOT is_usable)
      set(nvcc "")
    endif()
  else()
    # NVIDIA's compiler wheels come first: ON in the environment makes pip bring them.
    infiniops_python(wheel_folders "import sys\nprint(*(p + '/nvidia/cu13/bin' for p in sys.path), sep=chr(59))")
    find_program(nvcc nvcc NO_CACHE VALIDATOR infiniops_check_nvcc
      HINTS ${wheel_folders} PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
    if(nvcc)
      set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
    endif()
  endif()
  set(NVCC "${nvcc}" PARENT_SCOPE)
  if(nvcc)
    return()
  endif()

  get_property(problems GLOBAL PROPERTY UNUSABLE_NVCCS)
  list(REMOVE_DUPLICATES problems)
  string(JOIN ", and " reason "there is no working nvcc of version ${OLDEST_NVCC} or later" ${problems})
  set(NO_NVCC "${reason}" PARENT_SCOPE)
  if(${switch} STREQUAL "ON")
    message(FATAL_ERROR "${switch} is ON, but ${reason}. Install a newer CUDA toolkit, or "
      "set ${switch}=ON in the environment of an isolated pip build, which then brings one.")
  endif()
endfunction()

# Sets `variable` to the compute capabilities that NVCC can write machine code for, such as 90.
function(infiniops_known_gpus variable)
  execute_process(COMMAND "${NVCC}" --list-gpu-code OUTPUT_VARIABLE printed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${printed}")
  set(${variable} ${known} PARENT_SCOPE)
endfunction()

# Sets `variable` to the architectures of a build for any GPU. A driver cannot compile the PTX of a
# compiler newer than itself, so every family that NVCC knows gets machine code.
function(infiniops_portable_architectures variable)
  infiniops_known_gpus(known)
  set(architectures 80 90-real)
  foreach(blackwell 100 120)
    if(blackwell IN_LIST known)
      list(APPEND architectures ${blackwell}-real)
    endif()
  endforeach()
  set(${variable} ${architectures} PARENT_SCOPE)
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
