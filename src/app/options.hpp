#pragma once

#include <boost/program_options/option.hpp>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/value_semantic.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/commands.hpp"
#include "core/precision.hpp"

namespace lockstep::app {

// The value of an option that may be absent.
template <class T>
boost::program_options::typed_value<T>* optional_value(std::optional<T>& target, const char* name) {
  return boost::program_options::value<T>()->value_name(name)->notifier(
      [&target](const T& value) { target = value; });
}

// Takes --section.key=value and --section.key value out of `words`.
std::vector<std::string> take_overrides(std::vector<std::string>& words);

// A command's --options, and its --help, which is made from them.
class Options {
 public:
  // `operands` continues "Usage: lockstep COMMAND ...".
  Options(std::string_view command, std::string_view operands, std::string_view description);

  // Declares options as Boost does: add()("output", value(&prefix)->required(), "what it is")(...).
  boost::program_options::options_description_easy_init add() { return declared_.add_options(); }
  // Declares --precision. `precision` must outlive the parsing.
  void add_precision(std::optional<Precision>& precision);
  // The same for --weights.
  void add_weights(std::optional<Precision>& weights);
  // Only for the help: main has taken the flag out.
  void describe_gpu();

  // Stores the options' values and returns the other words, or prints the help and returns nothing.
  // Throws InputError.
  std::optional<std::vector<std::string>> parse(const Invocation& invocation) const;

  // Throws an InputError that points to the help.
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  void add_type(const char* option, std::initializer_list<Precision> types, std::optional<Precision>& type,
                const char* help);
  void refuse_option_as_value(const boost::program_options::option& given) const;

  std::string command_;
  std::string usage_;
  boost::program_options::options_description declared_;
};

}  // namespace lockstep::app
