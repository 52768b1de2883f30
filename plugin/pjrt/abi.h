// The parts of the PJRT C ABI that we use, for 64-bit Linux. PJRT only ever appends to its table
// and its structs. `make test-abi` compares these declarations with the real pjrt_c_api.h.
#pragma once

#include <cstddef>
#include <cstdint>

struct PJRT_Buffer;
struct PJRT_Client;

namespace xhost::pjrt {

struct PluginError;  // PJRT_Error
struct Event;
struct Device;
struct DeviceDescription;

struct Header {
  size_t struct_size;
  const void* extension_start;
};

struct ApiHead {  // How PJRT_Api begins. Function pointers follow.
  Header header;
  Header version_header;
  int major_version;
  int minor_version;
};

// X(name of the function without "PJRT_", its offset in PJRT_Api, members of its argument struct)
// clang-format off
#define XHOST_PJRT_FUNCTIONS(X)                                                                    \
  X(Error_Destroy, 40, PluginError* error;)                                                        \
  X(Error_Message, 48, const PluginError* error; const char* message; size_t message_size;)        \
  X(Event_Destroy, 80, Event* event;)                                                              \
  X(Event_OnReady, 112, Event* event; void (*callback)(PluginError*, void*); void* user_arg;)      \
  X(Client_PlatformName, 136, PJRT_Client* client; const char* platform_name;                      \
    size_t platform_name_size;)                                                                    \
  X(Client_ProcessIndex, 144, PJRT_Client* client; int process_index;)                             \
  X(Client_Devices, 160, PJRT_Client* client; Device* const* devices; size_t num_devices;)         \
  X(DeviceDescription_Id, 224, DeviceDescription* device_description; int id;)                     \
  X(DeviceDescription_ProcessIndex, 232, DeviceDescription* device_description;                    \
    int process_index;)                                                                            \
  X(Device_GetDescription, 272, Device* device; DeviceDescription* device_description;)            \
  X(Device_LocalHardwareId, 288, Device* device; int local_hardware_id;)                           \
  X(Buffer_ElementType, 512, PJRT_Buffer* buffer; int type;)                                       \
  X(Buffer_Dimensions, 520, PJRT_Buffer* buffer; const int64_t* dims; size_t num_dims;)            \
  X(Buffer_GetMemoryLayout, 544, PJRT_Buffer* buffer; MemoryLayout layout;)                        \
  X(Buffer_OnDeviceSizeInBytes, 552, PJRT_Buffer* buffer; size_t on_device_size_in_bytes;)         \
  X(Buffer_Device, 560, PJRT_Buffer* buffer; Device* device;)                                      \
  X(Buffer_ReadyEvent, 616, PJRT_Buffer* buffer; Event* event;)                                    \
  X(Buffer_IncreaseExternalReferenceCount, 632, PJRT_Buffer* buffer;)                              \
  X(Buffer_DecreaseExternalReferenceCount, 640, PJRT_Buffer* buffer;)                              \
  X(Buffer_OpaqueDeviceMemoryDataPointer, 648, PJRT_Buffer* buffer; void* device_memory_ptr;)
// clang-format on

struct MemoryLayout {  // PJRT_Buffer_MemoryLayout, with the tiled member of its union.
  Header header;
  Header tiled_header;
  const int64_t* minor_to_major;
  size_t minor_to_major_size;
  const int64_t* tile_dims;
  const size_t* tile_dim_sizes;
  size_t num_tiles;
  int type;  // 0: tiled.
};

#define XHOST_DECLARE_ARGS(name, offset, members) \
  struct name {                                   \
    static constexpr size_t kOffset = offset;     \
    Header header{sizeof(name), nullptr};         \
    members                                       \
  };
XHOST_PJRT_FUNCTIONS(XHOST_DECLARE_ARGS)
#undef XHOST_DECLARE_ARGS

// The names of PJRT_Buffer_Type's values.
inline constexpr const char* kTypeNames[] = {
    "invalid",    "pred",   "s8",       "s16",           "s32",
    "s64",        "u8",     "u16",      "u32",           "u64",
    "f16",        "f32",    "f64",      "bf16",          "c64",
    "c128",       "f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f8e5m2fnuz",
    "f8e4m3fnuz", "s4",     "u4",       "token",         "s2",
    "u2",         "f8e4m3", "f8e3m4",   "f8e8m0fnu",     "f4e2m1fn",
    "s1",         "u1"};

using CallbackError = PluginError* (*)(int code, const char* message, size_t message_size);

struct KeyValuePutArgs {
  Header header{sizeof(KeyValuePutArgs), nullptr};
  const char* key;
  size_t key_size;
  const char* value;
  size_t value_size;
  CallbackError* callback_error;
  void* user_arg;
};

struct KeyValueGetArgs {
  Header header{sizeof(KeyValueGetArgs), nullptr};
  const char* key;
  size_t key_size;
  int timeout_in_ms;
  CallbackError* callback_error;
  void* user_arg;
  char* value;
  size_t value_size;
  void (*value_deleter_callback)(char*);
};

struct ClientCreateArgs {  // Its beginning.
  Header header;
  const void* create_options;
  size_t num_options;
  PluginError* (*kv_get_callback)(KeyValueGetArgs*);
  void* kv_get_user_arg;
  PluginError* (*kv_put_callback)(KeyValuePutArgs*);
  void* kv_put_user_arg;
};

}  // namespace xhost::pjrt
