#include "support/record_files.hpp"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <stdexcept>

#include "core/file.hpp"
#include "support/process.hpp"

namespace lockstep::testing {
namespace {

using records::Container;

std::filesystem::path own_directory() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

std::string csv_cell(const nlohmann::ordered_json& value, char separator) {
  std::string text = value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump();
  if (text.find_first_of({'"', '\n', '\r', separator}) == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string rows_as_csv(const Rows& rows, char separator) {
  nlohmann::ordered_json header = nlohmann::ordered_json::object();
  for (const auto& row : rows) {
    for (const auto& member : row.items()) header[member.key()] = member.key();
  }
  std::string text;
  const auto append = [&](const nlohmann::ordered_json& row) {
    for (const auto& column : header.items())
      text += csv_cell(row.value(column.key(), nlohmann::ordered_json()), separator) + separator;
    text.back() = '\r';
    text += '\n';
  };
  append(header);
  std::ranges::for_each(rows, append);
  return text;
}

std::string rows_as_values(const Rows& rows, int indent) {
  std::string text;
  for (const auto& row : rows) text += row.dump(indent) + '\n';
  return text;
}

std::string rows_as_table(const Rows& rows, const std::string& format) {
  const Scratch scratch;
  const Words command = {own_directory() / "write-table", scratch.write("rows", rows_as_values(rows, -1)),
                         scratch / "table", format};
  const Outcome outcome = Process(command, {}).wait();
  if (outcome.status != 0) throw std::runtime_error("write-table: " + outcome.err);
  return read_file(scratch / "table");
}

}  // namespace

std::string compressed(std::string_view bytes, std::string_view compression) {
  const std::unique_ptr<archive, int (*)(archive*)> writer(archive_write_new(), archive_write_free);
  const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(),
                                                                       archive_entry_free);
  const auto check = [&](la_ssize_t status) {
    if (status < 0) throw std::runtime_error(archive_error_string(writer.get()));
  };
  std::string packed(2 * bytes.size() + 1024, '\0');
  std::size_t size = 0;
  check(archive_write_add_filter_by_name(writer.get(), std::string(compression).c_str()));
  check(archive_write_set_options(writer.get(), "compression-level=1"));
  check(archive_write_set_format_raw(writer.get()));
  check(archive_write_open_memory(writer.get(), packed.data(), packed.size(), &size));
  archive_entry_set_filetype(entry.get(), AE_IFREG);
  check(archive_write_header(writer.get(), entry.get()));
  if (!bytes.empty()) check(archive_write_data(writer.get(), bytes.data(), bytes.size()));
  check(archive_write_close(writer.get()));
  packed.resize(size);
  return packed;
}

bool has_arrow() { return std::filesystem::exists(own_directory() / "../lib/lockstep/arrow.so"); }

std::vector<Container> row_containers() {
  std::vector all = {Container::json_lines, Container::json_array, Container::json_objects};
  if (has_arrow())
    all.insert(all.end(), {Container::csv, Container::tsv, Container::parquet, Container::arrow});
  return all;
}

std::string rows_as(const Rows& rows, Container container) {
  switch (container) {
    case Container::json_array: return nlohmann::ordered_json(rows).dump(2);
    case Container::json_objects: return rows_as_values(rows, 2);
    case Container::csv: return rows_as_csv(rows, ',');
    case Container::tsv: return rows_as_csv(rows, '\t');
    case Container::parquet: return rows_as_table(rows, "parquet");
    case Container::arrow: return rows_as_table(rows, "arrow");
    default: return rows_as_values(rows, -1);
  }
}

std::string write_rows(const Scratch& scratch, const std::string& stem, const Rows& rows, Container container,
                       std::string_view compression) {
  constexpr std::array kExtensions = {".txt", ".jsonl",   ".json", ".csv",
                                      ".tsv", ".parquet", ".json", ".arrow"};
  constexpr std::array kSuffixes = {".gz", ".zst", ".xz", ".bz2"};
  const std::string name = stem + kExtensions.at(static_cast<int>(container));
  const std::string bytes = rows_as(rows, container);
  if (compression.empty()) return scratch.write(name, bytes);
  return scratch.write(
      name + kSuffixes.at(std::ranges::find(kCompressions, compression) - kCompressions.begin()),
      compressed(bytes, compression));
}

}  // namespace lockstep::testing
