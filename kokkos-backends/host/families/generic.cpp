#include "host/select.hpp"

namespace lockstep::host {

std::vector<Choice> find_choices() { return {}; }

}  // namespace lockstep::host
