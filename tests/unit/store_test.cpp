#include <fcntl.h>
#include <gmock/gmock.h>
#include <hdf5.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <thread>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/random.hpp"
#include "logging/metrics.hpp"
#include "store/checkpoint_reader.hpp"
#include "store/checkpoints.hpp"
#include "store/element_file.hpp"
#include "store/hdf5.hpp"
#include "store/run_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::store {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

template <class Error>
auto fails_with(const std::string& text) {
  return ThrowsMessage<Error>(HasSubstr(text));
}

// More tensors than HDF5 keeps in a group's header, with values that depend on the step.
struct Tensors {
  explicit Tensors(Index step, Index columns = 5) : values(12, std::vector<float>(3 * columns)) {
    for (Index t = 0; t < std::ssize(values); ++t) {
      std::vector<float>& elements = values[t];
      for (Index i = 0; i < std::ssize(elements); ++i)
        elements[i] = RandomKey(step).at(t).at(i).bits() % 9973;
      const auto read = [&](Index first, std::span<float> to) {
        std::copy_n(&elements[first], to.size(), to.data());
      };
      const auto write = [&](Index first, std::span<const float> from) {
        std::copy_n(from.data(), from.size(), &elements[first]);
      };
      const std::string path = fmt::format("{}/w{}", t < 10 ? "weights" : "optimizer/first_moment", t);
      state.push_back({path, {3, columns}, {0, 3 * columns}, read, write});
    }
  }

  std::vector<std::vector<float>> values;
  ShardedState state;
};

CheckpointHeader header_at(Index step) {
  return {step,
          step - 1,
          8 * step,
          8,
          16,
          (Index{1} << 40) + step,
          {0.1, 3, 2, 1},
          4,
          "[run]\ndir = é\n",
          "{}",
          R"({"top_k":5})",
          "abc",
          640,
          80,
          "avx2",
          {.data = {.samples = 8 * step,
                    .blend = {{.prefix = "é", .weight = 0.1, .reshuffles = {{3, 4}}}},
                    .scanned = {{"a", "b"}}},
           .loss = {.recent = 1.0 / 3},
           .directory = {.retention = {.milestones = {10, 20, 30}, .healthy = step}}}};
}

// Stands in for a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limited{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limited);
  }
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

struct Store : ::testing::Test {
  void save(Index step) {
    const Tensors tensors(step);
    checkpoints.begin_save(header_at(step), tensors.state);
    checkpoints.finish(header_at(step).history.directory.retention);
  }
  // The step that it resumed from, after checking what it loaded; 0 for a fresh run.
  Index restore(const std::string& named = "") {
    Tensors loaded(0);
    const std::optional<Resumed> resumed = checkpoints.restore(loaded.state, named);
    if (!resumed) return 0;
    const Index step = resumed->header.step;
    EXPECT_EQ(resumed->header, header_at(step));
    EXPECT_EQ(loaded.values, Tensors(step).values);
    return step;
  }
  fs::path path_of(Index step) const { return checkpoint_path(run, step); }
  void damage_last_tensor(Index step) const {
    const Index offset = CheckpointReader(ranks, path_of(step)).tensors().back().offset;
    File(path_of(step), O_WRONLY).write_at(offset, std::as_bytes(std::span("x", 1)));
  }

  testing::Scratch scratch;
  fs::path run = scratch / "run";
  comm::Communicator ranks = comm::Communicator::self();
  RunDirectory directory{ranks, run};
  Checkpoints checkpoints{ranks, directory, Log(false)};
};

TEST(Checksum, AddsUpOverAnyPartitionAndNeverChanges) {
  std::vector<float> values(1000);
  for (int i = 0; i < 1000; ++i) values[i] = 0.25F * static_cast<float>(i - 300);
  const std::span<const float> all(values);
  for (const Index cut : {0, 1, 333}) {
    // The constant is from the numpy function in docs/checkpoints.md.
    EXPECT_EQ(checksum(0, all.first(cut)) + checksum(cut, all.subspan(cut)), 0x6278c78946316835U);
  }
}

TEST_F(Store, RestoresLongTensorsAndLongTextsUnderAnyPath) {
  RunDirectory dated(ranks, scratch / "10:30 run");
  Checkpoints others(ranks, dated, Log(false));
  CheckpointHeader header = header_at(1);
  header.input = std::string(100000, 'i');
  header.tokenizer = std::string(3000000, 't');
  header.kernels = "";
  const Tensors saved(1, kPieceElements / 2 + 1);
  others.begin_save(header, saved.state);
  const double seconds = others.finish({}).value();

  Tensors loaded(0, kPieceElements / 2 + 1);
  const Resumed resumed = others.restore(loaded.state, "").value();
  EXPECT_TRUE(resumed.header == header);
  EXPECT_TRUE(loaded.values == saved.values);
  EXPECT_GT(resumed.save_seconds, 0);
  EXPECT_LE(resumed.save_seconds, seconds);
}

TEST_F(Store, ASaveOverlapsTheCallerAndIsNamedOnlyWhenWhole) {
  Tensors tensors(1);
  std::promise<void> go;
  tensors.state[0].read = [read = tensors.state[0].read, gate = go.get_future().share()](auto... arguments) {
    gate.wait();
    read(arguments...);
  };
  checkpoints.begin_save(header_at(1), tensors.state);
  checkpoints.poll({});
  EXPECT_THAT(checkpoint_steps(run), IsEmpty());
  go.set_value();
  checkpoints.wait_until_read();
  for (std::vector<float>& elements : tensors.values) std::ranges::fill(elements, -1);
  while (checkpoints.is_saving()) checkpoints.poll({});
  EXPECT_EQ(restore(), 1);
}

TEST_F(Store, KeepsTheNewestAndTheMilestones) {
  EXPECT_EQ(restore(), 0);
  for (Index step = 5; step <= 35; step += 5) save(step);
  EXPECT_THAT(checkpoint_steps(run), ElementsAre(10, 20, 25, 30, 35));
  EXPECT_EQ(read_file(run / "latest"), "checkpoints/step-00000035.h5\n");
}

TEST(Retention, SparesTheHealthyAndLetsTimedCheckpointsGiveWay) {
  const std::vector<Index> steps = {1, 2, 3, 4, 5, 6};
  const std::vector<std::pair<Retention, std::vector<Index>>> cases = {
      {{.keep = 2, .healthy = 6}, {1, 2, 3, 4}},
      {{.keep = 2, .milestones = {1}, .healthy = 3}, {2, 4}},
      {{.keep = 1}, {2, 3, 4, 5}},
      {{.keep = 2, .timed = {2}, .healthy = 6, .best = {2}}, {1, 3, 4}},
      {{.keep = 3, .timed = {4, 5, 6}, .healthy = 6}, {4, 5, 1}},
      {{.keep = 3, .timed = {2, 3, 4, 5, 6}, .healthy = 6}, {2, 3, 4}},
      {{.keep = 3, .timed = {1, 2, 3, 4, 5}, .healthy = 6}, {1, 2, 3, 4, 5}}};
  for (const auto& [retention, superseded] : cases) EXPECT_EQ(retention.superseded(steps), superseded);
}

TEST(Retention, ComparesOnlyLossesOnTheSameSamples) {
  Retention retention{.best = {.step = 5, .loss = 2, .samples = 7}};
  EXPECT_FALSE(retention.compare_with_best({6, NAN, 7}));
  EXPECT_FALSE(retention.compare_with_best({7, 2, 7}));
  EXPECT_TRUE(retention.compare_with_best({8, 3, 9}));
  EXPECT_EQ(retention.milestones, std::vector<Index>{5});
  retention.best = {8, 3, 9};
  EXPECT_TRUE(retention.compare_with_best({9, 4, 10}));
  EXPECT_EQ(retention.milestones, std::vector<Index>{5});
}

TEST(ElementFile, OnNfsNoPartOfAPageGoesThroughTheCache) {
  constexpr Index kPage = 64 << 10;
  for (const bool hurry : {false, true}) {
    for (const Range part : {Range{4, kPage}, {kPage, kPage + 4}, {8, 12}}) {
      EXPECT_TRUE(writes_directly(part, hurry, /*on_nfs=*/true));
      EXPECT_FALSE(writes_directly(part, hurry, /*on_nfs=*/false));
    }
    EXPECT_EQ(writes_directly({kPage, 3 * kPage}, hurry, /*on_nfs=*/true), !hurry);
  }
}

TEST_F(Store, FallsBackPastDamageAndThenStopsForGood) {
  for (const Index step : {1, 2, 3}) save(step);
  fs::resize_file(path_of(3), fs::file_size(path_of(3)) - 1);
  damage_last_tensor(2);
  hdf5::create_file(path_of(4), {2048, 2048}).close();
  scratch.write("run/checkpoints/step-00000005.h5", "");
  fs::copy_file(path_of(1), path_of(6));
  EXPECT_EQ(checkpoints.newest("")->header.step, 2);
  EXPECT_EQ(restore(), 1);
  EXPECT_THAT(checkpoint_steps(run, kDamagedSuffix), ElementsAre(2, 3, 4, 5, 6));

  save(2);
  damage_last_tensor(2);
  damage_last_tensor(1);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT([&] { restore(); }, fails_with<InputError>("no whole one is left"));
  }
  EXPECT_THAT(checkpoint_steps(run, ".damaged.2"), ElementsAre(2));
  fs::remove_all(run / kCheckpointsFolder);
  EXPECT_THAT([&] { checkpoints.newest(""); }, fails_with<InputError>("no whole one is left"));
}

TEST_F(Store, NoFlippedBitChangesWhatIsLoaded) {
  save(1);
  const std::string whole = read_file(path_of(1));
  const Tensors saved(1);
  const File file(path_of(1), O_WRONLY);
  int detected = 0;
  for (Index trial = 0; trial < 1500; ++trial) {
    const std::uint64_t bit = RandomKey(7).at(trial).bits() % (8 * whole.size());
    const char flipped = static_cast<char>(whole[bit / 8] ^ (1 << bit % 8));
    file.write_at(bit / 8, std::as_bytes(std::span(&flipped, 1)));
    try {
      const CheckpointReader reader(ranks, path_of(1));
      Tensors loaded(0);
      reader.load(loaded.state);
      ASSERT_TRUE(reader.header() == header_at(1) && loaded.values == saved.values) << "bit " << bit;
    } catch (const Damage&) {
      ++detected;
    }
    file.write_at(bit / 8, std::as_bytes(std::span(&whole[bit / 8], 1)));
  }
  EXPECT_GT(detected, 500);  // The others hit unused space.
}

TEST_F(Store, WhatIsNotDamageIsNotSetAside) {
  save(1);
  EXPECT_THAT([&] { checkpoints.restore(Tensors(0, 6).state, ""); }, fails_with<InputError>("shape [3, 6]"));

  fs::create_directory(path_of(2));
  EXPECT_THAT([&] { restore(); }, fails_with<std::runtime_error>("Is a directory"));
  fs::remove(path_of(2));

  hdf5::Handle file(H5Fopen(path_of(1).c_str(), H5F_ACC_RDWR, H5P_DEFAULT));
  H5Adelete(file.id(), "format_version");
  hdf5::write_attribute(file, "format_version", kFormatVersion + 1);
  file.close();
  EXPECT_THAT([&] { restore(); }, fails_with<InputError>("use a newer Lockstep"));
  EXPECT_THAT(checkpoint_steps(run, kDamagedSuffix), IsEmpty());
}

TEST_F(Store, ANamedCheckpointIsOnlyTheStart) {
  save(1);
  const std::string named = scratch / "start.h5";
  fs::rename(path_of(1), named);
  fs::remove(run / kLatestFile);
  EXPECT_EQ(restore(named), 1);
  save(2);
  save(3);
  EXPECT_EQ(restore(named), 3);
  EXPECT_EQ(restore(path_of(3)), 3);
  EXPECT_THAT([&] { restore(path_of(2)); }, fails_with<SettingError>("set a new run.dir"));
  EXPECT_THAT([&] { restore(scratch / "typo.h5"); }, fails_with<SettingError>("does not exist"));
  damage_last_tensor(3);
  EXPECT_THAT([&] { restore(path_of(3)); }, fails_with<SettingError>("is damaged"));
  EXPECT_THAT(checkpoint_steps(run), ElementsAre(2, 3));
}

TEST_F(Store, AFullDiskCostsNoEarlierCheckpoint) {
  for (const Index step : {1, 2, 3}) save(step);
  EXPECT_THAT([&] { checkpoints.claim_space(Index{1} << 60, {.milestones = {2}}); },
              fails_with<SettingError>("a checkpoint"));
  std::optional<FileSizeLimit> limit;
  Tensors tensors(4);
  tensors.state[5].read = [&](auto...) { limit.emplace(100); };
  checkpoints.begin_save(header_at(4), tensors.state);
  checkpoints.wait_until_read();
  const auto full = fails_with<std::runtime_error>("File too large");
  const bool found_while_writing = ::testing::Value([&] { checkpoints.finish({}); }, full);
  const bool found_at_once = ::testing::Value([&] { save(4); }, full);
  limit.reset();  // This test's own output may be going to a file.
  EXPECT_TRUE(found_while_writing);
  EXPECT_TRUE(found_at_once);
  EXPECT_THAT(checkpoint_steps(run), ElementsAre(1, 2, 3));
  EXPECT_THAT(checkpoint_steps(run, kPartialSuffix), IsEmpty());
  EXPECT_EQ(restore(), 3);
}

TEST_F(Store, RemovesWhatAKilledSaveLeft) {
  const std::string stale = scratch.write("run/checkpoints/step-00000007.h5.partial", "half");
  EXPECT_FALSE(Checkpoints(ranks, directory, Log(false)).newest(""));
  EXPECT_FALSE(fs::exists(stale));
}

TEST_F(Store, MetricsHoldEachStepOnce) {
  {
    logging::Metrics metrics(ranks, directory, 0);
    metrics.append({1, 64, 0.1F, 1e-5, 16777216.0F, 1, 0.5, std::nullopt, 128});
    metrics.append({2, 128, 1.0F / 3, 0.1 + 0.2, 2, 1, 0.5, 2.5F, 128});
    metrics.append({.step = 30});
    metrics.append({.step = 100});
  }
  const std::string rows = read_file(run / kMetricsFile);
  fs::resize_file(run / kMetricsFile, rows.find("\n100,") + 2);  // What is left looks like step 1.
  logging::Metrics(ranks, directory, 2).append({.step = 3, .fingerprint = 0xab});
  EXPECT_EQ(read_file(run / kMetricsFile),
            "step,tokens,loss,lr,grad_norm,loss_scale,seconds,valid_loss,tokens_per_s,fingerprint\n"
            "1,64,0.1,1e-05,16777216,1,0.5,,128,0000000000000000\n"
            "2,128,0.33333334,0.30000000000000004,2,1,0.5,2.5,128,0000000000000000\n"
            "3,0,0,0,0,1,0,,0,00000000000000ab\n");
}

TEST_F(Store, StatusIsOneWord) {
  directory.set_status(Status::finished);
  EXPECT_EQ(read_file(run / "status"), "finished\n");
  directory.mark_failed();
  EXPECT_EQ(read_file(run / "status"), "failed\n");
  EXPECT_THAT([&] { RunDirectory(ranks, run / "status" / "run"); },
              fails_with<SettingError>("cannot be written"));
}

TEST_F(Store, LeavesAUsersOwnFilesAlone) {
  std::filesystem::create_directories(scratch / "project/checkpoints");
  for (const std::string name : {"input.ini", "metrics.csv", "status", "model.safetensors"}) {
    const std::string file = scratch.write("project/" + name, "mine");
    EXPECT_THAT([&] { RunDirectory(ranks, scratch / "project"); }, fails_with<SettingError>(name));
    EXPECT_EQ(read_file(file), "mine");
    std::filesystem::remove(file);
  }
  scratch.write("project/job.log", "harmless");
  RunDirectory(ranks, scratch / "project").write_input("ours");
  EXPECT_NO_THROW(RunDirectory(ranks, scratch / "project"));
}

TEST(DirectoryLock, RefusesWhileTheHolderLivesAndNoLonger) {
  const testing::Scratch scratch;
  const auto acquire = [&] { const DirectoryLock lock(scratch.path(), 20ms); };
  {
    const DirectoryLock holder(scratch.path(), 1h);
    const std::string claim = read_file(scratch / "lock");
    EXPECT_THAT(acquire, fails_with<InputError>("in use by another job (process"));
    EXPECT_EQ(read_file(scratch / "lock"), claim);
  }
  EXPECT_NO_THROW(acquire());
  scratch.write("lock", "process 1 on a-node-that-died\n5\n");
  EXPECT_NO_THROW(acquire());
}

TEST(DirectoryLock, SeesAHolderWhoseKernelLockDoesNotReachThisNode) {
  const testing::Scratch scratch;
  replace_file(scratch / "lock", "process 1 on elsewhere\n");
  const std::jthread holder([&](const std::stop_token& stop) {
    for (int beat = 0; !stop.stop_requested(); ++beat) {
      fs::rename(scratch.write("next", fmt::format("process 1 on elsewhere\n{}\n", beat)), scratch / "lock");
      std::this_thread::sleep_for(5ms);
    }
  });
  EXPECT_THAT([&] { const DirectoryLock lock(scratch.path()); },
              fails_with<InputError>("process 1 on elsewhere"));
}

}  // namespace
}  // namespace lockstep::store
