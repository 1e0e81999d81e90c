#include "app/options.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/variables_map.hpp>
#include <sstream>

#include "core/error.hpp"

namespace lockstep::app {

namespace po = boost::program_options;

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
  } catch (const po::error& error) {
    refuse(error.what());
  }
}

std::optional<Precision> Options::precision(const std::string& name) const {
  if (name.empty()) return std::nullopt;
  for (std::size_t position = 0; position < kPrecisionNames.size(); ++position) {
    if (boost::iequals(name, kPrecisionNames[position])) return static_cast<Precision>(position);
  }
  refuse(fmt::format("--precision {} is not one of fp32, bf16, fp16", name));
}

void Options::refuse(std::string_view problem) const {
  throw InputError(fmt::format("{}; see `lockstep {} --help`", problem, command_));
}

}  // namespace lockstep::app
