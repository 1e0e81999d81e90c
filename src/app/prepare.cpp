#include "data/prepare.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/predicate.hpp>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "app/progress_bar.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "store/run_files.hpp"
#include "text/tokenizer.hpp"
#include "train/node.hpp"

namespace lockstep::app {
namespace {

data::Prepared prepare_with_progress(data::Preparation preparation, const comm::Communicator& ranks) {
  ProgressBar bar;
  preparation.show_progress = [&](const data::Progress& progress) { bar.show(progress); };
  return data::prepare(preparation, ranks);
}

void report(const data::Prepared& prepared, const std::string& prefix, double seconds, const Log& log) {
  for (const std::string& warning : prepared.warnings) log.warning("{}", warning);
  if (prepared.skipped > 0) log.line("Skipped {}.", counted(prepared.skipped, "empty document"));
  const auto& examples = prepared.examples;
  log.line("Wrote {} in {} to {}.bin, .idx{} and .json in {}.", counted(prepared.tokens, "token"),
           counted(prepared.documents, examples ? "example" : "document"), prefix, examples ? ", .mask" : "",
           format_duration(seconds));
  if (!examples) return;
  log.line("The responses, which alone count in the loss, have {}.",
           counted(examples->response_tokens, "token"));
  log.line(
      "Half of the examples have at most {} tokens and 99% at most {}; the longest has {}, and needs "
      "model.sequence = {} or more.",
      examples->median, examples->percentile_99, examples->longest, examples->longest - 1);
}

}  // namespace

void prepare(const Invocation& invocation) {
  using boost::program_options::bool_switch;
  using boost::program_options::value;
  data::Preparation preparation;
  std::string format;
  bool no_end = false;
  Options options(
      "prepare", "FILE... --output PREFIX [OPTIONS]",
      "Turns text into a dataset, on all ranks and threads. A plain text file is one document. In a\n"
      "JSON Lines file (.jsonl, .json, .ndjson) each line is one, as in {\"text\": \"...\"}, "
      "or it is a chat:\n"
      "{\"messages\": [...]} or {\"prompt\": \"...\", \"response\": \"...\"}. Files may be gzipped.");
  options.add()("output,o", value(&preparation.prefix)->required()->value_name("PREFIX"),
                "write PREFIX.bin, .idx, .json and .sums, and for chats PREFIX.mask");
  options.add()("tokenizer", value(&preparation.tokenizer)->default_value("bytes")->value_name("T"),
                "a model's directory, a tokenizer.json, GPT-2's two files as VOCAB,MERGES, or bytes: ids 0 "
                "to 255, and 256 ends a document");
  options.add()("format", value(&format)->default_value("auto")->value_name("F"),
                "text, jsonl, chat, or auto: by each file's extension and the first record");
  options.add()("json-key", value(&preparation.json_key)->default_value("text")->value_name("KEY"),
                "the key that holds a string or a list of strings");
  options.add()("no-end-of-document", bool_switch(&no_end),
                "do not put the end-of-document id after each document");
  options.add()("keep-empty", bool_switch(&preparation.keep_empty),
                "list empty documents in the index, as Megatron does");
  options.add()("overwrite", bool_switch(&preparation.overwrite),
                "replace files of those names even if prepare did not write them");
  const auto files = options.parse(invocation);
  if (!files) return;
  if (files->empty()) options.refuse("no input file given");
  if (store::is_run(preparation.tokenizer) && !text::holds_tokenizer(preparation.tokenizer)) {
    throw InputError(fmt::format(
        "--tokenizer {0} is a run; `lockstep export {0} --output DIR` writes its tokenizer into DIR",
        preparation.tokenizer));
  }
  preparation.inputs = *files;
  preparation.end_of_document = !no_end;

  if (boost::iequals(format, "text")) {
    preparation.format = data::Format::text;
  } else if (boost::iequals(format, "jsonl")) {
    preparation.format = data::Format::json_lines;
  } else if (boost::iequals(format, "chat")) {
    preparation.format = data::Format::chat;
  } else if (!boost::iequals(format, "auto")) {
    options.refuse(fmt::format("--format {} is not one of text, jsonl, chat, auto", format));
  }
  preparation.threads = train::take_cores(invocation.ranks.split_by_node(), invocation.log).threads;

  const Stopwatch stopwatch;
  const data::Prepared prepared = prepare_with_progress(preparation, invocation.ranks);
  report(prepared, preparation.prefix, stopwatch.seconds(), invocation.log);
}

}  // namespace lockstep::app
