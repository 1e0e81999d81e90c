#include "text/jinja/operators.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "text/jinja/printing.hpp"

namespace lockstep::text::jinja {
namespace {

constexpr std::array<std::string_view, 16> kOperatorSymbols = {
    "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

Value on_floats(double a, Operator operation, double b) {
  if (operation == Operator::add) return a + b;
  if (operation == Operator::subtract) return a - b;
  if (operation == Operator::multiply) return a * b;
  if (operation == Operator::power) {
    const double result = std::pow(a, b);
    if (!std::isfinite(result)) fail("a power is not a real number");
    return result;
  }
  if (b == 0) fail("it divides by zero");
  if (operation == Operator::divide) return a / b;
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  if (operation == Operator::modulo) return std::copysign(rest, b);
  return std::copysign(std::round((a - rest) / b), a / b);
}

Value on_wholes(Index a, Operator operation, Index b) {
  Index result = 1;
  bool overflows = false;
  if (operation == Operator::add) {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (operation == Operator::subtract) {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (operation == Operator::multiply) {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (operation == Operator::power && b >= 0) {
    for (Index count = 0; count < b && !overflows; ++count) {
      Budget::spend(1);
      overflows = __builtin_mul_overflow(result, a, &result);
    }
  } else if (operation == Operator::power || operation == Operator::divide || b == 0) {
    return on_floats(static_cast<double>(a), operation, static_cast<double>(b));
  } else if (a == std::numeric_limits<Index>::min()) {
    overflows = true;
  } else {
    const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
    result = operation == Operator::modulo ? a % b + (rounds_up ? b : 0) : a / b - (rounds_up ? 1 : 0);
  }
  if (overflows) fail("a whole number needs more than 64 bits");
  return result;
}

// Extends `left` where it can, so that a + b + c copies each once.
Value concatenated(Value left, const String& right, bool is_markup) {
  if (!left.if_sole_string()) left = String(left.string());
  String& text = *left.if_sole_string();
  text.append(right);
  text.is_markup = is_markup;
  return left;
}

const Sequence* if_list_or_tuple(const Value& value) {
  const Sequence* sequence = value.if_sequence();
  return sequence && sequence->kind <= SequenceKind::tuple ? sequence : nullptr;
}

Value repeated(const Value& value, Index times) {
  Budget::spend(std::clamp<Index>(times, 0, Index{1} << 60));
  if (const String* text = value.if_string()) {
    String result = text->slice(0, 0);
    for (; times > 0; --times) result.append(*text);
    return result;
  }
  const Sequence& sequence = *value.if_sequence();
  Items items;
  for (; times > 0; --times) items.insert(items.end(), sequence.items.begin(), sequence.items.end());
  return {std::move(items), sequence.kind};
}

Value calculate(Value left, Operator operation, const Value& right) {
  if (left.is_whole() && right.is_whole()) return on_wholes(left.whole(), operation, right.whole());
  if (left.is_number() && right.is_number()) return on_floats(left.real(), operation, right.real());
  if (operation == Operator::add) {
    if (const String* a = left.if_string(), *b = right.if_string(); a && b) {
      if (a->is_markup || b->is_markup) return concatenated(escape_html(*a), escape_html(*b), true);
      return concatenated(std::move(left), *b, false);
    }
    if (const Sequence* a = if_list_or_tuple(left), *b = if_list_or_tuple(right);
        a && b && a->kind == b->kind) {
      Items items = a->items;
      items.insert(items.end(), b->items.begin(), b->items.end());
      return {std::move(items), a->kind};
    }
  } else if (operation == Operator::multiply) {
    if (right.is_whole() && (left.if_string() || if_list_or_tuple(left)))
      return repeated(left, right.whole());
    if (left.is_whole() && (right.if_string() || if_list_or_tuple(right)))
      return repeated(right, left.whole());
  } else if (operation == Operator::modulo && left.if_string()) {
    return format_with_percent(left.string(), right);
  }
  fail("`{}` does not apply to {} and {}", kOperatorSymbols[static_cast<int>(operation)], left.description(),
       right.description());
}

}  // namespace

std::optional<Operator> operator_named(std::string_view symbol) {
  const auto* found = std::ranges::find(kOperatorSymbols, symbol);
  if (found == kOperatorSymbols.end()) return std::nullopt;
  return static_cast<Operator>(found - kOperatorSymbols.begin());
}

Value operate(Value left, Operator operation, const Value& right) {
  switch (operation) {
    case Operator::concatenate: return concatenated(to_text(std::move(left)), to_text(right).string(), false);
    case Operator::equal: return equals(left, right);
    case Operator::unequal: return !equals(left, right);
    case Operator::less: return is_less(left, right);
    case Operator::less_or_equal: return is_less(left, right) || equals(left, right);
    case Operator::greater: return is_less(right, left);
    case Operator::greater_or_equal: return is_less(right, left) || equals(left, right);
    case Operator::in: return contains(right, left);
    case Operator::not_in: return !contains(right, left);
    default: return calculate(std::move(left), operation, right);
  }
}

}  // namespace lockstep::text::jinja
