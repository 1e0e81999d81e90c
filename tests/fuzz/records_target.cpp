// Links: src/records/arrow_module.cpp src/records/csv*.cpp src/records/json*.cpp src/records/lines.cpp
// Links: src/records/names.cpp src/records/source.cpp src/records/window.cpp src/text/byte_stream.cpp
// Links: src/text/encoding.cpp src/text/signatures.cpp src/core/*.cpp tests/support/scratch.cpp
// Links: -larchive -licuuc -lz
#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "fuzz/target.hpp"
#include "records/source.hpp"
#include "support/scratch.hpp"
#include "text/encoding.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;
using records::Container;

// Arrow's own readers are not the subject.
bool is_for_arrow(std::string_view bytes) {
  return bytes.starts_with("PAR1") || bytes.starts_with("ARROW1") || bytes.starts_with("\xff\xff\xff\xff");
}

void check_rows(const records::Batch& batch, Container container, json& rows) {
  require(batch.text.ends_with('\n'), "a batch ends with a whole row");
  for (std::size_t at = 0; at < batch.text.size(); at = batch.text.find('\n', at) + 1) {
    const std::string line = batch.text.substr(at, batch.text.find('\n', at) - at);
    const json& row = rows.emplace_back(json::parse(line, nullptr, /*allow_exceptions=*/false));
    if (line.empty() || (container != Container::csv && container != Container::tsv)) continue;
    require(row.is_object() && std::ranges::all_of(row, &json::is_string),
            "a table's row is an object of strings");
  }
}

void read_rows(std::string_view bytes) {
  if (is_for_arrow(bytes)) return;
  static const Scratch scratch;
  std::filesystem::remove(scratch / "part-0");  // quicker than truncating it
  const auto is_used = [](std::string_view column) { return column == "a" || column == "b"; };
  const auto source = records::open_source(scratch.write("part-0", bytes), {.is_used = is_used});
  json rows = json::array();
  std::optional<Index> next_row;
  while (const auto batch = source->next()) {
    require(batch->text.empty() != batch->problem.empty(), "a batch has text or a problem");
    require(batch->first_row == next_row.value_or(batch->first_row), "rows are numbered consecutively");
    next_row = batch->first_row + (batch->text.empty() ? 1 : text::count_line_ends(batch->text));
    for (std::string_view rest = batch->text; !rest.empty();
         rest.remove_prefix(text::length_of_first_character(rest)))
      require(text::length_of_first_character(rest) > 0 && rest.front() != '\r', "text is UTF-8 with LF");
    if (!batch->text.empty() && source->container() != Container::text)
      check_rows(*batch, source->container(), rows);
  }
  // nlohmann's parser takes a zero for the end, and its comparison is recursive.
  if (source->container() != Container::json_array || bytes.find('\0') != std::string_view::npos ||
      std::ranges::count(bytes, '[') + std::ranges::count(bytes, '{') > 500) {
    return;
  }
  const json whole = json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  require(!whole.is_array() || whole == rows, "the rows of an array are its elements");
}

std::vector<std::string> seeds() {
  std::vector<std::string> files = {"{\"a\": \"x\\\\\"}\r\n\n{\"a\": \"é\"}",
                                    "[\n {\"a\": \"]\\\"\",\n  \"b\": [1, {}]},\n {\"a\": 2}, 3, \"s\"\n]",
                                    "{\"v\": [1], \"data\": [{\"a\": 1}, {\"a\": 2}], \"w\": \"x\"}\n",
                                    "{\n \"a\": 1\n}\n{\n \"a\": 2\n}\n",
                                    std::string("\xff\xfe[\0\x31\0]\0 \0\xe9\0\r\0\n\0", 16)};
  try {
    const std::string table = "a,b\n1,2\n";
    read_rows(table);
    files.insert(files.end(), {table, "sep=;\r\nTitle;\r\n; a ;b;\r\n0;\"x\r\n\"\"y\";2;\r\n;;;\r\n",
                               "a\tb\n\"x\" y\t2\n3\t4\"\n", "\"a\"\tb\n\"x\ty\"\t2\n"});
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the build is without Arrow
  }
  return files;
}

const FuzzTarget kTarget("records", seeds, read_rows);

}  // namespace
}  // namespace lockstep::testing
