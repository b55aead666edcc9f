cmake_minimum_required(VERSION 3.20)
project(driver LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

set(csrc ${CMAKE_CURRENT_LIST_DIR}/../../csrc)
include(${csrc}/builds.cmake)
add_executable(driver driver.cpp ${csrc}/attention/schedule.cpp ${csrc}/linear/schedule.cpp ${csrc}/runtime.cpp)
target_include_directories(driver PRIVATE ${csrc})
target_link_libraries(driver PRIVATE ${KVFOLD_BUILDS} ${CMAKE_DL_LIBS})
