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
    for (Definition* define : {LOCKSTEP_FAMILY_NAMES}) all.push_back(define());
    return all;
  }();
  return kAll;
}

}  // namespace lockstep::model
