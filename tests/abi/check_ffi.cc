// Compiles only if plugin/transport/nccl/ffi_abi.h agrees with the installed jaxlib's FFI header.
#include <xla/ffi/api/c_api.h>

#include "layout.h"
#include "transport/nccl/ffi_abi.h"

using namespace xhost::ffi;

using RealExtension = std::remove_pointer_t<decltype(XLA_FFI_CallFrame::extension_start)>;

WE_SPELL(RealExtension, Extension);
WE_SPELL(XLA_FFI_Api, Api);
WE_SPELL(XLA_FFI_Api_Version, Version);
WE_SPELL(XLA_FFI_Args, Values);
WE_SPELL(XLA_FFI_Rets, Values);
WE_SPELL(XLA_FFI_Error, Error);
WE_SPELL(XLA_FFI_Error_Create_Args, ErrorCreateArgs);
WE_SPELL(XLA_FFI_Metadata, Metadata);
WE_SPELL(XLA_FFI_Stream_Get_Args, StreamGetArgs);

// XLA accepts handlers of its own minor version or an older one.
static_assert(kApiMajor == XLA_FFI_API_MAJOR && kApiMinor <= XLA_FFI_API_MINOR);
SAME_VALUE(kMetadataExtension, XLA_FFI_Extension_Metadata);
SAME_VALUE(kExecuteStage, XLA_FFI_ExecutionStage_EXECUTE);
SAME_VALUE(kFailedPrecondition, XLA_FFI_Error_Code_FAILED_PRECONDITION);

SAME_SIZE(Extension, RealExtension);
SAME_MEMBER(Extension, RealExtension, type);

SAME_SIZE(Version, XLA_FFI_Api_Version);
SAME_MEMBER(Version, XLA_FFI_Api_Version, major_version);
SAME_MEMBER(Version, XLA_FFI_Api_Version, minor_version);

SAME_MEMBER(Metadata, XLA_FFI_Metadata, api_version);
SAME_MEMBER(Metadata, XLA_FFI_Metadata, traits);
SAME_MEMBER(MetadataExtension, XLA_FFI_Metadata_Extension, metadata);

SAME_SIZE(ErrorCreateArgs, XLA_FFI_Error_Create_Args);
SAME_MEMBER(ErrorCreateArgs, XLA_FFI_Error_Create_Args, message);
SAME_MEMBER(ErrorCreateArgs, XLA_FFI_Error_Create_Args, errc);

SAME_SIZE(StreamGetArgs, XLA_FFI_Stream_Get_Args);
SAME_FIELD(StreamGetArgs, ctx, XLA_FFI_Stream_Get_Args, ctx);
SAME_MEMBER(StreamGetArgs, XLA_FFI_Stream_Get_Args, stream);

#define SAME_FUNCTION(name)                           \
  SAME_FIELD(Api, name, XLA_FFI_Api, XLA_FFI_##name); \
  static_assert(std::is_same_v<decltype(Api::name), Ours<decltype(XLA_FFI_Api::XLA_FFI_##name)>>)
SAME_FUNCTION(Error_Create);
SAME_FUNCTION(Stream_Get);

SAME_MEMBER(Buffer, XLA_FFI_Buffer, data);

SAME_SIZE(Values, XLA_FFI_Args);
SAME_SIZE(Values, XLA_FFI_Rets);
SAME_MEMBER(Values, XLA_FFI_Args, size);
SAME_MEMBER(Values, XLA_FFI_Rets, size);
SAME_FIELD(Values, values, XLA_FFI_Args, args);
SAME_FIELD(Values, values, XLA_FFI_Rets, rets);

SAME_MEMBER(CallFrame, XLA_FFI_CallFrame, extension_start);
SAME_MEMBER(CallFrame, XLA_FFI_CallFrame, api);
SAME_FIELD(CallFrame, ctx, XLA_FFI_CallFrame, ctx);
SAME_MEMBER(CallFrame, XLA_FFI_CallFrame, stage);
SAME_MEMBER(CallFrame, XLA_FFI_CallFrame, args);
SAME_MEMBER(CallFrame, XLA_FFI_CallFrame, rets);
