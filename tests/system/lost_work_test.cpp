// What goes wrong around a run, or in it, costs no sound work.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <hdf5.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <set>

#include "core/file.hpp"
#include "store/checksum.hpp"
#include "support/dataset_files.hpp"
#include "support/endless_run.hpp"
#include "support/event_files.hpp"
#include "support/hdf5_file.hpp"
#include "train/health.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

std::string checkpoint_name(Index step) { return fmt::format("step-{:08}.h5", step); }

// As docs/checkpoints.md tells a user to. The table of tokens is the first tensor.
void spoil_embedding(const std::string& path, Index element) {
  std::vector<float> table = Hdf5File(path).floats("weights/embedding.tokens");
  table[element] = INFINITY;
  const hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT);
  const hid_t tensor = H5Dopen2(file, "weights/embedding.tokens", H5P_DEFAULT);
  const hid_t checksums = H5Dopen2(file, "checksums", H5P_DEFAULT);
  H5Dwrite(tensor, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, table.data());
  std::vector<store::Checksum> sums(H5Dget_storage_size(checksums) / sizeof(store::Checksum));
  H5Dread(checksums, H5T_NATIVE_UINT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, sums.data());
  sums.front() = store::checksum(0, table);
  H5Dwrite(checksums, H5T_NATIVE_UINT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, sums.data());
  H5Dclose(checksums);
  H5Dclose(tensor);
  H5Fclose(file);
}

TEST(LostWork, ARunSavesByTheClockWithoutPushingOutItsSeries) {
  const EndlessRun run;
  // A save by the clock may fall on a validation, and would then stay as the best.
  const Words words = {"--run.keep=3", "--run.save_interval=0.05s", "--run.keep_best=false"};
  ASSERT_EQ(run.train("run", {"--run.save_every=1", "--run.stop_after=3"}).status, 0);
  Process job = run.launch(2, words);
  std::set<std::string> saved;
  await("three saves by the clock", [&] {
    saved.insert(read_file(run.scratch() / "run/latest"));
    return saved.size() > 3;
  });
  ::kill(run.process_of(0), SIGKILL);
  job.wait();
  EXPECT_THAT(run.checkpoints("run"),
              AllOf(Contains(EndsWith(checkpoint_name(2))), Contains(EndsWith(checkpoint_name(3)))));
  // The last one by the clock stays until the newest weights have been used, as a validation would use them.
  const Index end = round_up(run.steps(), EndlessRun::kEvalEvery) + 1;
  ASSERT_EQ(run.train("run", {fmt::format("--run.stop_after={}", end)}).status, 0);
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith(checkpoint_name(2)), EndsWith(checkpoint_name(3)),
                                                  ::testing::_, EndsWith(checkpoint_name(run.steps()))));
  EXPECT_EQ(run.difference_from_unbroken(), "");
}

TEST(LostWork, TheFirstJobWithALimitTimesASaveAndTheNextKnowsIt) {
  const TinyRun run;
  const auto job = [&](int stop, int ranks) {
    return run.train("run", {"--run.walltime=1h", fmt::format("--run.stop_after={}", stop)}, {.ranks = ranks})
        .out;
  };
  EXPECT_THAT(job(2, 1), HasSubstr("Saved run/checkpoints/" + checkpoint_name(1)));
  EXPECT_THAT(job(4, 1), AllOf(HasSubstr("stopped at step 4"), Not(HasSubstr(checkpoint_name(3)))));
  EXPECT_THAT(job(6, 2), HasSubstr(checkpoint_name(5)));
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith("2.h5"), EndsWith("4.h5"), EndsWith("6.h5")));
}

TEST(LostWork, ADivergingRunKeepsItsLastHealthyCheckpointAndFails) {
  const EndlessRun run;
  const Words words = {"--train.steps=400", "--run.save_every=10", "--optimizer.lr=3",
                       "--optimizer.warmup_steps=400", "--run.keep_best=false"};
  const Outcome outcome = run.train("run", words);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(run.status("run"), "failed");
  const std::vector<std::string> saved = run.checkpoints("run");
  ASSERT_EQ(saved.size(), 4);
  const std::string healthy = fs::path(saved.front()).filename();
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("has diverged"), HasSubstr("the loss has risen from"),
                                 HasSubstr("lockstep branch run/checkpoints/" + healthy)));
  const std::vector<std::string> losses = run.column("run", "loss");
  EXPECT_LT(std::stod(losses.at(std::stoi(healthy.substr(5)))), std::stod(losses.front()));
  EXPECT_GT(std::stod(losses.back()), 3 * std::stod(losses.front()));
  EXPECT_THAT(run.train("run", words).err, HasSubstr("has diverged"));
  const Outcome exported =
      run_lockstep({"export", "run", "--output", "model"}, {.directory = run.scratch().path()});
  EXPECT_EQ(exported.status, 2);
  EXPECT_THAT(exported.err, HasSubstr("the last healthy checkpoint, run/checkpoints/" + healthy));
}

TEST(LostWork, TheLastUpdateOfAJobMayBeTheRuinousOne) {
  for (const std::string validations : {"0", "41"}) {
    const EndlessRun run;
    const Words words = {"--run.keep=1", "--train.eval_every=" + validations};
    const Words ruinous = {"--optimizer.lr=100", "--run.allow_changes=optimizer.lr"};
    ASSERT_EQ(run.train("run", words + Words{"--run.stop_after=40"}).status, 0);
    const Outcome ended = run.train("run", words + ruinous + Words{"--train.steps=41"});
    EXPECT_EQ(ended.status, validations == "0" ? 0 : 1);
    const Outcome extended = run.train("run", words + ruinous + Words{"--train.steps=43"});
    EXPECT_THAT(extended.err, HasSubstr("lockstep branch run/checkpoints/" + checkpoint_name(40)));
    EXPECT_THAT(run.checkpoints("run"), Contains(EndsWith(checkpoint_name(40))));
  }
}

// The loss ends a third above its lowest, and stays there.
TEST(LostWork, ACollapseToAPlateauIsNotHealthy) {
  store::LossRecord record;
  for (int step = 0; step < 400; ++step) {
    train::add_loss(record, (step < 200 ? 2.4 : 3.2) + (step % 2 == 0 ? 0.08 : -0.08));
    if (step >= 200 && step <= 230) continue;
    ASSERT_EQ(train::health_of(record, Precision::fp32),
              step < 200 ? train::Health::sound : train::Health::risen);
  }
}

// DPO's loss nears 0 on pairs that it has learned, and is back near ln 2 on new ones.
TEST(LostWork, ALossIsHealthyUpToItsHarmlessLevel) {
  store::LossRecord record;
  for (const auto& [loss, health] : {std::pair{0.69, train::Health::sound},
                                     {0.02, train::Health::sound},
                                     {0.7, train::Health::sound},
                                     {1.5, train::Health::risen},
                                     {4.0, train::Health::diverged}}) {
    for (int step = 0; step < 100; ++step) train::add_loss(record, loss, /*harmless=*/0.693);
    EXPECT_EQ(train::health_of(record, Precision::fp32), health) << loss;
  }
}

TEST(LostWork, ARunGoesOnAsIfUnbrokenOnceItsValidationDataIsMended) {
  const TinyRun run;
  const std::string ids = read_file(run.scratch() / "corpus.bin");
  for (const std::string suffix : {".bin", ".idx", ".json", ".sums"})
    fs::copy(run.scratch() / ("corpus" + suffix), run.scratch() / ("held" + suffix));
  const Words words = {"--data.train_path=corpus", "--data.valid_path=held", "--data.order=megatron",
                       "--train.eval_every=3"};
  ASSERT_EQ(run.train("unbroken", words).status, 0);
  run.scratch().write("held.bin", std::string(ids.size(), '\0'));
  EXPECT_THAT(run.train("run", words, {.ranks = 2}).err, HasSubstr("held.bin is damaged"));
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith(checkpoint_name(2))));
  run.scratch().write("held.bin", ids);
  ASSERT_EQ(run.train("run", words).status, 0);
  EXPECT_EQ(run.difference("unbroken", "run"), "");
}

TEST(LostWork, SavesDuringSkippedStepsRotateNothingOut) {
  const TinyRun run;
  const Words words = {"--train.precision=fp16", "--train.eval_every=0", "--run.save_every=1",
                       "--run.keep=2"};
  ASSERT_EQ(run.train("run", words + Words{"--train.loss_scale=64", "--run.stop_after=2"}).status, 0);
  ASSERT_EQ(run.train("run", words + Words{"--train.loss_scale=1e9", "--run.allow_changes=train.loss_scale"})
                .status,
            0);
  EXPECT_FALSE(std::isfinite(std::stod(run.column("run", "grad_norm").at(2))));
  EXPECT_THAT(run.checkpoints("run"), AllOf(Contains(EndsWith("1.h5")), Contains(EndsWith("2.h5"))));
}

// One sample in 20 has the id 7, whose row of the embedding is infinite.
TEST(LostWork, OneGradientThatIsNotFiniteIsSkippedAndCounted) {
  for (const std::string precision : {"fp32", "bf16"}) {
    const TinyRun run;
    IdList ids(20 * 4 + 1, 1);
    ids[41] = 7;
    write_entries(run.scratch() / "rare", {ids});
    const Words words = {
        "--data.path=rare",   "--data.split=1",   "--model.vocabulary=9",   "--model.sequence=4",
        "--model.tied=false", "--train.steps=14", "--train.global_batch=2", "--train.precision=" + precision};
    ASSERT_EQ(run.train("run", words + Words{"--run.stop_after=1"}).status, 0);
    spoil_embedding(run.checkpoints("run").back(), 7 * 54);
    const Outcome outcome = run.train("run", words, {.ranks = 2});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const std::vector<std::string> norms = run.column("run", "grad_norm");
    const auto skipped =
        std::ranges::count_if(norms, [](const auto& norm) { return !std::isfinite(std::stod(norm)); });
    EXPECT_THAT(skipped, ::testing::AnyOf(1, 2));
    EXPECT_THAT(outcome.err, HasSubstr("the step is skipped"));
    EXPECT_THAT(run_lockstep({"inspect", run.scratch() / "run"}).out,
                HasSubstr(fmt::format("14 ({} updates applied)", 14 - skipped)));
  }
}

TEST(LostWork, ASideFileThatCannotGrowDoesNotEndTheRun) {
  const EndlessRun run;
  Process job = run.launch(1);
  run.await_step_after(0);
  const rlimit limit{600'000, 600'000};  // above a checkpoint's size
  ASSERT_EQ(::prlimit(run.process_of(0), RLIMIT_FSIZE, &limit, nullptr), 0);
  run.await_step_after(run.steps() + 1000);
  ::kill(run.process_of(0), SIGUSR1);
  EXPECT_THAT(job.wait().err, AllOf(HasSubstr("tfevents"), HasSubstr("the job goes on without that file")));
  EXPECT_EQ(run.status("run"), "paused");
  EXPECT_THAT(run.checkpoints("run").back(), EndsWith(checkpoint_name(run.steps())));
}

// On a disk of 2 MiB, of which a checkpoint takes 0.2, and TensorBoard's file would take all.
TEST(LostWork, AFullDiskStillHasRoomForTheNewestCheckpoint) {
  const EndlessRun run;
  fs::create_directory(run.scratch() / "run");
  const auto on_small_disk = [&](const std::string& commands) {
    return Process({"unshare", "--map-root-user", "--mount", "sh", "-c",
                    "mount -t tmpfs -o size=2m none run && " + commands, LOCKSTEP_PROGRAM},
                   {.directory = run.scratch().path()})
        .wait();
  };
  if (on_small_disk("true").status != 0) GTEST_SKIP() << "this system does not let a user mount a tmpfs";
  const Outcome filled = on_small_disk(
      R"("$0" train tiny.ini --run.dir=run --run.stop_after=2000 && "$0" inspect run && wc -l <run/metrics.csv)");
  EXPECT_EQ(filled.status, 0) << filled.err;
  EXPECT_THAT(filled.err, HasSubstr("No space left"));
  EXPECT_THAT(filled.out,
              AllOf(HasSubstr("status      stopped"),
                    HasSubstr("Checkpoint run/checkpoints/" + checkpoint_name(2000)), EndsWith("\n2001\n")));

  const Outcome crowded = on_small_disk(
      R"("$0" train tiny.ini --run.dir=run --run.stop_after=30 --run.save_every=1 --run.keep=30 && "$0" inspect run)");
  EXPECT_EQ(crowded.status, 0) << crowded.err;
  EXPECT_THAT(crowded.err, HasSubstr("the checkpoint of step 1 makes room"));
  EXPECT_THAT(crowded.out, HasSubstr("Checkpoint run/checkpoints/" + checkpoint_name(29)));
}

TEST(LostWork, NoRunOverwritesAnothersRecords) {
  const TinyRun run;
  const Words shared = {"--run.monitor_csv_dir=tables", "--run.monitor_tensorboard_dir=events",
                        "--model.layers=1"};
  const auto rows = [&](const std::string& path) {
    return std::ranges::count(read_file(run.scratch() / path), '\n') - 1;
  };
  ASSERT_EQ(run.train("a", shared + Words{"--run.stop_after=3"}).status, 0);
  ASSERT_EQ(run.train("b", shared + Words{"--run.stop_after=2"}).status, 0);
  fs::copy(run.scratch() / "a", run.scratch() / "copy", fs::copy_options::recursive);
  ASSERT_EQ(run.train("a", shared + Words{"--run.stop_after=5"}).status, 0);
  ASSERT_EQ(run.train("copy", shared + Words{"--run.stop_after=4"}).status, 0);
  ASSERT_EQ(run.train("b", shared + Words{"--run.stop_after=4"}).status, 0);
  EXPECT_EQ(rows("tables/Train_Samples_train_loss.csv"), 5);
  EXPECT_EQ(rows("tables/run-2/Train_Samples_train_loss.csv"), 4);

  ASSERT_EQ(run.train("c", shared + Words{"--run.save=false", "--train.steps=3"}).status, 0);
  ASSERT_EQ(run.train("c", shared + Words{"--train.steps=2"}).status, 0);
  EXPECT_EQ(rows("c/earlier-1/metrics.csv"), 3);
  EXPECT_EQ(rows("c/metrics.csv"), 2);
  EXPECT_THAT(read_file(run.scratch() / "c/earlier-1/input.ini"), HasSubstr("save = false"));
  EXPECT_EQ(read_events(run.scratch() / "events")["Train/Samples/train_loss"].size(), 5 + 1 + 4 + 3 + 2);
}

}  // namespace
}  // namespace lockstep::testing
