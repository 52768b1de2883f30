#include "pjrt/client.h"

#include <mutex>
#include <span>

#include "base/text.h"
#include "pjrt/plugin.h"

namespace xhost::pjrt {
namespace {

// A PJRT_Buffer's list of external references has no lock of its own.
std::mutex references_mutex;

// A callback reports failure by returning what this gives it. That never reaches the plugin.
PluginError* MakeCallbackError(int, const char*, size_t) {
  static char token;
  return reinterpret_cast<PluginError*>(&token);
}

class CallbackStore final : public Store {
 public:
  explicit CallbackStore(const ClientCreateArgs& callbacks) : callbacks_(callbacks) {}

  bool Put(const std::string& key, const std::string& value) override {
    KeyValuePutArgs args{.key = key.data(),
                         .key_size = key.size(),
                         .value = value.data(),
                         .value_size = value.size(),
                         .callback_error = &make_error_,
                         .user_arg = callbacks_.kv_put_user_arg};
    return !callbacks_.kv_put_callback(&args);
  }

  std::string TryGet(const std::string& key) override {
    KeyValueGetArgs args{.key = key.data(),
                         .key_size = key.size(),
                         .timeout_in_ms = 100,
                         .callback_error = &make_error_,
                         .user_arg = callbacks_.kv_get_user_arg};
    if (callbacks_.kv_get_callback(&args) || !args.value) return "";
    std::string value(args.value, args.value_size);
    if (args.value_deleter_callback) args.value_deleter_callback(args.value);
    return value;
  }

 private:
  const ClientCreateArgs callbacks_;
  CallbackError make_error_ = MakeCallbackError;
};

std::string Join(std::span<const int64_t> values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ",") + std::to_string(value);
  return text;
}

// 0 for types of a byte or more.
int NarrowBits(std::string_view type) {
  if (type == "s4" || type == "u4" || type == "f4e2m1fn") return 4;
  if (type == "s2" || type == "u2") return 2;
  return type == "s1" || type == "u1";
}

}  // namespace

Result<Client> Client::Inspect(PJRT_Client* handle) {
  if (auto inner = InnerApi(); !inner) return inner.error();
  XHOST_ASSIGN(name, Call(Client_PlatformName{.client = handle}));
  std::string_view platform(name.platform_name, name.platform_name_size);
  if (platform != "cpu" && platform != "cuda") {
    return Invalid(
        Cat("the platform '", Printable(platform), "' is not supported, only cpu and cuda"));
  }
  XHOST_ASSIGN(own, Call(Client_ProcessIndex{.client = handle}));
  XHOST_ASSIGN(all, Call(Client_Devices{.client = handle}));
  std::map<int64_t, std::pair<int, Device*>> by_id;
  for (Device* device : std::span(all.devices, all.num_devices)) {
    XHOST_ASSIGN(about, Call(Device_GetDescription{.device = device}));
    XHOST_ASSIGN(id, Call(DeviceDescription_Id{.device_description = about.device_description}));
    XHOST_ASSIGN(process, Call(DeviceDescription_ProcessIndex{.device_description =
                                                                  about.device_description}));
    by_id[id.id] = {process.process_index, device};
  }

  Client client;
  client.cuda = platform == "cuda";
  client.process_index = own.process_index;
  std::map<int, int> counts;
  for (const auto& [id, entry] : by_id) {
    auto [process, device] = entry;
    client.devices[id] = JAX_XHOST_DEVICE(process, counts[process]++);
    client.process_count = std::max(client.process_count, process + 1);
    if (process != client.process_index) continue;
    client.local_devices.push_back(device);
    if (!client.cuda) continue;
    XHOST_ASSIGN(hardware, Call(Device_LocalHardwareId{.device = device}));
    client.ordinals.push_back(hardware.local_hardware_id);
  }
  return client;
}

std::shared_ptr<Store> MakeCallbackStore(const void* client_create_args) {
  const auto* args = static_cast<const ClientCreateArgs*>(client_create_args);
  if (!args || args->header.struct_size < sizeof *args) return nullptr;
  if (!args->kv_get_callback || !args->kv_put_callback) return nullptr;
  return std::make_shared<CallbackStore>(*args);
}

Result<std::unique_ptr<HeldBuffer>> HeldBuffer::Hold(PJRT_Buffer* buffer) {
  XHOST_ASSIGN(type, Call(Buffer_ElementType{.buffer = buffer}));
  XHOST_ASSIGN(shape, Call(Buffer_Dimensions{.buffer = buffer}));
  XHOST_ASSIGN(device, Call(Buffer_Device{.buffer = buffer}));
  XHOST_ASSIGN(size, Call(Buffer_OnDeviceSizeInBytes{.buffer = buffer}));
  auto held = std::make_unique<HeldBuffer>();
  held->device = device.device;
  held->size = size.on_device_size_in_bytes;

  std::span dims(shape.dims, shape.num_dims);
  bool known = type.type >= 0 && type.type < std::ssize(kTypeNames);
  held->type = known ? kTypeNames[type.type] : Cat("type", type.type);
  if (uint64_t bits = NarrowBits(held->type)) {
    // They are packed, yet some plugins report a byte for each element.
    for (int64_t dim : dims) bits *= dim;
    held->size = std::min(held->size, (bits + 7) / 8);
  }
  held->type += "[" + Join(dims) + "]";
  // Bytes travel as they lie, so the layouts must agree too.
  if (auto got = Call(Buffer_GetMemoryLayout{.buffer = buffer}); got && got->layout.type == 0) {
    held->type += "{" + Join({got->layout.minor_to_major, got->layout.minor_to_major_size}) + "}";
  }

  {
    std::lock_guard lock(references_mutex);
    Buffer_IncreaseExternalReferenceCount increase{.buffer = buffer};
    if (Failure failure = TakeError(RawCall(increase))) {
      return Invalid("its buffer cannot be held: " + failure->message);
    }
    held->buffer = buffer;
  }
  XHOST_ASSIGN(pointer, Call(Buffer_OpaqueDeviceMemoryDataPointer{.buffer = buffer}));
  held->data = pointer.device_memory_ptr;
  return held;
}

HeldBuffer::~HeldBuffer() {
  if (!buffer) return;
  std::lock_guard lock(references_mutex);
  (void)Call(Buffer_DecreaseExternalReferenceCount{.buffer = buffer});
}

void WhenReady(Event* event, std::function<void(Failure)> done) {
  using Done = std::function<void(Failure)>;
  auto callback = [](PluginError* error, void* argument) {
    std::unique_ptr<Done> owned(static_cast<Done*>(argument));
    Failure failure = TakeError(error);
    if (failure) failure->message = "a dependency failed: " + failure->message;
    (*owned)(failure);
  };
  Event_OnReady args{.event = event, .callback = callback, .user_arg = new Done(std::move(done))};
  if (PluginError* error = RawCall(args)) callback(error, args.user_arg);
}

void WhenReady(PJRT_Buffer* buffer, std::function<void(Failure)> done) {
  auto ready = Call(Buffer_ReadyEvent{.buffer = buffer});
  if (!ready) return done(ready.error());
  WhenReady(ready->event, std::move(done));
  (void)Call(Event_Destroy{.event = ready->event});
}

}  // namespace xhost::pjrt
