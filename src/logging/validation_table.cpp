#include "logging/validation_table.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>

#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

std::string line_of(Index step, const DatasetLoss& own) {
  std::string name = own.dataset;
  if (name.find_first_of(",\"") != std::string::npos)
    name = '"' + boost::replace_all_copy(name, "\"", "\"\"") + '"';
  return fmt::format("{},{},{},{},{:016x}\n", step, name, own.loss, own.targets, own.identity);
}

}  // namespace

ValidationTable::ValidationTable(const std::filesystem::path& run, Index resumed_step)
    : file_(run / store::kValidationFile, "step,dataset,loss,targets,identity\n", resumed_step) {}

void ValidationTable::add_first_validation(const MetricsRow& row) {
  if (!row.valid_loss) return;
  std::string lines = line_of(row.step, {"", *row.valid_loss, row.validation.targets, row.valid_identity});
  for (const DatasetLoss& each : row.datasets) lines += line_of(row.step, each);
  file_.append(lines);
}

}  // namespace lockstep::logging
