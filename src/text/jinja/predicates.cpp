#include <functional>
#include <map>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"

namespace lockstep::text::jinja {
namespace {

template <auto holds>
Value plain_test(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return static_cast<bool>(std::invoke(holds, self));
}

template <Operator operation>
Value comparing_test(const Value& self, const Arguments& arguments) {
  return operate(self, operation, *arguments.bind(1, "")[0]);
}

bool is_defined(const Value& value) { return !value.is_undefined(); }
bool is_integer(const Value& value) { return value.is_whole() && !value.is_bool(); }
bool is_callable(const Value& value) { return value.if_callable() || value.is_undefined(); }

bool is_iterable(const Value& value) {
  return value.if_string() || value.if_sequence() || value.if_dict() || value.is_undefined();
}

bool is_sequence(const Value& value) {
  return value.if_sequence() ? value.if_sequence()->kind <= SequenceKind::range : is_iterable(value);
}

template <bool flag>
bool is_flag(const Value& value) {
  return value.is_bool() && value.is_true() == flag;
}

template <Index rest>
bool has_parity(const Value& value) {
  return equals(operate(value, Operator::modulo, Index{2}), rest);
}

Value divisible_test(const Value& self, const Arguments& arguments) {
  return equals(operate(self, Operator::modulo, *arguments.bind(1, "num")[0]), Index{0});
}

// Whether other values are the same object is up to Python's implementation.
Value same_test(const Value& self, const Arguments& arguments) {
  const Value other = *arguments.bind(1, "other")[0];
  if (!other.is_bool() && !other.is_none()) fail("`sameas` is supported only with true, false and none");
  return self.is_bool() == other.is_bool() && equals(self, other);
}

}  // namespace

Builtin find_test(std::string_view name) {
  static const std::map<std::string_view, Builtin> kTests = {
      {"boolean", plain_test<&Value::is_bool>},
      {"callable", plain_test<is_callable>},
      {"defined", plain_test<is_defined>},
      {"divisibleby", divisible_test},
      {"even", plain_test<has_parity<0>>},
      {"false", plain_test<is_flag<false>>},
      {"float", plain_test<&Value::is_float>},
      {"in", comparing_test<Operator::in>},
      {"integer", plain_test<is_integer>},
      {"iterable", plain_test<is_iterable>},
      {"mapping", plain_test<&Value::if_dict>},
      {"none", plain_test<&Value::is_none>},
      {"number", plain_test<&Value::is_number>},
      {"odd", plain_test<has_parity<1>>},
      {"sameas", same_test},
      {"sequence", plain_test<is_sequence>},
      {"string", plain_test<&Value::if_string>},
      {"true", plain_test<is_flag<true>>},
      {"undefined", plain_test<&Value::is_undefined>},
      {"==", comparing_test<Operator::equal>},
      {"eq", comparing_test<Operator::equal>},
      {"equalto", comparing_test<Operator::equal>},
      {"!=", comparing_test<Operator::unequal>},
      {"ne", comparing_test<Operator::unequal>},
      {"<", comparing_test<Operator::less>},
      {"lt", comparing_test<Operator::less>},
      {"lessthan", comparing_test<Operator::less>},
      {"<=", comparing_test<Operator::less_or_equal>},
      {"le", comparing_test<Operator::less_or_equal>},
      {">", comparing_test<Operator::greater>},
      {"gt", comparing_test<Operator::greater>},
      {"greaterthan", comparing_test<Operator::greater>},
      {">=", comparing_test<Operator::greater_or_equal>},
      {"ge", comparing_test<Operator::greater_or_equal>}};
  const auto found = kTests.find(name);
  return found == kTests.end() ? nullptr : found->second;
}

}  // namespace lockstep::text::jinja
