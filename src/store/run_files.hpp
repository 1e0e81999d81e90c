#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "core/index.hpp"

// The names in a run directory, and what they tell. Nothing here changes a file.
namespace lockstep::store {

constexpr std::string_view kAttemptsFile = "attempts.csv";
constexpr std::string_view kBestLink = "best";
constexpr std::string_view kBranchFile = "branch.ini";
constexpr std::string_view kCheckpointsFolder = "checkpoints";
constexpr std::string_view kExpertsFile = "experts.csv";
constexpr std::string_view kFaultyNodesFile = "faulty-nodes";
constexpr std::string_view kFingerprintsFile = "fingerprints.bin";
constexpr std::string_view kHungFile = "hung";
constexpr std::string_view kInputFile = "input.ini";
constexpr std::string_view kLatestFile = "latest";
constexpr std::string_view kLockFile = "lock";
constexpr std::string_view kMetricsFile = "metrics.csv";
constexpr std::string_view kParentFolder = "parent";
constexpr std::string_view kReferenceFile = "reference.logp";
constexpr std::string_view kStatusFile = "status";
constexpr std::string_view kStopFile = "STOP";
constexpr std::string_view kSummaryFile = "summary.json";
constexpr std::string_view kTensorBoardFolder = "tensorboard";
constexpr std::string_view kValidationFile = "valid_loss.csv";

// With a number: the records of a run that was here before, and left no checkpoint.
constexpr std::string_view kEarlierPrefix = "earlier-";
// With a number: checkpoints that a faulty node had a part in.
constexpr std::string_view kSuspectPrefix = "suspect-";

// What follows a checkpoint's name while it is written, and once it has been set aside.
constexpr std::string_view kPartialSuffix = ".partial";
constexpr std::string_view kDamagedSuffix = ".damaged";

// RUN/checkpoints/step-00000100.h5
std::filesystem::path checkpoint_path(const std::filesystem::path& run, Index step);

// The steps of the checkpoints, oldest first; with a suffix, of the files that have it after such a name.
std::vector<Index> checkpoint_steps(const std::filesystem::path& run, std::string_view suffix = "");
// Collective: the steps as the root sees them, since other nodes' views of a directory may lag.
std::vector<Index> checkpoint_steps(const comm::Communicator& ranks, const std::filesystem::path& run);

bool is_run(const std::filesystem::path& path);

// The checkpoint that a user means by a file: that one, or what a run's `latest` or `best` names. Throws
// InputError if neither its name nor its beginning is that of an HDF5 file.
std::filesystem::path checkpoint_meant_by(const std::filesystem::path& file);

// Whether the run has ever had a checkpoint, whatever became of it.
bool has_had_checkpoints(const std::filesystem::path& run);

}  // namespace lockstep::store
