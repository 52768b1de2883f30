// The libFuzzer target. It starts from Seeds() and Corpus().
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "wire_script.h"

// Writes those into the folder that XHOST_FUZZ_SEEDS names.
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  const char* folder = std::getenv("XHOST_FUZZ_SEEDS");
  if (!folder) return 0;
  std::filesystem::create_directories(folder);
  std::vector<std::string> scripts = xhost::test::Corpus();
  for (const auto& seed : xhost::test::Seeds()) scripts.push_back(seed.script);
  for (size_t i = 0; i < scripts.size(); ++i) {
    std::ofstream(std::string(folder) + "/seed-" + std::to_string(i)) << scripts[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  xhost::test::RunScript({reinterpret_cast<const char*>(data), size});
  return 0;
}
