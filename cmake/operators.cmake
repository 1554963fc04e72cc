# Decides which operators to build, and which sources they need.

# An operator is a header in csrc/ops whose struct has a kName.
set(ALL_OPERATORS "")
file(GLOB headers CONFIGURE_DEPENDS csrc/ops/*.h)
foreach(header IN LISTS headers)
  file(READ "${header}" text)
  if(text MATCHES "kName = \"([a-z0-9_]+)\"")
    list(APPEND ALL_OPERATORS ${CMAKE_MATCH_1})
  endif()
endforeach()
# Any run may need this private operator, so it is never pruned.
list(REMOVE_ITEM ALL_OPERATORS elementwise)

string(REGEX MATCHALL "[^,; ]+" wanted "${INFINIOPS_OPS}")
list(TRANSFORM wanted REPLACE "^flash_attn_func$" flash_attn_varlen_func)  # It runs as that one.
set(PRUNED_OPERATORS "")
if(NOT wanted STREQUAL "")
  foreach(name IN LISTS wanted)
    if(NOT name IN_LIST ALL_OPERATORS)
      list(JOIN ALL_OPERATORS ", " names)
      message(FATAL_ERROR "INFINIOPS_OPS names '${name}', which is no operator. Choose from: ${names}, flash_attn_func.")
    endif()
  endforeach()
  if(sample IN_LIST wanted)
    list(APPEND wanted pick_tokens)  # The engine's form of it.
  endif()
  if(flash_attn_varlen_func IN_LIST wanted)
    list(APPEND wanted flash_attn_backward)
  endif()
  set(PRUNED_OPERATORS ${ALL_OPERATORS})
  list(REMOVE_ITEM PRUNED_OPERATORS ${wanted})
  message(STATUS "Building only these operators: ${INFINIOPS_OPS}.")
endif()
list(TRANSFORM PRUNED_OPERATORS REPLACE ".+" "\"\\0\"" OUTPUT_VARIABLE PRUNED_NAMES)
list(JOIN PRUNED_NAMES ", " PRUNED_NAMES)

# Sets `variable` to the sources that match `pattern`, less those of pruned operators. An operator
# owns <operator>.<extension> and <operator>.<variant>.<extension>, the two attention operators
# share attention.<variant>.<extension>, and the two grouped products share
# grouped.<variant>.<extension>. Other files are always built.
function(infiniops_sources variable pattern)
  file(GLOB sources CONFIGURE_DEPENDS ${pattern})
  foreach(operator IN LISTS PRUNED_OPERATORS)
    # Every handler that writes in place may need copy's kernel: see Binder::InPlace.
    if(NOT operator STREQUAL "copy")
      list(FILTER sources EXCLUDE REGEX "/${operator}\\.[^/]+$")
    endif()
  endforeach()
  if(flash_attn_varlen_func IN_LIST PRUNED_OPERATORS AND flash_attn_with_kvcache IN_LIST PRUNED_OPERATORS)
    list(FILTER sources EXCLUDE REGEX "/attention\\.[^/]+$")
  endif()
  if(fused_experts IN_LIST PRUNED_OPERATORS AND grouped_mm IN_LIST PRUNED_OPERATORS)
    list(FILTER sources EXCLUDE REGEX "/grouped\\.[^/]+$")
  endif()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
