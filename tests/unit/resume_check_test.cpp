// Which changes of its input a run can resume with.
#include <gmock/gmock.h>

#include "parameter_samples.hpp"

namespace lockstep::input {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;

// Resumes at step 500 a run that `text` began.
std::vector<std::string> resume(const std::string& text, const Arguments& overrides) {
  return load(text, overrides).check_resume({.input = load(text).effective_text(), .step = 500}).notes;
}

TEST(ResumeCheck, FreeKeysAndRespellingsPassSilently) {
  EXPECT_THAT(
      resume(kMinimal, {"--zero.stage=3", "--train.recompute=full", "--train.eval_every=3",
                        "--train.eval_batches=1", "--run.dir=b", "--run.walltime=1h", "--data.path=moved",
                        "--data.tokenizer=t", "--optimizer.lr=0.0010", "--model.ffn_hidden=48"}),
      IsEmpty());
}

TEST(ResumeCheck, GuardedKeysChangeOnlyWithPermission) {
  const Table changes = {
      {"model.dropout", "0.1"},     {"model.norm_epsilon", "0.1"},  {"data.split", "9,1,0"},
      {"train.global_batch", "16"}, {"train.micro_batch", "2"},     {"train.seed", "1"},
      {"optimizer.lr", "0.01"},     {"optimizer.decay_steps", "9"}, {"optimizer.clip", "0"}};
  for (const auto& [key, value] : changes) {
    Arguments words = {"--" + key, value};
    const std::string permission = "--run.allow_changes=" + key;
    EXPECT_THAT(error_from([&] { resume(kMinimal, words); }), ::testing::EndsWith(permission));
    words.push_back(permission);
    EXPECT_THAT(resume(kMinimal, words), ElementsAre(AllOf(StartsWith(key), HasSubstr("to " + value))));
  }
}

TEST(ResumeCheck, TheSequenceMayChangeUnlessATableOfPositionsDoes) {
  const Arguments longer = {"--model.sequence=64", "--run.allow_changes=model.sequence"};
  const std::string rotary = "model.positions = rotary\n" + kMinimal;
  EXPECT_THAT(error_from([&] { resume(rotary, {longer[0]}); }), ::testing::EndsWith(longer[1]));
  EXPECT_THAT(resume(rotary, longer), ElementsAre(StartsWith("model.sequence changes")));
  EXPECT_THAT(resume("model.max_positions = 64\n" + kMinimal, longer), ::testing::SizeIs(1));
  EXPECT_THAT(error_from([&] {
                resume(kMinimal, {longer[0], longer[1] + ",model.max_positions"});
              }),
              AllOf(HasSubstr("model.max_positions = 64"), Not(HasSubstr("allow_changes"))));
}

TEST(ResumeCheck, ANoteCallsAnUnsetValueNone) {
  EXPECT_THAT(resume(kMinimal, {"--data.end_of_document=7", "--run.allow_changes=data.end_of_document"}),
              ElementsAre(StartsWith("data.end_of_document changes from none to 7")));
}

TEST(ResumeCheck, NamesEveryChangeWithBothValues) {
  EXPECT_THAT(error_from([] {
                resume(kMinimal, {"--model.hidden=24", "--train.seed=1"});
              }),
              AllOf(HasSubstr("command line: model.hidden = 24, but the checkpoint has 12"),
                    HasSubstr("train.seed = 1, but the checkpoint has 1234"), HasSubstr("another run.dir"),
                    Not(HasSubstr("ffn_hidden")), Not(HasSubstr("allow_changes"))));
}

TEST(ResumeCheck, SaysWhatANewLengthDoesToTheSchedule) {
  for (const std::string& text : {kMinimal, load(kMinimal).effective_text()}) {
    EXPECT_EQ(load(text, {"--train.steps=3000"}).job().optimizer.decay_steps, 3000);
    EXPECT_THAT(resume(text, {"--train.steps=3000"}),
                ElementsAre(HasSubstr("extends the run"), HasSubstr("--optimizer.decay_steps=1000")));
    EXPECT_THAT(resume(text, {"--train.steps=3000", "--optimizer.decay_steps=1000"}),
                ElementsAre(HasSubstr("extends the run"), HasSubstr("schedule is unchanged")));
  }
  EXPECT_THAT(resume(kMinimal + "schedule = constant", {"--train.steps=800"}),
              ElementsAre(HasSubstr("shortens")));
  EXPECT_THAT(resume(kMinimal, {"--train.steps=500"}), ElementsAre(HasSubstr("has reached")));
  // Once a schedule is pinned, dropping the pin must not move it.
  EXPECT_THROW(resume(kMinimal + "decay_steps = 700", {"--optimizer.decay_steps="}), InputError);
}

}  // namespace
}  // namespace lockstep::input
