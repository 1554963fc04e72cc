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

macro(infiniops_switch name)
  infiniops_option(${name} ${name})
  string(TOUPPER "${${name}}" ${name})
  if(NOT ${name} MATCHES "^(|AUTO|ON|OFF)$")
    message(FATAL_ERROR "${name} must be AUTO, ON or OFF, got '${${name}}'.")
  endif()
endmacro()

infiniops_option(INFINIOPS_OPS INFINIOPS_OPS)
infiniops_switch(INFINIOPS_CUDA)
infiniops_switch(INFINIOPS_FLASH_ATTN)
infiniops_option(CMAKE_CUDA_ARCHITECTURES CUDAARCHS)
