# The core, and each instruction set that the toolchain can build, for any target that needs them.
#
# Baseline code comes first and the widest set last: where several files instantiate one library
# template, the linker keeps the first copy, which every CPU must be able to run.
set(attn8_root ${CMAKE_CURRENT_LIST_DIR})

# On Windows, GCC's build crashes when a thread that has used thread-local memory ends.
if(NOT (CMAKE_CXX_COMPILER_ID MATCHES "Clang" OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT WIN32)))
  message(FATAL_ERROR "attn8's kernels need GCC or clang; on Windows, clang-cl")
endif()

# clang-cl takes clang's own flags behind a prefix.
function(attn8_gnu_flags result)
  if(MSVC)
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  set(${result} ${ARGN} PARENT_SCOPE)
endfunction()

# An old assembler may lack instructions whose flag the compiler takes.
function(attn8_probe name instruction flags)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/probes)
  file(WRITE ${folder}/${name}.cpp "void probe() { __asm__(\"${instruction}\"); }\n")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(attn8_builds_${name} ${folder} ${folder}/${name}.cpp COMPILE_DEFINITIONS ${flags})
endfunction()

# Called by isa/sets.cmake, in the scope of attn8_add_sources.
function(attn8_instruction_set family name instruction)
  if(NOT family STREQUAL target_family)
    return()
  endif()
  if(family STREQUAL "x86")
    list(TRANSFORM ARGN PREPEND -m OUTPUT_VARIABLE flags)
  else()
    string(JOIN + flags -march=armv8.2-a ${ARGN})
  endif()
  attn8_gnu_flags(flags ${flags})
  string(JOIN " " features ${ARGN})
  if(ATTN8_ONLY AND NOT name IN_LIST ATTN8_ONLY)
    set(rows "${rows}    {\"${name}\", nullptr, \"${features}\"},\n" PARENT_SCOPE)
    return()
  elseif(is_modelled)
    set(flags "")
  else()
    attn8_probe(${name} "${instruction}" "${flags}")
  endif()

  if(is_modelled OR attn8_builds_${name})
    target_sources(${target} PRIVATE ${attn8_root}/isa/${name}.cpp)
    set_source_files_properties(${attn8_root}/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
    set(declarations "${declarations}extern const Kernel kernel_${name};\n" PARENT_SCOPE)
    set(kernel &kernel_${name})
  else()
    message(STATUS "attn8 leaves out ${name}, which this toolchain cannot build")
    set(kernel nullptr)
  endif()
  set(rows "${rows}    {\"${name}\", ${kernel}, \"${features}\"},\n" PARENT_SCOPE)
endfunction()

# With MODELLED, the x86 sets get no flags, because their instructions are software.
function(attn8_add_sources target)
  foreach(name core/convolution core/image
      core/direct core/flash core/head core/kv_buffer core/linear core/pages core/problem
      core/program core/rotation core/schedule core/spans core/stage core/stage_attention
      core/stage_bounds core/statistics core/threads core/two_masks core/visibility core/weights
      tolerance/arranged tolerance/dense tolerance/estimate tolerance/forecast tolerance/groups
      tolerance/prefixes tolerance/sample tolerance/selection tolerance/sorting tolerance/sparse
      tolerance/tolerance isa/registry isa/scalar)
    target_sources(${target} PRIVATE ${attn8_root}/${name}.cpp)
  endforeach()

  set(processor ${CMAKE_SYSTEM_PROCESSOR})
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  endif()
  set(target_family other)
  if(processor MATCHES "^(x86_64|AMD64|amd64)$")
    set(target_family x86)
  elseif(processor MATCHES "^(aarch64|arm64)$")
    set(target_family arm)
  endif()
  if("MODELLED" IN_LIST ARGN)
    set(is_modelled TRUE)
  endif()
  set(declarations "extern const Kernel kernel_scalar;\n")
  set(rows "    {\"scalar\", &kernel_scalar, \"\"},\n")
  include(${attn8_root}/isa/sets.cmake)
  configure_file(${attn8_root}/isa/listed.h.in generated/isa/listed.h @ONLY)

  set(options -Wall -Wextra -ffp-contract=fast -fno-math-errno)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 raises these inside its own AVX-512 headers.
    list(APPEND options -Wno-uninitialized -Wno-maybe-uninitialized)
    # Scheduling before register allocation, which Arm has by default, spills accumulators.
    list(APPEND options -fno-schedule-insns)
    # So does reordering the additions of an unrolled loop.
    list(APPEND options -fno-tree-reassoc -fno-tree-ter)
    # A short loop of vector copies would become a string instruction, which is slow to start.
    list(APPEND options -fno-tree-loop-distribute-patterns)
  elseif(MSVC)
    # Its -Wall stands for every warning there is.
    list(REMOVE_ITEM options -Wall -Wextra)
  endif()
  attn8_gnu_flags(options ${options})
  target_compile_options(${target} PRIVATE ${options})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${WIN32}>:NOMINMAX>)
  target_include_directories(${target} PRIVATE
    ${attn8_root} ${attn8_root}/../src/attn8 ${CMAKE_CURRENT_BINARY_DIR}/generated)
endfunction()
