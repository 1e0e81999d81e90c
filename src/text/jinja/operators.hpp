#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.hpp"

namespace lockstep::text::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  unequal,
  less,
  less_or_equal,
  greater,
  greater_or_equal,
  in,
  not_in
};

std::optional<Operator> operator_named(std::string_view symbol);

Value operate(Value left, Operator operation, const Value& right);

}  // namespace lockstep::text::jinja
