cmake_minimum_required(VERSION 3.20)
project(kvfold LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR
    "kvfold needs a C++17 compiler, GCC or Clang, and found none. Install one (g++ on Debian, the Xcode command "
    "line tools on macOS), or set KVFOLD_NO_NATIVE=1 to install only the much slower PyTorch backend.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(csrc/builds.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/runtime.cpp
  csrc/attention/bindings.cpp csrc/attention/call.cpp csrc/attention/schedule.cpp
  csrc/attention/sparse_schedule.cpp csrc/attention/step.cpp
  csrc/program/bindings.cpp csrc/program/experts.cpp csrc/program/mixing.cpp csrc/program/operations.cpp
  csrc/program/program.cpp csrc/program/stamp.cpp
  csrc/delta/bindings.cpp csrc/linear/bindings.cpp csrc/linear/schedule.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${KVFOLD_BUILDS} ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION kvfold)
