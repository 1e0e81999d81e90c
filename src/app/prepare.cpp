#include "prepare/prepare.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <map>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "app/progress_bar.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "plan/node.hpp"
#include "store/run_files.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::app {
namespace {

prepare::Prepared prepare_with_progress(const prepare::Settings& settings, const comm::Communicator& ranks) {
  ProgressBar bar;
  return prepare::prepare(settings, ranks, [&](const prepare::Progress& progress) {
    bar.show({0, progress.total_bytes.value_or(0)}, progress.bytes, [&](double seconds) {
      return fmt::format("{}, {} tokens, {}/s", format_bytes(progress.bytes),
                         format_count(static_cast<double>(progress.tokens)),
                         format_bytes(static_cast<Index>(static_cast<double>(progress.bytes) / seconds)));
    });
  });
}

std::string first_few(std::vector<std::string> names) {
  constexpr std::size_t kMostNames = 40;
  if (const std::size_t count = names.size(); count > kMostNames) {
    names.resize(kMostNames);
    names.push_back(fmt::format("and {} more", count - kMostNames));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

// "Alpaca (300), ShareGPT (2)"
std::string list_counts(const std::map<std::string, Index>& counts) {
  std::vector<std::string> items;
  items.reserve(counts.size());
  for (const auto& [name, count] : counts) items.push_back(fmt::format("{} ({})", name, count));
  return first_few(items);
}

void report_inputs(const prepare::Prepared& prepared, const Log& log) {
  const prepare::Findings& found = prepared.findings;
  log.line("Files:    {}{}", list_counts(found.files),
           prepared.readers > 1 ? fmt::format(", read by {} ranks", prepared.readers) : "");
  if (!prepared.left_out.empty()) log.line("Not data: {}", first_few(prepared.left_out));
  if (found.shapes.empty()) return;
  log.line("Records:  {}", list_counts(found.shapes));
  for (const bool used : {true, false}) {
    std::vector<std::string> columns;
    for (const auto& [column, is_used] : found.columns) {
      if (is_used == used) columns.push_back(records::in_quotes(column));
    }
    if (!columns.empty()) log.line("{} {}", used ? "Columns: " : "Not used:", first_few(columns));
  }
  if (found.first_example.text.empty()) return;
  log.line("The first is {}{}:\n{}", found.first_example.place,
           prepared.kind != records::Kind::documents ? ", where what is learned stands between ⟦ and ⟧" : "",
           found.first_example.text);
}

void report(const prepare::Prepared& prepared, const std::string& prefix, double seconds, const Log& log) {
  const prepare::Findings& found = prepared.findings;
  for (const prepare::Remark& bad : found.first_bad_records)
    log.warning("skipped {}: {}", bad.place, bad.text);
  if (prepared.got_a_template) {
    log.warning(
        "the tokenizer has no chat template, so it gets a plain one, which the dataset hands on to the "
        "model");
  }
  report_inputs(prepared, log);
  for (const auto& [note, count] : found.notes) log.line("In {}, {}.", counted(count, "record"), note);
  if (found.bad_records > 0) {
    log.line("Skipped {}{}.", counted(found.bad_records, "bad record"),
             found.bad_records > std::ssize(found.first_bad_records)
                 ? fmt::format(", of which the first {} are listed", found.first_bad_records.size())
                 : "");
  }
  if (found.empty_documents > 0) log.line("Skipped {}.", counted(found.empty_documents, "empty document"));
  const bool are_documents = prepared.kind == records::Kind::documents;
  const bool has_pairs = are_pairs(prepared.kind);
  const std::string_view noun = are_documents ? "document" : has_pairs ? "pair" : "example";
  log.line("Wrote {} in {} to {}.bin, .idx{} and .json in {}.", counted(found.tokens, "token"),
           counted(found.documents, noun), prefix, are_documents ? ", .sums" : ", .mask, .sums",
           format_duration(seconds));
  if (are_documents) return;
  if (prepared.kind == records::Kind::text_pairs)
    log.line("The pairs are plain text, as in TRL; --format chat would put them into the chat template.");
  log.line("The responses, which alone count in the loss, have {}.", counted(found.response_tokens, "token"));
  log.line(
      "Half of the {}s have at most {} tokens and 99% at most {}; the longest has {}, and needs "
      "model.sequence = {} or more.",
      noun, found.length_at(0.5), found.length_at(0.99), found.length_at(1),
      found.length_at(1) - (has_pairs ? 2 : 1));
}

void set_format(const Options& options, const std::string& given, prepare::Settings& settings) {
  using records::Container;
  const std::map<std::string, Container> containers = {
      {"text", Container::text}, {"jsonl", Container::json_lines}, {"json", Container::json_lines},
      {"csv", Container::csv},   {"tsv", Container::tsv},          {"parquet", Container::parquet}};
  const std::string format = boost::to_lower_copy(given);
  settings.are_chats = format == "chat";
  if (containers.contains(format)) {
    settings.container = containers.at(format);
  } else if (format != "auto" && format != "chat") {
    options.refuse(
        fmt::format("--format {} is not one of auto, text, jsonl, json, csv, tsv, parquet, chat", given));
  }
}

}  // namespace

void prepare(const Invocation& invocation) {
  using boost::program_options::bool_switch;
  using boost::program_options::value;
  prepare::Settings settings;
  std::string format;
  std::vector<std::string> columns;
  bool no_end = false;
  Options options(
      "prepare", "FILE_OR_DIRECTORY... --output PREFIX [OPTIONS]",
      "Turns text, chats or preferences into a dataset, on all ranks and threads. A plain text file is one\n"
      "document. JSON Lines, JSON, CSV, TSV and Parquet hold records: documents, as in {\"text\": \"...\"},\n"
      "chats as OpenAI, ShareGPT, Alpaca, Dolly and TRL write them, or TRL's pairs of a chosen and a\n"
      "rejected reply. Files may be compressed.");
  options.add()("output,o", value(&settings.prefix)->required()->value_name("PREFIX"),
                "write PREFIX.bin, .idx, .json and .sums, and for chats and pairs PREFIX.mask");
  options.add()("tokenizer", value(&settings.tokenizer)->default_value("bytes")->value_name("T"),
                "a model's directory, a tokenizer.json or .model, GPT-2's two files as VOCAB,MERGES, or "
                "bytes: ids 0 to 255, and 256 ends a document");
  options.add()("chat-template", value(&settings.chat_template)->value_name("FILE"),
                "a Jinja template to use, and to hand on to the model, in place of the tokenizer's");
  options.add()("columns", value(&columns)->value_name("FIELD=COLUMN,..."),
                "other names, as in prompt=question,response=answer; COLUMN= leaves a column out");
  options.add()("json-key", value<std::string>()->value_name("KEY")->notifier([&](const std::string& key) {
    settings.columns.read_text_from(key);
  }),
                "read documents from this column, which holds a string or a list of strings (default: text)");
  options.add()("format", value(&format)->default_value("auto")->value_name("F"),
                "text, jsonl, json, csv, tsv or parquet, for all files; chat: every record is one, or a pair "
                "of them; auto: by "
                "each file's content and name");
  options.add()("encoding", value(&settings.encoding)->value_name("NAME"),
                "of files that are not UTF-8 and have no byte-order mark, as in windows-1252");
  options.add()("skip-bad", bool_switch(&settings.skip_bad),
                "count and list bad records instead of stopping");
  options.add()("no-end-of-document", bool_switch(&no_end),
                "do not put the end-of-document id after each document");
  options.add()("keep-empty", bool_switch(&settings.keep_empty),
                "list empty documents in the index, as Megatron does");
  options.add()("overwrite", bool_switch(&settings.overwrite),
                "replace files of those names even if prepare did not write them");
  const auto files = options.parse(invocation);
  if (!files) return;
  if (files->empty()) options.refuse("no input file given");
  if (store::is_run(settings.tokenizer) && !text::holds_tokenizer(settings.tokenizer)) {
    throw InputError(fmt::format(
        "--tokenizer {0} is a run; `lockstep export {0} --output DIR` writes its tokenizer into DIR",
        settings.tokenizer));
  }
  settings.inputs = *files;
  settings.end_of_document = !no_end;
  for (const std::string& pairs : columns) settings.columns.map(pairs);
  set_format(options, format, settings);
  settings.threads = plan::take_cores(invocation.ranks.split_by_node(), invocation.log).threads;

  const Stopwatch stopwatch;
  const prepare::Prepared prepared = prepare_with_progress(settings, invocation.ranks);
  report(prepared, settings.prefix, stopwatch.seconds(), invocation.log);
}

}  // namespace lockstep::app
