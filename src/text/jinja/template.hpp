#pragma once

#include <ctime>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "text/jinja/value.hpp"

namespace lockstep::text::jinja {

struct Syntax;

// The Jinja that chat templates are written in, set up as transformers sets it up. All else throws an
// InputError that names it and its line. Any number of threads may render one template at once.
class Template {
 public:
  explicit Template(std::string_view source);

  // Of two variables with one name, the later counts. `now` is the time that strftime_now gives.
  String render(const Entries& variables, const std::tm& now, Limits limits) const;

  bool mentions_variable(std::string_view name) const;
  // All that it has in quotes.
  const std::set<std::string, std::less<>>& strings() const;

 private:
  std::shared_ptr<const Syntax> syntax_;
};

}  // namespace lockstep::text::jinja
