#include "app/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/variables_map.hpp>
#include <sstream>

#include "core/error.hpp"
#include "input/text.hpp"

namespace lockstep::app {

namespace po = boost::program_options;

namespace {

// Of --name=value.
std::string_view option_name_in(std::string_view word) {
  word = word.substr(0, word.find('='));
  return word.substr(std::min(word.find_first_not_of('-'), word.size()));
}

}  // namespace

std::vector<std::string> take_overrides(std::vector<std::string>& words) {
  std::vector<std::string> overrides;
  bool is_value = false;
  for (std::string& word : std::exchange(words, {})) {
    const bool is_key = !is_value && word.starts_with("--") && word.find('.') < word.find('=');
    const bool takes_next = is_key && word.find('=') == std::string::npos;
    (is_key || is_value ? overrides : words).push_back(std::move(word));
    is_value = takes_next;
  }
  return overrides;
}

Options::Options(std::string_view command, std::string_view operands, std::string_view description)
    : command_(command),
      usage_(fmt::format("Usage: lockstep {} {}\n\n{}\n", command, operands, description)),
      declared_("Options", /*line_length=*/100) {
  add()("help,h", "print this help");
}

void Options::describe_gpu() { add()("gpu", "use a GPU for each rank, and fail if there is none"); }

std::optional<std::vector<std::string>> Options::parse(const Invocation& invocation) const {
  // An abbreviation in a job script would stop working when another option began with it.
  constexpr int kStyle = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  try {
    const po::parsed_options parsed =
        po::command_line_parser(invocation.arguments).options(declared_).style(kStyle).run();
    for (const po::option& given : parsed.options) refuse_option_as_value(given);
    po::variables_map values;
    po::store(parsed, values);
    if (values.count("help") > 0) {
      std::ostringstream table;
      table << declared_;
      invocation.log.line("{}\n{}", usage_, table.view().substr(0, table.view().size() - 1));
      return std::nullopt;
    }
    po::notify(values);
    return po::collect_unrecognized(parsed.options, po::include_positional);
  } catch (const po::unknown_option& error) {
    const std::string word = error.get_option_name();
    std::vector<std::string_view> names;
    for (const auto& option : declared_.options()) names.emplace_back(option->long_name());
    const auto meant = input::nearest(option_name_in(word), names);
    if (meant) throw InputError(fmt::format("{}; did you mean --{}?", error.what(), *meant));
    refuse(error.what());
  } catch (const po::error& error) {
    refuse(error.what());
  }
}

// `--prompt $TEXT --json`, in a script whose variable is empty.
void Options::refuse_option_as_value(const po::option& given) const {
  const std::vector<std::string>& words = given.original_tokens;
  if (words.size() != 2 || !words[1].starts_with("--")) return;
  if (declared_.find_nothrow(std::string(option_name_in(words[1])), /*approx=*/false) == nullptr) return;
  throw InputError(
      fmt::format("{0} has no value before {1}; give it one, or write --{2}={1} if that is the value",
                  words[0], input::excerpt(words[1]), given.string_key));
}

void Options::add_type(const char* option, std::initializer_list<Precision> types,
                       std::optional<Precision>& type, const char* help) {
  const auto set = [=, this, &type, known = std::vector(types)](const std::string& name) {
    std::vector<std::string_view> names;
    for (const Precision each : known) {
      if (boost::iequals(name, names.emplace_back(name_of(each)))) type = each;
    }
    if (!type && !name.empty())
      refuse(fmt::format("--{} {} is not one of {}", option, name, fmt::join(names, ", ")));
  };
  add()(option, po::value<std::string>()->value_name("TYPE")->notifier(set), help);
}

void Options::add_precision(std::optional<Precision>& precision) {
  add_type("precision", {Precision::fp32, Precision::bf16, Precision::fp16}, precision,
           "fp32, bf16 or fp16; by default that of the run or of the stored weights");
}

void Options::add_weights(std::optional<Precision>& weights) {
  add_type("weights", {Precision::q8_0, Precision::q4_0}, weights,
           "q8_0 or q4_0: quantise the matrices to 8 or 4 bits");
}

void Options::refuse(std::string_view problem) const {
  throw InputError(fmt::format("{}; see `lockstep {} --help`", problem, command_));
}

}  // namespace lockstep::app
