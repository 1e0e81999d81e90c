#include "interchange/json_file.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/trim.hpp>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "text/encoding.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {
namespace {

constexpr Index kLargestFile = Index{16} << 20;

}  // namespace

JsonObject::JsonObject(nlohmann::json members, std::string place)
    : members_(std::move(members)), place_(std::move(place)) {
  if (!members_.is_object())
    throw InputError(place_ + R"( is not a JSON object; write it as {"name": value})");
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  std::string bytes;
  try {
    bytes = read_file(path, kLargestFile + 1);
  } catch (const std::system_error& error) {
    throw InputError(fmt::format("cannot read {}: {}", path.string(), error.code().message()));
  }
  if (bytes.size() > kLargestFile) {
    throw InputError(fmt::format("{} has more than the limit of {}; download or copy it again", path.string(),
                                 format_bytes(kLargestFile)));
  }
  const std::string content = text::to_text(bytes, path.string());
  nlohmann::json members;
  try {
    members = text::parse_json(content);
  } catch (const InputError& error) {
    // A download that broke off or fetched something else does not end as an object does.
    const bool is_whole = boost::trim_right_copy(content).ends_with('}');
    throw InputError(fmt::format("{} has {}; correct it{}", path.string(), error.what(),
                                 is_whole ? "" : ", or download or copy it again"));
  }
  return {std::move(members), path.string()};
}

const nlohmann::json& JsonObject::at(const std::string& name) const {
  return text::member(members_, name.c_str());
}

bool JsonObject::flag(const std::string& name, bool absent) const {
  if (!has(name)) return absent;
  if (!at(name).is_boolean()) refuse(name, "must be true or false");
  return at(name);
}

double JsonObject::number(const std::string& name) const {
  if (!at(name).is_number()) refuse(name, "must be a number");
  return at(name);
}

double JsonObject::number(const std::string& name, double missing) const {
  return members_.contains(name) ? number(name) : missing;
}

std::string JsonObject::word(const std::string& name, const std::string& absent) const {
  if (!has(name)) return absent;
  if (!at(name).is_string()) refuse(name, "must be a string");
  return at(name);
}

JsonObject JsonObject::object(const std::string& name) const {
  return {has(name) ? at(name) : nlohmann::json::object(), place_of(name)};
}

std::string JsonObject::place_of(const std::string& name) const {
  return fmt::format("{}: {}", place_, text::excerpt(name));
}

void JsonObject::refuse(const std::string& name, std::string_view problem) const {
  if (!has(name)) {
    throw InputError(fmt::format("{} is {}, and {}", place_of(name),
                                 members_.contains(name) ? "null or NaN" : "missing", problem));
  }
  throw InputError(fmt::format("{} = {} {}", place_of(name), text::excerpt(at(name)), problem));
}

}  // namespace lockstep::interchange
