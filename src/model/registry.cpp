#include <algorithm>
#include <stdexcept>

#include "model/family.hpp"

namespace lockstep::model {

// CMake lists the names of the families' files in this macro.
namespace families {
using Definition = Family();
Definition LOCKSTEP_FAMILY_NAMES;
}  // namespace families

const std::vector<Family>& all_families() {
  static const std::vector<Family> kAll = [] {
    using namespace families;
    std::vector<Family> all;
    for (Definition* define : {LOCKSTEP_FAMILY_NAMES}) {
      Family family = define();
      if (std::ranges::count(all, family.name, &Family::name) > 0)
        throw std::logic_error("two families are named " + family.name + "; name each as its file is named");
      all.push_back(std::move(family));
    }
    return all;
  }();
  return kAll;
}

}  // namespace lockstep::model
