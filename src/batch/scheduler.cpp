#include "batch/scheduler.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <sstream>
#include <string>

namespace lockstep::batch {
namespace {

std::string output_of(const std::string& command) {
  std::string output;
  // NOLINTNEXTLINE(bugprone-command-processor): the command is ours, and the job's id in it a number
  if (std::FILE* pipe = ::popen(command.c_str(), "r")) {
    std::array<char, 256> line{};
    while (std::fgets(line.data(), line.size(), pipe) != nullptr) output += line.data();
    ::pclose(pipe);
  }
  return output;
}

// Empty if there is no answer. A busy controller can keep squeue waiting for minutes.
std::string time_left_by_squeue(Index job) {
  std::istringstream rows(output_of(
      fmt::format("timeout -s KILL 10 squeue --noheader --jobs={} --format='%A %L' 2>/dev/null", job)));
  // One member of a job array has the array's own id, for which squeue lists all members.
  for (std::string id, left; rows >> id >> left;) {
    if (id == std::to_string(job)) return left;
  }
  return {};
}

}  // namespace

std::optional<Index> number_in_environment(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = value == nullptr ? "" : value;
  Index number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> seconds_left_in_slurm_job(const Log& log, std::string_view walltime_name) {
  const std::optional<Index> end = number_in_environment("SLURM_JOB_END_TIME");  // from Slurm 23.02
  if (end > 0) return std::difftime(*end, std::time(nullptr));

  const std::optional<Index> job = number_in_environment("SLURM_JOB_ID");
  if (!job) return std::nullopt;
  const std::string answer = time_left_by_squeue(*job);
  if (const std::optional<Index> left = parse_slurm_duration(answer)) return static_cast<double>(*left);
  if (answer != "UNLIMITED") {
    log.warning("squeue does not tell when job {} ends; set {}, so that the run pauses in time", *job,
                walltime_name);
  }
  return std::nullopt;
}

std::optional<Index> parse_slurm_duration(std::string_view text) {
  struct Field {
    Index seconds;
    char separator;  // before it
  };
  Index total = 0;
  for (const Field field : {Field{1, ':'}, Field{60, ':'}, Field{3600, '-'}, Field{86400, '\0'}}) {
    const std::size_t cut = text.rfind(field.separator);
    const std::string_view digits = cut == std::string_view::npos ? text : text.substr(cut + 1);
    unsigned count = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
    if (error != std::errc() || end != digits.data() + digits.size()) break;
    total += count * field.seconds;
    if (cut == std::string_view::npos) return total;
    text = text.substr(0, cut);
  }
  return std::nullopt;
}

}  // namespace lockstep::batch
