#pragma once

#include <array>
#include <ctime>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/value.hpp"

// The filters, tests, methods and functions that templates can call.
namespace lockstep::text::jinja {

struct Arguments {
  std::string_view callee;
  Items positional;
  Entries named;

  // One for each parameter, of which the first `required` are there.
  template <class... Names>
  std::array<std::optional<Value>, sizeof...(Names)> bind(std::size_t required, Names... names) const {
    std::array<std::optional<Value>, sizeof...(Names)> values;
    bind_to(std::array<std::string_view, sizeof...(Names)>{names...}, required, values);
    return values;
  }
  void expect_none() const { bind(0); }

  void bind_to(std::span<const std::string_view> names, std::size_t required,
               std::span<std::optional<Value>> values) const;
};

// For an argument whose default is false, or none.
inline bool is_set(const std::optional<Value>& flag) { return flag && flag->is_true(); }
inline bool is_given(const std::optional<Value>& argument) { return argument && !argument->is_none(); }

using Builtin = Value (*)(const Value& self, const Arguments& arguments);

// Null if there is none of that name.
Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);

// Nothing if Python's object has no such method. One that would change the object is undefined.
std::optional<Value> method_of(const Value& object, std::string_view name);
Value call_method(const Value& self, const Arguments& arguments);

// Nothing if there is no global function of that name.
std::optional<Value> find_function(std::string_view name);
// For `namespace` it gives a dict of the first values.
Value call_function(const Arguments& arguments, const std::tm& now);

// What raise_exception() throws.
class Objection : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace lockstep::text::jinja
