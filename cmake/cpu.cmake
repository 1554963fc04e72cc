# The CPU provider: one module for each instruction set. What they have in common is compiled once.

include(CheckCXXSymbolExists)

function(infiniops_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  infiniops_compile_settings(${name})
endfunction()

# The arguments after the name are object libraries.
function(infiniops_add_cpu_module instruction_set)
  infiniops_add_module(_cpu_${instruction_set} csrc/ffi/cpu_module.cc)
  target_link_libraries(_cpu_${instruction_set} PRIVATE cpu_handlers ${ARGN})
endfunction()

# The arguments after the sources are the compiler's options.
function(infiniops_add_kernels name sources)
  infiniops_add_objects(${name} ${sources})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
endfunction()

# Keeps the kernels that an operator runs, which are the other arguments, even if they are pruned.
macro(infiniops_keep_cpu_kernels operator)
  if(NOT "${operator}" IN_LIST PRUNED_OPERATORS)
    foreach(kernel ${ARGN})
      list(APPEND CPU_SOURCES "${PROJECT_SOURCE_DIR}/csrc/providers/cpu/${kernel}.cc")
    endforeach()
    list(REMOVE_DUPLICATES CPU_SOURCES)
  endif()
endmacro()

infiniops_sources(CPU_SOURCES csrc/providers/cpu/*.cc)
infiniops_keep_cpu_kernels(grouped_mm gemm)
infiniops_keep_cpu_kernels(fused_experts gemm quantized_gemm silu_and_mul gelu_and_mul gelu_tanh_and_mul)
infiniops_add_objects(cpu_handlers csrc/ffi/cpu_handlers.cc)
infiniops_add_kernels(cpu_baseline "${CPU_SOURCES}")
infiniops_add_cpu_module(baseline cpu_baseline)
# nanobind's library has a name that depends on the Python.
get_target_property(nanobind_library _cpu_baseline LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_link_libraries(cpu_handlers PRIVATE ${nanobind_library})

check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  infiniops_add_kernels(cpu_avx2 "${CPU_SOURCES}" ${avx2})
  infiniops_add_cpu_module(avx2 cpu_avx2)

  # Only gemm has a use for the BF16 instructions.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(gemm ${CPU_SOURCES})
  list(FILTER gemm INCLUDE REGEX "/gemm\\.cc$")
  list(FILTER CPU_SOURCES EXCLUDE REGEX "/gemm\\.cc$")
  infiniops_add_kernels(cpu_avx512 "${CPU_SOURCES}" ${avx512})
  infiniops_add_cpu_module(avx512 cpu_avx512)
  if(gemm)
    infiniops_add_kernels(cpu_avx512_gemm "${gemm}" ${avx512})
    target_link_libraries(_cpu_avx512 PRIVATE cpu_avx512_gemm)
    infiniops_add_kernels(cpu_avx512bf16_gemm "${gemm}" ${avx512} -mavx512bf16)
    infiniops_add_cpu_module(avx512bf16 cpu_avx512 cpu_avx512bf16_gemm)
  endif()
endif()
