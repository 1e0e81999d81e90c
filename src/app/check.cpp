#include <fmt/core.h>

#include <stdexcept>
#include <string>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "check/checks.hpp"
#include "comm/world.hpp"
#include "core/quantity.hpp"
#include "forecast/rates.hpp"

namespace lockstep::app {

void check(const Invocation& invocation) {
  std::string directory;
  std::string disk;
  std::string rates_file;
  Options options(
      "check", "[--dir DIR] [--offload-path DIR] [--rates FILE] [--gpu]",
      "The first thing to run on a new cluster, with the launcher and the layout of a real job. It reports\n"
      "where the ranks run, tests messages, files and training, and says what to change. It also measures\n"
      "the rates from which `lockstep plan` estimates times.");
  options.add()("dir", boost::program_options::value(&directory)->default_value(".")->value_name("DIR"),
                "where runs will be kept; nothing is left there");
  options.add()("offload-path",
                boost::program_options::value(&disk)->default_value(forecast::kUsualDisk)->value_name("DIR"),
                "on the nodes' own disks, whose rate it measures; nothing is left there either");
  options.add()("rates", boost::program_options::value(&rates_file)->value_name("FILE"),
                "where to write the rates; by default in ~/.cache/lockstep, where `lockstep plan` looks");
  options.describe_gpu();
  const auto operands = options.parse(invocation);
  if (!operands) return;
  if (!operands->empty())
    options.refuse(fmt::format("`{}` is not an option; a directory goes after --dir", operands->front()));

  constexpr double kPatience = 300;
  comm::set_hang_timeout(kPatience);
  const comm::Communicator& ranks = invocation.ranks;
  const ops::Target target = invocation.target;
  // bf16 is the precision that uses all of an instruction set, but some GPUs lack it.
  const plan::Machine machine(ranks, target, "auto",
                              target == ops::Target::cpu ? Precision::bf16 : Precision::fp16);
  Index warnings = 0;
  Index faults = 0;
  const auto print = [&](std::string_view title, const check::Findings& findings) {
    invocation.log.line("{}: {}", title, findings.faults.empty() ? "ok" : "FAILED");
    for (const std::string& fact : findings.facts) invocation.log.line("  {}", fact);
    for (const std::string& warning : findings.warnings) invocation.log.line("  warning: {}", warning);
    for (const std::string& fault : findings.faults) invocation.log.line("  fault: {}", fault);
    warnings += std::ssize(findings.warnings);
    faults += std::ssize(findings.faults);
  };
  print("Placement", check::placement(ranks, machine));
  print("Messages", check::messages(ranks));
  if (target != ops::Target::cpu && ranks.size() > 1)
    print("Messages between GPUs", check::gpu_messages(ranks, machine));
  print("Files", check::files(ranks, directory));
  // The portable products would take a rehearsal many seconds.
  if (target != ops::Target::rehearsal) print("Training", check::training(ranks, machine));
  // A rehearsal's rates are not a GPU's.
  if (rates_file.empty() && target != ops::Target::rehearsal)
    rates_file = forecast::default_rates_file(target);
  if (faults == 0) print("Rates", check::rates(ranks, machine, disk, rates_file));

  if (faults > 0)
    throw std::runtime_error(
        fmt::format("the check found {}; see the lines above", counted(faults, "fault")));
  invocation.log.line("All checks passed{}.", warnings > 0 ? ", with " + counted(warnings, "warning") : "");
}

}  // namespace lockstep::app
