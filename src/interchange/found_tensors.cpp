#include "interchange/found_tensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.hpp"
#include "store/mxfp4.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {

namespace fs = std::filesystem;
namespace safetensors = store::safetensors;

namespace {

void expect_shape(const Found& found, const std::vector<Index>& shape, std::string_view config) {
  if (found.entry.shape == shape) return;
  throw InputError(fmt::format("{} has the shape [{}], and {} gives it [{}]; use the files of one model",
                               found.place(), fmt::join(found.entry.shape, ", "), config,
                               fmt::join(shape, ", ")));
}

}  // namespace

std::string Found::place() const {
  return fmt::format("{}: {}", file->path().string(), text::excerpt(entry.name));
}

std::string without_prefix(std::string name, const model::Architecture& architecture) {
  if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
  // transformers 5 has this name in memory, whatever the files call it.
  if (name.starts_with("lm_head.")) return architecture.output + name.substr(name.find('.'));
  for (const std::string& prefix : architecture.wrapper.prefixes) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name.starts_with(architecture.prefix) ? name.substr(architecture.prefix.size()) : name;
}

void add_tensors(const fs::path& path, const model::Architecture& architecture, Tensors& tensors) {
  const safetensors::Contents contents = safetensors::open(path);
  for (const safetensors::Entry& entry : contents.tensors) {
    const Found found{contents.file, entry};
    if (const auto [earlier, is_new] = tensors.emplace(without_prefix(entry.name, architecture), found);
        !is_new) {
      throw InputError(fmt::format("{} repeats {}; download or copy the model again", found.place(),
                                   earlier->second.place()));
    }
  }
}

store::StoredMatrix matrix_of(const Found& found, const Counterpart& expected, std::string_view config) {
  const safetensors::Entry& entry = found.entry;
  const std::optional<Precision> precision = entry.precision();
  if (!precision) {
    throw InputError(
        fmt::format("{} has the dtype {}, which is not supported; use weights in F32, BF16 or F16",
                    found.place(), entry.type));
  }
  expect_shape(found, expected.shape(), config);
  return {found.file, entry.bytes.begin, *precision, expected.rows(), expected.cols, expected.is_transposed};
}

store::StoredMatrix matrix_of(const Found& blocks, const Found& scales, const Counterpart& expected) {
  constexpr Index kBlock = store::mxfp4::kBlock;
  for (const Found* found : {&blocks, &scales}) {
    if (found->entry.type == "U8" && expected.cols % kBlock == 0) continue;
    throw InputError(
        fmt::format("{} is not MXFP4, whose dtype is U8 and whose rows are a multiple of {} long; use the "
                    "files of one model",
                    found->place(), kBlock));
  }
  const Index rows = expected.rows() / expected.stacked;
  expect_shape(blocks, {expected.stacked, rows, expected.cols / kBlock, kBlock / 2}, "config.json");
  expect_shape(scales, {expected.stacked, rows, expected.cols / kBlock}, "config.json");
  return {.file = blocks.file,
          .offset = blocks.entry.bytes.begin,
          .precision = Precision::bf16,
          .rows = expected.rows(),
          .cols = expected.cols,
          .scales_file = scales.file,
          .scales_offset = scales.entry.bytes.begin};
}

store::StoredMatrix piece_in(const store::StoredMatrix& whole, const Counterpart& expected, Range rows) {
  if (!expected.is_interleaved) return whole.slice_rows(rows);
  const Index each = whole.rows / expected.stacked;
  store::StoredMatrix piece = whole.slice_rows(piece_of(whole.rows, each, rows.begin / each));
  piece.rows = rows.size();
  piece.interleaved = each / rows.size();
  piece.turn = rows.begin % each / rows.size();
  return piece;
}

}  // namespace lockstep::interchange
