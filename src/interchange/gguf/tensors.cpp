#include "interchange/gguf/tensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <stdexcept>

#include "core/error.hpp"
#include "core/quantise.hpp"
#include "model/family.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep::interchange::gguf {
namespace {

constexpr Index kBandElements = Index{1} << 20;

// Ours is layers.3.mlp.up.weight, and theirs blk.3.ffn_up.weight.
struct Name {
  explicit Name(const std::string& ours) : kind(ours.ends_with(".bias") ? ".bias" : ".weight") {
    constexpr std::string_view kLayers = "layers.";
    const std::size_t start = ours.starts_with(kLayers) ? ours.find('.', kLayers.size()) + 1 : 0;
    if (start > 0) block = "blk." + ours.substr(kLayers.size(), start - kLayers.size());
    module = ours.substr(0, ours.rfind(kind)).substr(start);
    if (module.starts_with("mlp.experts.")) module = "mlp" + module.substr(module.rfind('.'));
  }

  std::string block;   // theirs, with the dot
  std::string module;  // an expert's is that of a dense layer
  std::string kind;
};

const std::map<std::string, std::string> kModules = {{"embedding.tokens", "token_embd"},
                                                     {"embedding.positions", "position_embd"},
                                                     {"attention_norm", "attn_norm"},
                                                     {"attention.q_norm", "attn_q_norm"},
                                                     {"attention.k_norm", "attn_k_norm"},
                                                     {"attention.out", "attn_output"},
                                                     {"attention_post_norm", "post_attention_norm"},
                                                     {"mlp_norm", "ffn_norm"},
                                                     {"mlp.gate", "ffn_gate"},
                                                     {"mlp.up", "ffn_up"},
                                                     {"mlp.down", "ffn_down"},
                                                     {"mlp.router", "ffn_gate_inp"},
                                                     {"mlp_post_norm", "post_ffw_norm"},
                                                     {"final_norm", "output_norm"},
                                                     {"output", "output"}};

// The factors on modules that stand in for the multipliers. Norms take them where they can, being in fp32.
std::map<std::string, double> folded_multipliers(const model::Settings& settings,
                                                 const Architecture& theirs) {
  if (theirs.multipliers) return {};
  const double embedding =
      settings.embedding_scale() / (theirs.scales_embedding ? std::sqrt(settings.hidden) : 1);
  const Index width = settings.layers == theirs.layers_scaled_by_width ? settings.hidden / settings.heads
                                                                       : settings.head_size;
  const double scores = settings.attention_multiplier > 0 ? settings.attention_multiplier * std::sqrt(width)
                                                          : std::sqrt(width) / std::sqrt(settings.head_size);
  const bool has_post_norms = settings.norm_placement != model::NormPlacement::pre;
  return {{"embedding.tokens", embedding},
          {settings.qk_norm == model::QkNorm::none ? "attention.qkv" : "attention.q_norm", scores},
          {has_post_norms ? "attention_post_norm" : "attention.out", settings.residual_multiplier},
          {has_post_norms ? "mlp_post_norm" : "mlp.down", settings.residual_multiplier},
          {"final_norm", 1 / settings.logit_divisor / (settings.tied ? embedding : 1)}};
}

class TensorList {
 public:
  TensorList(const model::Settings& settings, const Architecture& theirs)
      : settings_(settings), theirs_(theirs), factors_(folded_multipliers(settings, theirs)) {}

  void add_parameter(const model::Parameter& parameter, Precision type) {
    const Name name(parameter.name);
    const Index rows = parameter.shape.front();
    const auto add = [&](const std::string& module, const Piece& piece) {
      add_piece({name.block + module + name.kind, parameter.shape, type}, piece);
    };
    const Piece whole{
        parameter.name,
        {0, rows},
        settings_.norm == model::NormKind::rms_1p && name.module.ends_with("norm") ? 1.0F : 0.0F,
        factors_.contains(name.module) ? static_cast<float>(factors_.at(name.module)) : 1};
    if (parameter.expert) {
      add_to_stack({name.block + kModules.at(name.module) + "_exps" + name.kind, parameter.shape, type},
                   whole);
    } else if (name.module == "attention.qkv") {
      const Index keys = settings_.query_width();
      const Index values = keys + settings_.kv_width();
      const bool fuses = theirs_.fuses_qkv;
      add(fuses ? "attn_qkv" : "attn_q", {parameter.name, {0, keys}, 0, whole.scale, theirs_.adjacent_pairs});
      add(fuses ? "attn_qkv" : "attn_k", {parameter.name, {keys, values}, 0, 1, theirs_.adjacent_pairs});
      add(fuses ? "attn_qkv" : "attn_v", {parameter.name, {values, rows}});
    } else {
      add(kModules.at(name.module == "mlp.gate" && theirs_.fuses_gate ? "mlp.up" : name.module), whole);
    }
    if (name.module == "embedding.tokens" && settings_.tied && theirs_.output_matrix == Has::always)
      add("output", whole);
  }

  // What the architecture demands, and the model does without.
  void add_inert_tensors() {
    for (Index layer = 0; layer < settings_.layers; ++layer) {
      const auto add = [&](const char* name, Index size, float value) {
        add_values(fmt::format("blk.{}.{}", layer, name), std::vector(size, value));
      };
      // A sink takes its share of a softmax, which is none at such a score.
      if (theirs_.sinks) add("attn_sinks.weight", settings_.heads, -1e30F);
      if (theirs_.qkv_bias == Has::always && !settings_.has_qkv_bias())
        add("attn_qkv.bias", settings_.query_width() + 2 * settings_.kv_width(), 0);
      if (theirs_.other_biases != Has::always) continue;
      if (!settings_.has_attention_out_bias()) add("attn_output.bias", settings_.hidden, 0);
      if (!settings_.has_mlp_biases()) {
        add("ffn_up.bias", settings_.ffn_hidden, 0);
        add("ffn_down.bias", settings_.hidden, 0);
      }
    }
  }

  void add_rotary_tables() {
    const RotaryTables tables = rotary_tables(settings_, theirs_);
    if (tables == RotaryTables::none) return;
    const auto add = [&](const char* name, const std::vector<double>& divisors) {
      add_values(name, {divisors.begin(), divisors.end()});
    };
    const std::vector<double> divisors = model::rotary_divisors(settings_);
    if (tables == RotaryTables::one) return add("rope_freqs.weight", divisors);
    add("rope_factors_short.weight", divisors);
    add("rope_factors_long.weight", settings_.longrope_long.empty() ? divisors : settings_.longrope_long);
  }

  Tensors tensors;

 private:
  // Pieces with one name follow each other in one tensor.
  void add_piece(Entry entry, const Piece& piece) {
    if (tensors.entries.empty() || tensors.entries.back().name != entry.name) {
      entry.shape.front() = 0;
      tensors.entries.push_back(std::move(entry));
      tensors.sources.emplace_back();
    }
    tensors.entries.back().shape.front() += piece.rows.size();
    tensors.sources.back().pieces.push_back(piece);
  }

  // A layer's experts are one tensor, [experts, out, in], for each of their matrices.
  void add_to_stack(Entry entry, const Piece& piece) {
    const Index stack =
        std::ranges::find(tensors.entries, entry.name, &Entry::name) - tensors.entries.begin();
    if (stack == std::ssize(tensors.entries)) {
      entry.shape.insert(entry.shape.begin(), settings_.experts.count);
      tensors.entries.push_back(std::move(entry));
      tensors.sources.emplace_back();
    }
    tensors.sources[stack].pieces.push_back(piece);
  }

  void add_values(std::string name, std::vector<float> values) {
    tensors.entries.push_back({std::move(name), {std::ssize(values)}, Precision::fp32});
    tensors.sources.push_back({.values = std::move(values)});
  }

  const model::Settings& settings_;
  const Architecture& theirs_;
  std::map<std::string, double> factors_;
};

// Row i of a head's first half, and row i of its second, become rows 2i and 2i + 1.
void interleave_halves(std::span<float> heads, Index head_size, Index cols) {
  const std::vector<float> before(heads.begin(), heads.end());
  for (Index row = 0; row < std::ssize(heads) / cols; ++row) {
    const Index within = row % head_size;
    const Index from = row - within + within % 2 * (head_size / 2) + within / 2;
    std::copy_n(&before[from * cols], cols, &heads[row * cols]);
  }
}

// `rows` are whole heads, if they are interleaved.
std::vector<float> read_band(const SavedModel& model, const Piece& piece, Range rows, Index cols) {
  std::vector<float> values(rows.size() * cols);
  const Index first = (piece.rows.begin + rows.begin) * cols;
  model.read(piece.parameter, {first, first + std::ssize(values)}, Precision::fp32,
             reinterpret_cast<std::byte*>(values.data()));
  if (piece.offset != 0 || piece.scale != 1) {
    for (float& value : values) value = (value + piece.offset) * piece.scale;
  }
  if (piece.interleaves_halves) interleave_halves(values, model.settings().head_size, cols);
  return values;
}

std::vector<std::byte> encode(std::vector<float> values, Precision type) {
  const Index size = std::ssize(values);
  std::vector<std::byte> bytes(bytes_of(type, size));
  if (is_quantised(type)) {
    quantise(type, values, bytes.data());
  } else {
    store::convert(dense_tensor(reinterpret_cast<std::byte*>(values.data()), Precision::fp32, 1, size),
                   dense_tensor(bytes.data(), type, 1, size), /*transpose=*/false);
  }
  return bytes;
}

}  // namespace

Tensors list_tensors(const model::Settings& settings, const Architecture& theirs, Precision precision,
                     std::optional<Precision> weights) {
  TensorList list(settings, theirs);
  const model::ParameterList parameters = model::make_model(settings).parameters;
  for (const model::Parameter& parameter : parameters) {
    const bool stays_wide = parameter.shape.size() == 1 || parameter.name == "embedding.positions" ||
                            parameter.name.ends_with(".router.weight");
    list.add_parameter(parameter, stays_wide ? Precision::fp32
                                             : model::quantised_as(parameter, weights).value_or(precision));
  }
  list.add_inert_tensors();
  list.add_rotary_tables();
  return std::move(list.tensors);
}

void write_tensor(const SavedModel& model, const Entry& entry, const Source& source, const File& file) try {
  Index offset = entry.bytes.begin;
  const auto write = [&](std::vector<float> values) {
    const std::vector<std::byte> bytes = encode(std::move(values), entry.type);
    file.write_at(offset, bytes);
    offset += std::ssize(bytes);
  };
  if (source.pieces.empty()) return write(source.values);
  const Index cols = entry.shape.size() == 1 ? 1 : entry.shape.back();
  const Index band_rows = round_up(ceil_div(kBandElements, cols), model.settings().head_size);
  for (const Piece& piece : source.pieces) {
    for (Index number = 0; number < ceil_div(piece.rows.size(), band_rows); ++number)
      write(read_band(model, piece, piece_of(piece.rows.size(), band_rows, number), cols));
  }
} catch (const std::overflow_error& value) {
  throw InputError(fmt::format("{}: {} holds {}, which is beyond the range of {}; use a wider precision",
                               model.path.string(), source.pieces.front().parameter, value.what(),
                               name_of(entry.type)));
}

}  // namespace lockstep::interchange::gguf
