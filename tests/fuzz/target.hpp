#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace lockstep::testing {

// A reader of files that users bring. tests/fuzz/NAME_target.cpp defines one as `const FuzzTarget kTarget`,
// and names what it needs in lines that begin with `// Links:`. tests/fuzz/run hands it to libFuzzer, and the
// unit tests give it seeded mutations.
class FuzzTarget {
 public:
  using Seeds = std::function<std::vector<std::string>()>;
  using Read = std::function<void(std::string_view bytes)>;

  // `seeds` returns valid files. `read` may refuse its bytes with an InputError; all else is a finding.
  FuzzTarget(std::string name, Seeds seeds, Read read)
      : name_(std::move(name)), seeds_(std::move(seeds)), read_(std::move(read)) {
    all().push_back(this);
  }

  // Those that are linked into this program.
  static std::vector<const FuzzTarget*>& all() {
    static std::vector<const FuzzTarget*> targets;
    return targets;
  }

  const std::string& name() const { return name_; }
  std::vector<std::string> seeds() const { return seeds_(); }

  bool accepts(std::string_view bytes) const {
    try {
      read_(bytes);
      return true;
    } catch (const InputError&) {
      return false;
    }
  }

 private:
  std::string name_;
  Seeds seeds_;
  Read read_;
};

// For a property that every accepted file must have.
inline void require(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error("it is not true that " + property);
}

}  // namespace lockstep::testing
