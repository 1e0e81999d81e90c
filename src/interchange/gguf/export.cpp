#include "interchange/gguf/export.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "core/error.hpp"
#include "core/quantisation.hpp"
#include "interchange/destination.hpp"
#include "interchange/gguf/tensors.hpp"
#include "interchange/gguf/vocabulary.hpp"
#include "text/json.hpp"

namespace lockstep::interchange::gguf {
namespace {

constexpr std::string_view kAwaitedFile = "the GGUF file to be written";

// Those of generation_config.json that llama.cpp's programs take for their defaults.
void describe_sampling(const Generation& generation, Metadata& metadata) {
  const nlohmann::json settings = text::parse_json(generation.json);
  const auto& top_k = text::member(settings, "top_k");
  if (top_k.is_number_unsigned()) metadata.count("general.sampling.top_k", top_k);
  for (const auto& [ours, theirs] : {std::pair{"temperature", "temp"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"},
                                     {"repetition_penalty", "penalty_repeat"}}) {
    const auto& value = text::member(settings, ours);
    if (value.is_number()) metadata.real(std::string("general.sampling.") + theirs, value);
  }
}

void check_quantised(const std::vector<Entry>& entries, Precision weights, Caveats& caveats) {
  const auto is_left = [](const Entry& entry) {
    return entry.shape.size() == 2 && entry.shape.back() % kQuantisedBlock != 0;
  };
  if (std::ranges::none_of(entries, is_quantised, &Entry::type)) {
    throw InputError(
        fmt::format("--weights {} finds no matrix whose rows are a multiple of {} long; leave it out",
                    name_of(weights), kQuantisedBlock));
  }
  if (const auto left = std::ranges::find_if(entries, is_left); left != entries.end()) {
    caveats.push_back(fmt::format("matrices such as {} stay in {}, since rows of {} are no multiple of {}",
                                  left->name, name_of(left->type), left->shape.back(), kQuantisedBlock));
  }
}

}  // namespace

Exported export_model(const comm::Communicator& ranks, const SavedModel& model, const Export& request,
                      std::optional<Precision> weights) {
  Exported exported{.shards = 1};
  Tensors tensors;
  std::optional<Destination> destination;  // these two on the root
  std::optional<File> file;
  ranks.agree(kAwaitedFile, [&] {
    const Architecture& theirs = choose_architecture(model.shape);
    exported.type = theirs.name;
    tensors = list_tensors(model.settings(), theirs, request.precision, weights);
    if (!ranks.is_root()) return;
    if (weights) check_quantised(tensors.entries, *weights, exported.caveats);

    Metadata metadata;
    metadata.text("general.architecture", theirs.name);
    metadata.count("general.file_type", file_type(weights.value_or(request.precision)));
    metadata.count("general.quantization_version", 2);
    describe_sampling(model.generation, metadata);
    describe_model(model.settings(), theirs, metadata, exported.caveats);
    describe_tokenizer(model, metadata, exported.caveats);
    const Layout layout = lay_out(metadata, tensors.entries);
    exported.bytes = layout.file_bytes - std::ssize(layout.header);

    destination.emplace(request.path, request.overwrite, Destination::Kind::gguf_file);
    destination->expect_room(layout.file_bytes);
    file.emplace(destination->draft(), O_WRONLY | O_CREAT | O_EXCL);
    reserve(*file, layout.file_bytes);
    std::filesystem::resize_file(file->path(), layout.file_bytes);  // where nothing can be reserved
    file->write_at(0, std::as_bytes(std::span(layout.header)));
  });
  // A tensor at a time, so that no rank waits for longer than one takes.
  for (std::size_t t = 0; t < tensors.entries.size(); ++t)
    ranks.on_root(kAwaitedFile, [&] { write_tensor(model, tensors.entries[t], tensors.sources[t], *file); });
  ranks.on_root(kAwaitedFile, [&] {
    file->sync();
    destination->publish();
  });
  return exported;
}

}  // namespace lockstep::interchange::gguf
