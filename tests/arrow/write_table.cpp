// Usage: write-table JSON_LINES OUTPUT parquet|arrow
// For the tests, which so need not link to Arrow themselves.
#include <arrow/io/file.h>
#include <arrow/ipc/writer.h>
#include <arrow/json/reader.h>
#include <arrow/table.h>
#include <parquet/arrow/writer.h>

#include <cstdio>
#include <string>

namespace {

arrow::Status convert(const std::string& from, const std::string& to, const std::string& format) {
  constexpr int kRowsInAGroup = 100;
  auto reading = arrow::json::ReadOptions::Defaults();
  reading.use_threads = false;
  reading.block_size = 1 << 26;
  ARROW_ASSIGN_OR_RAISE(auto input, arrow::io::ReadableFile::Open(from));
  ARROW_ASSIGN_OR_RAISE(auto reader,
                        arrow::json::TableReader::Make(arrow::default_memory_pool(), input, reading,
                                                       arrow::json::ParseOptions::Defaults()));
  ARROW_ASSIGN_OR_RAISE(auto table, reader->Read());
  ARROW_ASSIGN_OR_RAISE(auto output, arrow::io::FileOutputStream::Open(to));
  if (format == "parquet") {
    ARROW_RETURN_NOT_OK(
        parquet::arrow::WriteTable(*table, arrow::default_memory_pool(), output, kRowsInAGroup));
  } else {
    ARROW_ASSIGN_OR_RAISE(auto writer, arrow::ipc::MakeStreamWriter(output, table->schema()));
    ARROW_RETURN_NOT_OK(writer->WriteTable(*table, kRowsInAGroup));
    ARROW_RETURN_NOT_OK(writer->Close());
  }
  return output->Close();
}

}  // namespace

int main(int count, char** words) {
  const arrow::Status status =
      count == 4 ? convert(words[1], words[2], words[3]) : arrow::Status::Invalid("usage");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
