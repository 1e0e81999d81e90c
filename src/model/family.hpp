#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/gguf.hpp"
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
  using Words = std::vector<std::pair<std::string, std::string>>;
  static constexpr const char* kRequired = "required";

  struct Rotary {
    std::string theta = "rope_theta";
    std::string share;  // empty if the whole head must turn
    // Whether layers with a window have parameters of their own, and the older member for their base.
    bool by_layer_type = false;
    std::string window_theta;
    Words scalings = {{"default", ""},        {"llama3", "llama3"}, {"linear", "linear"},
                      {"dynamic", "dynamic"}, {"yarn", "yarn"},     {"longrope", "longrope"}};
    std::string original_positions;  // if the class has a default of its own, beside the rotary parameters
    bool has_sections = false;       // for an image's axes, which in a text all have the token's position
    std::string
        absent;  // as JSON: the class's parameters for a file without any, if they are not the plain ones
  };
  struct Windows {
    // Those that have one, unless layer_types says otherwise. With `all` it may not.
    enum class Layers { all, from_nth, but_every_nth, unrotated };

    std::string size;  // if sliding_window is absent
    Layers layers = Layers::all;
    Index n = 0;
    std::string n_member;      // which replaces `n`
    bool is_switched = false;  // on, by use_sliding_window
  };

  virtual ~ConfigMap() = default;

  // The first of `names` is written, and the last that is present is read. `absent` is kRequired, or
  // transformers' default where ours is another.
  virtual void count(const std::string& key, const Strings& names, const std::string& absent = "") = 0;
  virtual void real(const std::string& key, const std::string& name, const std::string& absent = "") = 0;
  // Null stands for our 0.
  virtual void optional(const std::string& key, const std::string& name) = 0;
  // The member is a whole number, and the key is 1 over its root.
  virtual void inverse_root(const std::string& key, const std::string& name, Index absent) = 0;
  // Their words, each with ours.
  virtual void word(const std::string& key, const std::string& name, const Words& words) = 0;
  // values[i] stands for the flags that are the bits of i, from the lowest.
  virtual void flags(const std::string& key, const Strings& names, const Strings& values) = 0;
  // A flag whose other value would need layers that we do not have.
  virtual void constant(const std::string& name, bool value) = 0;
  // Likewise a number that must be that one, or null.
  virtual void exactly(const std::string& name, double value) = 0;
  // These have several keys and members each, in the spellings of transformers 4 and 5.
  virtual void rotary(const Rotary& members) = 0;
  virtual void rotary_layers() = 0;
  virtual void expert_layers() = 0;
  virtual void windows(const Windows& members) = 0;  // after rotary_layers()
  virtual void delta_layers() = 0;                   // after the rule's other keys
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
  // Three names part Q, K and V. Where two of ours have one name, their rows follow each other.
  // A * stands for an expert's number.
  std::map<std::string, std::vector<std::string>> modules;
  std::string output = "lm_head";       // without the prefix
  bool transposes_blocks = false;       // their matrices are [in, out]
  bool interleaves_heads = false;       // their Q, K and V are [heads, 3, head size]
  std::vector<std::string> buffers;     // the ends of names that hold no weights
  bool is_published_with_code = false;  // from before transformers had it, so auto_map means nothing
  // A layer's may be stacked as [experts, out, in]. Interleaved ones are [experts, in, out], or MXFP4, and
  // gate and up take turns in `out`. Their names end without .weight, or in _bias.
  enum class Experts { apart, stacked, interleaved } experts = Experts::apart;

  // A model for images too, of which this is the part for text.
  struct Wrapper {
    std::string type, model_class;
    std::vector<std::string> prefixes;  // that stand for `prefix`
    std::vector<std::string> others;    // the beginnings of the other parts' names, without `prefix`
  } wrapper;

  // Theirs for a module of ours, such as layers.3.mlp.up, with the prefix. Empty if it has none.
  std::vector<std::string> names_of(const std::string& module) const;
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

  // Two lines of the log: "12 layers, hidden 768, ..." and "layer norm, 1024 learned positions, ...".
  std::string (*describe_shape)(const Settings& settings) = nullptr;
  std::string (*describe_layers)(const Settings& settings) = nullptr;
  std::string size_key;  // to blame if the model does not fit

  Architecture architecture;
  // llama.cpp's for this family, and then any of its relatives that no family has. May be empty.
  std::vector<GgufArchitecture> gguf;
};

// All that the program was built with, by name.
const std::vector<Family>& all_families();

// Throws SettingError if the model cannot be divided among the layout's tensor ranks, or for model.freeze.
Model make_model(const Settings& settings, const Layout& layout = {});

}  // namespace lockstep::model
