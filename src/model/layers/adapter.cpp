#include "model/layers/adapter.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "model/family.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

bool matches(const std::string& target, const AdaptedRows& module) {
  return target == "all" || target == "all-linear" ||
         std::ranges::any_of(module.names, [&](const std::string& name) {
           return name == target || name.ends_with('.' + target);
         });
}

bool is_target(const LoraSettings& lora, const AdaptedRows& module) {
  return std::ranges::any_of(lora.targets,
                             [&](const std::string& target) { return matches(target, module); });
}

// The matrix `name`, as transformers divides it. Only their rows and names are filled in.
std::vector<AdaptedRows> modules_in(const Settings& settings, const std::string& name, Index rows) {
  const std::vector<std::string> theirs = settings.family->architecture.names_of(name);
  if (theirs.size() != 3)
    return {{.rows = {0, rows}, .names = {name, theirs.empty() ? name : theirs.front()}}};
  const std::string stem = name.substr(0, name.rfind('.') + 1);
  const auto [queries, keys, values] = settings.qkv_rows();
  return {{.rows = queries, .names = {name, stem + 'q', theirs[0]}},
          {.rows = keys, .names = {name, stem + 'k', theirs[1]}},
          {.rows = values, .names = {name, stem + 'v', theirs[2]}}};
}

}  // namespace

std::optional<Adapter> Adapter::if_targeted(const Builder& builder, const std::string& name,
                                            ParameterId matrix, const LinearShard& shard) {
  const LoraSettings& lora = builder.settings.lora;
  if (lora.rank == 0 || !builder.is_in_block) return std::nullopt;
  std::vector<AdaptedRows> modules =
      modules_in(builder.settings, name, builder.model.parameters[matrix].shape.front());
  if (std::ranges::none_of(modules, [&](const AdaptedRows& module) { return is_target(lora, module); }))
    return std::nullopt;
  return Adapter(builder, name, matrix, shard, std::move(modules));
}

Adapter::Adapter(const Builder& builder, const std::string& name, ParameterId matrix,
                 const LinearShard& shard, std::vector<AdaptedRows> modules)
    : batch_(builder.batch),
      parallel_(builder.parallel),
      is_row_parallel_(shard.inputs.has_value()),
      is_column_parallel_(!shard.outputs.empty()),
      inputs_(shard.inputs.value_or(Share{{0, builder.model.parameters[matrix].shape.back()}})),
      rank_(builder.settings.lora.rank),
      scale_{.scale = builder.settings.lora.scale()},
      dropout_(builder, modules.front().names.back() + ".lora", builder.settings.lora.dropout,
               builder.batch.sequence) {
  Model& model = builder.model;
  const LoraSettings& lora = builder.settings.lora;
  const Index in = model.parameters[matrix].shape.back();
  LinearShard of_b;
  Index rows_of_b = 0;
  Part last;
  for (AdaptedRows& module : modules) {
    module.a_row = ranks_;
    module.b_row = rows_of_b;
    const bool is_adapted = is_target(lora, module);
    Index width = 0;
    std::vector<Share> shares;
    for (Share share : is_column_parallel_ ? shard.outputs : std::vector{Share{module.rows}}) {
      if (share.held.begin < module.rows.begin || share.held.end > module.rows.end) continue;
      width += share.held.size();
      const Index first = rows_of_b + share.held.begin - module.rows.begin;
      share.held = {first, first + share.held.size()};
      if (is_adapted && is_column_parallel_) of_b.outputs.push_back(share);
      if (is_column_parallel_ && parallel_.cuts_sums()) shares.push_back(share);
    }
    if (is_adapted) rows_of_b += module.rows.size();
    const auto after = [](Range before, Index size) { return Range{before.end, before.end + size}; };
    last = parts_.emplace_back(Part{after(last.cols, width), after(last.b_rows, is_adapted ? width : 0),
                                    after(last.ranks, is_adapted ? lora.rank : 0), std::move(shares)});
    ranks_ = last.ranks.end;
  }

  // Experts that are stored as one tensor still have an A each.
  shares_a_ = !model.adapters.empty() && model.adapters.back().names.back() == modules.front().names.back() &&
              model.adapters.back().names.front().starts_with(name.substr(0, name.rfind('.') + 1));
  // A has the variance of peft's uniform draws, and B starts at 0.
  a_ = shares_a_ ? model.adapters.back().a
                 : model.parameters.add(sharded_parameter(name + ".lora_a", {ranks_, in},
                                                          {.deviation = 1 / std::sqrt(3.0F * in)},
                                                          {.inputs = shard.inputs}));
  b_ = model.parameters.add(sharded_parameter(name + ".lora_b", {rows_of_b, lora.rank}, {}, of_b));
  for (const AdaptedRows& module : modules) {
    if (!is_target(lora, module)) continue;
    model.adapters.push_back({matrix, a_, b_, module.rows, module.a_row, module.b_row, module.names});
    if (!shares_a_) model.parameters[a_].matrices.push_back(lora.rank);
    model.parameters[b_].matrices.push_back(module.rows.size());
  }
  model.adapter_scratch =
      std::max(model.adapter_scratch, measure(batch_, [&](Arena& counter) { buffers(counter); }));
}

// The first two lie alike for all adapters of one input, each of which has columns of its own in d_u.
Adapter::Buffers Adapter::buffers(Arena& arena, Index number) const {
  constexpr Index kMostModules = 4;  // that read one input: attention's three, or the delta rule's four
  const Index first = number * rank_;
  const bool drops = dropout_.is_active();
  const bool has_other_terms = parallel_.term_precision(batch_.precision) != batch_.precision;
  Buffers own{.d_u = arena.per_token(kMostModules * rank_).slice_cols({first, first + ranks_})};
  if (drops && has_other_terms) own.d_x = arena.per_token(inputs_.held.size());
  own.u = arena.per_token(ranks_);
  if (drops) own.dropped = arena.per_token(inputs_.held.size());
  own.terms = parallel_.terms(arena, arena.shape().tokens(), ranks_);
  return own;
}

Adapter::Buffers Adapter::buffers(const Pass& pass, ConstTensor rows, Index first_token, Index number) const {
  Arena arena(batch_.with_tokens(rows.rows), pass.adapter_scratch);
  Buffers own = buffers(arena, number);
  own.mask = dropout_.mask(pass);
  own.mask.first_row += first_token;
  own.mask.first_col = inputs_.held.begin;
  return own;
}

ConstTensor Adapter::project(const Pass& pass, ConstTensor x, const Buffers& own) const {
  if (own.mask.active()) {
    pass.kernels.dropout(own.mask, x, {}, own.dropped);
    x = own.dropped;
  }
  const auto multiply = [&](Tensor u) {
    pass.kernels.matmul({.a = plain(x),
                         .b = transposed(pass.weights[a_]),
                         .out = u,
                         .parts = {is_row_parallel_ ? parallel_.own_parts() : 1, inputs_.grain}});
  };
  is_row_parallel_ ? parallel_.add_up(pass, own.u, {0, x.rows}, own.terms, multiply) : multiply(own.u);
  if (scale_.active()) pass.kernels.dropout(scale_, own.u, {}, own.u);
  return x;
}

// The gradient of dropout(x) A^T.
void Adapter::project_back(const Pass& pass, ConstTensor d_y, const Buffers& own) const {
  const auto multiply = [&](Tensor d_u) {
    for (const auto& [cols, b_rows, ranks, shares] : parts_) {
      if (ranks.empty()) continue;
      ops::Product product{.out = d_u.slice_cols(ranks),
                           .parts = {shares.empty() ? 1 : parallel_.own_parts()}};
      add_term(product, d_y.slice_cols(cols), pass.weights[b_].slice_rows(b_rows), shares);
      pass.kernels.matmul(product);
    }
  };
  is_column_parallel_ ? parallel_.add_up(pass, own.d_u, {0, d_y.rows}, own.terms, multiply)
                      : multiply(own.d_u);
  if (scale_.active()) pass.kernels.dropout(scale_, own.d_u, {}, own.d_u);
}

// A matrix of several modules has no epilogue.
void Adapter::forward(const Pass& pass, const ops::Product& product, Index first_token) const {
  const Buffers own = buffers(pass, product.out, first_token);
  project(pass, product.a.matrix, own);
  for (const auto& [cols, b_rows, ranks, shares] : parts_) {
    ops::Product part = product;
    part.b.matrix = product.b.matrix.slice_rows(cols);
    part.out = product.out.slice_cols(cols);
    if (!product.bias.empty()) part.bias = product.bias.slice_cols(cols);
    if (!ranks.empty() && (!is_row_parallel_ || parallel_.is_first()))
      part.more.add({own.u.slice_cols(ranks), transposed(pass.weights[b_].slice_rows(b_rows))});
    pass.kernels.matmul(part);
  }
}

void Adapter::add_to_input_gradient(const Pass& pass, ConstTensor d_y, ops::Product& product,
                                    Index first_token, Index number) const {
  const Buffers own = buffers(pass, d_y, first_token, number);
  project_back(pass, d_y, own);
  if (is_column_parallel_ && !parallel_.is_first()) return;
  if (!own.mask.active()) return product.more.add({own.d_u, plain(pass.weights[a_])});
  const Tensor d_x = product.out.precision == batch_.precision ? product.out : own.d_x;
  pass.kernels.matmul({plain(own.d_u), plain(pass.weights[a_]), own.dropped});
  pass.kernels.dropout(own.mask, own.dropped, std::exchange(product.accumulate, true) ? d_x : Tensor{}, d_x);
  if (d_x.data != product.out.data) pass.kernels.convert(d_x, product.out);
}

void Adapter::backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  const Buffers own = buffers(pass, x, 0);
  const ConstTensor dropped = project(pass, x, own);
  project_back(pass, d_y, own);
  pass.kernels.matmul({transposed(own.d_u), plain(dropped), pass.gradients[a_], /*accumulate=*/shares_a_});
  const Tensor d_b = pass.gradients[b_];
  for (const auto& [cols, b_rows, ranks, shares] : parts_) {
    if (ranks.empty() || d_b.empty()) continue;
    pass.kernels.matmul(
        {transposed(d_y.slice_cols(cols)), plain(own.u.slice_cols(ranks)), d_b.slice_rows(b_rows)});
  }
}

void train_only_adapters(const Settings& settings, Model& model) {
  if (settings.lora.rank == 0) return;
  for (const std::string& target : settings.lora.targets) {
    if (std::ranges::any_of(model.adapters,
                            [&](const AdaptedRows& module) { return matches(target, module); }))
      continue;
    throw SettingError("lora.targets",
                       fmt::format("has {}, which is none of the blocks' matrices in a {} model; use all, or "
                                   "the ends of their names, "
                                   "such as qkv, out, up or down, or transformers' names for them",
                                   target, settings.family->name));
  }
  for (ParameterId id = 0; id < model.parameters.count(); ++id)
    model.parameters[id].trained = model.parameters[id].trained && is_adapter(model.parameters[id]);
}

}  // namespace lockstep::model
