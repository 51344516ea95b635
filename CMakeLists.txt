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

include(csrc/sources.cmake)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_DOMAIN attn8 NB_SUPPRESS_WARNINGS
  csrc/bindings/attention.cpp csrc/bindings/linear.cpp csrc/bindings/module.cpp
  csrc/bindings/pages.cpp)
attn8_add_sources(_native)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

if(ATTN8_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION attn8/backends/cpu)
