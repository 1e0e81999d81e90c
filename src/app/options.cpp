#include "app/options.hpp"

#include <fmt/core.h>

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

void Options::refuse(std::string_view problem) const {
  throw InputError(fmt::format("{}; see `lockstep {} --help`", problem, command_));
}

}  // namespace lockstep::app
