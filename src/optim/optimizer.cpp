#include "optim/optimizer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "core/math.hpp"
#include "model/freezing.hpp"
#include "ops/update.hpp"

namespace lockstep::optim {
namespace {

float rounded(double value) { return static_cast<float>(value); }

ops::RunningMean running_mean(double beta) { return {rounded(beta), rounded(1 - beta)}; }

ops::AdamW adamw(const Settings& settings, Progress done) {
  const auto correction = [&](double beta) {
    return settings.correction == Correction::moments ? rounded(bias_correction(beta, done.updates + 1)) : 1;
  };
  return {.first = running_mean(settings.beta1),
          .second = running_mean(settings.beta2),
          .first_correction = correction(settings.beta1),
          .second_correction = correction(settings.beta2),
          .epsilon = rounded(settings.epsilon)};
}

// A rule with the coefficients of the next update.
struct Definition {
  ops::UpdateRule rule;
  std::span<const std::string_view> moment_names;
};

Definition define(const Settings& settings, Progress done) {
  using Names = std::string_view[];
  static constexpr Names kMeans = {"first_moment", "second_moment"};
  static constexpr Names kMean = {"first_moment"};
  static constexpr Names kVelocity = {"velocity"};
  static constexpr Names kSquares = {"sum_of_squares"};
  static constexpr Names kMomentum = {"momentum"};
  const float momentum = rounded(settings.momentum);
  switch (settings.type) {
    case Rule::adam: return {ops::Adam{adamw(settings, done)}, kMeans};
    case Rule::sgd:
      if (momentum == 0) return {ops::Sgd{}, {}};
      if (settings.nesterov) return {ops::MomentumSgd{momentum, 1, momentum}, kVelocity};
      return {ops::MomentumSgd{momentum, 0, 1}, kVelocity};
    case Rule::adagrad: return {ops::Adagrad{rounded(settings.epsilon)}, kSquares};
    case Rule::lion: return {ops::Lion{running_mean(settings.beta1), running_mean(settings.beta2)}, kMean};
    case Rule::muon: return {ops::Sgd{}, kMomentum};
    case Rule::sign: return {ops::SignSgd{}, {}};
    default: return {adamw(settings, done), kMeans};
  }
}

double corrected_learning_rate(const Settings& settings, Progress done) {
  if (settings.type == Rule::sign) return settings.balance_rate;
  const double lr = learning_rate(settings, done);
  if (settings.correction != Correction::lr || !has_correction(settings.type)) return lr;
  return lr * bias_correction(settings.beta1, done.updates + 1) /
         std::sqrt(bias_correction(settings.beta2, done.updates + 1));
}

// LAMB's factor on a tensor's learning rate (You et al., 2020). It lets a tensor of zeros move too.
double trust_ratio(SquaredNorms squares, TrustBounds bounds) {
  if (squares.weights == 0 || squares.direction == 0) return 1;
  const double ratio = std::max(std::sqrt(squares.weights / squares.direction), bounds.least);
  return std::min(ratio, bounds.most.value_or(ratio));
}

}  // namespace

double bias_correction(double beta, Index updates) {
  return 1 / (1 - math::pow(beta, static_cast<double>(updates)));
}

void assign_groups(Rule rule, const RatesByPattern& rates, model::ParameterList& parameters) {
  const auto trained = [&](const std::string& pattern, const char* key) {
    std::vector<model::ParameterId> ids = model::matching(parameters, pattern, key);
    if (std::ranges::any_of(ids, [&](Index id) { return parameters[id].trained; })) return ids;
    throw SettingError(key, fmt::format("has {}, which matches only frozen tensors; remove it", pattern));
  };
  for (const auto& [pattern, factor] : rates.lr_factors) {
    for (const Index id : trained(pattern, "optimizer.lr_factors")) parameters[id].rates.lr_factor = factor;
  }
  for (const auto& [pattern, decay] : rates.weight_decays) {
    for (const Index id : trained(pattern, "optimizer.weight_decays"))
      parameters[id].rates.weight_decay = decay;
  }
  if (rule != Rule::muon) return;
  bool any = false;
  for (Index id = 0; id < parameters.count(); ++id) {
    if (!parameters[id].trained || parameters[id].matrices.empty()) continue;
    parameters[id].optimizer_group = model::OptimizerGroup::orthogonalised;
    any = true;
  }
  if (any) return;
  throw SettingError("optimizer.type",
                     "is for the matrices in a transformer's layers, and this run trains none; use adamw");
}

// Biases and gains do not decay.
Settings settings_of(Settings settings, model::OptimizerGroup group) {
  if (group == model::OptimizerGroup::vectors || group == model::OptimizerGroup::balance)
    settings.weight_decay = 0;
  if (group != model::OptimizerGroup::orthogonalised && settings.type == Rule::muon)
    settings.type = Rule::adamw;
  if (group == model::OptimizerGroup::balance) settings.type = Rule::sign;
  return settings;
}

std::span<const std::string_view> moment_names(const Settings& settings) {
  return define(settings, {}).moment_names;
}

Footprint footprint(const Settings& settings) {
  Footprint most{};
  for (int group = 0; group < model::kOptimizerGroups; ++group) {
    const Settings own = settings_of(settings, static_cast<model::OptimizerGroup>(group));
    most = {std::max<Index>(most.moments, std::ssize(moment_names(own))),
            most.measures || own.type == Rule::lamb};
  }
  return most;
}

Update::Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm)
    : settings_(settings),
      sum_to_mean_(sum_to_mean),
      clipping_(settings.clip > 0 ? std::min(1.0, settings.clip / (gradient_norm + 1e-6)) : 1.0) {
  for (int group = 0; group < model::kOptimizerGroups; ++group) {
    const Settings own = settings_of(settings, static_cast<model::OptimizerGroup>(group));
    groups_[group] = {define(own, done).rule,
                      {own.type == Rule::muon ? 1 : gradient_scale(1),
                       rounded(corrected_learning_rate(own, done)), rounded(own.weight_decay)},
                      own.type == Rule::lamb ? std::optional(own.trust) : std::nullopt};
  }
}

ops::UpdateRates Update::rates(const Slice& slice) const {
  const ops::UpdateRates& usual = groups_[static_cast<int>(slice.group)].rates;
  return {usual.gradient_scale, rounded(usual.lr * slice.rates.lr_factor),
          rounded(slice.rates.weight_decay.value_or(usual.weight_decay))};
}

ops::Update Update::operands(const Slice& slice) const {
  return {groups_[static_cast<int>(slice.group)].rule,
          rates(slice),
          slice.gradient_sum,
          slice.weights,
          slice.moments,
          slice.rounded};
}

void Update::measure(const ops::Kernels& kernels, const Slice& slice,
                     const ops::UpdateSquares& squares) const {
  slice.is_on_host ? ops::measure_update_on_host(operands(slice), squares)
                   : kernels.measure_update(operands(slice), squares);
}

void Update::apply(const ops::Kernels& kernels, const Slice& slice) const {
  ops::Update update = operands(slice);
  if (const auto& trust = groups_[static_cast<int>(slice.group)].trust)
    update.rates.lr = rounded(update.rates.lr * trust_ratio(slice.norms, *trust));
  slice.is_on_host ? ops::update_on_host(update) : kernels.update(update);
}

void Update::advance_momentum(const ops::Kernels& kernels, Vector<const float> gradient_sum,
                              Vector<float> momentum, Tensor blended) const {
  kernels.advance_momentum({running_mean(settings_.momentum),
                            running_mean(settings_.nesterov ? settings_.momentum : 1), gradient_scale(1),
                            gradient_sum, momentum, blended});
}

}  // namespace lockstep::optim
