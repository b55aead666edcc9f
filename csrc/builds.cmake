# Compiles the kernels once per instruction set, each in a namespace of its own.
function(kvfold_add_build name)
  add_library(kernels_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/build.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KVFOLD_BUILD=${name})
  # No contraction: every build has to round as the reference encoder does.
  target_compile_options(kernels_${name} PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-exceptions ${ARGN})
  set(KVFOLD_BUILDS ${KVFOLD_BUILDS} kernels_${name} PARENT_SCOPE)
endfunction()

include(CheckCXXSourceCompiles)
foreach(machine x86_64 aarch64)
  check_cxx_source_compiles("
    #ifndef __${machine}__
    #error
    #endif
    int main() {}" KVFOLD_IS_${machine})
endforeach()

kvfold_add_build(portable)
if(KVFOLD_IS_aarch64)
  kvfold_add_build(neon -DKVFOLD_NEON)
elseif(KVFOLD_IS_x86_64)
  kvfold_add_build(avx2 -mavx2 -mfma -mf16c)
  kvfold_add_build(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c)
endif()
