#include "records/arrow/table_feed.hpp"

#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "records/arrow/json_writer.hpp"

namespace lockstep::records {
namespace {

class TableFeed : public Feed {
 public:
  TableFeed(std::string path, std::string kind) : path_(std::move(path)), kind_(std::move(kind)) {
    file_ = checked(arrow::io::ReadableFile::Open(path_, arrow::system_memory_pool()));
    stored_bytes_ = checked(file_->GetSize());
  }

  std::string read() override {
    std::string lines;
    lines.reserve(kBatchBytes + kBatchBytes / 8);
    while (lines.size() < kBatchBytes && !at_end_) {
      if (unwritten_.empty()) {
        advance();
      } else {
        writer_->append(unwritten_.begin++, lines);
        lines += '\n';
      }
    }
    return lines;
  }

  Index stored_bytes_read() const override {
    return at_end_ ? stored_bytes_ : static_cast<Index>(share_read() * static_cast<double>(stored_bytes_));
  }
  std::vector<std::string> unread_columns() const override { return unread_columns_; }
  std::string_view remedy() const override { return "write the table again, with text in that cell"; }

 protected:
  const std::shared_ptr<arrow::io::ReadableFile>& file() const { return file_; }
  Index stored_bytes() const { return stored_bytes_; }

  // The numbers of the used fields.
  std::vector<int> choose_fields(const std::vector<std::string>& names, const Options& options) {
    std::vector<int> used;
    std::set<std::string> seen;
    for (int field = 0; field < std::ssize(names); ++field) {
      if (options.is_used && !options.is_used(names[field])) {
        unread_columns_.push_back(names[field]);
      } else if (seen.insert(names[field]).second) {
        used.push_back(field);
      } else {
        throw InputError(path_ + " has two columns named \"" + names[field] + "\"; rename or remove one");
      }
    }
    return used;
  }

  void check(const arrow::Status& status) const {
    if (status.ok()) return;
    if (status.IsOutOfMemory())
      throw InputError(path_ + " asks for more memory than there is; if it is damaged, copy it again");
    std::string reason = status.message().substr(0, std::min<std::size_t>(status.message().find('\n'), 200));
    std::ranges::replace_if(
        reason, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
    if (status.IsNotImplemented())
      throw InputError(path_ + " needs more than this build's Arrow has (" + reason +
                       "); convert it to JSON Lines");
    throw InputError(path_ + " is " + kind_ + " file that is cut short or damaged (" + reason +
                     "); copy it again");
  }

  template <typename Value>
  Value checked(arrow::Result<Value> result) const {
    check(result.status());
    return result.MoveValueUnsafe();
  }

 private:
  // Null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;
  virtual double share_read() const = 0;

  void advance() {
    writer_.reset();
    const std::shared_ptr<arrow::RecordBatch> batch = next_batch();
    at_end_ = batch == nullptr;
    if (at_end_) return;
    writer_.emplace(checked(batch->ToStructArray()));
    unwritten_ = {0, batch->num_rows()};
  }

  std::string path_;
  std::string kind_;  // with its article
  std::shared_ptr<arrow::io::ReadableFile> file_;
  Index stored_bytes_ = 0;
  std::vector<std::string> unread_columns_;
  std::optional<JsonWriter> writer_;
  Range unwritten_;
  bool at_end_ = false;
};

class ParquetFeed : public TableFeed {
 public:
  ParquetFeed(const std::string& path, const Options& options) : TableFeed(path, "a Parquet") {
    // A page at a time. By default, a row group's column is read whole, and ahead of time by other threads.
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBatchBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays(/*use_threads=*/false);
    arrays.set_pre_buffer(false);
    arrays.set_arrow_extensions_enabled(true);

    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file(), pages));
    metadata_ = builder.raw_reader()->metadata();
    choose_columns(options);
    arrays.set_batch_size(rows_in_a_batch());
    reader_ = checked(builder.memory_pool(arrow::system_memory_pool())->properties(arrays)->Build());
  }

 private:
  // Parquet's columns are the leaves of the nested fields.
  void choose_columns(const Options& options) {
    const parquet::SchemaDescriptor& schema = *metadata_->schema();
    std::vector<std::string> names(schema.group_node()->field_count());
    for (int field = 0; field < std::ssize(names); ++field)
      names[field] = schema.group_node()->field(field)->name();
    const std::vector<int> fields = choose_fields(names, options);
    for (int column = 0; column < schema.num_columns(); ++column) {
      if (std::ranges::binary_search(fields, schema.group_node()->FieldIndex(*schema.GetColumnRoot(column))))
        columns_.push_back(column);
    }
  }

  // The sizes count a repeated text only once, hence the bound.
  Index rows_in_a_batch() const {
    constexpr double kMostRows = 256;
    double row_bytes = 1;
    for (int group = 0; group < metadata_->num_row_groups(); ++group) {
      const auto rows = metadata_->RowGroup(group);
      double bytes = 0;
      for (const int column : columns_)
        bytes += static_cast<double>(rows->ColumnChunk(column)->total_uncompressed_size());
      row_bytes = std::max(row_bytes, bytes / static_cast<double>(std::max<Index>(rows->num_rows(), 1)));
    }
    return static_cast<Index>(std::clamp(kBatchBytes / row_bytes, 1.0, kMostRows));
  }

  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    if (!batches_) {
      std::vector<int> groups(metadata_->num_row_groups());
      std::iota(groups.begin(), groups.end(), 0);
      batches_ = checked(reader_->GetRecordBatchReader(groups, columns_));
    }
    std::shared_ptr<arrow::RecordBatch> batch = checked(batches_->Next());
    if (batch) rows_read_ += batch->num_rows();
    if (!batch && rows_read_ != metadata_->num_rows()) check(arrow::Status::Invalid("rows are missing"));
    return batch;
  }

  double share_read() const override {
    return std::min(1.0, static_cast<double>(rows_read_) /
                             static_cast<double>(std::max<Index>(metadata_->num_rows(), 1)));
  }

  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> columns_;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  Index rows_read_ = 0;
};

// `datasets` writes Arrow's stream format, and Feather is its file format.
class IpcFeed : public TableFeed {
 public:
  IpcFeed(const std::string& path, const Options& options) : TableFeed(path, "an Arrow") {
    auto settings = arrow::ipc::IpcReadOptions::Defaults();
    settings.use_threads = false;
    settings.memory_pool = arrow::system_memory_pool();
    constexpr std::string_view kFileSignature = "ARROW1";
    const bool is_file = checked(file()->Read(kFileSignature.size()))->ToString() == kFileSignature;
    check(file()->Seek(0));
    if (is_file) {
      indexed_ = checked(arrow::ipc::RecordBatchFileReader::Open(file(), settings));
    } else {
      stream_ = checked(arrow::ipc::RecordBatchStreamReader::Open(file(), settings));
    }
    fields_ = choose_fields((is_file ? indexed_->schema() : stream_->schema())->field_names(), options);
  }

 private:
  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    if (indexed_ && batches_read_ == indexed_->num_record_batches()) return nullptr;
    const Index before = stream_ ? checked(file()->Tell()) : 0;
    auto batch = checked(indexed_ ? indexed_->ReadRecordBatch(batches_read_++) : stream_->Next());
    if (!batch) {
      // Arrow takes the file's end for the stream's, and does not look behind that.
      const Index after = checked(file()->Tell());
      if (after - before < 8 || after < stored_bytes())
        check(arrow::Status::Invalid("its end is not marked"));
      return nullptr;
    }
    batch = checked(batch->SelectColumns(fields_));
    check(batch->ValidateFull());  // the offsets are the file's own
    return batch;
  }

  double share_read() const override {
    if (indexed_) return static_cast<double>(batches_read_) / std::max(indexed_->num_record_batches(), 1);
    return static_cast<double>(checked(file()->Tell())) / static_cast<double>(stored_bytes());
  }

  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::vector<int> fields_;
  int batches_read_ = 0;
};

}  // namespace

std::unique_ptr<Feed> open_table_feed(const std::string& path, Container container, const Options& options) {
  if (container == Container::arrow) return std::make_unique<IpcFeed>(path, options);
  try {
    return std::make_unique<ParquetFeed>(path, options);
  } catch (
      const parquet::ParquetException&) {  // the metadata's classes throw, where the readers return a status
    throw InputError(path + " is a Parquet file whose metadata is damaged; copy it again");
  }
}

}  // namespace lockstep::records
