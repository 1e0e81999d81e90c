#include "text/jinja/syntax.hpp"

#include <charconv>
#include <initializer_list>

#include "text/jinja/lexer.hpp"

namespace lockstep::text::jinja {
namespace {

// Of the tree, in which a + b + c is two deep.
constexpr int kDeepestSyntax = 256;
// Of brackets and blocks, each of which takes a dozen of the parser's calls.
constexpr int kDeepestBrackets = 64;

class Parser {
  using Kind = Node::Kind;
  using Words = std::initializer_list<std::string_view>;

 public:
  explicit Parser(std::string_view source) : tokens_(tokens_of(source)) {}

  Syntax read() {
    syntax_.root = body({});
    return std::move(syntax_);
  }

 private:
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : depth_(parser.nesting_) {
      if (++depth_ > kDeepestBrackets) parser.refuse("it is nested too deep");
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }
  bool is_at(Token::Kind kind) const { return peek().kind == kind; }

  bool is_at(std::string_view word, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.value == word;
  }

  bool is_at_one_of(Words words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return is_at(word); });
  }

  template <class What>
  bool take(What what) {
    if (!is_at(what)) return false;
    ++next_;
    return true;
  }

  template <class What>
  void expect(What what) {
    if (!take(what)) refuse_token();
  }

  const std::string& take_name() {
    expect(Token::Kind::name);
    return tokens_[next_ - 1].value;
  }

  [[noreturn]] void refuse(std::string_view problem) const { fail("line {}: {}", peek().line, problem); }

  [[noreturn]] void refuse_token() const {
    if (is_at(Token::Kind::end_tag)) refuse("a tag ends too early");
    refuse(is_at(Token::Kind::string) ? "unexpected string"
                                      : fmt::format("unexpected `{:.40}`", peek().value));
  }

  void adopt(Node& parent, Node child) const {
    parent.depth = std::max(parent.depth, child.depth + 1);
    if (parent.depth > kDeepestSyntax) refuse("it is nested too deep");
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make(Kind kind, Children... children) const {
    Node node{.kind = kind, .line = tokens_[next_ == 0 ? 0 : next_ - 1].line};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  Node constant(Value value) const {
    Node node = make(Kind::constant);
    node.constant = std::move(value);
    return node;
  }

  static Node with_text(Node node, std::string_view text) {
    node.text = String(text);
    return node;
  }

  Node with_name(Node node, const std::string& name) {
    node.name = syntax_.names.try_emplace(name, static_cast<int>(syntax_.names.size())).first->second;
    return with_text(std::move(node), name);
  }

  // Statements.

  // Up to a statement that begins with one of `ends`, which is then the next word.
  Node body(Words ends) {
    const Nesting nesting(*this);
    Node all = make(Kind::body);
    while (!is_at(Token::Kind::end)) {
      if (take(Token::Kind::text)) {
        adopt(all, make(Kind::output, with_text(make(Kind::string), tokens_[next_ - 1].value)));
        continue;
      }
      if (take(Token::Kind::begin_output)) {
        adopt(all, make(Kind::output, tuple()));
      } else {
        expect(Token::Kind::begin_statement);
        if (is_at_one_of(ends)) return all;
        adopt(all, statement());
      }
      expect(Token::Kind::end_tag);
    }
    if (ends.size() > 0) refuse(fmt::format("`{}` is missing", *std::rbegin(ends)));
    return all;
  }

  Node block(Words ends) {
    take(":");
    expect(Token::Kind::end_tag);
    return body(ends);
  }

  // One that `break` cannot leave.
  Node closed_block(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Node inner = block({end});
    loops_ = loops;
    expect(end);
    return inner;
  }

  Node statement() {
    if (take("if")) return branches();
    if (take("for")) return loop();
    if (take("set")) return assignment();
    if (take("macro")) return macro();
    if (take("generation")) return make(Kind::scope, closed_block("endgeneration"));
    if (take("filter")) return make(Kind::output, filtered_block("endfilter", /*begins_with_filter=*/true));
    if (loops_ > 0 && take("break")) return make(Kind::leave_loop);
    if (loops_ > 0 && take("continue")) return make(Kind::leave_pass);
    if (peek().value.starts_with("end") || is_at_one_of({"else", "elif", "break", "continue"}))
      refuse_token();
    refuse(fmt::format("the statement `{:.40}` is not supported", take_name()));
  }

  Node branches() {
    Node all = make(Kind::branches);
    do {
      adopt(all, tuple(/*with_choice=*/false));
      adopt(all, block({"elif", "else", "endif"}));
    } while (take("elif"));
    if (take("else")) {
      adopt(all, constant(true));
      adopt(all, block({"endif"}));
    }
    expect("endif");
    return all;
  }

  Node target() {
    const Nesting nesting(*this);
    Node all = make(Kind::tuple);
    do {
      if (take("(")) {
        adopt(all, target());
        expect(")");
      } else {
        if (is_at_one_of({"loop", "true", "false", "none", "True", "False", "None"})) refuse_token();
        adopt(all, with_name(make(Kind::variable), take_name()));
      }
    } while (take(","));
    return all.children.size() == 1 ? std::move(all.children[0]) : std::move(all);
  }

  Node loop() {
    Node node = make(Kind::loop, target());
    expect("in");
    adopt(node, tuple(/*with_choice=*/false));
    adopt(node, take("if") ? expression() : constant(true));
    if (is_at("recursive")) refuse("a recursive loop is not supported");
    const bool outer_looks_ahead = std::exchange(looks_ahead_, false);
    ++loops_;
    adopt(node, block({"else", "endfor"}));
    --loops_;
    node.looks_ahead = std::exchange(looks_ahead_, outer_looks_ahead);
    adopt(node, take("else") ? block({"endfor"}) : make(Kind::body));
    expect("endfor");
    return node;
  }

  Node assignment() {
    Node assigned = target();
    if (assigned.kind == Kind::variable && take("."))
      assigned = with_text(make(Kind::attribute, std::move(assigned)), take_name());
    Node node = make(Kind::assignment, std::move(assigned));
    adopt(node, take("=") ? tuple() : filtered_block("endset", /*begins_with_filter=*/false));
    return node;
  }

  // The filters are written before the block that they apply to.
  Node filtered_block(std::string_view end, bool begins_with_filter) {
    Node value = make(Kind::capture);
    if (begins_with_filter) value = filter(std::move(value));
    while (take("|")) value = filter(std::move(value));
    Node inner = closed_block(end);
    value.depth += inner.depth + 1;
    Node* capture = &value;
    while (capture->kind != Kind::capture) capture = capture->children.data();
    adopt(*capture, std::move(inner));
    return value;
  }

  Node macro() {
    Node node = with_name(make(Kind::macro), take_name());
    adopt(node, make(Kind::body));
    expect("(");
    separated(")", [&] {
      const std::string& name = take_name();
      adopt(node, with_name(make(Kind::named, take("=") ? expression() : constant({})), name));
    });
    adopt(node.children[0], closed_block("endmacro"));
    node.depth = std::max(node.depth, node.children[0].depth + 1);
    return node;
  }

  // Expressions, from the loosest binding to the tightest.

  template <class Read>
  void separated(std::string_view closing, Read read) {
    while (!take(closing)) {
      read();
      if (!is_at(closing)) expect(",");
    }
  }

  Node tuple(bool with_choice = true) {
    Node first = with_choice ? expression() : disjunction();
    if (!is_at(",")) return first;
    Node all = make(Kind::tuple, std::move(first));
    while (take(",") && !is_at(")") && !is_at(Token::Kind::end_tag))
      adopt(all, with_choice ? expression() : disjunction());
    return all;
  }

  Node expression() {
    const Nesting nesting(*this);
    Node value = disjunction();
    while (take("if")) {
      Node condition = disjunction();
      value = make(Kind::choice, std::move(condition), std::move(value),
                   take("else") ? expression() : constant({}));
    }
    return value;
  }

  Node disjunction() {
    Node left = conjunction();
    while (take("or")) left = make(Kind::disjunction, std::move(left), conjunction());
    return left;
  }

  Node conjunction() {
    Node left = negation();
    while (take("and")) left = make(Kind::conjunction, std::move(left), negation());
    return left;
  }

  Node negation() {
    if (!take("not")) return comparison();
    const Nesting nesting(*this);
    return make(Kind::negation, negation());
  }

  Node take_operator() {
    Node node = make(Kind::binary);
    node.operation = take("not") ? Operator::not_in : *operator_named(peek().value);
    ++next_;
    return node;
  }

  Node comparison() {
    Node chain = make(Kind::chain, arithmetic(0));
    while (is_at_one_of({"==", "!=", "<", "<=", ">", ">=", "in"}) || (is_at("not") && is_at("in", 1))) {
      Node link = take_operator();
      adopt(link, arithmetic(0));
      adopt(chain, std::move(link));
    }
    return chain.children.size() == 1 ? std::move(chain.children[0]) : std::move(chain);
  }

  Node arithmetic(std::size_t level) {
    static constexpr std::array<std::array<std::string_view, 4>, 4> kLevels = {
        {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
    if (level == kLevels.size()) return filtered(unary());
    Node left = arithmetic(level + 1);
    while (std::ranges::any_of(kLevels[level], [&](std::string_view symbol) { return is_at(symbol); })) {
      Node node = take_operator();
      adopt(node, std::move(left));
      adopt(node, arithmetic(level + 1));
      left = std::move(node);
    }
    return left;
  }

  Node unary() {
    if (!is_at("-") && !is_at("+")) return postfix(primary());
    const Nesting nesting(*this);
    const Index sign = tokens_[next_++].value == "-" ? -1 : 1;
    return make(Kind::sign, unary(), constant(sign));
  }

  Node filtered(Node value) {
    while (is_at("|") || is_at("is")) value = take("|") ? filter(std::move(value)) : test(std::move(value));
    return value;
  }

  Node filter(Node operand) {
    Node node = with_text(make(Kind::filter, std::move(operand)), take_name());
    node.builtin = find_filter(node.text.view());
    if (take("(")) arguments(node);
    return node;
  }

  Node test(Node operand) {
    expect("is");
    const bool is_negated = take("not");
    Node node = with_text(make(Kind::test, std::move(operand)), take_name());
    node.builtin = find_test(node.text.view());
    if (take("(")) {
      arguments(node);
    } else if (is_at(Token::Kind::symbol)
                   ? is_at_one_of({"[", "{"})
                   : !is_at(Token::Kind::end_tag) && !is_at_one_of({"else", "or", "and"})) {
      adopt(node, postfix(primary()));
    }
    return is_negated ? make(Kind::negation, std::move(node)) : std::move(node);
  }

  void arguments(Node& call) {
    separated(")", [&] {
      if (is_at("*") || is_at("**")) {
        const std::string& stars = tokens_[next_++].value;
        adopt(call, with_text(make(Kind::spread, expression()), stars));
      } else if (is_at("=", 1)) {
        const std::string& name = take_name();
        expect("=");
        adopt(call, with_text(make(Kind::named, expression()), name));
      } else {
        adopt(call, expression());
      }
    });
  }

  Node postfix(Node value) {
    for (;;) {
      if (take(".")) {
        value = is_at(Token::Kind::whole) ? make(Kind::item, std::move(value), primary())
                                          : with_text(make(Kind::attribute, std::move(value)), take_name());
      } else if (take("[")) {
        value = subscript(std::move(value));
      } else if (take("(")) {
        value = make(Kind::call, std::move(value));
        arguments(value);
      } else {
        return value;
      }
    }
  }

  Node subscript(Node object) {
    const auto bound = [&] { return is_at(":") || is_at("]") ? constant(nullptr) : expression(); };
    Node node = make(Kind::item, std::move(object), is_at(":") ? bound() : expression());
    if (take(":")) {
      node.kind = Kind::slice;
      adopt(node, bound());
      adopt(node, take(":") ? bound() : constant(nullptr));
    }
    expect("]");
    return node;
  }

  template <class Number>
  Node number() {
    const std::string& digits = tokens_[next_ - 1].value;
    Number value = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
      refuse("a number is too large");
    return constant(value);
  }

  Node primary() {
    if (take(Token::Kind::whole)) return number<Index>();
    if (take(Token::Kind::real)) return number<double>();
    if (is_at(Token::Kind::string)) {
      std::string text;
      while (take(Token::Kind::string)) text += tokens_[next_ - 1].value;
      syntax_.strings.insert(text);
      return with_text(make(Kind::string), text);
    }
    if (take("(")) {
      Node inner = is_at(")") ? make(Kind::tuple) : tuple();
      expect(")");
      return inner;
    }
    if (take("[")) {
      Node list = make(Kind::list);
      separated("]", [&] { adopt(list, expression()); });
      return list;
    }
    if (take("{")) {
      Node dict = make(Kind::dict);
      separated("}", [&] {
        adopt(dict, expression());
        expect(":");
        adopt(dict, expression());
      });
      return dict;
    }
    if (take("true") || take("True")) return constant(true);
    if (take("false") || take("False")) return constant(false);
    if (take("none") || take("None")) return constant(nullptr);
    if (is_at("loop")) {
      looks_ahead_ |= !is_at(".", 1) || is_at("last", 2) || is_at("length", 2) || is_at("nextitem", 2) ||
                      peek(2).value.starts_with("revindex");
    }
    return with_name(make(Kind::variable), take_name());
  }

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  Syntax syntax_{.names = {{"loop", kLoopName}}};
  int nesting_ = 0;
  int loops_ = 0;
  bool looks_ahead_ = false;
};

}  // namespace

Syntax parse(std::string_view source) { return Parser(source).read(); }

}  // namespace lockstep::text::jinja
