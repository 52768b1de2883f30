// The parts of XLA's foreign-function C ABI that the hand-back handler uses. Declaring them here
// keeps jaxlib out of the build. `make test-abi` compares them with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xhost::ffi {

// The version that jaxlib 0.10.2 has, and that later ones accept.
inline constexpr int kApiMajor = 0;
inline constexpr int kApiMinor = 3;
inline constexpr int kMetadataExtension = 1;
inline constexpr int kExecuteStage = 3;
inline constexpr int kFailedPrecondition = 9;

struct Error;
struct ExecutionContext;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extension_start;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t struct_size;
  Version api_version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct ErrorCreateArgs {
  size_t struct_size;
  Extension* extension_start;
  const char* message;
  int errc;
};

struct StreamGetArgs {
  size_t struct_size;
  Extension* extension_start;
  ExecutionContext* ctx;
  void* stream;
};

struct Api {
  size_t struct_size;
  Extension* extension_start;
  Version api_version;
  const void* internal_api;
  Error* (*Error_Create)(ErrorCreateArgs*);
  void* unused[3];
  Error* (*Stream_Get)(StreamGetArgs*);
};

struct Buffer {
  size_t struct_size;
  Extension* extension_start;
  int dtype;
  void* data;
};

struct Values {  // XLA_FFI_Args and XLA_FFI_Rets
  size_t struct_size;
  Extension* extension_start;
  int64_t size;
  int* types;
  void** values;
};

struct CallFrame {
  size_t struct_size;
  Extension* extension_start;
  const Api* api;
  ExecutionContext* ctx;
  int stage;
  Values args;
  Values rets;
};

}  // namespace xhost::ffi
