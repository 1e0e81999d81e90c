#include "interchange/export.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "core/file.hpp"
#include "interchange/destination.hpp"
#include "interchange/directory.hpp"
#include "interchange/tensor_names.hpp"
#include "store/safetensors.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;
namespace safetensors = store::safetensors;
using nlohmann::json;

constexpr std::string_view kAwaitedExport = "the model to be written";
constexpr Index kBufferBytes = Index{16} << 20;

struct Shard {
  std::string name;
  std::vector<Counterpart> tensors;
  Index bytes = 0;
};

std::vector<Shard> cut_into_shards(const std::vector<Counterpart>& tensors, const Export& request) {
  std::vector<Shard> shards;
  for (const Counterpart& tensor : tensors) {
    const Index bytes = tensor.rows() * tensor.cols * bytes_per_element(request.precision);
    if (shards.empty() || shards.back().bytes + bytes > request.shard_bytes) shards.emplace_back();
    shards.back().tensors.push_back(tensor);
    shards.back().bytes += bytes;
  }
  for (std::size_t s = 0; s < shards.size(); ++s) {
    shards[s].name = shards.size() == 1
                         ? kWeightsFile
                         : fmt::format("model-{:05}-of-{:05}.safetensors", s + 1, shards.size());
  }
  return shards;
}

// An expert at a time.
void write_interleaved(const SavedModel& model, const Counterpart& tensor, Precision precision,
                       const File& file, Index offset) {
  const Index turns = std::ssize(tensor.pieces) / tensor.stacked;
  const Index rows = tensor.rows() / tensor.stacked;
  std::vector<std::byte> by_rows(rows * tensor.cols * bytes_per_element(precision));
  std::vector<std::byte> by_columns(by_rows.size());
  const Tensor side_by_side = dense_tensor(by_rows.data(), precision, rows / turns, turns * tensor.cols);
  for (Index expert = 0; expert < tensor.stacked; ++expert) {
    for (Index turn = 0; turn < turns; ++turn) {
      model.read_block(tensor.pieces[expert * turns + turn].parameter, 0, 0,
                       side_by_side.slice_cols(piece_of(side_by_side.cols, tensor.cols, turn)),
                       /*transposed=*/false);
    }
    store::convert(dense_tensor(by_rows.data(), precision, rows, tensor.cols),
                   dense_tensor(by_columns.data(), precision, tensor.cols, rows), /*transpose=*/true);
    file.write_at(offset + expert * std::ssize(by_columns), by_columns);
  }
}

// A band of the written rows at a time.
void write_tensor(const SavedModel& model, const Counterpart& tensor, Precision precision, const File& file,
                  Index offset) {
  if (tensor.is_interleaved) return write_interleaved(model, tensor, precision, file, offset);
  for (const Counterpart::Piece& piece : tensor.pieces) {
    const Index rows = tensor.is_transposed ? tensor.cols : piece.rows.size();
    const Index cols = tensor.is_transposed ? piece.rows.size() : tensor.cols;
    const Index row_bytes = cols * bytes_per_element(precision);
    const Index band_rows = std::clamp<Index>(kBufferBytes / row_bytes, 1, rows);
    std::vector<std::byte> buffer(band_rows * row_bytes);
    for (Index number = 0; number < ceil_div(rows, band_rows); ++number) {
      const Range band = piece_of(rows, band_rows, number);
      model.read_block(piece.parameter, piece.rows.begin + (tensor.is_transposed ? 0 : band.begin),
                       tensor.is_transposed ? band.begin : 0,
                       dense_tensor(buffer.data(), precision, band.size(), cols), tensor.is_transposed);
      file.write_at(offset, std::span(buffer).first(band.size() * row_bytes));
      offset += band.size() * row_bytes;
    }
  }
}

json shard_index(const std::vector<Shard>& shards, Index bytes) {
  json index = {{"metadata", {{"total_size", bytes}}}};
  for (const Shard& shard : shards) {
    for (const Counterpart& tensor : shard.tensors) index["weight_map"][tensor.name] = shard.name;
  }
  return index;
}

void write_json(const fs::path& path, const json& content) { replace_file(path, content.dump(2) + '\n'); }

void write_descriptions(const SavedModel& model, json config, const fs::path& directory) {
  json generation = text::parse_json(model.generation.json);
  // With it, transformers would make the settings anew from config.json.
  generation.erase("_from_model_config");
  write_tokenizer(model, directory);
  if (model.tokenizer) {
    // What transformers' generate begins with when it has no prompt.
    generation.emplace("bos_token_id",
                       model.tokenizer->begin_of_text().value_or(model.tokenizer->end_of_document()));
  }
  // Null where there is none, since an architecture's default could lie outside the vocabulary.
  for (const char* name : kSpecialIds) config[name] = generation.value(name, json());
  if (const Index padding = model.settings().padding_id; padding >= 0) config["pad_token_id"] = padding;
  write_json(directory / kConfigFile, config);
  write_json(directory / kGenerationFile, generation);
}

}  // namespace

Index write_tensors(const SavedModel& model, const std::vector<Counterpart>& tensors, Precision precision,
                    const fs::path& path) {
  std::vector<safetensors::Entry> entries;
  entries.reserve(tensors.size());
  for (const Counterpart& tensor : tensors)
    entries.push_back({tensor.name, std::string(safetensors::type_name(precision)), tensor.shape()});
  const std::string header = safetensors::lay_out(entries);

  const File file(path, O_WRONLY | O_CREAT | O_EXCL);
  reserve(file, entries.back().bytes.end);
  file.write_at(0, std::as_bytes(std::span(header)));
  for (std::size_t t = 0; t < entries.size(); ++t)
    write_tensor(model, tensors[t], precision, file, entries[t].bytes.begin);
  file.sync();
  return entries.back().bytes.end - std::ssize(header);
}

void write_tokenizer(const SavedModel& model, const fs::path& directory) {
  if (!model.tokenizer) return;
  for (const text::NamedFile& file : model.tokenizer->hugging_face_files(model.settings().max_positions))
    replace_file(directory / file.name, file.content);
}

Exported export_model(const comm::Communicator& ranks, const SavedModel& model, const Export& request) {
  Exported exported;
  json config;
  std::vector<Shard> shards;
  std::optional<Destination> destination;  // on the root
  ranks.agree(kAwaitedExport, [&] {
    const auto [family, members] = write_config(model.shape, request.precision);
    exported.type = family->architecture.type;
    config = members;
    shards = cut_into_shards(counterparts(model.settings(), family->architecture), request);
    exported.shards = std::ssize(shards);
    for (const Shard& shard : shards) exported.bytes += shard.bytes;
    if (!ranks.is_root()) return;
    destination.emplace(request.path, request.overwrite);
    destination->expect_room(exported.bytes);
  });
  const fs::path draft = ranks.broadcast(destination ? destination->draft().string() : "", 0, kAwaitedExport);
  // A shard at a time, so that no rank waits for longer than one takes.
  for (Index first = 0; first < exported.shards; first += ranks.size()) {
    ranks.agree(kAwaitedExport, [&] {
      const Index mine = first + ranks.rank();
      if (mine < exported.shards)
        write_tensors(model, shards[mine].tensors, request.precision, draft / shards[mine].name);
    });
  }
  ranks.agree(kAwaitedExport, [&] {
    if (!destination) return;
    if (shards.size() > 1) write_json(draft / kShardIndexFile, shard_index(shards, exported.bytes));
    write_descriptions(model, config, draft);
    destination->publish();
  });
  return exported;
}

}  // namespace lockstep::interchange
