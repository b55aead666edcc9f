# Compiles the kernels once per instruction set, each in a namespace of its own.
function(kvfold_add_build name sources)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(kernels_${name} OBJECT ${sources})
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

set(all_kernels build.cpp linear/kernel.cpp)
kvfold_add_build(portable "${all_kernels}")
if(KVFOLD_IS_aarch64)
  kvfold_add_build(neon "${all_kernels}" -DKVFOLD_NEON)
  kvfold_add_build(neon_dotprod linear/kernel.cpp -DKVFOLD_NEON -DKVFOLD_DOTPROD -march=armv8.2-a+dotprod)
  kvfold_add_build(neon_i8mm linear/kernel.cpp -DKVFOLD_NEON -DKVFOLD_DOTPROD -DKVFOLD_I8MM -march=armv8.2-a+dotprod+i8mm)
elseif(KVFOLD_IS_x86_64)
  kvfold_add_build(avx2 "${all_kernels}" -mavx2 -mfma -mf16c)
  kvfold_add_build(avx512 "${all_kernels}" -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c)
endif()
