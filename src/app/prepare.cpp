#include "data/prepare.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/predicate.hpp>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::app {

void prepare(const Invocation& invocation) {
  using boost::program_options::value;
  data::Preparation preparation;
  std::string tokenizer_name;
  std::string format;
  Options options(
      "prepare", "FILE... --output PREFIX [OPTIONS]",
      "Turns text into a dataset. A plain text file is one document. In a JSON Lines file (.jsonl,\n"
      ".json, .ndjson) each line is one, as in {\"text\": \"...\"}.");
  options.add()("output,o", value(&preparation.prefix)->required()->value_name("PREFIX"),
                "write PREFIX.bin, PREFIX.idx and PREFIX.json");
  options.add()("tokenizer", value(&tokenizer_name)->default_value("bytes")->value_name("T"),
                "bytes: ids 0 to 255, and 256 ends a document");
  options.add()("format", value(&format)->default_value("auto")->value_name("F"),
                "text, jsonl, or auto: by each file's extension");
  options.add()("json-key", value(&preparation.json_key)->default_value("text")->value_name("KEY"),
                "the key that holds a string or a list of strings");
  const auto files = options.parse(invocation);
  if (!files) return;
  if (files->empty()) options.refuse("no input file given");
  preparation.inputs = *files;

  if (boost::iequals(format, "text")) {
    preparation.format = data::Format::text;
  } else if (boost::iequals(format, "jsonl")) {
    preparation.format = data::Format::json_lines;
  } else if (!boost::iequals(format, "auto")) {
    options.refuse(fmt::format("--format {} is not one of text, jsonl, auto", format));
  }
  const auto tokenizer = text::open_tokenizer(tokenizer_name);

  const Stopwatch stopwatch;
  data::Prepared prepared;
  invocation.ranks.agree("rank 0 to prepare the dataset", [&] {
    if (invocation.ranks.is_root()) prepared = data::prepare(preparation, *tokenizer);
  });

  const Log& log = invocation.log;
  for (const std::string& warning : prepared.warnings) log.warning("{}", warning);
  if (prepared.skipped > 0) log.line("Skipped {}.", counted(prepared.skipped, "empty document"));
  log.line("Wrote {} in {} to {}.bin, .idx and .json in {}.", counted(prepared.tokens, "token"),
           counted(prepared.documents, "document"), preparation.prefix, format_duration(stopwatch.seconds()));
}

}  // namespace lockstep::app
