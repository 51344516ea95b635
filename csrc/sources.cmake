# The core and every instruction set of the target architecture, for any target that needs them.
#
# Baseline code comes first and the widest set last: where several files instantiate one library
# template, the linker keeps the first copy, which every CPU must be able to run.
set(attn8_root ${CMAKE_CURRENT_LIST_DIR})

# With MODELLED, the x86 sets get no flags, because their instructions are software.
function(attn8_add_sources target)
  foreach(name core/direct core/flash core/head core/linear core/pages core/problem
      core/schedule core/statistics core/threads core/visibility tolerance/arranged
      tolerance/forecast tolerance/groups tolerance/prefixes tolerance/sample tolerance/selection
      tolerance/sorting tolerance/tolerance isa/registry isa/scalar)
    target_sources(${target} PRIVATE ${attn8_root}/${name}.cpp)
  endforeach()

  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(sets avx2 avx_vnni avx512_vnni amx)
    if(NOT "MODELLED" IN_LIST ARGN)
      set(avx2 -mavx2 -mfma -mf16c)
      set(avx_vnni ${avx2} -mavxvnni)
      set(avx512_vnni -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
      set(amx ${avx512_vnni} -mamx-tile -mamx-int8)
    endif()
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set(sets neon_dotprod neon_i8mm)
    set(neon_dotprod -march=armv8.2-a+dotprod)
    set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
  endif()
  foreach(name ${sets})
    target_sources(${target} PRIVATE ${attn8_root}/isa/${name}.cpp)
    set_source_files_properties(${attn8_root}/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${${name}}")
  endforeach()

  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${attn8_root})
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 raises these inside its own AVX-512 headers.
    target_compile_options(${target} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
    # Scheduling before register allocation, which Arm has by default, spills accumulators.
    target_compile_options(${target} PRIVATE -fno-schedule-insns)
  endif()
endfunction()
