#pragma once

#include <functional>
#include <string>

#include "text/jinja/value.hpp"

namespace lockstep::text::jinja {

struct Rendering;
using Statement = std::function<void(Rendering&)>;

// The part of Jinja that chat templates are written in, set up as transformers sets it up: if, for, set, and
// expressions on strings, whole numbers, lists and maps. All else throws an InputError that names it.
class Template {
 public:
  Template() = default;
  explicit Template(std::string source);

  std::string render(Map variables) const;

 private:
  Statement body_;
};

}  // namespace lockstep::text::jinja
