cmake_minimum_required(VERSION 3.18...4.0)
project(jax_xhost LANGUAGES CXX)

option(XHOST_PYTHON "Build the Python module" ON)
option(XHOST_TESTS "Build the C++ tests" OFF)
option(XHOST_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Structs are filled by designated initializers, which zero the members that they leave out.
set(warnings -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${XHOST_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND warnings -Wno-restrict)  # GCC 12 raises it inside std::string.
endif()

add_compile_options(-fno-plt)  # A small transfer is mostly short calls into other libraries.

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS plugin/*.cc)
list(FILTER core_sources EXCLUDE REGEX "/plugin/bindings/")
add_library(xhost_core OBJECT ${core_sources})
if(SKBUILD OR XHOST_TESTS)  # Two large units build several times faster than forty small ones.
  set_target_properties(xhost_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 24)
endif()
target_include_directories(xhost_core PUBLIC plugin plugin/include)
target_compile_options(xhost_core PRIVATE ${warnings})
target_link_libraries(xhost_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# The PJRT plugin. It needs neither Python nor CUDA.
add_library(jax_xhost_pjrt SHARED)
target_link_libraries(jax_xhost_pjrt PRIVATE xhost_core)
target_link_options(jax_xhost_pjrt PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/plugin/pjrt/exports.map" "LINKER:-z,nodelete")
install(TARGETS jax_xhost_pjrt LIBRARY DESTINATION jax_xhost)
install(DIRECTORY plugin/include DESTINATION jax_xhost)

if(XHOST_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS plugin/bindings/*.cc)
  # The plugin exports only its table, so the module has its own copy of what bindings/net.cc uses.
  list(APPEND binding_sources plugin/net/address.cc plugin/net/tls.cc plugin/base/fd.cc plugin/base/text.cc)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jax_xhost ${binding_sources})
  target_include_directories(_native PRIVATE plugin plugin/include)
  target_compile_options(_native PRIVATE ${warnings})
  target_link_libraries(_native PRIVATE jax_xhost_pjrt ${CMAKE_DL_LIBS})
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS _native LIBRARY DESTINATION jax_xhost)
endif()

if(XHOST_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
