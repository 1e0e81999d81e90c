#include "data/tokens/index_file.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

// No file is this long, and sums of such sizes cannot overflow.
constexpr Index kBeyondAnyFile = Index{1} << 58;

}  // namespace

IndexFile::IndexFile(std::string path) : file_(std::move(path)) {
  read_header();
  check_size();
  tokens_ = count_tokens();
}

void IndexFile::read_header() {
  if (file_.bytes().starts_with("TNTIDX")) {
    throw InputError(fmt::format(
        "{} has the older TNTIDX format; preprocess the text again with --dataset-impl mmap", path()));
  }
  const std::string_view magic(header_.magic.data(), header_.magic.size());
  if (!magic.starts_with(file_.bytes().substr(0, magic.size()))) {
    throw InputError(
        fmt::format("{} is not a Megatron index, which begins with MMIDIDX; {}", path(), kRestore));
  }
  if (file_.size() < kArrays) damaged(fmt::format("it is truncated to {} bytes", file_.size()));
  header_ = file_.load<IndexHeader>(0);

  if (const auto version = header_.version; version != 1) {
    damaged(fmt::format("its format version is {}, not 1", version));
  }
  const int code = static_cast<int>(type());
  if (code == 6 || code == 7) {
    throw InputError(fmt::format(
        "{} declares floating-point tokens (type {}); write the ids as uint16 or int32", path(), code));
  }
  if (code < 1 || code > 8) damaged(fmt::format("its token type is {}, not one of 1 to 8", code));
}

void IndexFile::check_size() const {
  const Index boundaries = header_.boundaries;
  if (entries() < 0 || entries() > kBeyondAnyFile || boundaries < 1 || boundaries > kBeyondAnyFile) {
    damaged(fmt::format("it claims {} entries and {} document boundaries", entries(), boundaries));
  }
  // Only its size tells a multimodal index from a plain one.
  const Index plain = kArrays + 12 * entries() + 8 * boundaries;
  if (file_.size() == plain || file_.size() == plain + entries()) return;
  damaged(fmt::format("it is {}, with {} bytes where its header calls for {}",
                      file_.size() < plain ? "truncated" : "too long", file_.size(), plain));
}

// Entries lie end to end, so the last one tells the total.
Index IndexFile::count_tokens() const {
  if (entries() == 0) return 0;
  if (offset(0) != 0) damaged(fmt::format("entry 0 begins at byte {}, not 0", offset(0)));
  const Index last = entries() - 1;
  const Index width = bytes_per_token(type());
  if (offset(last) < 0 || offset(last) > kBeyondAnyFile || offset(last) % width != 0 || length(last) < 0) {
    damaged(fmt::format("entry {} has {} tokens from byte {}", last, length(last), offset(last)));
  }
  return offset(last) / width + length(last);
}

Range IndexFile::tokens_of(Range some) const {
  const auto start_of = [&](Index entry) { return entry < entries() ? first_token(entry) : tokens_; };
  const Range tokens{start_of(some.begin), start_of(some.end)};
  if (tokens.begin < 0 || tokens.end < tokens.begin || tokens.end > tokens_) {
    damaged(fmt::format("entries {} to {} run from token {} to {}, and there are {}", some.begin, some.end,
                        tokens.begin, tokens.end, tokens_));
  }
  return tokens;
}

void IndexFile::verify(Range some) const {
  const Index width = bytes_per_token(type());
  Index end = tokens_of(some).begin * width;
  // The entry after them shows that the last one ends where it should.
  for (Index entry = some.begin; entry < std::min(some.end + 1, entries()); ++entry) {
    if (length(entry) < 0) damaged(fmt::format("entry {} has {} tokens", entry, length(entry)));
    if (offset(entry) != end) {
      damaged(fmt::format("entry {} begins at byte {}, but those before it end at {}", entry, offset(entry),
                          end));
    }
    end += length(entry) * width;
  }
}

void IndexFile::verify() const {
  verify({0, entries()});
  for (Index document = 0; document < documents(); ++document) {
    if (boundary(document) <= boundary(document + 1)) continue;
    damaged(fmt::format("document {} runs backwards, from entry {} to {}", document, boundary(document),
                        boundary(document + 1)));
  }
  if (boundary(0) != 0 || boundary(documents()) != entries()) {
    damaged(fmt::format("its documents cover entries {} to {}, not 0 to {}", boundary(0),
                        boundary(documents()), entries()));
  }
}

void IndexFile::damaged(const std::string& how) const {
  throw InputError(fmt::format("{} is damaged: {}; {}", path(), how, kRestore));
}

}  // namespace lockstep::data
