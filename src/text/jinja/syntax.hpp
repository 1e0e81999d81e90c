#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"

namespace lockstep::text::jinja {

struct Node {
  // With the children of each.
  enum class Kind {
    // Expressions.
    constant,
    string,
    variable,
    list,         // the items
    tuple,        // the items
    dict,         // key, value, key, value ...
    attribute,    // object
    item,         // object, key
    slice,        // object, from, to, step
    call,         // callee, arguments
    filter,       // operand, arguments
    test,         // operand, arguments
    named,        // an argument's value
    spread,       // what follows * or ** among arguments
    binary,       // left, right
    chain,        // a < b < c: a, and a `binary` with the right operand for each comparison
    sign,         // operand, 1 or -1
    negation,     // operand
    conjunction,  // left, right
    disjunction,  // left, right
    choice,       // condition, then, otherwise
    capture,      // a body whose output is the value
    // Statements.
    body,        // statements
    output,      // expression
    branches,    // condition, body, condition, body ...
    loop,        // target, items, condition, body, the body of `else`
    assignment,  // target, value
    macro,       // body, and a `named` with the default of each parameter
    scope,       // body
    leave_loop,
    leave_pass
  };

  Kind kind = Kind::constant;
  int line = 0;
  int depth = 0;
  std::vector<Node> children;

  Value constant;  // never one that is shared
  String text;     // a string, or the name of whatever has one
  int name = 0;    // the number of a variable, a macro or a parameter
  Operator operation = Operator::add;
  Builtin builtin = nullptr;  // null if it is not supported, which matters only if it is reached
  bool looks_ahead = false;   // whether a loop's body asks about the items to come
};

// The number of the variable `loop`.
inline constexpr int kLoopName = 0;

struct Syntax {
  Node root;
  std::map<std::string, int, std::less<>> names;  // of variables, numbered from 0
  std::set<std::string, std::less<>> strings;     // that are written in quotes
};

// An InputError names the line.
Syntax parse(std::string_view source);

}  // namespace lockstep::text::jinja
