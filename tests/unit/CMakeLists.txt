# The parts that need no plugin and no Python. `make test-unit` builds and runs their tests.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  add_custom_target(unit_tests COMMAND echo "Install GoogleTest, which is libgtest-dev on Debian" COMMAND false)
  return()
endif()

file(GLOB unit_sources CONFIGURE_DEPENDS *.cc)
add_executable(unit_tests EXCLUDE_FROM_ALL ${unit_sources} "${PROJECT_SOURCE_DIR}/csrc/trace/view.cc")
set_target_properties(unit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(unit_tests PRIVATE -O0)
target_link_directories(unit_tests PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(unit_tests PRIVATE core c10 torch_cpu GTest::gtest_main ${CMAKE_DL_LIBS})
