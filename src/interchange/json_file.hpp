#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace lockstep::interchange {

// A JSON object from a model directory, whose errors name the file and the member. Null counts as absent.
class JsonObject {
 public:
  JsonObject(nlohmann::json members, std::string place);
  // Throws InputError.
  static JsonObject read(const std::filesystem::path& path);

  const nlohmann::json& members() const { return members_; }
  bool has(const std::string& name) const { return !at(name).is_null(); }
  const nlohmann::json& at(const std::string& name) const;

  // These throw InputError for a member of another type.
  bool flag(const std::string& name, bool absent) const;
  double number(const std::string& name) const;
  double number(const std::string& name, double missing) const;  // also throws for null
  std::string word(const std::string& name, const std::string& absent) const;
  JsonObject object(const std::string& name) const;

  const std::string& place() const { return place_; }
  // config.json: "n_layer"
  std::string place_of(const std::string& name) const;
  // Throws an InputError: config.json: "n_layer" = -1 <problem>
  [[noreturn]] void refuse(const std::string& name, std::string_view problem) const;

 private:
  nlohmann::json members_;
  std::string place_;
};

}  // namespace lockstep::interchange
