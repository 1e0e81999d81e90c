#include "interchange/found_tensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {

namespace fs = std::filesystem;
namespace safetensors = store::safetensors;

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
  if (entry.shape != expected.shape()) {
    throw InputError(fmt::format("{} has the shape [{}], and {} gives it [{}]; use the files of one model",
                                 found.place(), fmt::join(entry.shape, ", "), config,
                                 fmt::join(expected.shape(), ", ")));
  }
  return {found.file, entry.bytes.begin, *precision, expected.rows(), expected.cols, expected.is_transposed};
}

}  // namespace lockstep::interchange
