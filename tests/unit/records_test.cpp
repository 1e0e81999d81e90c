#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "core/error.hpp"
#include "core/file.hpp"
#include "records/source.hpp"
#include "support/record_files.hpp"
#include "text/encoding.hpp"
#include "text/reader.hpp"

namespace lockstep::records {
namespace {

using namespace std::string_literals;
using nlohmann::ordered_json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string in_utf16(std::u16string_view text, bool is_big_endian = false) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(is_big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(is_big_endian ? unit : unit >> 8);
  }
  return bytes;
}

class Records : public ::testing::Test {
 protected:
  struct Case {
    std::string name;
    std::string bytes;
    std::string expected;
  };

  // The container, and the text or each row that is not blank with its number. An error is all that is
  // returned.
  std::string read_path(const std::string& path) {
    try {
      const auto source = open_source(path, options);
      std::string seen = fmt::format("{}:", name_of(source->container()));
      while (const auto batch = source->next()) {
        if (!batch->problem.empty()) seen += fmt::format(" {}!{}", batch->first_row, batch->problem);
        seen += source->container() == Container::text ? batch->text : numbered(*batch);
      }
      unread = source->unread_columns();
      return seen;
    } catch (const InputError& error) {
      return "error: "s + error.what();
    }
  }

  static std::string numbered(const Batch& batch) {
    std::string seen;
    Index row = batch.first_row;
    for (std::size_t at = 0; at < batch.text.size(); at = batch.text.find('\n', at) + 1, ++row) {
      std::string line = batch.text.substr(at, batch.text.find('\n', at) - at);
      if (line.find_first_not_of(" \t") == std::string::npos) continue;
      const ordered_json value = ordered_json::parse(line, nullptr, /*allow_exceptions=*/false);
      seen += fmt::format(" {}{}", row, value.is_discarded() ? "?" + line : value.dump());
    }
    return seen;
  }

  static std::string numbered(const testing::Rows& rows, Container container) {
    const bool has_header = container == Container::csv || container == Container::tsv;
    return fmt::format("{}:{}", name_of(container),
                       numbered({has_header ? 2 : 1, testing::rows_as(rows, Container::json_lines)}));
  }

  std::string read(const std::string& name, std::string_view bytes) {
    std::filesystem::remove(scratch / name);  // quicker than truncating it
    return read_path(scratch.write(name, bytes));
  }

  // The bytes must fit into the pipe's buffer, unless they are read to their end.
  std::string read_pipe(const std::string& bytes) {
    const std::string path = scratch / "pipe";
    ::mkfifo(path.c_str(), 0600);
    const std::jthread writer([&] { std::ofstream(path) << bytes; });
    return read_path(path);
  }

  void expect(const std::vector<Case>& cases) {
    for (const auto& [name, bytes, expected] : cases)
      EXPECT_EQ(read(name, bytes), expected) << name << ": " << bytes;
  }

  void expect_refusals(const std::vector<Case>& cases) {
    for (const auto& [name, bytes, expected] : cases) {
      EXPECT_THAT(read(name, bytes),
                  AllOf(::testing::StartsWith("error: " + scratch / name), HasSubstr(expected)))
          << bytes.substr(0, 100);
    }
  }

  testing::Scratch scratch;
  Options options{.is_used = [](std::string_view column) {
    return column == "a" || column == "b" || column == "text" || column == "prompt" || column == "response";
  }};
  std::vector<std::string> unread;
};

class Tables : public Records {
 protected:
  void SetUp() override {
    if (!testing::has_arrow()) GTEST_SKIP() << "this build is without Arrow";
  }

  static std::string sample(const std::string& name) {
    return LOCKSTEP_SOURCE_DIR "/tests/data/records/" + name;
  }
};

// Cells of all that a splitter could trip over.
testing::Rows awkward_rows(int count, unsigned seed) {
  const std::vector<std::string> splinters = {"\"", "\\", "\n", ",", ";", "\t",   "]",
                                              "}",  "{",  " ",  "é", "😀", "word", "\x01"};
  std::mt19937 random(seed);
  const auto cell = [&] {
    std::string text = "x";
    for (auto length = random() % 40; length > 0; --length) text += splinters[random() % splinters.size()];
    return text.substr(random() % 2) + "z";
  };
  testing::Rows rows;
  for (int row = 0; row < count; ++row) rows.push_back({{"a", cell()}, {"b", cell()}});
  return rows;
}

TEST_F(Records, TextIsTheSameWhicheverSystemSavedIt) {
  const std::string expected = "plain text:é €\n\n😀\n";
  expect({{"a.txt", "é €\n\n😀\n", expected},
          {"a.txt", "\ufeffé €\r\n\r\n😀\r\n", expected},
          {"a.txt", "é €\r\r😀\r", expected},
          {"a.txt", in_utf16(u"\ufeffé €\r\n\r\n😀\r\n"), expected},
          {"a.txt", in_utf16(u"\ufeffé €\n\n😀\n", /*is_big_endian=*/true), expected},
          {"a.txt", "\xff\xfe\0\0\xe9\0\0\0"s, "plain text:é"},
          {"a.txt", "", "plain text:"}});
}

TEST_F(Records, APieceMayEndAnywhere) {
  const std::string filler(kBatchBytes - 1, 'x');
  for (const auto& [bytes, text] : {std::pair{filler + "\r\ny", filler + "\ny"},
                                    {filler + "\r\n", filler + "\n"},
                                    {filler + "€", filler + "€"},
                                    {in_utf16(u"\ufeff" + std::u16string(kBatchBytes / 2 - 2, u'x') + u"😀"),
                                     std::string(kBatchBytes / 2 - 2, 'x') + "😀"}}) {
    EXPECT_TRUE(read("a.txt", bytes) == "plain text:" + text);
    std::string by_reader;
    for (text::Reader reader(scratch / "a.txt"); !reader.peek().empty();) by_reader += reader.next_piece();
    EXPECT_TRUE(by_reader == text);
  }
}

TEST_F(Records, TheConversionDoesNotDependOnThePieces) {
  const std::vector<std::string> splinters = {"\r",       "\n",           "é",        "😀", "\xe9",
                                              "\xf0\x9f", "\xed\xa0\x80", "\xc0\xaf", "a"};
  std::mt19937 random(1);
  for (const std::string encoding : {"UTF-8", "UTF-16LE", "GB18030", "windows-1252"}) {
    std::string bytes = "ab";
    while (bytes.size() < 20000) bytes += splinters[random() % splinters.size()];
    std::string whole;
    text::Transcoder(bytes, encoding).append(bytes, /*is_last=*/true, whole);
    std::string pieced;
    text::Transcoder transcoder(bytes, encoding);
    for (std::size_t at = 0, length = 0; at < bytes.size(); at += length) {
      length = random() % 9;
      transcoder.append(bytes.substr(at, length), at + length >= bytes.size(), pieced);
    }
    EXPECT_TRUE(pieced == whole) << encoding;
  }
}

TEST_F(Records, AnotherEncodingMustBeNamed) {
  expect_refusals(
      {{"a.txt", "one\r\ncaf\xe9\r\n",
        "a.txt:2: the text is not valid UTF-8; name the file's encoding with --encoding"},
       {"a.txt", std::string(kBatchBytes + 5, '\n') + "\xc3", fmt::format("a.txt:{}:", kBatchBytes + 6)},
       {"a.txt", "\xed\xa0\x80", "a.txt:1:"},
       {"a.txt", "\xc0\xaf", "a.txt:1:"},
       {"a.txt", in_utf16(u"\ufeff\nhi") + "x", "a.txt:2: the text is not valid UTF-16LE"},
       {"a.txt", in_utf16(u"\ufeffa") + "\x3d\xd8", "not valid UTF-16LE"},
       {"a.txt", in_utf16(u"hi"), "--encoding UTF-16LE"}});
  options.encoding = "cp1252";
  expect({{"a.txt", "caf\xe9 \x80", "plain text:café €"}, {"a.txt", "\ufeffcafé", "plain text:café"}});
  options.encoding = "Shift_JIS";
  expect({{"a", "{\"a\": \"\x95\x5c\"}", R"(JSON Lines: 1{"a":"表"})"}});  // its second byte is a backslash
  options.encoding = "UTF-16LE";
  expect({{"a.txt", in_utf16(u"hi"), "plain text:hi"}});
  options.encoding = "klingon";
  EXPECT_THAT(read("a.txt", "a"), HasSubstr("klingon is not a known encoding"));
}

TEST_F(Records, OtherTextFilesAreUtf8OrMarked) {
  const auto lines = [&](const std::string& bytes) -> std::string {
    try {
      text::Reader reader(scratch.write("prompts", bytes));
      std::string all;
      for (std::string line; reader.next_line(line);)
        all += fmt::format("{}={} ", reader.line_number(), line);
      return all;
    } catch (const InputError& error) {
      return error.what();
    }
  };
  EXPECT_EQ(lines(testing::compressed(in_utf16(u"\ufeffé\r\n\r\nb"), "zstd")), "1=é 2= 3=b ");
  EXPECT_THAT(lines("a\n\xe9"), HasSubstr("prompts:2: the text is not valid UTF-8; save the file as UTF-8"));
  EXPECT_THAT(lines("PAR1\x15"), HasSubstr("is a Parquet file"));
}

TEST_F(Records, UnpacksByContentWithAnyNumberOfMembers) {
  for (const std::string_view compression : testing::kCompressions) {
    SCOPED_TRACE(compression);
    const auto pack = [&](const char* bytes) { return testing::compressed(bytes, compression); };
    const std::string joined = pack("\ufeffone\r") + pack("") + pack("\ntwo");
    EXPECT_EQ(read("a.txt", joined), "plain text:one\ntwo");
    EXPECT_EQ(read_pipe(joined), "plain text:one\ntwo");
    EXPECT_EQ(read("a.jsonl.gz", pack("")), "JSON Lines:");
  }
  const std::string skipped_frame = "\x50\x2a\x4d\x18\4\0\0\0size"s;
  expect({{"pzstd", skipped_frame + testing::compressed("a", "zstd"), "plain text:a"},
          {"padded", testing::compressed("a", "gzip") + std::string(100, '\0'), "plain text:a"},
          {"unpacked.txt.gz", "a browser has unpacked it", "plain text:a browser has unpacked it"}});
}

TEST_F(Records, ACompressedFileThatIsCutShortOrDamagedIsRefused) {
  const std::string text = "The first member has a few words, and so does the second.\n";
  const std::string unharmed = "plain text:" + text + text;
  for (const std::string_view compression : testing::kCompressions) {
    const std::string member = testing::compressed(text, compression);
    const std::string packed = member + member;
    for (std::size_t size = 0; size < packed.size(); ++size) {
      if (size == member.size()) continue;
      EXPECT_THAT(read("a.gz", packed.substr(0, size)), HasSubstr("cut short"))
          << compression << " at " << size;
    }
    // libarchive may write zstd without a sum.
    if (compression == "zstd") continue;
    for (std::size_t at = 10; at < packed.size(); ++at) {
      std::string damaged = packed;
      damaged[at] ^= 0x10;
      EXPECT_THAT(read("a", damaged), AnyOf(HasSubstr("copy it again"), unharmed))
          << compression << " at " << at;
    }
  }
  // `echo a | zstd`, with another letter; and the same with a window of 2 GiB.
  expect_refusals({{"a", "\x28\xb5\x2f\xfd\x04\x58\x11\0\0b\n\x55\xc8\xcc\x1e"s, "damaged"},
                   {"a", "\x28\xb5\x2f\xfd\x04\xa8\x11\0\0a\n\x55\xc8\xcc\x1e"s, "zstd -dc --long=31"}});
  EXPECT_EQ(read("a", "\x28\xb5\x2f\xfd\x04\x88\x11\0\0a\n\x55\xc8\xcc\x1e"s), "plain text:a\n");
}

TEST_F(Records, OtherKindsOfFileAreRefusedByName) {
  const std::string tar = "a.txt" + std::string(252, '\0') + "ustar  \0"s;
  expect_refusals({{"a.tar.gz", testing::compressed(tar, "gzip"), "tar -xf"},
                   {"a.zip", "PK\3\4", "zip archive"},
                   {"a.xlsx", "PK\3\4 xl/worksheets/sheet1.xml", "save its sheet as CSV"},
                   {"a.txt", "%PDF-1.7", "pdftotext"},
                   {"a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
                   {"a.parquet", "<html>Not found</html>", "does not begin as Parquet does"},
                   {"a.gz", testing::compressed(testing::compressed("a", "xz"), "gzip"), "compressed twice"},
                   {"a.parquet.gz", testing::compressed("PAR1\x15", "gzip"), "unpack it"},
                   {"a.png", "\x89PNG\r\n\x1a\n\0\0"s, "does not look like text"}});
  EXPECT_THAT(read_pipe("PAR1\x15"), HasSubstr("Parquet in a pipe"));
  EXPECT_THAT(read_path(scratch / "none"), HasSubstr("cannot open"));
  EXPECT_THAT(read_path(scratch.path()), HasSubstr("Is a directory"));
}

TEST_F(Records, JsonIsTheSameHoweverItIsLaidOut) {
  const std::string two = R"(: 1{"a":1} 2{"a":2})";
  for (const std::string name : {"part-00000", "x.txt", "x.json", "X.JSONL", "x.csv"}) {
    expect({{name, "{\"a\": 1}\n{\"a\": 2}", "JSON Lines" + two},
            {name, "\ufeff{\"a\": 1}\r\n\ufeff{\"a\": 2}\r\n", "JSON Lines" + two},
            {name, "\n{\"a\": 1}\n \t\n{\"a\": 2}\n\n", R"(JSON Lines: 2{"a":1} 4{"a":2})"},
            {name, in_utf16(u"\ufeff{\"a\":1}\r\n{\"a\":2}"), "JSON Lines" + two},
            {name, "[{\"a\":1}]\n[{\"a\":2}]\n", R"(JSON Lines: 1[{"a":1}] 2[{"a":2}])"},
            {name, R"([{"a": 1}, {"a": 2}])", "JSON array" + two},
            {name, " [\r\n {\r\n  \"a\": 1\r\n },\r\n {\"a\": 2},\r\n]\r\n", "JSON array" + two},
            {name, "[\n{\"a\": 1}\n]\n[\n{\"a\": 2}\n]\n", "JSON array" + two},
            {name, R"({"data": [{"a": 1}, {"a": 2}]})", "JSON array" + two},
            {name, "{\n \"a\": 1\n}\n{\n \"a\": 2\n}", "JSON objects" + two},
            {name, R"({"a": 1}{"a": 2})", "JSON objects" + two},
            {name, "{\"a\": 1},\n{\"a\": 2},\n", "JSON objects" + two}});
  }
  expect({{"a.json", "[]", "JSON array:"}, {"a.json", R"(["x]", 2])", R"(JSON array: 1"x]" 22)"}});
}

TEST_F(Records, AnObjectMayWrapTheRows) {
  EXPECT_EQ(read("a", "{\"v\": {\"x\": []},\n \"rows\": [{\"a\": 1}],\n \"w\": 2}\n"),
            R"(JSON array: 1{"a":1})");
  EXPECT_THAT(unread, ElementsAre("v", "w"));
  // These are records that have such a column.
  expect({{"a", R"({"a":1,"data":[{"b":2}]})", R"(JSON Lines: 1{"a":1,"data":[{"b":2}]})"},
          {"a", "{\"data\":[{\"b\":1}]}\n{\"a\":2}", R"(JSON Lines: 1{"data":[{"b":1}]} 2{"a":2})"}});
  expect_refusals({{"a", R"({"data": [{"a": 1}], "b": "for all"})", "\"b\" stands beside the records"},
                   {"a", R"({"data": [{"a": 1}])", "not closed"},
                   {"a", R"({"id": {"0": 7}, "a": {"0": "x"}})", "orient=\"records\""},
                   {"a", R"({"columns": ["a"], "data": [["x"]]})", "orient=\"records\""}});
}

TEST_F(Records, ProseIsTextWhateverItBeginsWith) {
  for (const std::string text :
       {"[1] A citation.\n", "[Chorus]\nla\n", "{braces} and more\n", "{\"a\": 1} is an object.\nSo it is.",
        "[\"a\", \"b\"] is a list", "One, two, three\nFour, five, six\n", "Well, text, then\nYes, it, is\n",
        "text\nand more\n", "1,2\n3,4\n", "Give a prompt, response, or text.\n", "BZh is how bzip2 begins",
        "PAR1 too", "PARENTS"}) {
    EXPECT_EQ(read("a", text), "plain text:" + text);
  }
}

TEST_F(Records, ABrokenLineSpoilsOnlyItself) {
  const std::string rest = "\n{\"a\":2}\n{\"a\":3}\n";
  for (const std::string name : {"a.jsonl", "a.json", "part-0"}) {
    for (const std::string first :
         {R"({"a": "cut)", R"({"a": 1)", "{", "a\": 1}", "{'a': 1}", "[INFO] begun"})
      EXPECT_EQ(read(name, first + rest), "JSON Lines: 1?" + first + R"( 2{"a":2} 3{"a":3})") << name;
  }
  EXPECT_THAT(read("a", "{\"a\":1}\n{\"a\":\"\xe9\"}\n{\"a\":3}"),
              ::testing::MatchesRegex(
                  R"(JSON Lines: 1."a":1. 2!the text is not valid UTF-8.*--encoding.* 3."a":3.)"));
  EXPECT_THAT(read("a", "[{\"a\":1},\n{\"a\":\"\xe9\"},{\"a\":3}]"),
              ::testing::MatchesRegex(R"(JSON array: 1."a":1. 2!the text is not valid UTF-8.* 3."a":3.)"));
}

TEST_F(Records, BrokenBracketsAndQuotesEndAnArrayWithTheirLine) {
  expect_refusals({{"a", "[\n{\"a\": 1},\n{\"a\": \"x\ny\"}]", "a:3, record 2: a string is not closed"},
                   {"a", "[\n{\"a\": 1},\n{\"a\":", "a:3, record 2: the file ends within the record"},
                   {"a", "[\n{\"a\": 1},\n", "ends before its array does"},
                   {"a", "[\n{\"a\": 1}},\n{\"a\": 2}]", "a:2, record 2: `}` stands where"},
                   {"a", "[\n{\"a\": 1}]\n{\"a\": 2}", "a:3, record 2: more follows the end of the array"}});
}

TEST_F(Records, TheContainerCanBeGiven) {
  options.container = Container::text;
  expect({{"a.jsonl", R"({"a":1})", R"(plain text:{"a":1})"}, {"a.csv", "a,b\n", "plain text:a,b\n"}});
  expect_refusals({{"a", "PAR1\x15", "leave out --format"}});
  options.container = Container::json_lines;
  expect({{"a.txt", "[1]", "JSON array: 11"}, {"a.txt", "words", "JSON Lines: 1?words"}});
}

TEST_F(Records, RowsAreTheSameInEveryContainerAndCompression) {
  testing::Rows rows = awkward_rows(400, 1);
  // One is longer than a batch, and the first batch ends among the others.
  rows[100]["a"] = std::string(kBatchBytes - 20000, 'x');
  rows[390]["b"] = std::string(kBatchBytes + 1000, 'y');
  for (const Container container : testing::row_containers()) {
    const std::string expected = numbered(rows, container);
    const std::string bytes = testing::rows_as(rows, container);
    EXPECT_TRUE(read("nameless", bytes) == expected) << name_of(container);
    if (container == Container::parquet || container == Container::arrow) continue;
    EXPECT_TRUE(read_pipe(testing::compressed(bytes, "zstd")) == expected) << name_of(container);
  }
  rows.resize(100);
  for (const std::string_view compression : testing::kCompressions) {
    EXPECT_TRUE(read_path(testing::write_rows(scratch, "a", rows, Container::json_lines, compression)) ==
                numbered(rows, Container::json_lines))
        << compression;
  }
}

TEST_F(Records, RowsGoOnBeyondWhatIsSeenAtFirst) {
  const testing::Rows few = awkward_rows(50, 3);
  for (const auto& [container, begin, end] :
       {std::tuple{Container::json_lines, "", ""}, {Container::json_array, "[\n", "]"}}) {
    const std::string lines = testing::rows_as(few, Container::json_lines);
    std::string expected;
    while (expected.size() < 7 * kBatchBytes) expected += lines;
    std::string bytes = begin;
    for (const char letter : expected)
      bytes += letter == '\n' && container == Container::json_array ? ',' : letter;
    const auto source = open_source(scratch.write("a", bytes + end), options);
    std::string seen;
    while (const auto batch = source->next()) {
      ASSERT_EQ(batch->first_row, text::count_line_ends(seen) + 1);
      seen += batch->text;
    }
    EXPECT_TRUE(seen == expected) << name_of(container);
  }
}

TEST_F(Records, BatchesAreOfAboutOneSizeAndProgressReachesTheEnd) {
  const testing::Rows rows(3000, {{"a", std::string(300, 'x')}, {"b", "y"}});
  for (const Container container : testing::row_containers()) {
    const std::string path = testing::write_rows(scratch, "a", rows, container);
    const auto source = open_source(path, options);
    int batches = 0;
    for (; const auto batch = source->next(); ++batches) EXPECT_LT(batch->text.size(), kBatchBytes + 400);
    EXPECT_EQ(batches, 4) << name_of(container);
    EXPECT_EQ(source->stored_bytes_read(), std::filesystem::file_size(path));
  }
}

TEST_F(Records, ARowOverTheLimitIsRefused) {
  const std::string mebibyte = testing::compressed(std::string(1 << 20, 'x'), "zstd");
  std::string bytes = testing::compressed(R"({"a": ")", "zstd");
  for (std::size_t size = 0; size < kLongestRow; size += 1 << 20) bytes += mebibyte;
  bytes += testing::compressed("\"}\n{\"a\": 2}\n", "zstd");
  EXPECT_THAT(read("a", bytes),
              ::testing::MatchesRegex(R"(JSON Lines: 1!the row is longer than 256 MiB.* 2."a":2.)"));
}

TEST_F(Records, PlacesAreNamedAsUsersCount) {
  EXPECT_EQ(place_of("a", Container::json_lines, 12), "a:12");
  EXPECT_EQ(place_of("a", Container::csv, 12), "a, row 12");
  EXPECT_EQ(place_of("a", Container::parquet, 12), "a, record 12");
}

TEST_F(Records, ABuildWithoutArrowSaysWhatIsMissing) {
  if (testing::has_arrow()) GTEST_SKIP() << "this build has Arrow";
  expect_refusals(
      {{"a", "a,b\n1,2\n", "is CSV, which takes Apache Arrow"}, {"a", "PAR1\x15", "takes Apache Arrow"}});
}

TEST_F(Tables, CsvIsTheSameHoweverASpreadsheetSavedIt) {
  const std::string row = R"({"a":"1,0 \"é\"\nx","b":"007"})";
  for (const std::string name : {"x.csv", "x.txt"}) {
    expect({{name, "a,b\n\"1,0 \"\"é\"\"\nx\",007", "CSV: 2" + row},
            {name, "\ufeff\"a\",\"b\"\r\n\"1,0 \"\"é\"\"\r\nx\",\"007\"\r\n", "CSV: 2" + row},
            {name, "a;b\r\"1,0 \"\"é\"\"\rx\";007\r", "CSV: 2" + row},
            {name, "sep=|\na|b\n\"1,0 \"\"é\"\"\nx\"|007\n", "CSV: 2" + row},
            {name, in_utf16(u"\ufeffa\tb\r\n\"1,0 \"\"é\"\"\nx\"\t007\r\n"), "TSV: 2" + row},
            {name, " a , b\u00a0\n\"1,0 \"\"é\"\"\nx\",007,,\n", "CSV: 2" + row},
            {name, ",,\na,b,\n\n,,\n\"1,0 \"\"é\"\"\nx\",007\n,,\n\n", "CSV: 5" + row},
            {name, "a,b\n\ufeffa,b\n\"1,0 \"\"é\"\"\nx\",007\n", "CSV: 3" + row},
            {name, ",a,b\n0,\"1,0 \"\"é\"\"\nx\",007\n", "CSV: 2" + row}});
    EXPECT_THAT(unread, ElementsAre("unnamed column 1"));
  }
  expect({{"x.csv", "Answers, by date;\n\n# a, b\na;b\n1;2\n", R"(CSV: 5{"a":"1","b":"2"})"},
          {"x.csv", "text\none; two\n\"3, 4\"\n", R"(CSV: 2{"text":"one; two"} 3{"text":"3, 4"})"},
          {"x.csv", "q;r\nNA;\n", R"(CSV: 2{"q":"NA","r":""})"},
          {"x", "id,text\n1,a 5\" nail\n", R"(CSV: 2{"id":"1","text":"a 5\" nail"})"},
          {"x", "a, b\n1, 2\n", R"(CSV: 2{"a":"1","b":"2"})"},
          {"x", "a,b\n1, 2\n", R"(CSV: 2{"a":"1","b":" 2"})"},
          {"x", "prompt,response\n", "CSV:"},
          {"x.csv", "", "CSV:"}});
}

TEST_F(Tables, QuotesInTsvAreLiteralUnlessTheyAreThoseOfCsv) {
  expect({{"x.tsv", "a\tb\n\"No,\" I said\t\"Yes\"\n", R"(TSV: 2{"a":"\"No,\" I said","b":"\"Yes\""})"},
          {"x.tsv", "a\tb\n\"open\t1\n2\t3\n", R"(TSV: 2{"a":"\"open","b":"1"} 3{"a":"2","b":"3"})"},
          {"x.tsv", "a\tb\n\"x\"\tsay \"y\"\n", R"(TSV: 2{"a":"\"x\"","b":"say \"y\""})"},
          {"x.tsv", "a\tb\n\"say \"\"x\"\"\"\t1\n", R"(TSV: 2{"a":"say \"x\"","b":"1"})"},
          {"x.tsv", "a\tb\n1\t\"if x:\n\ty\"\n", R"(TSV: 2{"a":"1","b":"if x:\n\ty"})"}});
  const std::string long_row = "1\t" + std::string(5 * kBatchBytes, 'x') + "\n";
  EXPECT_TRUE(read("x.tsv", "a\tb\n" + long_row + "\"No,\" I said\t2\n")
                  .ends_with(R"(3{"a":"\"No,\" I said","b":"2"})"));
}

TEST_F(Tables, ABadRowSpoilsOnlyItself) {
  for (const auto& [row, problem] : {std::pair{"1,2,3", "the row has 3 cells, and the header 2"},
                                     {"1", "the row has 1 cell, and the header 2"},
                                     {"\"No,\" I said,2", "text follows the quote"},
                                     {"caf\xe9,2", "the text is not valid UTF-8"}}) {
    EXPECT_THAT(read("x.csv", fmt::format("a,b\n\"x\ny\",0\n{}\n4,5\n", row)),
                AllOf(HasSubstr(R"(CSV: 2{"a":"x\ny","b":"0"} 3!)"s + problem),
                      ::testing::EndsWith(R"( 4{"a":"4","b":"5"})")));
  }
  EXPECT_THAT(read("x.csv", "a, b\n1, \"2\"\n"),
              HasSubstr("2!a space stands between a separator and a quote"));
  expect_refusals({{"x.csv", "a,b, a\n1,2,3\n", "row 1: two columns are named \"a\""},
                   {"x.csv", "a,\xe9\n", "row 1: the text is not valid UTF-8"},
                   {"x.csv", "a,b\n1,2\n3,\"cut\nshort", "row 3: a quote in this row is never closed"},
                   {"x.csv", "a,b\n" + std::string(70000, ','), "row 2: the row has over 65536 cells"}});
}

TEST_F(Tables, EveryTypeBecomesJson) {
  options.is_used = nullptr;
  const std::string rows =
      R"(: 1{"large":"é \"q\"\n\u0001","view":"longer than twelve bytes","bytes":"old writers","kind":"a",)"
      R"("messages":[{"role":"user"},{"role":"assistant","weight":0.0}],"map":{"k":1,"none":null},"pair":[1,2],)"
      R"("json":{"x":[1,"y"]},"flag":true,"real":0.25,"day":"2020-02-29"})"
      R"( 2{"view":"","kind":"b","messages":[],"map":{},"pair":[3,255],"flag":false,"real":null})";
  EXPECT_EQ(read_path(sample("types.parquet")), "Parquet" + rows);
  EXPECT_EQ(read_path(sample("types.feather")), "Arrow" + rows);
  EXPECT_THAT(read_path(sample("latin-1.parquet")),
              ::testing::MatchesRegex(
                  R"(Parquet: 1."text":"first". 2!the text is not valid UTF-8.* 3."text":"third".)"));
}

TEST_F(Tables, OnlyTheUsedColumnsAreRead) {
  const testing::Rows rows = {
      ordered_json::parse(R"({"x": {"a": 1, "y": [2]}, "a": [{"p": 1, "q": "r"}], "z": 3})")};
  for (const Container container : {Container::parquet, Container::arrow}) {
    EXPECT_THAT(read("a", testing::rows_as(rows, container)),
                ::testing::EndsWith(R"(: 1{"a":[{"p":1,"q":"r"}]})"));
    EXPECT_THAT(unread, ElementsAre("x", "z"));
    EXPECT_THAT(read("a", testing::rows_as({{{"z", 1}}, {{"z", 2}}}, container)),
                ::testing::EndsWith(": 1{} 2{}"));
  }
}

TEST_F(Tables, OneThatIsCutShortOrDamagedIsRefused) {
  for (const Container container : {Container::parquet, Container::arrow}) {
    const std::string bytes = testing::rows_as(awkward_rows(3, 2), container);
    for (std::size_t size = bytes.size() - 8; size > 16; size -= 8)
      expect_refusals({{"a", bytes.substr(0, size), "cut short or damaged"}});
  }
  std::string bytes = read_file(sample("latin-1.parquet"));
  bytes[bytes.find("third")] = 'T';
  expect_refusals({{"a", bytes, "damaged"}});
}

class Directories : public ::testing::Test {
 protected:
  // Makes a directory of these files. Returns those that are read, or the error.
  std::string list(const std::vector<std::string>& names) {
    std::filesystem::remove_all(root);
    for (const std::string& name : names) {
      std::filesystem::create_directories((root / name).parent_path());
      std::ofstream(root / name) << "x";
    }
    return list_again();
  }

  std::string list_again() {
    std::string seen;
    try {
      const Listing listing = list_files({root});
      left_out = listing.left_out.size();
      seen = fmt::to_string(fmt::join(listing.files, " "));
    } catch (const InputError& error) {
      seen = error.what();
    }
    const std::string prefix = root / "";
    while (seen.find(prefix) != std::string::npos) seen.erase(seen.find(prefix), prefix.size());
    return seen;
  }

  testing::Scratch scratch;
  std::filesystem::path root = scratch / "test-data";
  std::size_t left_out = 0;
};

TEST_F(Directories, ShardsComeInNaturalOrder) {
  EXPECT_EQ(list({"s-10.txt", "s-2.txt", "s-01.txt", "b/10/x", "b/9/x", "a.md"}),
            "a.md b/9/x b/10/x s-01.txt s-2.txt s-10.txt");
  EXPECT_THAT(list_files({root / "s-2.txt", root / "b", root / "a.md"}).files,
              ElementsAre(root / "s-2.txt", root / "b/9/x", root / "b/10/x", root / "a.md"));
}

TEST_F(Directories, WhatLiesBesideShardsIsLeftOut) {
  const std::vector<std::string> names = {"data/train.parquet",
                                          "README.md",
                                          "LICENSE",
                                          ".gitattributes",
                                          ".git/config",
                                          "_SUCCESS",
                                          "x.crc",
                                          "dataset_infos.json",
                                          "dataset_info.json",
                                          "state.json",
                                          "load.py",
                                          "NOTES.md",
                                          "out.bin",
                                          "out.idx",
                                          "out.json",
                                          "out.sums",
                                          "out.mask",
                                          "new.bin.partial"};
  EXPECT_EQ(list(names), "data/train.parquet");
  EXPECT_EQ(left_out, names.size() - 1);
  EXPECT_EQ(list({"a.py", "license-texts.jsonl.gz"}), "license-texts.jsonl.gz");
  EXPECT_EQ(list({"a.py", "b.py"}), "a.py b.py");
  EXPECT_THAT(list({"README.md"}), HasSubstr("holds no data files"));
}

TEST_F(Directories, LinksAreFollowed) {
  list({"a.jsonl"});
  const std::string blob = scratch.write("blob", "x");
  std::filesystem::create_symlink("../blob", root / "b.jsonl");
  EXPECT_EQ(list_again(), "a.jsonl b.jsonl");
  std::filesystem::remove(blob);
  EXPECT_THAT(list_again(), HasSubstr("b.jsonl is a link to a file that is gone"));
  list({"a.jsonl"});
  std::filesystem::create_directory_symlink(".", root / "loop");
  EXPECT_THAT(list_again(), HasSubstr("loop links to a directory that holds it"));
}

TEST_F(Directories, WhatWouldLeakDoubleOrLoseDataIsRefused) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"train_sft-000-of-001.parquet", "train_gen-000-of-001.parquet"},
       "several splits (train_gen*, train_sft*)"},
      {{"data/train-0.parquet", "data/test-0.parquet"}, "several splits (data/test*, data/train*)"},
      {{"Train/a.txt", "dev/a.txt"}, "give one, such as Train"},
      {{"wiki.train.raw", "wiki.valid.raw"}, "such as wiki.train*"},
      {{"chats.jsonl", "test.jsonl"}, "such as chats.jsonl"},
      {{"a.jsonl", "a.jsonl.gz"}, "both a.jsonl and a.jsonl.gz"},
      {{"a.json", "data/0.parquet"}, "such as *.json"},
      {{"t-00000-of-00001.parquet", "t-00000-of-00002.parquet", "t-00001-of-00002.parquet"}, "two series"},
      {{"t-00000-of-00003-1f.parquet", "t-00002-of-00003-e2.parquet"}, "t-00001-of-00003 is missing"},
      {{"t-00001-of-00003.jsonl", "t-00003-of-00003.jsonl"}, "t-00002-of-00003 is missing"},
      {{"a.jsonl", "b.jsonl.incomplete"}, "unfinished download"},
      {{"a.jsonl", ".cache/huggingface/download/data/b.incomplete"}, "unfinished download"},
      {{"blobs/1f", "snapshots/e2/a.jsonl"}, "give one of the directories in snapshots"},
      {{}, "No such file"}};
  for (const auto& [names, message] : cases) EXPECT_THAT(list(names), HasSubstr(message));
  EXPECT_EQ(list({"test-00000-of-00002.jsonl", "test-00001-of-00002.jsonl"}),
            "test-00000-of-00002.jsonl test-00001-of-00002.jsonl");
  EXPECT_EQ(list({"contest.txt", "the-test.txt", "trains.txt"}), "contest.txt the-test.txt trains.txt");
}

}  // namespace
}  // namespace lockstep::records
