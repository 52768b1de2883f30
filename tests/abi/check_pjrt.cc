// Compiles only if plugin/pjrt/abi.h and our public header agree with the real pjrt_c_api.h.
#include <pjrt_c_api.h>

#include <algorithm>
#include <string_view>

#include "jax_xhost/extension.h"
#include "layout.h"
#include "pjrt/abi.h"

using namespace xhost::pjrt;

WE_SPELL(PJRT_Error, PluginError);
WE_SPELL(PJRT_Event, Event);
WE_SPELL(PJRT_Device, Device);
WE_SPELL(PJRT_DeviceDescription, DeviceDescription);
WE_SPELL(PJRT_Buffer_MemoryLayout, MemoryLayout);
WE_SPELL(PJRT_KeyValueGetCallback_Args, KeyValueGetArgs);
WE_SPELL(PJRT_KeyValuePutCallback_Args, KeyValuePutArgs);

SAME_FIELD(JaxXhost_Extension, struct_size, PJRT_Extension_Base, struct_size);
SAME_FIELD(JaxXhost_Extension, type, PJRT_Extension_Base, type);
SAME_FIELD(JaxXhost_Extension, next, PJRT_Extension_Base, next);

#define SAME_HEADER(ours, real)                            \
  SAME_FIELD(ours, header.struct_size, real, struct_size); \
  SAME_FIELD(ours, header.extension_start, real, extension_start)

SAME_HEADER(ApiHead, PJRT_Api);
SAME_FIELD(ApiHead, major_version, PJRT_Api, pjrt_api_version.major_version);
SAME_FIELD(ApiHead, minor_version, PJRT_Api, pjrt_api_version.minor_version);

#define SAME_FUNCTION(name, offset, members)                       \
  static_assert(name::kOffset == offsetof(PJRT_Api, PJRT_##name)); \
  SAME_SIZE(name, PJRT_##name##_Args);                             \
  SAME_HEADER(name, PJRT_##name##_Args);
XHOST_PJRT_FUNCTIONS(SAME_FUNCTION)

#define ARGUMENT(name, field) SAME_MEMBER(name, PJRT_##name##_Args, field)
ARGUMENT(Error_Destroy, error);
ARGUMENT(Error_Message, error);
ARGUMENT(Error_Message, message);
ARGUMENT(Error_Message, message_size);
ARGUMENT(Event_Destroy, event);
ARGUMENT(Event_OnReady, event);
ARGUMENT(Event_OnReady, callback);
ARGUMENT(Event_OnReady, user_arg);
ARGUMENT(Client_PlatformName, client);
ARGUMENT(Client_PlatformName, platform_name);
ARGUMENT(Client_PlatformName, platform_name_size);
ARGUMENT(Client_ProcessIndex, client);
ARGUMENT(Client_ProcessIndex, process_index);
ARGUMENT(Client_Devices, client);
ARGUMENT(Client_Devices, devices);
ARGUMENT(Client_Devices, num_devices);
ARGUMENT(DeviceDescription_Id, device_description);
ARGUMENT(DeviceDescription_Id, id);
ARGUMENT(DeviceDescription_ProcessIndex, device_description);
ARGUMENT(DeviceDescription_ProcessIndex, process_index);
ARGUMENT(Device_GetDescription, device);
ARGUMENT(Device_GetDescription, device_description);
ARGUMENT(Device_LocalHardwareId, device);
ARGUMENT(Device_LocalHardwareId, local_hardware_id);
ARGUMENT(Buffer_ElementType, buffer);
ARGUMENT(Buffer_ElementType, type);
ARGUMENT(Buffer_Dimensions, buffer);
ARGUMENT(Buffer_Dimensions, dims);
ARGUMENT(Buffer_Dimensions, num_dims);
ARGUMENT(Buffer_GetMemoryLayout, buffer);
ARGUMENT(Buffer_GetMemoryLayout, layout);
ARGUMENT(Buffer_OnDeviceSizeInBytes, buffer);
ARGUMENT(Buffer_OnDeviceSizeInBytes, on_device_size_in_bytes);
ARGUMENT(Buffer_Device, buffer);
ARGUMENT(Buffer_Device, device);
ARGUMENT(Buffer_ReadyEvent, buffer);
ARGUMENT(Buffer_ReadyEvent, event);
ARGUMENT(Buffer_IncreaseExternalReferenceCount, buffer);
ARGUMENT(Buffer_DecreaseExternalReferenceCount, buffer);
ARGUMENT(Buffer_OpaqueDeviceMemoryDataPointer, buffer);
ARGUMENT(Buffer_OpaqueDeviceMemoryDataPointer, device_memory_ptr);

SAME_SIZE(MemoryLayout, PJRT_Buffer_MemoryLayout);
SAME_FIELD(MemoryLayout, minor_to_major, PJRT_Buffer_MemoryLayout, tiled.minor_to_major);
SAME_FIELD(MemoryLayout, minor_to_major_size, PJRT_Buffer_MemoryLayout, tiled.minor_to_major_size);
SAME_MEMBER(MemoryLayout, PJRT_Buffer_MemoryLayout, type);
SAME_VALUE(0, PJRT_Buffer_MemoryLayout_Type_Tiled);

static_assert(std::is_same_v<CallbackError, Ours<PJRT_CallbackError>>);

#define CALLBACK(kind, field) \
  SAME_MEMBER(KeyValue##kind##Args, PJRT_KeyValue##kind##Callback_Args, field)
SAME_SIZE(KeyValuePutArgs, PJRT_KeyValuePutCallback_Args);
CALLBACK(Put, key);
CALLBACK(Put, key_size);
CALLBACK(Put, value);
CALLBACK(Put, value_size);
CALLBACK(Put, callback_error);
CALLBACK(Put, user_arg);
SAME_SIZE(KeyValueGetArgs, PJRT_KeyValueGetCallback_Args);
CALLBACK(Get, key);
CALLBACK(Get, key_size);
CALLBACK(Get, timeout_in_ms);
CALLBACK(Get, callback_error);
CALLBACK(Get, user_arg);
CALLBACK(Get, value);
CALLBACK(Get, value_size);
CALLBACK(Get, value_deleter_callback);

SAME_HEADER(ClientCreateArgs, PJRT_Client_Create_Args);
SAME_MEMBER(ClientCreateArgs, PJRT_Client_Create_Args, kv_get_callback);
SAME_MEMBER(ClientCreateArgs, PJRT_Client_Create_Args, kv_get_user_arg);
SAME_MEMBER(ClientCreateArgs, PJRT_Client_Create_Args, kv_put_callback);
SAME_MEMBER(ClientCreateArgs, PJRT_Client_Create_Args, kv_put_user_arg);

constexpr bool Names(int type, std::string_view real) {
  return std::ranges::equal(std::string_view(kTypeNames[type]), real,
                            [](char ours, char upper) { return ours == (upper | 0x20); });
}

// The one-bit types are newer than this header.
#define TYPE(name) Names(PJRT_Buffer_Type_##name, #name)
static_assert(TYPE(INVALID) && TYPE(PRED) && TYPE(TOKEN) && TYPE(C64) && TYPE(C128));
static_assert(TYPE(S2) && TYPE(S4) && TYPE(S8) && TYPE(S16) && TYPE(S32) && TYPE(S64));
static_assert(TYPE(U2) && TYPE(U4) && TYPE(U8) && TYPE(U16) && TYPE(U32) && TYPE(U64));
static_assert(TYPE(F4E2M1FN) && TYPE(F16) && TYPE(BF16) && TYPE(F32) && TYPE(F64));
static_assert(TYPE(F8E5M2) && TYPE(F8E4M3FN) && TYPE(F8E4M3B11FNUZ) && TYPE(F8E5M2FNUZ));
static_assert(TYPE(F8E4M3FNUZ) && TYPE(F8E4M3) && TYPE(F8E3M4) && TYPE(F8E8M0FNU));
