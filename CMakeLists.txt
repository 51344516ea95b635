cmake_minimum_required(VERSION 3.26)

# Microsoft's own compiler has no vector types, so on Windows the default is clang-cl.
if(CMAKE_HOST_WIN32 AND NOT CMAKE_GENERATOR_TOOLSET)
  if(CMAKE_GENERATOR MATCHES "Visual Studio")
    set(CMAKE_GENERATOR_TOOLSET ClangCL)
  elseif(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
    set(CMAKE_CXX_COMPILER clang-cl)
  endif()
endif()
project(attn8 LANGUAGES CXX)

option(ATTN8_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(ATTN8_ONLY "$ENV{ATTN8_ONLY}" CACHE STRING "Build only these instruction sets; empty for all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

include(csrc/sources.cmake)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_DOMAIN attn8 NB_SUPPRESS_WARNINGS
  csrc/bindings/attention.cpp csrc/bindings/convolution.cpp csrc/bindings/guards.cpp
  csrc/bindings/linear.cpp csrc/bindings/module.cpp csrc/bindings/pages.cpp
  csrc/bindings/program.cpp)
attn8_add_sources(_native)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

if(ATTN8_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION attn8/backends/cpu)
