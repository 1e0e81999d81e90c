#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/layers/basic.hpp"
#include "model/objective.hpp"

// A family is one file, NAME.cpp, in src/model/families or in -DLOCKSTEP_FAMILIES, that defines
// `Family lockstep::model::families::NAME()`. See docs/new-family.md.
namespace lockstep::model {

// Pairs [model] keys with the members of a config.json. One function serves reading and writing, and an
// export is read back to prove that it is the same model. A member that is absent leaves its key to the
// family.
class ConfigMap {
 public:
  using Strings = std::vector<std::string>;
  static constexpr const char* kRequired = "required";

  virtual ~ConfigMap() = default;

  // The first of `names` is written, and the last that is present is read. `absent` is kRequired, or
  // transformers' default where ours is another.
  virtual void count(const std::string& key, const Strings& names, const std::string& absent = "") = 0;
  virtual void real(const std::string& key, const std::string& name, const std::string& absent = "") = 0;
  // Their words, each with ours.
  virtual void word(const std::string& key, const std::string& name,
                    const std::vector<std::pair<std::string, std::string>>& words) = 0;
  // values[i] stands for the flags that are the bits of i, from the lowest.
  virtual void flags(const std::string& key, const Strings& names, const Strings& values) = 0;
  // A flag whose other value would need layers that we do not have.
  virtual void constant(const std::string& name, bool value, bool is_written = false) = 0;
  // The model.rotary_* keys, in the spellings of transformers 4 and 5.
  virtual void rotary() = 0;
};

class Branch;
using Branches = std::vector<std::unique_ptr<Branch>>;
// Makes the residual branches of block `number`, whose tensors' names begin with `name`.
using MakeLayer = Branches (*)(const Builder& builder, const std::string& name, Index number);

// How transformers stores a family.
struct Architecture {
  std::string type;                  // its model_type; empty if it has none
  std::vector<std::string> classes;  // with the output layer, and without
  // Whose blocks transformers computes. Names cannot tell, so a family with others must say so itself.
  MakeLayer layer = nullptr;
  void (*map_config)(ConfigMap& config) = nullptr;
  // What transformers asks of a model beyond that, and `settings` lack; empty if nothing.
  std::string (*find_lack)(const Settings& settings) = nullptr;

  // Our layers.3.mlp.up.weight is their prefix + layers + "3." + modules["mlp.up"] + ".weight".
  std::string prefix;
  std::string layers;
  std::map<std::string, std::vector<std::string>> modules;  // three names part Q, K and V
  bool transposes_blocks = false;                           // their matrices are [in, out]
  std::vector<std::string> buffers;                         // the ends of names that hold no weights
};

// A key that only some families have. It is part of a model's shape, so no run or model.from can change it.
struct OwnKey {
  std::string name;  // with its section, which is model
  bool is_count;     // a whole number
  double least, most;
  std::string absent;  // the default
  std::string help;
};

enum class DataKind { tokens, images };

struct Family {
  std::string name;    // the value of model.family
  std::string title;   // in the log
  std::string parent;  // a family that gives the same model from the same keys; may be empty
  DataKind data = DataKind::tokens;
  const Objective* objective = nullptr;
  std::map<std::string, std::string, std::less<>> defaults;  // by key, such as model.norm
  std::vector<OwnKey> keys;

  // Adds the units. A transformer's asks `layer` for each block.
  void (*build)(Builder& builder) = nullptr;
  MakeLayer layer = nullptr;
  // By a tensor's name, as in layers.0.mlp.up.weight.
  bool (*is_frozen)(const Settings& settings, const std::string& tensor) = nullptr;

  // Two lines of the log: "12 layers, hidden 768, ..." and "layer norm, 1024 learned positions, ...".
  std::string (*describe_shape)(const Settings& settings) = nullptr;
  std::string (*describe_layers)(const Settings& settings) = nullptr;
  std::string size_key;  // to blame if the model does not fit

  Architecture architecture;
};

// All that the program was built with, by name.
const std::vector<Family>& all_families();

// Throws SettingError if the model cannot be divided among the layout's tensor ranks.
Model make_model(const Settings& settings, const Layout& layout = {});

}  // namespace lockstep::model
