#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "records/names.hpp"
#include "records/source.hpp"
#include "records/window.hpp"

namespace lockstep::records {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDigits = "0123456789";

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

// Sorts as the name does, except that numbers go by their value: shard-2 before shard-10.
std::pair<std::string, std::string> natural_key(const fs::path& path) {
  const std::string name = path.filename();
  std::string key;
  for (std::size_t at = 0; at < name.size();) {
    const std::size_t end = std::min(name.find_first_not_of(kDigits, at), name.size());
    if (end == at) {
      key += name[at++];
      continue;
    }
    at = std::min(name.find_first_not_of('0', at), end);
    key += fmt::format("{:03}{}", end - at, name.substr(at, end - at));
    at = end;
  }
  return {key, name};
}

void require_readable(const fs::path& path) {
  if (::access(path.c_str(), R_OK) == 0) return;
  const std::string reason = std::strerror(errno);
  std::error_code ignored;
  if (fs::is_symlink(path, ignored) && !fs::exists(path, ignored))
    throw InputError(
        fmt::format("{} is a link to a file that is gone; download or copy it again", path.string()));
  throw InputError(fmt::format("cannot open {}: {}", path.string(), reason));
}

// Of a dataset that `prepare` has written, or is writing.
bool is_prepared(fs::path path) {
  const bool is_partial = path.extension() == ".partial";
  if (is_partial) path.replace_extension();
  const std::string extension = path.extension();
  // These two may also be somebody's data.
  if (extension == ".json") return is_partial || fs::exists(path.replace_extension(".sums"));
  if (extension == ".bin") return is_partial || fs::exists(path.replace_extension(".idx"));
  return is_among(extension, {".idx", ".sums", ".mask"});
}

bool is_named_as_records(const std::string& file) {
  return parse_name(file).container.value_or(Container::text) != Container::text;
}

// What the hub, `datasets` and Spark put beside the shards.
bool is_companion(const fs::path& path) {
  const std::string name = boost::to_lower_copy(path.filename().string());
  if (name.starts_with('.') || name == "__macosx" || name == "__pycache__" || name == "_temporary")
    return true;
  if (fs::is_directory(path)) return false;
  const FileName parsed = parse_name(name);
  const bool is_prose = is_among(parsed.extension, {"", ".md", ".txt", ".rst", ".cff"});
  return (is_prose && is_among(parsed.stem, {"readme", "license", "licence", "notice", "copying", "citation",
                                             "changelog", "md5sums", "sha256sums"})) ||
         is_among(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
                         "_success", "_metadata", "_common_metadata", "thumbs.db", "desktop.ini"}) ||
         name.starts_with("_committed_") || name.starts_with("_started_") ||
         (name.starts_with("cache-") && parsed.extension == ".arrow") ||
         is_among(parsed.extension, {".crc", ".lock", ".md5", ".sha256", ".png", ".jpg", ".jpeg", ".gif"}) ||
         is_prepared(path);
}

[[noreturn]] void refuse_unfinished(const fs::path& path) {
  throw InputError(fmt::format("{} is an unfinished download; finish it, or remove the file", path.string()));
}

// `ancestors` are the real paths of the directories that lead here.
void walk(const fs::path& directory, std::vector<fs::path> ancestors, Listing& listing) {
  if (std::ranges::count(ancestors, fs::canonical(directory)) > 0)
    throw InputError(
        fmt::format("{} links to a directory that holds it; remove the link", directory.string()));
  ancestors.push_back(fs::canonical(directory));
  std::map<std::pair<std::string, std::string>, fs::path> entries;
  for (const fs::path& path : fs::directory_iterator(directory)) entries.emplace(natural_key(path), path);
  for (const auto& [key, path] : entries) {
    if (is_among(path.extension().string(), {".incomplete", ".crdownload", ".part"})) refuse_unfinished(path);
    if (is_companion(path)) {
      listing.left_out.push_back(path);
      continue;
    }
    require_readable(path);
    if (fs::is_directory(path)) {
      walk(path, ancestors, listing);
    } else {
      (fs::is_regular_file(path) ? listing.files : listing.left_out).push_back(path);
    }
  }
}

// `hf download --local-dir` keeps what it has not finished in a hidden folder.
void refuse_hidden_downloads(const fs::path& directory) {
  const fs::path downloads = directory / ".cache/huggingface/download";
  std::error_code absent;
  for (const fs::path& path : fs::recursive_directory_iterator(downloads, absent)) {
    if (path.extension() == ".incomplete") refuse_unfinished(path);
  }
}

// Scripts are no data unless there is nothing else, and Markdown is none beside records.
void leave_out_scripts(Listing& listing) {
  const auto is_script = [](const std::string& file) {
    return is_among(parse_name(file).extension, {".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml"});
  };
  const auto is_note = [](const std::string& file) { return parse_name(file).extension == ".md"; };
  if (std::ranges::all_of(listing.files, is_script)) return;
  const bool are_records = std::ranges::any_of(listing.files, is_named_as_records);
  const auto rest = std::ranges::stable_partition(listing.files, [&](const std::string& file) {
    return !is_script(file) && !(are_records && is_note(file));
  });
  listing.left_out.insert(listing.left_out.end(), rest.begin(), rest.end());
  listing.files.erase(rest.begin(), rest.end());
}

// The split that `datasets` takes a name for, and the word that says so.
std::optional<std::pair<std::string, std::string>> split_in(const std::string& name) {
  const std::string lower = boost::to_lower_copy(name);
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  for (std::size_t at = lower.find_first_of(kLetters); at != kNone;) {
    const std::string word = lower.substr(at, lower.find_first_not_of(kLetters, at) - at);
    const std::string written = name.substr(at, word.size());
    if (is_among(word, {"train", "training"})) return std::pair("train", written);
    if (is_among(word, {"validation", "valid", "val", "dev"})) return std::pair("validation", written);
    if (is_among(word, {"test", "testing", "eval", "evaluation"})) return std::pair("test", written);
    at = lower.find_first_of(kLetters, at + word.size());
  }
  return std::nullopt;
}

// The hub's train_sft-00000-of-00003 and train_gen-00000-of-00003 are two splits. `rest` follows "train".
std::string variant_in(const std::string& rest) {
  const std::size_t dash = rest.find('-');
  const bool is_a_shard = rest.starts_with('_') && dash != kNone &&
                          rest.find("-of-") == rest.find_first_not_of(kDigits, dash + 1);
  return is_a_shard ? rest.substr(0, dash) : "";
}

void refuse_several_splits(const fs::path& directory, const std::vector<std::string>& files) {
  std::map<std::string, std::string> patterns;  // by split, for the shell
  std::string unnamed;
  for (const std::string& file : files) {
    fs::path above = directory;
    std::optional<std::pair<std::string, std::string>> split;
    for (const fs::path& part : fs::path(file).lexically_relative(directory)) {
      split = split_in(part);
      if (split) {
        const std::string before = part.string().substr(0, part.string().find(split->second));
        const bool is_whole = part == split->second;
        const std::string variant = variant_in(part.string().substr(before.size() + split->second.size()));
        patterns.emplace(
            split->first + variant,
            (above / fmt::format("{}{}{}{}", before, split->second, variant, is_whole ? "" : "*")).string());
        break;
      }
      above /= part;
    }
    if (!split && unnamed.empty() && is_named_as_records(file)) unnamed = file;
  }
  // Records beside a held-out split are the training set.
  if (!patterns.empty() && !unnamed.empty()) patterns.emplace("train", unnamed);
  // Among texts, titles may have such words by chance.
  const auto train = patterns.lower_bound("train");
  const bool has_train = train != patterns.end() && train->first.starts_with("train");
  if (patterns.size() < 2 || (!has_train && !is_named_as_records(files.front()))) return;
  std::vector<std::string> named;
  named.reserve(patterns.size());
  for (const auto& [split, pattern] : patterns) named.push_back(pattern);
  throw InputError(
      fmt::format("{} holds several splits ({}), which would be trained on together; give one, such as {}",
                  directory.string(), fmt::join(named, ", "), has_train ? train->second : named.front()));
}

// Shards of one dataset are of one kind, and none is there both packed and unpacked.
void refuse_several_forms(const fs::path& directory, const std::vector<std::string>& files) {
  const auto refuse = [&](const fs::path& one, const fs::path& other) {
    const FileName name = parse_name(one);
    const std::string ending = one.filename().string().substr(name.stem.size());
    throw InputError(fmt::format(
        "{} holds both {} and {}, which may be the same data twice; give one form, such as {}",
        directory.string(), one.lexically_relative(directory).string(),
        other.lexically_relative(directory).string(), (one.parent_path() / ("*" + ending)).string()));
  };
  std::map<fs::path, std::string> by_stem;
  std::optional<std::pair<Container, std::string>> first;
  for (const std::string& file : files) {
    const FileName name = parse_name(file);
    const std::string stem = name.container ? name.stem : name.stem + name.extension;
    const auto [same, is_new] = by_stem.emplace(fs::path(file).replace_filename(stem), file);
    if (!is_new) refuse(same->second, file);
    if (!is_named_as_records(file)) continue;
    const Container kind = name.container == Container::json_array ? Container::json_lines : *name.container;
    if (!first) first.emplace(kind, file);
    if (first->first != kind) refuse(first->second, file);
  }
}

// Names such as train-00002-of-00040-1f3a.parquet say how many shards there are.
void refuse_missing_shards(const std::vector<std::string>& files) {
  constexpr std::string_view kOf = "-of-";
  constexpr std::size_t kMostDigits = 9;
  std::map<std::pair<std::string, std::string>, std::set<Index>>
      series;  // by what precedes the number, and count
  for (const std::string& file : files) {
    const std::size_t of = file.rfind(kOf);
    if (of == kNone || of == 0 || file.find('/', of) != kNone) continue;
    const std::size_t begin = file.find_last_not_of(kDigits, of - 1) + 1;
    const std::size_t after = of + kOf.size();
    const std::string count = file.substr(after, file.find_first_not_of(kDigits, after) - after);
    if (begin == of || count.size() != of - begin || count.size() < 3 || count.size() > kMostDigits) continue;
    series[{file.substr(0, begin), count}].insert(std::stoll(file.substr(begin, of - begin)));
  }
  std::string previous;
  for (const auto& [key, numbers] : series) {
    const auto& [prefix, count] = key;
    if (prefix == std::exchange(previous, prefix)) {
      throw InputError(fmt::format(
          "{}* are shards of two series, which may be the same data twice; give one, such as {}*-of-{}*",
          prefix, prefix, count));
    }
    if (std::ssize(numbers) >= std::stoll(count)) continue;
    Index missing = numbers.contains(std::stoll(count)) ? 1 : 0;
    while (numbers.contains(missing)) ++missing;
    throw InputError(
        fmt::format("{}{:0{}}-of-{} is missing, with {} of {} shards there; finish the download, or give {}* "
                    "to use just those",
                    prefix, missing, count.size(), count, numbers.size(), std::stoll(count), prefix));
  }
}

Listing list_directory(const fs::path& directory) {
  // The hub's cache has each file once under its hash, and once more in each revision.
  if (fs::is_directory(directory / "blobs") && fs::is_directory(directory / "snapshots")) {
    throw InputError(fmt::format("{} is the hub's cache of a dataset; give one of the directories in {}",
                                 directory.string(), (directory / "snapshots").string()));
  }
  refuse_hidden_downloads(directory);
  Listing listing;
  walk(directory, {}, listing);
  leave_out_scripts(listing);
  if (listing.files.empty())
    throw InputError(
        fmt::format("{} holds no data files; give the files, or their directory", directory.string()));
  refuse_several_splits(directory, listing.files);
  refuse_several_forms(directory, listing.files);
  refuse_missing_shards(listing.files);
  return listing;
}

}  // namespace

Listing list_files(const std::vector<std::string>& inputs) {
  Listing all;
  for (const std::string& input : inputs) {
    require_readable(input);
    try {
      const Listing listing = fs::is_directory(input) ? list_directory(input) : Listing{.files = {input}};
      all.files.insert(all.files.end(), listing.files.begin(), listing.files.end());
      all.left_out.insert(all.left_out.end(), listing.left_out.begin(), listing.left_out.end());
    } catch (const fs::filesystem_error& error) {
      throw InputError(fmt::format("cannot read {}: {}",
                                   error.path1().empty() ? input : error.path1().string(),
                                   error.code().message()));
    }
  }
  return all;
}

}  // namespace lockstep::records
