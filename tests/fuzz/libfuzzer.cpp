// libFuzzer's entry points, for a program that holds one target.
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "fuzz/target.hpp"

using lockstep::testing::FuzzTarget;

// NOLINTBEGIN(readability-identifier-naming)

// Puts the seeds into the corpus, if the first argument is its directory.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  const std::filesystem::path corpus = (*argv)[1];
  int number = 0;
  for (const std::string& seed : FuzzTarget::all().front()->seeds())
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzTarget::all().front()->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}

// NOLINTEND(readability-identifier-naming)
