#include "store/base.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <sstream>
#include <system_error>
#include <vector>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "store/checkpoint_writer.hpp"
#include "store/run_directory.hpp"
#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedBase = "the frozen tensors' file";
constexpr std::string_view kBasePrefix = "base-";

std::string manifest_of(const CheckpointReader& base) {
  std::string manifest;
  for (const StoredTensor& tensor : base.tensors())
    manifest += fmt::format("{} {} {:016x}\n", tensor.path, name_of(tensor.precision), tensor.checksum);
  return manifest;
}

std::string base_name(const std::string& manifest) {
  return fmt::format("{}{:016x}.h5", kBasePrefix, checksum(manifest));
}

// Where a base lies until it is whole, and its checksums give it a name.
fs::path draft_in(const fs::path& run) { return run / kCheckpointsFolder / "base.draft"; }

// Those of jobs that ended before their first checkpoint. Any other file could be a renamed checkpoint.
void remove_unused_bases(const fs::path& run) {
  const std::vector<fs::path> files(fs::directory_iterator(run / kCheckpointsFolder), {});
  const auto is_base = [](const fs::path& file) {
    const std::string name = file.filename();
    return name.starts_with(kBasePrefix) && name.size() == base_name("").size();
  };
  if (!std::ranges::all_of(files, is_base)) return;
  for (const fs::path& file : files) fs::remove(file);
}

// Beside the checkpoint, or beside the file that it is a link to.
fs::path find_base(const comm::Communicator& ranks, const fs::path& checkpoint, const std::string& manifest) {
  const std::string name = base_name(manifest);
  fs::path path = checkpoint.parent_path() / name;
  ranks.on_root(kAwaitedBase, [&] {
    if (!fs::exists(path)) path = fs::weakly_canonical(checkpoint).parent_path() / name;
    if (fs::exists(path)) return;
    throw InputError(
        fmt::format("{} needs the frozen tensors in {}, which is missing; copy that file from the "
                    "{}/ of the run that saved it",
                    checkpoint.string(), (checkpoint.parent_path() / name).string(), kCheckpointsFolder));
  });
  return ranks.broadcast(path.string(), 0, kAwaitedBase);
}

template <class Work>
auto blaming_base(const fs::path& base, const Work& work) {
  try {
    return work();
  } catch (const Damage& damage) {
    throw InputError(
        fmt::format("{}, which holds the frozen tensors, is damaged: {}; replace it with a whole "
                    "copy, or with the file of that name that a new run from the same weights saves",
                    base.string(), damage.what()));
  }
}

[[noreturn]] void refuse_directory(Index bytes, const std::exception& error) {
  throw SettingError("run.dir", fmt::format("cannot take the {} of frozen tensors ({}); free some space, or "
                                            "choose another file system",
                                            format_bytes(bytes), error.what()));
}

}  // namespace

std::map<std::string, Precision> types_in(const std::string& manifest) {
  std::map<std::string, Precision> types;
  std::istringstream words(manifest);
  for (std::string path, type, sum; words >> path >> type >> sum;) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      if (type == name_of(precision)) types[path] = precision;
    }
  }
  return types;
}

std::string save_base(const comm::Communicator& ranks, const fs::path& run, const ShardedState& state) {
  const fs::path draft = draft_in(run);
  try {
    ranks.on_root(kAwaitedBase, [&] { remove_unused_bases(run); });
    CheckpointWriter writer(ranks, draft, /*header=*/nullptr, state, [] {});
    writer.finish();
    std::string manifest;
    ranks.on_root(kAwaitedBase, [&] {
      const comm::Communicator self = comm::Communicator::self();
      manifest = manifest_of(CheckpointReader(self, draft, FileKind::base));
      rename_durably(draft, draft.parent_path() / base_name(manifest));
    });
    return ranks.broadcast(manifest, 0, kAwaitedBase);
  } catch (const InputError&) {
    throw;  // the source's
  } catch (const std::runtime_error& error) {
    refuse_directory(estimate_bytes({}, state), error);
  }
}

void remove_unfinished_base(const fs::path& run) {
  fs::remove(draft_in(run));
  fs::remove(draft_in(run).concat(kPartialSuffix));
}

Base::Base(const comm::Communicator& ranks, const fs::path& checkpoint, const std::string& manifest)
    : ranks_(ranks),
      path_(find_base(ranks, checkpoint, manifest)),
      reader_(blaming_base(path_, [&] { return CheckpointReader(ranks, path_, FileKind::base); })) {
  if (manifest_of(reader_) == manifest) return;
  throw InputError(
      fmt::format("{} holds other frozen tensors than {} was trained with; replace it with the "
                  "file of that name from the run that saved the checkpoint",
                  path_.string(), checkpoint.string()));
}

void Base::load(const ShardedState& state) const {
  blaming_base(path_, [&] { reader_.load(state); });
}

void Base::verify() const {
  blaming_base(path_, [&] { reader_.verify(); });
}

void Base::read(const std::string& path, const Selection& held, Range elements, Precision precision,
                std::byte* to) const {
  const StoredMatrix matrix =
      reader_.matrix_of(*std::ranges::find(reader_.tensors(), path, &StoredTensor::path));
  for_each_block(held, matrix.cols, elements, precision, to,
                 [&](Index row, Index col, Tensor block) { read_block(matrix, row, col, block); });
}

void Base::add_to(const fs::path& run) const {
  ranks_.on_root(kAwaitedBase, [&] {
    const fs::path draft = draft_in(run);
    const fs::path own = draft.parent_path() / path_.filename();
    std::error_code error;
    if (fs::equivalent(path_, own, error)) return;
    try {
      remove_unused_bases(run);
      link_or_copy(path_, draft);
      rename_durably(draft, own);
    } catch (const std::system_error& failure) {
      fs::remove(draft, error);
      refuse_directory(static_cast<Index>(fs::file_size(path_)), failure);
    }
  });
}

}  // namespace lockstep::store
