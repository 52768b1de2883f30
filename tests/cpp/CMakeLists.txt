# Tests of the core that need no Python. run.sh builds and runs them under the sanitizers.
option(XHOST_FUZZ "Build the libFuzzer target; needs Clang" OFF)

find_package(GTest REQUIRED)
include(GoogleTest)

target_precompile_headers(xhost_core PRIVATE precompiled.h)

add_library(xhost_wire_rig OBJECT wire_rig.cc wire_script.cc)
target_link_libraries(xhost_wire_rig PUBLIC xhost_core)
target_compile_options(xhost_wire_rig PRIVATE ${warnings})
target_compile_definitions(xhost_wire_rig PRIVATE
  XHOST_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/wire_corpus.txt")

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
add_executable(xhost_tests cluster.cc ${test_sources})
target_link_libraries(xhost_tests PRIVATE xhost_core xhost_wire_rig GTest::gtest_main)
target_precompile_headers(xhost_tests PRIVATE precompiled.h <gtest/gtest.h>)
# Optimizing the assertions would take far longer than running them does.
target_compile_options(xhost_tests PRIVATE ${warnings} -O0)
gtest_discover_tests(xhost_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES TIMEOUT 120)

if(XHOST_FUZZ)
  target_compile_options(xhost_core PRIVATE -fsanitize=fuzzer-no-link)
  target_link_options(xhost_core INTERFACE -fsanitize=fuzzer-no-link)
  add_executable(xhost_fuzz_wire fuzz_wire.cc)
  target_link_libraries(xhost_fuzz_wire PRIVATE xhost_core xhost_wire_rig)
  target_compile_options(xhost_fuzz_wire PRIVATE ${warnings})
  target_link_options(xhost_fuzz_wire PRIVATE -fsanitize=fuzzer)
endif()
