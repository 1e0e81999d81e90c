#include "prepare/inputs.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <span>
#include <sstream>
#include <utility>

#include "records/source.hpp"

namespace lockstep::prepare {

Inputs::Stamp Inputs::stamp_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  return {status.st_size, status.st_mtime};
}

Inputs::Inputs(const std::vector<std::string>& names, const comm::Communicator& ranks) {
  std::string list;
  ranks.on_root("rank 0 to find the files", [&] {
    records::Listing listing = records::list_files(names);
    left_out_ = std::move(listing.left_out);
    for (const std::string& path : listing.files) {
      list += path + '\0';
      stamps_.push_back(stamp_of(path));
    }
  });
  std::istringstream received(ranks.broadcast(list, 0, "the files' names"));
  for (std::string path; std::getline(received, path, '\0');) paths_.push_back(path);
  stamps_.resize(paths_.size());
  ranks.broadcast(std::as_writable_bytes(std::span(stamps_)), 0, "the files' sizes");
}

std::vector<Index> Inputs::sizes() const {
  std::vector<Index> sizes;
  sizes.reserve(stamps_.size());
  for (const Stamp& stamp : stamps_) sizes.push_back(std::max<Index>(stamp.size, 0));
  return sizes;
}

std::optional<Index> Inputs::total_bytes() const {
  Index total = 0;
  for (const Stamp& stamp : stamps_) {
    if (stamp.size < 0) return std::nullopt;
    total += stamp.size;
  }
  return total;
}

bool Inputs::are_shared(Range files, const comm::Communicator& ranks) const {
  bool are_same = total_bytes().has_value();
  for (Index file = files.begin; file < files.end && are_same; ++file)
    are_same = stamp_of(paths_[file]) == stamps_[file];
  return ranks.max(are_same ? 0 : 1, "the others to find the files") == 0;
}

}  // namespace lockstep::prepare
