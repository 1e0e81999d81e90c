#pragma once

#include <functional>
#include <string>
#include <vector>

#include "input/entries.hpp"
#include "input/model_shape.hpp"

namespace lockstep::input {

// The values that the shape keys take from model.from.
class Inheritance {
 public:
  using Given = std::function<const Entry*(const Key&)>;

  // Calls `find_shape`, if there is one and model.from is given. `keys` fill `targets`; both must outlive it.
  Inheritance(const std::vector<Key>& keys, const Targets& targets, const Given& given,
              const FindShape& find_shape);

  // The entry that decides `key`, or null. Throws InputError if `given` contradicts the source.
  const Entry* choose(const Key& key, const Entry* given) const;
  const StoredTypes& stored_types() const { return shape_.stored_types; }

 private:
  bool may_differ(const Key& key) const;
  bool is_outdated(const Key& key) const;

  const Targets& targets_;
  ModelShape shape_;
  std::vector<Entry> entries_;
};

// Whether saved tensors would not fit another value.
bool shapes_tensors(const Setting& setting, const model::Settings& model);

ModelShape shape_of(const std::string& source, const std::vector<Setting>& settings,
                    const model::Settings& model);

}  // namespace lockstep::input
