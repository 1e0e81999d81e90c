#pragma once

#include <functional>
#include <memory>

#include "app/generate_options.hpp"
#include "infer/decoder.hpp"

namespace lockstep::app {

using MakeDecoder = std::function<std::unique_ptr<infer::Decoder>(Index positions)>;

// Collective: `generate --chat` without a prompt. Rank 0 reads the user's turns from its standard input,
// until that ends. The ranks have memory for the positions of `prompting.context`.
void chat(const comm::Communicator& ranks, const GenerateOptions& options, const model::Settings& settings,
          infer::Prompting prompting, const MakeDecoder& make_decoder, const Log& log);

}  // namespace lockstep::app
