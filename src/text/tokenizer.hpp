#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep::text {

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Every id is below this.
  virtual Index vocabulary() const = 0;
  virtual std::int32_t end_of_document() const = 0;

  // Appends the ids of `text`, which is UTF-8, and returns how many bytes they stand for. If `more` text
  // follows, it leaves the tail whose ids depend on that, for the caller to pass again.
  virtual std::size_t encode(std::string_view text, bool more, std::vector<std::int32_t>& ids) const = 0;

  // A JSON object that holds all there is to know about it. Datasets and checkpoints carry it.
  virtual std::string json() const = 0;
};

// `name` is the value of --tokenizer or data.tokenizer. Throws InputError.
std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name);

}  // namespace lockstep::text
