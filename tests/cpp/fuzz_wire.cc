// The libFuzzer target. Its corpus starts from Seeds() and from the inputs in corpus/.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "wire_script.h"

// Writes the seeds into the folder that XHOST_FUZZ_SEEDS names.
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  const char* folder = std::getenv("XHOST_FUZZ_SEEDS");
  if (!folder) return 0;
  std::filesystem::create_directories(folder);
  int number = 0;
  for (const auto& seed : xhost::test::Seeds()) {
    std::ofstream(std::string(folder) + "/seed-" + std::to_string(number++)) << seed.script;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  xhost::test::RunScript({reinterpret_cast<const char*>(data), size});
  return 0;
}
