cmake_minimum_required(VERSION 3.18)
project(attn8_runner LANGUAGES CXX)

option(MODELLED "Run x86's vector and tile instructions in software" OFF)

include(../../csrc/sources.cmake)
add_executable(runner main.cpp products.cpp)
target_link_options(runner PRIVATE -pthread)
if(MODELLED)
  target_include_directories(runner PRIVATE model)
  # Unoptimised, since code for vectors that the CPU lacks takes minutes to optimise.
  target_compile_options(runner PRIVATE -Wno-psabi -Og)
  attn8_add_sources(runner MODELLED)
else()
  attn8_add_sources(runner)
  target_link_options(runner PRIVATE -static)
endif()
