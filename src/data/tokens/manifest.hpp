#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/index.hpp"

namespace lockstep::data {

// PREFIX.json: what Megatron's two files do not record.
struct Manifest {
  Index tokens = 0;
  std::uint64_t checksum = 0;  // of all the ids
  Index vocabulary = 0;
  std::string tokenizer;   // text::Tokenizer::json()
  bool loss_mask = false;  // PREFIX.mask has a byte for each token, and each entry is one example
  bool pairs =
      false;  // each document is two of them: a prompt with its chosen reply, and with its rejected one
  std::optional<Index> left_out;  // records of the source that have no document, if that is known
};

// Looks only at the file's start: beside another program's dataset, PREFIX.json is often the text itself.
bool is_manifest(const std::string& path);

// Nothing unless is_manifest(path). Throws InputError if it is damaged.
std::optional<Manifest> read_manifest(const std::string& path);

std::string to_json(const Manifest& manifest);

}  // namespace lockstep::data
