#include "interchange/json_file.hpp"

#include <fmt/core.h>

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
  if (!members_.is_object()) throw InputError(place_ + " is not a JSON object; download or copy it again");
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  std::string bytes;
  try {
    bytes = read_file(path, kLargestFile + 1);
  } catch (const std::system_error& error) {
    throw InputError(fmt::format("cannot read {}: {}", path.string(), error.code().message()));
  }
  const auto refusal = [&](const std::string& fault) {
    return InputError(fmt::format("{} has {}; download or copy it again", path.string(), fault));
  };
  if (bytes.size() > kLargestFile) throw refusal("more than the limit of " + format_bytes(kLargestFile));
  std::string content = text::to_text(bytes, path.string());
  nlohmann::json members;
  try {
    members = text::parse_json(std::move(content));
  } catch (const InputError& error) {
    throw refusal(error.what());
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
  if (!has(name)) throw InputError(fmt::format("{} is missing, and {}", place_of(name), problem));
  throw InputError(fmt::format("{} = {} {}", place_of(name), text::excerpt(at(name)), problem));
}

}  // namespace lockstep::interchange
