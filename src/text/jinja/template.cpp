#include "text/jinja/template.hpp"

#include <list>

#include "text/jinja/printing.hpp"
#include "text/jinja/syntax.hpp"

namespace lockstep::text::jinja {
namespace {

constexpr std::size_t kLongestSource = 1 << 20;
// Of statements and expressions within each other, through the calls of macros too.
constexpr int kDeepestEvaluation = 1000;

// Sets a variable until the end of the block.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), old_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = old_; }

 private:
  T& variable_;
  T old_;
};

// What the variable `loop` tells.
struct Pass {
  const Items& items;
  Index index;

  Value attribute(std::string_view name) const {
    const Index length = std::ssize(items);
    if (name == "last") return index == length - 1;
    if (name == "first") return index == 0;
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "length") return length;
    if (name == "revindex0") return length - index - 1;
    if (name == "revindex") return length - index;
    if (name == "previtem") return index > 0 ? items[index - 1] : Value();
    if (name == "nextitem") return index + 1 < length ? items[index + 1] : Value();
    fail("`loop.{:.40}` is not supported", name);
  }

  Value as_dict() const {
    Entries entries;
    for (const char* name :
         {"first", "last", "index", "index0", "length", "revindex", "revindex0", "previtem", "nextitem"}) {
      entries.emplace_back(string_value(name), attribute(name));
    }
    return entries;
  }
};

// The first turn among the origins of a value's strings.
std::int32_t turn_within(const Value& value) {
  Budget::spend(1);
  if (const String* text = value.if_string()) return text->empty() ? kNone : text->origin_at(0).turn;
  std::int32_t turn = kNone;
  const auto has_turn = [&](const Value& part) { return (turn = turn_within(part)) != kNone; };
  if (const Sequence* list = value.if_sequence(); list && std::ranges::any_of(list->items, has_turn))
    return turn;
  const Dict* dict = value.if_dict();
  return dict && std::ranges::any_of(dict->entries, has_turn, &Entries::value_type::second) ? turn : kNone;
}

// It may be a message that the template has made from those that it was given.
std::int32_t turn_of_message(const Value& value) {
  const Dict* dict = value.if_dict();
  return dict && find_entry(dict->entries, std::string_view("role")) ? turn_within(value) : kNone;
}

class Renderer {
  using Kind = Node::Kind;
  enum class Flow { on, leave_pass, leave_loop };

 public:
  Renderer(const Syntax& syntax, const std::tm& now) : syntax_(syntax), now_(now) {}

  String render(const Entries& variables) {
    Scope top(*this, nullptr);
    for (const auto& [name, value] : variables) {
      const auto known = syntax_.names.find(name.string().view());
      if (known != syntax_.names.end()) top.set(known->second, value);
    }
    return capture(syntax_.root);
  }

  int line() const { return line_; }

 private:
  // The innermost one while it lives.
  struct Scope {
    Scope(Renderer& renderer, const Scope* enclosing)
        : parent(enclosing),
          caller(renderer.scope_),
          number(++renderer.scopes_),
          innermost(renderer.scope_, this) {}

    void set(int name, Value value) {
      Budget::scan(variables.size());
      const auto found = std::ranges::find(variables, name, &std::pair<int, Value>::first);
      if (found != variables.end()) {
        found->second = std::move(value);
      } else {
        variables.emplace_back(name, std::move(value));
      }
    }

    const Scope* parent;  // whose variables it sees
    const Scope* caller;
    Index number;
    Override<Scope*> innermost;
    Vector<std::pair<int, Value>> variables;
    const Pass* pass = nullptr;
  };

  Override<int> enter(const Node& node) {
    Budget::spend(1);
    line_ = node.line;
    if (depth_ >= kDeepestEvaluation) fail("its macros call each other too deeply");
    return {depth_, depth_ + 1};
  }

  // Statements.

  Flow run(const Node& node) {
    const Override<int> depth = enter(node);
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::body:
        for (const Node& statement : children) {
          if (const Flow flow = run(statement); flow != Flow::on) return flow;
        }
        break;
      case Kind::branches:
        for (std::size_t at = 0; at < children.size(); at += 2) {
          if (evaluate(children[at]).is_true()) return run(children[at + 1]);
        }
        break;
      case Kind::output: write(to_text(evaluate(children[0])).string()); break;
      case Kind::assignment: assign(children[0], evaluate(children[1])); break;
      case Kind::macro: scope_->set(node.name, Callable{node.text.view(), {}, &node, scope_->number}); break;
      case Kind::loop: return run_loop(node);
      case Kind::scope: return run_in_scope(children[0]);
      case Kind::leave_loop: return Flow::leave_loop;
      default: return Flow::leave_pass;
    }
    return Flow::on;
  }

  Flow run_in_scope(const Node& body) {
    Scope scope(*this, scope_);
    return run(body);
  }

  void write(const String& text) {
    text.for_each_run([&](std::string_view bytes, Origin origin) {
      output_->append(bytes, {origin.source, turn_ == kNone ? origin.turn : turn_});
    });
  }

  String capture(const Node& body) {
    String text;
    const Override<String*> output(output_, &text);
    run(body);
    return text;
  }

  void assign(const Node& target, Value value) {
    if (target.kind == Kind::variable) return scope_->set(target.name, std::move(value));
    if (target.kind == Kind::attribute) {
      Namespace* space = evaluate(target.children[0]).if_namespace();
      if (!space) fail("`{:.40}` is not a namespace", target.children[0].text.view());
      return set_entry(space->entries, Value::borrow(target.text), with_turn(std::move(value)));
    }
    const Iteration parts(value);
    if (parts.items().size() != target.children.size())
      fail("it unpacks {} values into {} names", parts.items().size(), target.children.size());
    for (std::size_t at = 0; at < target.children.size(); ++at)
      assign(target.children[at], parts.items()[at]);
  }

  // Some templates gather their text in a namespace, and write it after the loop.
  Value with_turn(Value value) const {
    if (turn_ == kNone || !value.if_string()) return value;
    String text = value.string().slice(0, 0);
    value.string().for_each_run([&](std::string_view bytes, Origin origin) {
      text.append(bytes, {origin.source, origin.turn == kNone ? turn_ : origin.turn});
    });
    return text;
  }

  Flow run_loop(const Node& node) {
    const Node& condition = node.children[2];
    const Iteration all(evaluate(node.children[1]));
    const bool takes_all = condition.kind == Kind::constant && condition.constant.is_true();
    Items taken;
    auto next = all.begin();
    // The condition may depend on what earlier passes have set, so it is asked as late as possible.
    const auto has_item = [&](Index index) {
      if (takes_all) return index < std::ssize(all.items());
      for (; next != all.end() && index >= std::ssize(taken); ++next) {
        Scope scope(*this, scope_);
        assign(node.children[0], *next);
        if (evaluate(condition).is_true()) taken.push_back(*next);
      }
      return index < std::ssize(taken);
    };
    if (node.looks_ahead) has_item(std::ssize(all.items()));

    bool has_finished_a_pass = false;
    for (Pass pass{takes_all ? all.items() : taken, 0}; has_item(pass.index); ++pass.index) {
      const Flow flow = run_pass(node, pass);
      if (flow == Flow::leave_loop) break;
      has_finished_a_pass |= flow == Flow::on;
    }
    return has_finished_a_pass ? Flow::on : run_in_scope(node.children[4]);
  }

  Flow run_pass(const Node& loop, const Pass& pass) {
    const Value& item = pass.items[pass.index];
    const std::int32_t message = turn_of_message(item);
    const Override<std::int32_t> turn(turn_, message == kNone ? turn_ : message);
    const Override<const Node*> counter(counter_, item.is_whole() ? loop.children.data() : nullptr);
    Scope scope(*this, scope_);
    scope.pass = &pass;
    assign(loop.children[0], item);
    return run(loop.children[3]);
  }

  // Expressions.

  Value evaluate(const Node& node) {
    const Override<int> depth = enter(node);
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::string: return Value::borrow(node.text);
      case Kind::variable: return look_up(node);
      case Kind::list: return {evaluate_all(children), SequenceKind::list};
      case Kind::tuple: return {evaluate_all(children), SequenceKind::tuple};
      case Kind::dict: return evaluate_dict(children);
      case Kind::attribute: return evaluate_attribute(node);
      case Kind::item: return evaluate_item(children[0], children[1]);
      case Kind::slice: return evaluate_slice(children);
      case Kind::call: return evaluate_call(node);
      case Kind::filter:
      case Kind::test: return evaluate_builtin(node);
      case Kind::binary: return evaluate_binary(node);
      case Kind::chain: return evaluate_chain(children);
      case Kind::sign: return evaluate_sign(children);
      case Kind::negation: return !evaluate(children[0]).is_true();
      case Kind::conjunction:
      case Kind::disjunction: return evaluate_logic(node);
      case Kind::choice: return evaluate(children[evaluate(children[0]).is_true() ? 1 : 2]);
      case Kind::capture: return evaluate_capture(children[0]);
      default: return node.constant;
    }
  }

  const Pass* pass_named(const Node& node) const {
    if (node.kind != Kind::variable || node.name != kLoopName) return nullptr;
    const Scope* scope = scope_;
    while (scope && !scope->pass) scope = scope->parent;
    return scope ? scope->pass : nullptr;
  }

  Value look_up(const Node& variable) const {
    if (const Pass* pass = pass_named(variable)) return pass->as_dict();
    for (const Scope* scope = scope_; scope; scope = scope->parent) {
      Budget::spend(std::ssize(scope->variables) / 16);
      for (const auto& [name, value] : scope->variables) {
        if (name == variable.name) return value;
      }
    }
    return find_function(variable.text.view()).value_or(Value());
  }

  Items evaluate_all(const std::vector<Node>& nodes) {
    Items items;
    items.reserve(nodes.size());
    for (const Node& node : nodes) items.push_back(evaluate(node));
    return items;
  }

  Value evaluate_dict(const std::vector<Node>& children) {
    const Items items = evaluate_all(children);
    Entries entries;
    for (std::size_t at = 0; at < items.size(); at += 2) set_entry(entries, items[at], items[at + 1]);
    return entries;
  }

  Value evaluate_attribute(const Node& node) {
    if (const Pass* pass = pass_named(node.children[0])) return pass->attribute(node.text.view());
    return attribute_of(evaluate(node.children[0]), node.text.view());
  }

  Value evaluate_item(const Node& object, const Node& key) {
    const Value container = evaluate(object);
    Value item = item_of(container, evaluate(key));
    // In a loop over indices, messages[index] is the message of the pass.
    if (counter_ && key.kind == Kind::variable && key.name == counter_->name) {
      if (const std::int32_t message = turn_of_message(item); message != kNone) turn_ = message;
    }
    return item;
  }

  Value evaluate_slice(const std::vector<Node>& children) {
    const Items items = evaluate_all(children);
    return slice_of(items[0], items[1], items[2], items[3]);
  }

  Value evaluate_binary(const Node& node) {
    Value left = evaluate(node.children[0]);
    const Value right = evaluate(node.children[1]);
    return operate(std::move(left), node.operation, right);
  }

  Value evaluate_chain(const std::vector<Node>& children) {
    Value left = evaluate(children[0]);
    for (const Node& link : std::span(children).subspan(1)) {
      Value right = evaluate(link.children[0]);
      if (!operate(std::move(left), link.operation, right).is_true()) return false;
      left = std::move(right);
    }
    return true;
  }

  Value evaluate_sign(const std::vector<Node>& children) {
    const Value number = evaluate(children[0]);
    return operate(number.is_float() ? number : number.whole(), Operator::multiply, children[1].constant);
  }

  Value evaluate_logic(const Node& node) {
    Value left = evaluate(node.children[0]);
    if (left.is_true() == (node.kind == Kind::disjunction)) return left;
    return evaluate(node.children[1]);
  }

  Value evaluate_capture(const Node& body) {
    Scope scope(*this, scope_);
    return capture(body);
  }

  Arguments arguments_of(const Node& call, std::string_view callee) {
    Arguments arguments{.callee = callee};
    for (const Node& node : std::span(call.children).subspan(1)) {
      const bool is_plain = node.kind != Kind::named && node.kind != Kind::spread;
      Value value = evaluate(is_plain ? node : node.children[0]);
      if (is_plain) {
        arguments.positional.push_back(std::move(value));
      } else if (node.kind == Kind::named) {
        arguments.named.emplace_back(Value::borrow(node.text), std::move(value));
      } else if (node.text.view() == "*") {
        for (const Value& item : Iteration(value)) arguments.positional.push_back(item);
      } else {
        if (!value.if_dict()) fail("`**` needs a dict and has {}", value.description());
        for (const auto& entry : value.if_dict()->entries) arguments.named.push_back(entry);
      }
    }
    line_ = call.line;
    return arguments;
  }

  Value evaluate_builtin(const Node& node) {
    if (!node.builtin)
      fail("the {} `{:.40}` is not supported", node.kind == Kind::test ? "test" : "filter", node.text.view());
    const Value operand = evaluate(node.children[0]);
    return node.builtin(operand, arguments_of(node, node.text.view()));
  }

  Value evaluate_call(const Node& node) {
    const Value callee = evaluate(node.children[0]);
    const Callable* callable = callee.if_callable();
    if (!callable) fail("the function `{:.40}` is not supported", node.children[0].text.view());
    const Arguments arguments = arguments_of(node, callable->name);
    if (callable->macro) return call_macro(*callable, arguments);
    if (!callable->self.is_undefined()) return call_method(callable->self, arguments);
    Value result = call_function(arguments, now_);
    if (callable->name != "namespace") return result;
    return &namespaces_.emplace_back(Namespace{result.if_dict()->entries});
  }

  Value call_macro(const Callable& macro, const Arguments& arguments) {
    const Scope* home = scope_;
    for (; home && home->number != macro.scope; home = home->caller) Budget::spend(1);
    if (!home) fail("calling the macro `{:.40}` outside its block is not supported", macro.name);

    const std::span parameters = std::span(macro.macro->children).subspan(1);
    Vector<std::string_view> names;
    for (const Node& parameter : parameters) names.push_back(parameter.text.view());
    Vector<std::optional<Value>> values(names.size());
    Budget::scan(names.size() * arguments.named.size() * 4);
    arguments.bind_to(names, 0, values);

    Scope scope(*this, home);
    for (std::size_t at = 0; at < names.size(); ++at)
      scope.set(parameters[at].name, values[at].value_or(Value()));
    for (std::size_t at = 0; at < names.size(); ++at) {
      if (!values[at]) scope.set(parameters[at].name, evaluate(parameters[at].children[0]));
    }
    return capture(macro.macro->children[0]);
  }

  const Syntax& syntax_;
  const std::tm& now_;
  std::list<Namespace, CountingAllocator<Namespace>> namespaces_;
  Scope* scope_ = nullptr;
  Index scopes_ = 0;
  String* output_ = nullptr;
  std::int32_t turn_ = kNone;
  const Node* counter_ = nullptr;  // the variable of the innermost loop, if that is over numbers
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kLongestSource) fail("it is longer than 1 MiB");
  syntax_ = std::make_shared<const Syntax>(parse(source));
}

String Template::render(const Entries& variables, const std::tm& now, Limits limits) const {
  Renderer renderer(*syntax_, now);
  try {
    const Budget budget(limits);
    return renderer.render(variables);
  } catch (const Objection&) {
    throw;
  } catch (const InputError& error) {
    fail("line {}: {}", renderer.line(), error.what());
  }
}

bool Template::mentions_variable(std::string_view name) const { return syntax_->names.contains(name); }

const std::set<std::string, std::less<>>& Template::strings() const { return syntax_->strings; }

}  // namespace lockstep::text::jinja
