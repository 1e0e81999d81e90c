#include "train/reference.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "store/checksum.hpp"
#include "store/run_files.hpp"

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedReference = "the reference's log-probabilities";

// The file is this, and then for each set a SetHeader and its values.
struct FileHeader {
  store::Checksum checksum;  // of all that follows it
  std::uint64_t identity;    // of the sets in their order
  Index samples;             // that the pass has been through
};

struct SetHeader {
  std::uint64_t identity;
  Index bytes;
};

template <class Header>
Header header_of(std::string_view bytes) {
  Header header{};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof(header));
  return header;
}

void append(std::string& bytes, const void* data, std::size_t size) {
  bytes.append(static_cast<const char*>(data), size);
}

store::Checksum checksum_of(std::string_view file) {
  return store::checksum(file.substr(sizeof(store::Checksum)));
}

Index bytes_of(const data::PairSet& set) { return 2 * set.pairs.size() * Index{sizeof(float)}; }

}  // namespace

Reference::Reference(const comm::Communicator& ranks, std::vector<data::PairSet> sets, const RunSettings& run,
                     const std::optional<store::Resumed>& resumed)
    : ranks_(ranks),
      sets_(std::move(sets)),
      values_(sets_.empty() ? 0 : 2 * sets_.back().pairs.end),
      is_resumed_(resumed.has_value()) {
  if (sets_.empty() || !resumed) return;
  const auto is_it = [&](const std::string& bytes) {
    return !bytes.empty() && header_of<FileHeader>(bytes).checksum == resumed->header.history.reference;
  };
  std::string bytes = read(run.dir);
  if (!is_it(bytes)) bytes = inherited_ = read(fs::absolute(resumed->path).parent_path().parent_path());
  if (!is_it(bytes)) {
    throw InputError(
        fmt::format("{} needs its run's {}, which is missing, damaged or another run's; copy that file into "
                    "{}, or start a "
                    "new run from the checkpoint with model.from, which makes its weights the reference",
                    resumed->path.string(), store::kReferenceFile, run.dir));
  }
  if (const data::PairSet* lacking = take(bytes)) {
    throw SettingError(
        lacking->key,
        fmt::format(
            "takes pairs from {} that the run's initial weights, which are DPO's reference, have not "
            "scored; restore the datasets, data.split, data.long_examples and model.sequence, or start "
            "a new run with model.from",
            lacking->prefix));
  }
}

// Empty unless it is there, and whole.
std::string Reference::read(const fs::path& run_dir) const {
  std::string bytes;
  ranks_.on_root(kAwaitedReference, [&] {
    if (fs::exists(run_dir / store::kReferenceFile)) bytes = read_file(run_dir / store::kReferenceFile);
    if (bytes.size() < sizeof(FileHeader) || header_of<FileHeader>(bytes).checksum != checksum_of(bytes))
      bytes.clear();
  });
  return ranks_.broadcast(std::move(bytes), 0, kAwaitedReference);
}

void Reference::write(const RunSettings& run, const std::string& bytes) const {
  if (!run.save) return;
  ranks_.on_root(kAwaitedReference, [&] { replace_file(fs::path(run.dir) / store::kReferenceFile, bytes); });
}

const data::PairSet* Reference::take(const std::string& bytes) {
  std::vector<std::pair<std::uint64_t, std::string_view>> stored;
  for (auto rest = std::string_view(bytes).substr(sizeof(FileHeader)); rest.size() >= sizeof(SetHeader);) {
    const auto header = header_of<SetHeader>(rest);
    stored.emplace_back(header.identity, rest.substr(sizeof(header), header.bytes));
    rest.remove_prefix(sizeof(header) + stored.back().second.size());
  }
  for (const data::PairSet& set : sets_) {
    const auto found = std::ranges::find(stored, set.identity, [](const auto& each) { return each.first; });
    if (found == stored.end()) return &set;
    found->second.copy(reinterpret_cast<char*>(&values_[2 * set.pairs.begin]), bytes_of(set));
    // A set that is there twice has two results, which a GPU may round differently.
    std::rotate(found, found + 1, stored.end());
  }
  return nullptr;
}

std::string Reference::serialised(Index samples) const {
  FileHeader header{.identity = identity(), .samples = samples};
  std::string bytes;
  append(bytes, &header, sizeof(header));
  for (const data::PairSet& set : sets_) {
    const SetHeader own{set.identity, bytes_of(set)};
    append(bytes, &own, sizeof(own));
    append(bytes, &values_[2 * set.pairs.begin], own.bytes);
  }
  header.checksum = checksum_of(bytes);
  std::memcpy(bytes.data(), &header, sizeof(header));
  return bytes;
}

Index Reference::samples() const {
  Index sum = 0;
  for (const data::PairSet& set : sets_) sum += set.samples->count();
  return sum;
}

std::uint64_t Reference::identity() const {
  RandomKey hash;
  for (const data::PairSet& set : sets_) hash = hash.at(static_cast<Index>(set.identity));
  return hash.bits();
}

// The sets' samples are numbered in a row, so their micro-batches are the same on any layout.
bool Reference::compute(engine::Engine& engine, Range samples) {
  engine.evaluate(
      [&](Index number, const data::Sample& sample) {
        auto set = sets_.begin();
        for (; number >= set->samples->count(); ++set) number -= set->samples->count();
        set->samples->read(number, sample);
      },
      samples);
  bool has_changed = false;
  for (const auto& [pair, chosen, rejected] : engine.batches().gather_scores()) {
    if (!std::isfinite(chosen + rejected)) {
      throw std::runtime_error(
          "the initial weights give a reply a log-probability that is not finite; check them with `lockstep "
          "eval`, and in fp16 try train.precision = bf16");
    }
    has_changed |= std::exchange(values_[2 * pair], chosen) != chosen;
    has_changed |= std::exchange(values_[2 * pair + 1], rejected) != rejected;
  }
  return has_changed;
}

// Without a checkpoint nothing says which weights and settings an earlier job had, so its work counts only
// if this one gets the same bits from the first batch.
Index Reference::take_earlier_work(const Context& context) {
  const std::string bytes = read(context.job.run.dir);
  if (bytes.empty()) return 0;
  const auto header = header_of<FileHeader>(bytes);
  const Range first_batch{0, std::min(header.samples, context.job.train.global_batch)};
  if (header.identity == identity() && take(bytes) == nullptr && !compute(context.engine, first_batch))
    return header.samples;
  context.log.line("note     the {} here is of other data, weights or settings, so it is computed anew",
                   store::kReferenceFile);
  std::ranges::fill(values_, 0);
  return 0;
}

void Reference::lend_saved(const fs::path& run_dir, engine::Engine& engine) {
  if (sets_.empty()) return;
  engine.batches().set_reference(values_);
  if (is_resumed_) return;
  if (const std::string bytes = read(run_dir); bytes.empty() || take(bytes) != nullptr) {
    throw InputError(fmt::format("{} is missing, damaged or of other data; restore it",
                                 (run_dir / store::kReferenceFile).string()));
  }
}

std::optional<batch::Stop> Reference::complete(const Context& context, store::History& history) {
  if (sets_.empty()) return std::nullopt;
  const auto& [job, engine, stop_rules, directory, log] = context;
  engine.batches().set_reference(values_);
  if (!inherited_.empty()) write(job.run, std::exchange(inherited_, {}));
  if (is_resumed_) return std::nullopt;

  directory.set_status(store::Status::running);
  const Index total = samples();
  const Index first = take_earlier_work(context);
  log.line("\nThe initial weights are the reference, and score all {} before the first step{}.",
           counted(total, "sample"), first > 0 ? fmt::format("; an earlier job has done {}", first) : "");
  const Stopwatch pass;
  double next_line = 0;
  for (Index done = first; done < total;) {
    const Stopwatch watch;
    const Range batch{done, std::min(done + job.train.global_batch, total)};
    compute(engine, batch);
    done = batch.end;
    const batch::StopDecision decision = stop_rules.after_work({.step = watch.seconds()});
    if (const double seconds = pass.seconds(); seconds >= next_line || done == total || decision.stop) {
      log.line(
          "reference {}/{} samples  {} left", done, total,
          format_duration(seconds * static_cast<double>(total - done) / static_cast<double>(done - first)));
      next_line = seconds + std::clamp(seconds / 2, 5.0, 300.0);
    }
    if (!decision.stop && !decision.save_is_due) continue;
    write(job.run, serialised(done));
    stop_rules.saved();
    if (decision.stop) return decision.stop;
  }
  const std::string bytes = serialised(total);
  write(job.run, bytes);
  history.reference = header_of<FileHeader>(bytes).checksum;
  return std::nullopt;
}

}  // namespace lockstep::train
