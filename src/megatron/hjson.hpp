#pragma once

#include <string>
#include <string_view>
#include <vector>

// JSON as DeepSpeed reads it, which is Hjson: comments, optional commas, and keys and strings without quotes.
// The JSON library that reads our other files knows none of these, nor the line of a value.
namespace lockstep::megatron {

// A scalar, or a list of them. A null, and a list or object with nothing in it, give no leaf.
struct Leaf {
  std::string path;                 // zero_optimization.stage; a list of objects numbers them from 0
  std::vector<std::string> values;  // numbers as they were written; strings without quotes and escapes
  int line;
};

// A key that an object has twice. The later value stands, as it does for pretrain_gpt.py.
struct Repeat {
  std::string path;
  int first_line;
  int line;
};

struct Document {
  std::vector<Leaf> leaves;
  std::vector<Repeat> repeats;
};

constexpr std::size_t kMostJsonBytes = 1 << 20;
constexpr int kMostJsonValues = 4096;
constexpr int kDeepestJson = 32;

// Throws InputError, naming the file and the line.
Document read_hjson(std::string_view bytes, const std::string& file_name);

}  // namespace lockstep::megatron
