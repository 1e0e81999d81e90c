#include "text/signatures.hpp"

#include <fmt/core.h>

#include <array>

#include "core/error.hpp"
#include "text/byte_stream.hpp"

namespace lockstep::text {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  std::string_view verdict;  // continues "FILE is ..."
  std::size_t offset = 0;
  std::string_view somewhere = {};  // more bytes that must follow
};

constexpr std::string_view kWorkbook = "a spreadsheet workbook; save its sheet as CSV";
constexpr std::array kOtherKinds = {
    Signature{"PK\x03\x04"sv, kWorkbook, 0, "xl/worksheets/"},
    Signature{"PK\x03\x04"sv, kWorkbook, 0, "opendocument.spreadsheet"},
    Signature{"PK\x03\x04"sv, "a zip archive or an office document; unpack it, or save it as plain text"},
    Signature{"\xd0\xcf\x11\xe0"sv, "an office document or workbook; save it as plain text or CSV"},
    Signature{"ustar\0"sv, "a tar archive; unpack it with `tar -xf`, and give its files", 257},
    Signature{"ustar  \0"sv, "a tar archive; unpack it with `tar -xf`, and give its files", 257},
    Signature{"7z\xbc\xaf\x27\x1c"sv, "a 7-Zip archive; unpack it with `7z x`"},
    Signature{"Rar!\x1a\x07"sv, "a RAR archive; unpack it with `unrar x`"},
    Signature{"\x04\x22\x4d\x18"sv, "compressed by LZ4; unpack it with `lz4 -d`"},
    Signature{"\x1f\x9d"sv, "compressed by `compress`; unpack it with `gunzip`"},
    Signature{"%PDF-"sv, "a PDF file; extract its text, for example with `pdftotext`"},
    Signature{"{\\rtf1"sv, "an RTF document; save it as plain text"},
    Signature{"version https://git-lfs"sv, "a Git LFS pointer; fetch the file with `git lfs pull`"},
    Signature{"PAR1\x15"sv, "a Parquet file; export it as JSON Lines"},
    Signature{"PARE"sv, "an encrypted Parquet file; export it without encryption", 0, "\0"sv},
    Signature{"SQLite format 3\0"sv, "an SQLite database; export its table as JSON Lines or CSV"},
    Signature{"Obj\x01"sv, "an Avro file; export it as Parquet or JSON Lines"},
    Signature{"\x89HDF\r\n"sv, "an HDF5 file, and not text"},
    Signature{"\x93NUMPY"sv, "a NumPy array, and not text"},
    Signature{"\x80\x04\x95"sv, "a Python pickle; export it as JSON Lines"},
    Signature{"\x80\x05\x95"sv, "a Python pickle; export it as JSON Lines"},
    Signature{"MMIDIDX\0"sv, "the index of a dataset that is already prepared; train on it as it is"}};

}  // namespace

void refuse_other_kinds(std::string_view start, const std::string& path) {
  if (!compression_of(start).empty())
    throw InputError(fmt::format("{} is compressed twice; unpack it once", path));
  for (const auto& [bytes, verdict, offset, somewhere] : kOtherKinds) {
    if (start.size() > offset && start.substr(offset).starts_with(bytes) &&
        start.find(somewhere) != std::string_view::npos) {
      throw InputError(fmt::format("{} is {}", path, verdict));
    }
  }
}

void refuse_zeros(std::string_view start, const std::string& path, std::string_view remedy_for_utf16) {
  const std::size_t zero = start.substr(0, 4096).find('\0');
  if (zero == std::string_view::npos) return;
  throw InputError(fmt::format(
      "{} does not look like text, for byte {} is zero; if it is UTF-16, {}, or else remove stray zeros with "
      "`tr -d '\\0'`",
      path, zero + 1, remedy_for_utf16));
}

}  // namespace lockstep::text
