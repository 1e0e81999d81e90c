#include <arrow/csv/parser.h>
#include <arrow/memory_pool.h>

#include <cstdint>
#include <new>
#include <optional>

#include "records/arrow/table_feed.hpp"
#include "records/arrow_module.hpp"

namespace lockstep::records {
namespace {

// Arrow's whole reader would start threads, guess types, and bound a cell by its block. Its parser does none
// of that, and a row at a time it also takes rows of any number of cells.
class ArrowCsvParser : public CsvParser {
 public:
  ArrowCsvParser(char separator, bool has_quoting) {
    options_.delimiter = separator;
    options_.quoting = has_quoting;
    options_.newlines_in_values = true;
    options_.ignore_empty_lines = false;
  }

  std::size_t split_row(std::string_view text, std::vector<Cell>& cells) override {
    cells.clear();
    parser_.emplace(arrow::system_memory_pool(), options_, /*num_cols=*/-1, /*first_row=*/-1,
                    /*max_num_rows=*/1);
    std::uint32_t length = 0;
    const arrow::Status status = parser_->Parse(text, &length);
    if (status.IsOutOfMemory()) throw std::bad_alloc();
    if (!status.ok() || parser_->num_rows() == 0) return 0;
    // Later versions of Arrow pass more arguments.
    const auto add = [&](const std::uint8_t* bytes, std::uint32_t size, bool is_quoted, auto... /*more*/) {
      if (cells.size() <= kMostCells)
        cells.push_back({{reinterpret_cast<const char*>(bytes), size}, is_quoted});
      return arrow::Status::OK();
    };
    return parser_->VisitLastRow(add).ok() ? length : 0;
  }

 private:
  arrow::csv::ParseOptions options_;
  std::optional<arrow::csv::BlockParser> parser_;
};

class LoadedModule : public ArrowModule {
 public:
  std::unique_ptr<CsvParser> make_csv_parser(char separator, bool has_quoting) const override {
    return std::make_unique<ArrowCsvParser>(separator, has_quoting);
  }

  std::unique_ptr<Feed> open_table(const std::string& path, Container container,
                                   const Options& options) const override {
    return open_table_feed(path, container, options);
  }
};

}  // namespace
}  // namespace lockstep::records

const lockstep::records::ArrowModule* lockstep_arrow_module() {
  static const lockstep::records::LoadedModule kModule;
  return &kModule;
}
