#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "input/parameters.hpp"
#include "logging/megatron_log.hpp"
#include "store/event_file.hpp"
#include "support/event_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::train {
namespace {

using testing::Points;

Job logged_job(const std::vector<std::string>& overrides) {
  constexpr std::string_view kInput =
      "[model]\nlayers=12\nhidden=768\nheads=12\nsequence=1024\nvocabulary=50304\n[data]\npath=x\n"
      "[train]\nsteps=200000\nglobal_batch=4\nrecompute=full\n[optimizer]\nlr=1\n[run]\nlog_every=4\n";
  return input::Parameters(kInput, "logged_job.ini", overrides).job();
}

// Of steps 1 to 4, of which the first two overflow.
std::string printed(const Job& job) {
  const Log log(true);
  logging::MegatronLog megatron(log, job, 4);
  ::testing::internal::CaptureStdout();
  Index step = 0;
  for (const float loss : {NAN, 11.0F, 10.5F, 10.0F}) {
    ++step;
    logging::StepReport report{.row = {.step = step,
                                       .tokens = 4096 * step,
                                       .loss = loss,
                                       .grad_norm = 2.5,
                                       .seconds = 0.25,
                                       .skipped = step <= 2},
                               .batch = 4,
                               .samples = 4 * step,
                               .next_lr = 4.6876e-6,
                               .next_loss_scale = 2048};
    report.tested_samples = 40;
    if (step == 4) report.test_loss = 21;
    megatron.add(report);
  }
  return ::testing::internal::GetCapturedStdout();
}

// The expected text is what printf makes of upstream's formats.
TEST(MegatronLog, PrintsUpstreamsLines) {
  const std::string validation =
      " validation loss at iteration 4 on 40-sample draw from test set | lm loss value: 2.100000E+01 | "
      "lm loss PPL: 4.851652E+08 | ";
  const std::string dashes(validation.size() + 1, '-');
  EXPECT_EQ(printed(logged_job({"--run.log_format=megatron-deepspeed"})),
            " iteration        4/  200000 | consumed samples:           16 | consumed tokens:        16384 | "
            "elapsed time per iteration (ms): 250.0 | learning rate: 4.688E-06 | global batch size:     4 | "
            "lm loss: 1.025000E+01 | loss scale: 2048.0 | actual seqlen:  1024 | number of skipped "
            "iterations:   2 | "
            "number of nan iterations:   1 | samples per second: 16.000 | tokens per gpu per second (tgs): "
            "4096.000 | "
            "TFLOPs: 4.67 |\n" +
                dashes + '\n' + validation + '\n' + dashes + '\n');
  EXPECT_THAT(printed(logged_job({"--run.log_format=megatron"})),
              ::testing::HasSubstr("| loss scale: 2048.0 | grad norm: 2.500 | actual"));
  EXPECT_THAT(printed(logged_job({"--run.log_format=megatron-deepspeed", "--zero.stage=0"})),
              ::testing::HasSubstr("E+01 | actual"));
}

TEST(EventFile, EachStepAppearsOnceAfterRestartsAndOtherRunsStay) {
  const testing::Scratch scratch;
  const auto attempt = [&](const std::string& run, Index resumed, Index last, float value) {
    store::EventFile events(scratch / "events", scratch / run, resumed);
    for (Index step = resumed + 1; step <= last; ++step) {
      events.add(run, "", step, value);
      events.add(run, " vs tokens", step << 40, value);
      events.flush();
    }
  };
  attempt("other", 0, 1, 9);
  attempt("mine", 0, 9, 1);
  attempt("mine", 3, 5, 2);
  attempt("mine", 2, 4, 3);
  for (const auto& entry : std::filesystem::directory_iterator(scratch / "events")) {
    if (entry.path().string().ends_with("002"))
      resize_file(entry.path(), entry.file_size() - 70);  // as by a kill
  }
  attempt("mine", 3, 4, 4);

  auto series = testing::read_events(scratch / "events");
  EXPECT_EQ(series["mine"], (Points{{1, 1}, {2, 1}, {3, 3}, {4, 4}}));
  EXPECT_EQ(series["mine vs tokens"], (Points{{1L << 40, 1}, {2L << 40, 1}, {3L << 40, 3}, {4L << 40, 4}}));
  EXPECT_EQ(series["other"], (Points{{1, 9}}));
}

}  // namespace
}  // namespace lockstep::train
