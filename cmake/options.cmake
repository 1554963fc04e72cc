# Reads the build options that docs/installing.md describes.

# A define wins over the environment. Neither is cached, so a kept build folder follows a change.
# What was given goes into GIVEN_OPTIONS, so that a rebuild command can keep it.
set(GIVEN_OPTIONS "")
macro(infiniops_option name environment_name)
  set(given "${${name}}")
  unset(${name} CACHE)
  if(given STREQUAL "")
    set(given "$ENV{${environment_name}}")
  endif()
  set(${name} "${given}")
  if(NOT given STREQUAL "")
    string(APPEND GIVEN_OPTIONS "{\"${environment_name}\", R\"(${given})\"}, ")
  endif()
endmacro()

infiniops_option(INFINIOPS_OPS INFINIOPS_OPS)
infiniops_option(INFINIOPS_CUDA INFINIOPS_CUDA)
infiniops_option(CMAKE_CUDA_ARCHITECTURES CUDAARCHS)
