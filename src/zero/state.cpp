#include "zero/state.hpp"

#include <fmt/core.h>

#include <utility>

namespace lockstep::zero {
namespace {

constexpr std::string_view kAwaitedReaders = "the others to read their weights";

store::ShardedTensor saved_part(const std::string& folder, const model::Parameter& parameter, Range owned,
                                const Extent& values) {
  store::ShardedTensor tensor = saved_tensor(folder + "/" + parameter.name, parameter.shape, owned, values);
  tensor.held = parameter.held;
  tensor.is_copy = parameter.is_copy;
  tensor.precision = parameter.stored;
  return tensor;
}

}  // namespace

store::ShardedTensor saved_tensor(std::string path, std::vector<Index> shape, Range owned,
                                  const Extent& values) {
  return {
      .path = std::move(path),
      .shape = std::move(shape),
      .owned = owned,
      .read = [=](Index first, std::span<float> to) { values.read(first - owned.begin, to); },
      .write = [=](Index first, std::span<const float> from) { values.write(first - owned.begin, from); }};
}

State::State(const comm::Axes& axes, comm::Transport& transport, const Sharding& sharding,
             const optim::Settings& optimizer, const ops::Kernels& kernels)
    : axes_(axes),
      shard_groups_(axes.data(), transport, sharding),
      sharding_(sharding),
      optimizer_(optimizer),
      kernels_(kernels),
      storage_(axes.all(), sharding),
      weights_(transport, shard_groups_, storage_, sharding),
      masters_(sharding, sharding.masters(),
               storage_.allocate("zero::masters", sharding.optimizer_tier(), sharding.master_bytes())),
      moments_(sharding, sharding.moments(),
               storage_.allocate("zero::moments", sharding.optimizer_tier(), sharding.moment_bytes()),
               Precision::fp32, sharding.moment_count(), Members::elementwise),
      momentum_(sharding, Placement::sharded,
                storage_.allocate("zero::momentum", sharding.optimizer_tier(), sharding.momentum_bytes()),
                Precision::fp32, 1, Members::orthogonalised),
      on_device_(storage_, sharding, Tier::device),
      on_host_(storage_, sharding, Tier::host) {
  if (sharding.moments() == Placement::replicated) {
    const auto shard = static_cast<int>(sharding.mesh().shards(Placement::sharded).begin);
    owners_ = &transport.collectives(axes.data().split(0, shard), {}, /*apart=*/true);
  }
  if (sharding.measures_updates()) {
    measures_.emplace(Measures{{"zero::weight_squares", axes.all(), sharding, sharding.update_tier()},
                               {"zero::direction_squares", axes.all(), sharding, sharding.update_tier()}});
  }
}

void State::initialise(RandomKey key, const GivenWeights& given) {
  constexpr Index kPiece = Index{1} << 18;
  const ops::Allocation drawn("zero::first_weights", 2 * kPiece * kFloatBytes);
  const Vector<float> floats = vector_of<float>(drawn.memory());
  const auto draw = [&](const model::Parameter& parameter, Range elements, Precision precision,
                        std::byte* to) {
    if (given.has && given.has(parameter)) return given.read(parameter, elements, precision, to);
    const RandomKey own_key = key.at(parameter.name);
    parameter.held.for_each_run(elements, [&](Range run, Index first) {
      kernels_.fill_normal(own_key, first, parameter.initial.mean, parameter.initial.deviation,
                           floats.slice(shift(run, -elements.begin)));
    });
    const Piece rounded{drawn.memory().data + kPiece * kFloatBytes, elements, precision};
    kernels_.convert(row_of(floats.slice({0, elements.size()})), rounded.row());
    ops::copy_to_host(rounded.all(), to);
  };
  load(draw, kPiece);
}

void State::load_part(const OwnedPart& part, const ReadWeights& read, Index piece) const {
  const auto& [id, elements, weights, moments] = part;
  std::vector<std::byte> buffer(std::min(piece, elements.size()) * bytes_per_element(weights.precision));
  for (Index first = elements.begin; first < elements.end; first += piece) {
    const Range range = clamp({first, first + piece}, elements);
    model::load_weights(read, sharding_.layout().parameters()[id], range, weights.precision, buffer.data());
    weights.slice(first - elements.begin, range.size()).write_bytes(buffer.data());
  }
}

void State::load(const ReadWeights& read, Index piece) {
  axes_.all().agree(kAwaitedReaders, [&] {
    for (const OwnedPart& part : owned_parts()) load_part(part, read, piece);
  });
  share_owned_parts();
}

void State::load_quantised(const ReadWeights& read) {
  axes_.all().agree(kAwaitedReaders, [&] {
    for (const OwnedPart& part : owned_parts()) {
      if (is_quantised(part.weights.precision)) load_part(part, read, kLongPiece);
    }
  });
}

std::vector<OwnedPart> State::owned_parts() const {
  const Layout& layout = sharding_.layout();
  std::vector<OwnedPart> parts(layout.parameters().count());
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const bool is_trained = group < layout.trained_groups();
    const ShardedBuffer& weights = is_trained ? masters() : weights_.buffer();
    layout.for_each_tensor(group, sharding_.owned(group), [&](const Segment& segment) {
      OwnedPart& part = parts[segment.parameter];
      part = {segment.parameter, segment.in_tensor, weights.at(group, segment.in_group)};
      if (layout.is_orthogonalised(segment.parameter))
        return part.moments.push_back(momentum_.at(group, segment.in_group));
      for (Index moment = 0; is_trained && moment < sharding_.moment_count(); ++moment)
        part.moments.push_back(moments_.at(group, segment.in_group, moment));
    });
  }
  return parts;
}

store::ShardedState State::saved_state() const {
  store::ShardedState tensors;
  for (const OwnedPart& part : owned_parts()) {
    const model::Parameter& parameter = sharding_.layout().parameters()[part.parameter];
    if (!parameter.trained) continue;
    tensors.push_back(saved_part("weights", parameter, part.elements, part.weights));
    const auto names = optim::moment_names(optim::settings_of(optimizer_, parameter.optimizer_group));
    for (std::size_t moment = 0; moment < names.size(); ++moment) {
      tensors.push_back(saved_part(fmt::format("optimizer/{}", names[moment]), parameter, part.elements,
                                   part.moments[moment]));
    }
  }
  return tensors;
}

store::ShardedState State::base_state(const ReadWeights& source) const {
  store::ShardedState tensors;
  for (const OwnedPart& part : owned_parts()) {
    const model::Parameter& parameter = sharding_.layout().parameters()[part.parameter];
    if (parameter.trained) continue;
    tensors.push_back(saved_part("weights", parameter, part.elements, part.weights));
    if (parameter.quantised) {
      const comm::Communicator& holders =
          sharding_.is_expert_parallel(parameter) ? axes_.expert_data() : axes_.data();
      tensors.back().owned = share_of(parameter.size(), holders.size(), holders.rank());
      tensors.back().write = [](Index /*first*/, std::span<const float> /*from*/) {};
    }
    if (part.weights.precision == parameter.stored || part.weights.precision == Precision::fp32) continue;
    tensors.back().read = [source, &parameter](Index first, std::span<float> to) {
      source(parameter, {first, first + std::ssize(to)}, Precision::fp32, std::as_writable_bytes(to).data());
    };
  }
  return tensors;
}

void State::share_owned_parts() {
  storage_.flush();
  if (has_masters()) {
    for_each_slice(Tier::device, Placement::sharded, trained(),
                   {.masters = Operand::read, .rounded = Operand::written},
                   [&](const Segment& /*segment*/, const optim::Slice& slice) {
                     kernels_.convert(row_of(slice.weights), slice.rounded);
                   });
  }
  weights_.share(sharding_.layout().group_count());
  weights_.finish_sharing();
  if (sharding_.moments() == Placement::replicated) share_optimizer_state();
}

// It travels only this once, so it has no place in the window.
void State::share_optimizer_state() {
  const auto peers_of = [&](GroupId group) {
    return sharding_.layout().is_expert_parallel(group) ? shard_groups_.at(Level::replicas) : owners_;
  };
  const auto share = [&](GroupId group, Range range, const Piece& piece) {
    const comm::Partition parts = [this, group, range](int rank) {
      const Layout& layout = sharding_.layout();
      const ShardMesh& mesh = sharding_.mesh();
      const Index shard = layout.is_expert_parallel(group) ? mesh.shards(Level::replicas, rank).begin : rank;
      return shift(
          clamp(shard < mesh.owners() ? layout.shard(group, shard) : Range{range.end, range.end}, range),
          -range.begin);
    };
    comm::Collectives& peers = *peers_of(group);
    peers.start(comm::AllGather{piece.row(range).slice_cols(parts(peers.rank())), piece.row(range), parts});
  };
  on_device_.run(
      Placement::replicated, trained(),
      {{{&masters_, has_masters() ? Operand::changed : Operand::none}, {&moments_, Operand::changed}}},
      [&](GroupId group, Range range, const OffloadPipeline::Pieces& pieces) {
        if (peers_of(group) == nullptr) return;
        if (has_masters()) share(group, range, pieces[0]);
        const Range held = clamp(range, pieces[1].range);
        for (Index moment = 0; moment < sharding_.moment_count() && !held.empty(); ++moment)
          share(group, held, pieces[1].copy(moment));
        peers_of(group)->finish();
      });
}

void State::measure(const optim::Update& update, const ShardedBuffer& sums) {
  if (!measures_) return;
  Measures& measures = *measures_;
  for_each_slice(
      sharding_.update_tier(), Placement::sharded, trained(), {&sums, Operand::read, Operand::read},
      [&](const Segment& segment, const optim::Slice& slice) {
        update.measure(
            kernels_, slice,
            {measures.weights.squares_of(segment), measures.directions.squares_of(segment), segment.block});
      });
  measures.weights.all_reduce("the weights' norms");
  measures.directions.all_reduce("the update's norms");
}

void State::apply(const optim::Update& update, Range groups, const ShardedBuffer& sums) {
  for_each_slice(
      sharding_.update_tier(), sharding_.moments(), groups,
      {&sums, Operand::changed, Operand::changed, Operand::written},
      [&](const Segment& /*segment*/, const optim::Slice& slice) { update.apply(kernels_, slice); });
}

void State::share_update() {
  if (sharding_.moments() != Placement::replicated) weights_.share(sharding_.layout().trained_groups());
}

void State::for_each_slice(Tier tier, Placement placement, Range groups, const Accesses& accesses,
                           const std::function<void(const Segment&, const optim::Slice&)>& visit) {
  const Layout& layout = sharding_.layout();
  const auto visit_tensors = [&](GroupId group, Range range, const OffloadPipeline::Pieces& pieces) {
    const auto floats = [&](int operand, Range part) {
      return pieces[operand].range.empty() ? Vector<float>{} : pieces[operand].floats(part);
    };
    layout.for_each_tensor(group, range, [&](const Segment& segment) {
      const Range part = segment.in_group;
      if (part.empty()) return;
      const model::Parameter& parameter = layout.parameters()[segment.parameter];
      const Matrix<float> moments = layout.is_orthogonalised(segment.parameter)
                                        ? Matrix<float>{nullptr, 0, part.size()}
                                        : Matrix<float>{floats(2, part).data, sharding_.moment_count(),
                                                        part.size(), pieces[2].copy_stride};
      visit(segment, {.gradient_sum = floats(0, part),
                      .weights = floats(1, part),
                      .moments = moments,
                      .rounded = pieces[3].range.empty() ? Tensor{} : pieces[3].row(part),
                      .group = parameter.optimizer_group,
                      .rates = parameter.rates,
                      .norms = measures_ ? measures_->of(segment.parameter) : optim::SquaredNorms{},
                      .is_on_host = tier == Tier::host});
    });
  };
  const OffloadPipeline::Operands operands{
      {{accesses.sums, accesses.sums != nullptr ? Operand::read : Operand::none},
       {&masters(), accesses.masters},
       {&moments_, sharding_.moment_count() > 0 ? accesses.moments : Operand::none},
       {&weights_.buffer(), has_masters() ? accesses.rounded : Operand::none}}};
  (tier == Tier::host ? on_host_ : on_device_).run(placement, groups, operands, std::cref(visit_tensors));
}

void State::for_each_momentum(Range groups, Operand sums, Operand::Access momentum,
                              const VisitMomentum& visit) {
  const auto visit_piece = [&](GroupId group, Range range, const OffloadPipeline::Pieces& pieces) {
    const Range part = clamp(range, momentum_.range(group));
    if (part.empty()) return;
    visit(group, part, pieces[0].floats(part),
          momentum == Operand::none ? Vector<float>{} : pieces[1].floats(part));
  };
  on_device_.run(Placement::sharded, groups, {{sums, {&momentum_, momentum}}}, std::cref(visit_piece));
}

}  // namespace lockstep::zero
