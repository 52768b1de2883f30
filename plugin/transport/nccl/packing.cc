#include "transport/nccl/packing.h"

namespace xhost::cuda {
namespace {

constexpr CuResult kInvalidValue = 1;
constexpr uint64_t kMaxPitch = INT32_MAX;  // CU_DEVICE_ATTRIBUTE_MAX_PITCH on every device.

}  // namespace

Failure Copy::EnqueueSome(CuStream stream) {
  if (height > 1 && !by_rows) {
    CuCopy2D copy{.src{.device = from, .pitch = from_pitch},
                  .dst{.device = to, .pitch = to_pitch},
                  .width_bytes = width,
                  .height = height};
    CuResult result = Driver().cuMemcpy2DAsync_v2(&copy, stream);
    by_rows = result == kInvalidValue;  // The driver may refuse pitches that it did not choose.
    if (!by_rows) {
      height = 0;
      return CheckCuda(result, "cuMemcpy2DAsync_v2");
    }
  }
  --height;
  return XHOST_CUDA(cuMemcpyAsync, std::exchange(to, to + to_pitch),
                    std::exchange(from, from + from_pitch), width, stream);
}

void PlanCopies(const Region& region, uint64_t at, uint64_t size, CuPointer packed, bool unpack,
                std::deque<Copy>& copies) {
  uint64_t first = 0, pitch = 0, width = 0, height = 0;
  auto emit = [&] {
    if (height == 0) return;
    CuPointer strided = reinterpret_cast<CuPointer>(region.base()) + first;
    copies.push_back(unpack ? Copy{strided, packed, pitch, width, width, height}
                            : Copy{packed, strided, width, pitch, width, height});
    packed += width * height;
  };
  region.ForEachRun(at, size, [&](uint64_t offset, uint64_t length) {
    if (height == 1 && offset == first + width) {
      width += length;
    } else if (height == 1 && length == width && offset > first + width &&
               offset - first <= kMaxPitch) {
      pitch = offset - first;
      height = 2;
    } else if (height > 1 && length == width && offset == first + height * pitch) {
      ++height;
    } else {
      emit();
      first = offset;
      width = length;
      height = 1;
    }
    return true;
  });
  emit();
}

CuPointer ContiguousAt(const Region& region, uint64_t at, uint64_t size) {
  uint64_t first = 0, covered = 0;
  region.ForEachRun(at, size, [&](uint64_t offset, uint64_t length) {
    if (covered == 0) first = offset;
    if (offset != first + covered) return false;
    covered += length;
    return true;
  });
  return covered == size ? reinterpret_cast<CuPointer>(region.base()) + first : 0;
}

}  // namespace xhost::cuda
