#include "text/jinja/template.hpp"

#include <algorithm>
#include <utility>

#include "text/jinja/expression.hpp"

namespace lockstep::text::jinja {

struct Rendering {
  void write(std::string_view text) {
    if (output.size() + text.size() > kLongestText) unsupported("too long a text");
    output += text;
  }

  Map variables;
  std::string output;
  Index iterations = 0;
};

namespace {

constexpr std::size_t kLongestSource = 64 << 10;
constexpr int kDeepestNesting = 64;
constexpr Index kMostIterations = 1 << 20;
constexpr std::string_view kSpaces = " \t\r\n";

// What an iteration sets is gone after it.
void run_loop(const std::string& name, const Value& sequence, const Statement& body, Rendering& rendering) {
  const Map outer = rendering.variables;
  const Index length = std::ssize(sequence.list());
  for (Index index = 0; index < length; ++index) {
    if (++rendering.iterations > kMostIterations) unsupported("too many iterations");
    rendering.variables[name] = sequence.list()[index];
    rendering.variables["loop"] = Map{{"index", index + 1},
                                      {"index0", index},
                                      {"length", length},
                                      {"revindex", length - index},
                                      {"revindex0", length - index - 1},
                                      {"first", index == 0},
                                      {"last", index == length - 1},
                                      {"previtem", index == 0 ? Value() : sequence.at(index - 1)},
                                      {"nextitem", sequence.at(index + 1)}};
    body(rendering);
    rendering.variables = outer;
  }
}

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source), rest_(source) {}

  Statement whole() {
    Statement all = body();
    expect_end("");
    return all;
  }

 private:
  // Up to a tag that continues or ends a block, which is left in tag_ and keyword_.
  Statement body() {
    if (++depth_ > kDeepestNesting) unsupported("blocks that are nested too deep");
    std::vector<Statement> statements;
    for (keyword_.clear(); !rest_.empty(); keyword_.clear()) {
      statements.emplace_back(
          [text = std::string(take_text())](Rendering& rendering) { rendering.write(text); });
      if (rest_.empty()) break;
      const char kind = take_tag();
      if (kind == '{') {
        statements.emplace_back([value = last_expression()](Rendering& rendering) {
          rendering.write(value(rendering.variables).text());
        });
      } else if (kind == '%') {
        keyword_ = tag_.name();
        if (keyword_.starts_with("end") || keyword_ == "else" || keyword_ == "elif") break;
        statements.push_back(statement());
      }
    }
    --depth_;
    return [statements = std::move(statements)](Rendering& rendering) {
      for (const Statement& each : statements) each(rendering);
    };
  }

  Statement statement() {
    if (keyword_ == "if") return branches();
    if (keyword_ == "generation") return body_until("endgeneration");
    if (keyword_ != "set" && keyword_ != "for") unsupported("the statement", keyword_);
    const std::string name = tag_.name();
    if (keyword_ == "for" && (tag_.take(",") || tag_.has("if"))) {
      body_until("endfor");
      return [](Rendering&) { unsupported("a loop with two variables or a condition"); };
    }
    tag_.expect(keyword_ == "set" ? "=" : "in");
    const Expression value = last_expression();
    if (keyword_ == "set")
      return [=](Rendering& rendering) { rendering.variables[name] = value(rendering.variables); };
    return [=, inner = body_until("endfor")](Rendering& rendering) {
      run_loop(name, value(rendering.variables), inner, rendering);
    };
  }

  Statement branches() {
    std::vector<std::pair<Expression, Statement>> all;
    for (bool last = false; !last && (all.empty() || keyword_ == "elif" || keyword_ == "else");) {
      last = keyword_ == "else";
      Expression condition = last ? Expression() : last_expression();
      tag_.finish();
      all.emplace_back(std::move(condition), body());
    }
    expect_end("endif");
    return [all = std::move(all)](Rendering& rendering) {
      for (const auto& [condition, branch] : all) {
        if (!condition || condition(rendering.variables).is_true()) return branch(rendering);
      }
    };
  }

  Statement body_until(std::string_view end) {
    Statement inner = body();
    expect_end(end);
    return inner;
  }

  void expect_end(std::string_view end) const {
    if (keyword_ != end) unsupported(keyword_.empty() ? "a block without an end" : "an unexpected", keyword_);
  }

  Expression last_expression() {
    Expression value = tag_.expression();
    tag_.finish();
    return value;
  }

  // The text before the next tag, without the spaces that the tag takes away.
  std::string_view take_text() {
    std::size_t end = rest_.find('{');
    while (end != std::string_view::npos && rest_.substr(end + 1, 1).find_first_of("{%#") != 0)
      end = rest_.find('{', end + 1);
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(text.size());
    if (rest_.size() < 3 || rest_[2] == '+') return text;
    if (rest_[2] == '-') return text.substr(0, text.find_last_not_of(kSpaces) + 1);

    // lstrip_blocks
    const std::string_view before = source_.substr(0, source_.size() - rest_.size());
    const std::size_t indent = before.find_last_not_of(" \t") + 1;
    const bool starts_line = indent == 0 || before[indent - 1] == '\n';
    return rest_[1] != '{' && starts_line ? text.substr(0, text.find_last_not_of(" \t") + 1) : text;
  }

  // Returns its kind: {, % or #.
  char take_tag() {
    const char kind = rest_[1];
    rest_.remove_prefix(rest_.substr(2, 1).find_first_of("+-") == 0 ? 3 : 2);
    char spacing = 0;
    if (kind == '#') {
      const std::size_t end = rest_.find("#}");
      if (end == std::string_view::npos) unsupported("a comment without an end");
      if (end > 0) spacing = rest_[end - 1];
      rest_.remove_prefix(end + 2);
    } else {
      tag_ = Tag(rest_, kind == '{' ? "}}" : "%}");
      spacing = tag_.spacing();
    }
    if (spacing == '-') rest_.remove_prefix(std::min(rest_.find_first_not_of(kSpaces), rest_.size()));
    if (kind != '{' && spacing != '+' && rest_.starts_with('\n')) rest_.remove_prefix(1);  // trim_blocks
    return kind;
  }

  std::string_view source_;
  std::string_view rest_;
  Tag tag_;
  std::string keyword_;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string source) {
  if (source.size() > kLongestSource) unsupported("more than 64 KiB");
  for (std::size_t at = source.find('\r'); at != std::string::npos; at = source.find('\r', at)) {
    source.replace(at, source.compare(at, 2, "\r\n") == 0 ? 2 : 1, 1, '\n');
  }
  if (source.ends_with('\n')) source.pop_back();
  body_ = Parser(source).whole();
}

std::string Template::render(Map variables) const {
  Rendering rendering{.variables = std::move(variables)};
  body_(rendering);
  return std::move(rendering.output);
}

}  // namespace lockstep::text::jinja
