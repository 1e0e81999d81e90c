// Links: src/data/index_file.cpp src/data/mapped_file.cpp src/core/*.cpp tests/support/scratch.cpp
#include "core/file.hpp"
#include "data/index_file.hpp"
#include "fuzz/target.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

std::vector<std::string> seeds() {
  return {read_file(LOCKSTEP_SOURCE_DIR "/tests/data/megatron/sentences_i32.idx")};
}

void read(std::string_view bytes) {
  static const Scratch scratch;
  data::IndexFile(scratch.write("corpus.idx", bytes)).verify();
}

const FuzzTarget kTarget("index", seeds, read);

}  // namespace
}  // namespace lockstep::testing
