cmake_minimum_required(VERSION 3.18)
project(attn8 LANGUAGES CXX)

option(ATTN8_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "attn8 builds with GCC or Clang, on Linux or macOS")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Baseline code first and the widest instruction set last: where several files instantiate one
# library template, the linker keeps the first copy, which every CPU must be able to run.
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_DOMAIN attn8 NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp
  csrc/core/flash.cpp
  csrc/core/head.cpp
  csrc/core/problem.cpp
  csrc/core/schedule.cpp
  csrc/core/statistics.cpp
  csrc/core/team.cpp
  csrc/core/visibility.cpp
  csrc/isa/registry.cpp
  csrc/isa/scalar.cpp)

function(add_instruction_set name)
  target_sources(_native PRIVATE csrc/isa/${name}.cpp)
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE ATTN8_X86_KERNELS)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512_vnni -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()

target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 raises these inside its own AVX-512 headers.
  target_compile_options(_native PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
endif()

if(ATTN8_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION attn8/backends/cpu)
