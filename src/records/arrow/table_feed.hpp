#pragma once

#include <memory>
#include <string>

#include "records/feed.hpp"
#include "records/source.hpp"

namespace lockstep::records {

// The used columns of a Parquet or Arrow file as JSON Lines. The calling thread does the work.
std::unique_ptr<Feed> open_table_feed(const std::string& path, Container container, const Options& options);

}  // namespace lockstep::records
