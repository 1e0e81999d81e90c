#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <regex>

#include "core/file.hpp"
#include "input/parameters.hpp"
#include "support/scratch.hpp"

namespace lockstep::input {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;
using Arguments = std::vector<std::string>;
using Table = std::vector<std::pair<std::string, std::string>>;

// Eleven lines, with only the required keys.
const std::string kMinimal = R"([model]
layers = 2
hidden = 12
heads = 3
sequence = 16
[data]
path = corpus
[train]
steps = 1000
[optimizer]
lr = 1e-3
)";

// Every key, at a value that no other key of its type has, and off its default where it can be.
const std::string kComplete = R"([model]
family = gpt   # the only one
layers = 2
hidden = 12
heads = 3
ffn_hidden = 20
sequence = 16
vocabulary = 300
dropout = 0.1
attention_dropout = 0.2
init_std = 0.03
norm_epsilon = 1e-6

[data]
path = "my data/#1; new"
split = 90,9.5,0.5
order = stream
tokenizer = gpt2/

[train]
steps = 200000
global_batch = 24
micro_batch = 4
precision = fp32
recompute = full
seed = 9223372036854775807
reproducible = true
eval_every = 50
eval_batches = 5

[optimizer]
type = adamw
lr = 1.5e-4
min_lr = 1e-5
schedule = inverse-square-root
warmup_steps = 3200
decay_steps = 320000
beta1 = 0.8
beta2 = 0.95
epsilon = 1e-9
weight_decay = 0.05
clip = 0.7

[zero]
stage = 1
offload = none

[parallel]
tensor = 1
pipeline = 1

[run]
dir = runs/größe-😀
log_every = 7
save_every = 500
keep = 6
keep_every = 50000
walltime = 11:55:00
stop_after = 600
hang_timeout = 90s
instruction_set = avx2
resume_from = old/step-00000100.h5
allow_changes = optimizer.lr, train.seed
)";

Parameters load(const std::string& text, const Arguments& overrides = {}) {
  return {text, "in/a.ini", overrides};
}

train::Job job_with(const std::string& line) { return load(kMinimal + line).job(); }

template <class Function>
std::string error_from(Function function) {
  try {
    function();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

std::string error_of(const std::string& text, const Arguments& overrides = {}) {
  return error_from([&] { load(text, overrides); });
}

std::string replaced(const std::string& text, const char* pattern, const char* replacement) {
  return std::regex_replace(text, std::regex(pattern), replacement);
}

TEST(Parameters, EachKeyReachesItsMember) {
  const auto [model, model_from, data, train, optimizer, zero, parallel, run] = load(kComplete).job();
  EXPECT_THAT((std::array{model.layers, model.hidden, model.heads, model.ffn_hidden, model.sequence,
                          model.vocabulary}),
              ElementsAre(2, 12, 3, 20, 16, 300));
  EXPECT_THAT((std::array{model.dropout, model.attention_dropout, model.init_std, model.norm_epsilon}),
              ElementsAre(0.1, 0.2, 0.03, 1e-6));
  EXPECT_THAT(data.split, ElementsAre(90, 9.5, 0.5));
  EXPECT_THAT((std::array{train.steps, train.global_batch, train.micro_batch, train.seed, train.eval_every,
                          train.eval_batches, optimizer.warmup_steps, optimizer.decay_steps, zero.stage}),
              ElementsAre(200000, 24, 4, INT64_MAX, 50, 5, 3200, 320000, 1));
  EXPECT_EQ(train.recompute, train::Recompute::full);
  EXPECT_EQ(optimizer.schedule, optim::Decay::inverse_square_root);
  EXPECT_THAT((std::array{optimizer.lr, optimizer.min_lr, optimizer.beta1, optimizer.beta2, optimizer.epsilon,
                          optimizer.weight_decay, optimizer.clip, run.walltime.value(), run.hang_timeout}),
              ElementsAre(1.5e-4, 1e-5, 0.8, 0.95, 1e-9, 0.05, 0.7, 42900, 90));
  EXPECT_THAT(
      (std::array{run.log_every, run.save_every, run.keep, run.keep_every.value(), run.stop_after.value()}),
      ElementsAre(7, 500, 6, 50000, 600));
  EXPECT_THAT((std::array{data.path.text, data.tokenizer, run.dir, run.instruction_set, run.resume_from}),
              ElementsAre("my data/#1; new", "gpt2/", "runs/größe-😀", "avx2", "old/step-00000100.h5"));
}

TEST(Parameters, AbsentKeysFollowOthers) {
  const train::Job job = job_with("model.dropout = 0.25");
  EXPECT_EQ(job.model.ffn_hidden, 48);
  EXPECT_EQ(job.model.attention_dropout, 0.25);
  EXPECT_EQ(job.optimizer.decay_steps, 1000);
  EXPECT_EQ(job.optimizer.schedule, optim::Decay::cosine);
  EXPECT_EQ(job_with("type = lion").optimizer.beta2, 0.99);
  EXPECT_EQ(job_with("type = adagrad").optimizer.epsilon, 1e-10);
  EXPECT_EQ(job.run.dir, "runs/a");
  EXPECT_EQ(job.run.hang_timeout, 1800);
  EXPECT_FALSE(job.run.walltime || job.run.stop_after || job.run.keep_every);
}

TEST(Parameters, FilesAsPeopleSaveThemGiveTheSameJob) {
  const std::string clean = load(kComplete).effective_text();
  const Table edits = {
      {"^", "\ufeff"},
      {"\n", "\r\n"},
      {"\n", "\r"},
      {"\n$", ""},
      {"\n", " \t\n\t"},
      {" = ", "="},
      {" = ", ": "},
      {" = ", "\u00a0=\u00a0"},
      {"\n", " ; it's a = \"comment\"\n# [another]\n"},
      {"(layers = 2|full|\\])", "$1#close"},
      {"= ([^\" \n]+)\n", "= '$1'\n"},
      {"= \"?([^\" \n][^\"\n]*)\"?\n(?!layers)", "= “$1”  # curly\n"},
      {"\\[model\\]\nfamily = gpt", "[ MODEL ]\nFamily = GPT"},
      {"global_batch", "Global-Batch"},
      {"inverse-square-root", "Inverse_Square_Root"},
      {"200000", "2e5"},
      {"200000", "+200_000"},
      {"1.5e-4", "1.5D\u22124"},
      {"90,9.5,0.5", "[90, 9.5, .5]"},
      {"true", "Yes"},
      {"11:55:00", "11h 55 min"},
      {"^([^]*)steps = 200000", "train.steps = 200000\n$1"},
      {"steps = 200000", "steps = 200000\nsteps = 2e5"},
  };
  for (const auto& [pattern, replacement] : edits) {
    const std::string text = replaced(kComplete, pattern.c_str(), replacement.c_str());
    ASSERT_NE(text, kComplete) << pattern;
    EXPECT_EQ(load(text).effective_text(), clean) << replacement;
  }
}

TEST(Parameters, ReadsWhatWindowsEditorsWrite) {
  const std::u16string wide =
      u"\ufeff" + std::u16string(kMinimal.begin(), kMinimal.end()) + u"run.dir = größe-😀\r\n";
  std::string little;
  std::string big;
  for (const char16_t unit : wide) {
    little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
    big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
  }
  for (const std::string& text : {little, big, little.substr(2), big.substr(2)}) {
    EXPECT_EQ(load(text).job().run.dir, "größe-😀");
  }
  EXPECT_EQ(job_with("run.dir =\xa0\x93gr\xf6sse\x94").run.dir, "grösse");
}

TEST(Parameters, PathsSurvive) {
  const Table paths = {
      {"runs/try#2;b  # comment", "runs/try#2;b"}, {"My Runs/Bob's", "My Runs/Bob's"},
      {"' a \"b\" #c '", " a \"b\" #c "},          {R"("say ""hi""")", "say \"hi\""},
      {R"(C:\runs\a=b)", R"(C:\runs\a=b)"},
  };
  for (const auto& [written, meant] : paths) {
    const Parameters parameters = load(fmt::format("{}run.dir = {}", kMinimal, written));
    EXPECT_EQ(parameters.job().run.dir, meant);
    EXPECT_EQ(load(parameters.effective_text()).job().run.dir, meant);
  }
  if (const char* home = std::getenv("HOME"); home != nullptr && home[0] == '/') {
    EXPECT_EQ(job_with("run.dir = ~/runs").run.dir, home + std::string("/runs"));
  }
}

TEST(Parameters, ReadsDurations) {
  const std::vector<std::pair<std::string, double>> durations = {
      {"2-01:02:03", 176523}, {"48:00:00", 172800}, {"90s", 90},     {"30m", 1800},
      {"1.5H", 5400},         {"1d12h", 129600},    {"0.25s", 0.25}, {"0", 0}};
  for (const auto& [text, seconds] : durations) {
    EXPECT_EQ(job_with("run.hang_timeout = " + text).run.hang_timeout, seconds) << text;
  }
}

TEST(Parameters, ABadLineIsNamedWithItsCause) {
  const Table mistakes = {
      {"beta = 0.9", "optimizer.beta is not a key; did you mean optimizer.beta1?"},
      {"warmup = 5", "did you mean optimizer.warmup_steps?"},
      {"model.hidden_size = 8", "did you mean model.hidden?"},
      {"steps = 5", "did you mean train.steps?"},
      {"trian.seed = 5", "did you mean train.seed?"},
      {"learning_rate = 1", "[optimizer] has type, lr,"},
      {"[optimiser]", "did you mean [optimizer]?"},
      {"[logging]", "use one of model, data,"},
      {"[run", "is not a section header"},
      {"clip 1 # x = y", "is not a setting"},
      {"clip =  # none", "optimizer.clip has no value"},
      {"clip = \"1", "lacks its closing quote"},
      {"clip = '1' 2", "after its closing quote"},
      {"lr = 2e-3", "optimizer.lr = 2e-3 contradicts in/a.ini:11: optimizer.lr = 1e-3"},
      {"clip = 0,5", "is ambiguous"},
      {"clip = nan", "is not a finite number"},
      {"clip = 1e999", "is not a finite number"},
      {"beta2 = 1", "optimizer.beta2 = 1 is out of range; use 0 to 0.999999"},
      {"warmup_steps = 1,000", "is ambiguous"},
      {"warmup_steps = 1.000", "write 1 or 1000"},
      {"warmup_steps = 2.5", "is not a whole number"},
      {"train.seed = 9223372036854775808", "is too large"},
      {"run.keep = 0", "is out of range"},
      {"schedule = cos", "use constant, linear, cosine or inverse-square-root"},
      {"data.split = 90;10;0", "where a share should be"},
      {"data.split = 90,,10", "is not a list"},
      {"data.split = 0,9 0,1", "is not a list"},
      {"data.split = 0,1,1", "leaves nothing to train on"},
      {"run.walltime = 12:00", "write 12:00:00 or 00:12:00"},
      {"run.walltime = 60", "is ambiguous"},
      {"run.walltime = 1h30", "is not a duration"},
      {"run.walltime = 2-12:00", "write [D-]HH:MM:SS"},
      {"run.walltime = 0", "is out of range"},
      {"run.dir = C# runs", "put the path in quotes"},
      {"run.dir = /scratch/$USER/a", "needs a shell"},
      {"run.dir = a\x1b[2J", "run.dir = a?[2J has control characters"},
      {"min_lr = 1", "is above optimizer.lr = 0.001"},
      {"momentum = 0.5", "is for optimizer.type = sgd"},
      {"max_trust = 10", "is for optimizer.type = lamb"},
      {"bias_correction = none\ntype = lion", "is for optimizer.type = adamw, adam or lamb"},
      {"min_trust = 2\nmax_trust = 1\ntype = lamb", "is above optimizer.max_trust = 1"},
      {"train.global_batch = 10\ntrain.micro_batch = 4", "use 12, or a micro_batch of 1, 2"},
      {"run.allow_changes = lr", "did you mean optimizer.lr?"},
      {"run.allow_changes = model.sequence", "shapes the saved model"},
  };
  for (const auto& [line, cause] : mistakes) {
    EXPECT_THAT(error_of(kMinimal + line), AllOf(StartsWith("in/a.ini:12: "), HasSubstr(cause)));
  }
  EXPECT_THAT(error_of(replaced(kMinimal + "x", "\n", "\r\n")), StartsWith("in/a.ini:12: "));
  EXPECT_THAT(
      error_of("train.steps = 5"),
      HasSubstr("model.layers, model.hidden, model.heads, model.sequence, data.path, optimizer.lr must"));
  EXPECT_THAT(error_of(std::string("MMIDIDX\0\0\1", 10)), HasSubstr("is not text"));
}

TEST(Parameters, OffloadToADiskNeedsAPathAndTakesTheWeightsAlong) {
  EXPECT_THAT(error_of(kMinimal, {"--zero.offload=nvme"}), HasSubstr("needs zero.offload_path"));
  EXPECT_EQ(load(kMinimal, {"--zero.offload=nvme", "--zero.offload_path=/fast"}).job().zero.offload.weights,
            zero::Home::disk);
  EXPECT_EQ(load(kMinimal, {"--zero.offload=cpu"}).job().zero.offload.weights, zero::Home::device);
}

TEST(Parameters, BoundsProductsOfSizesButAdmitsATrillionParameters) {
  EXPECT_NO_THROW(
      load(kMinimal, {"--model.layers=128", "--model.hidden=25600", "--model.heads=160",
                      "--model.sequence=131072", "--train.global_batch=3072", "--train.steps=1e6"}));
  EXPECT_THAT(error_of(kMinimal, {"--model.sequence=4e6", "--train.micro_batch=8"}),
              HasSubstr("use at most 4"));
  EXPECT_THAT(error_of(kMinimal, {"--train.steps=1e12", "--train.global_batch=1e6"}),
              HasSubstr("1e18 tokens"));
}

TEST(Parameters, OverridesWin) {
  const train::Job job =
      load(kComplete + "train.epochs = 3", {"--train.steps=5", "--train.steps", "10", "--run.dir", "a #b",
                                            "--run.stop_after=", "--train.epochs="})
          .job();
  EXPECT_EQ(job.train.steps, 10);  // shorter than the warm-up
  EXPECT_EQ(job.run.dir, "a #b");
  EXPECT_FALSE(job.run.stop_after);

  EXPECT_EQ(error_of(kMinimal, {"--model.heads=5"}),
            "command line: model.heads = 5 does not divide model.hidden = 12; use one of 1, 2, 3, 4, 6, 12, "
            "or set model.head_size");
  EXPECT_THAT(error_of(kMinimal, {"--steps=5"}), HasSubstr("did you mean train.steps?"));
  EXPECT_THAT(error_of(kMinimal, {"train.steps=5"}), HasSubstr("write --section.key=value"));
  for (const Arguments& words : {Arguments{"--run.dir"}, {"--run.dir="}, {"--run.dir", "--zero.stage=1"}}) {
    EXPECT_THAT(error_of(kMinimal, words), StartsWith("command line: run.dir has no value"));
  }
}

TEST(Parameters, LocatesAnotherPartsError) {
  const Parameters parameters = load(kMinimal, {"--zero.stage=3"});
  const auto located = [&](const char* key) {
    return std::string(parameters.locate({key, "is bad"}).what());
  };
  EXPECT_EQ(located("optimizer.lr"), "in/a.ini:11: optimizer.lr = 1e-3 is bad");
  EXPECT_EQ(located("zero.stage"), "command line: zero.stage = 3 is bad");
  EXPECT_EQ(located("data.split"), "in/a.ini: data.split = 949,50,1 (the default) is bad");
  EXPECT_EQ(located("run.walltime"), "in/a.ini: run.walltime is bad");
}

TEST(Parameters, SettlesTheVocabulary) {
  Parameters absent = load(kMinimal);
  EXPECT_THAT(error_from([&] { absent.settle_vocabulary(std::nullopt); }),
              HasSubstr("model.vocabulary must be given"));
  EXPECT_THAT(error_from([&] { absent.settle_vocabulary(Index{1} << 40); }), HasSubstr("out of range"));
  absent.settle_vocabulary(257);
  EXPECT_EQ(absent.job().model.vocabulary, 257);
  EXPECT_EQ(load(absent.effective_text()).job().model.vocabulary, 257);

  Parameters given = load(kComplete);
  for (const auto needed : {std::optional<Index>{}, {257}, {300}}) given.settle_vocabulary(needed);
  EXPECT_EQ(given.job().model.vocabulary, 300);
  EXPECT_THAT(error_from([&] { given.settle_vocabulary(301); }),
              AllOf(StartsWith("in/a.ini:8: model.vocabulary = 300"), HasSubstr("at least 301")));
}

TEST(Parameters, MutatedFilesAreRefusedOrRoundTrip) {
  const Arguments splinters = {"\"", "'",  "“",  "#",      " ;",   "=",    ":",    "[",          "]",
                               "\n", "\r", " ",  "\u00a0", ",",    ".",    "-",    "_",          "e9",
                               "0",  "7",  "~/", "ms",     "\xff", "\xe2", {'\0'}, "99999999999"};
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    std::string text = kComplete;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      // Most edits at the end of a line change a value and leave its key whole.
      const std::size_t anywhere = random() % text.size();
      const std::size_t at = random() % 2 == 0 ? anywhere : std::min(text.find('\n', anywhere), text.size());
      const std::size_t erased = random() % 4 / 3;
      text.replace(at, erased, splinters[random() % splinters.size()]);
    }
    std::string effective;
    if (error_from([&] { effective = load(text).effective_text(); }) != "no error") continue;
    ++accepted;
    ASSERT_EQ(load(effective).effective_text(), effective) << text;
    ASSERT_THAT(load(text).check_resume(effective, 1), IsEmpty()) << text;
  }
  EXPECT_GT(accepted, 100);  // or the round trip was hardly tried
}

TEST(Parameters, RandomValuesSurviveTheEffectiveTextExactly) {
  const Arguments letters = {"\"", "'", "“", "”", "#", ";", " ", "\t", "\u00a0", "\\", "=", "[", "é", "a"};
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const double lr = std::ldexp(static_cast<double>(random() >> 11), -53 - trial % 40);
    const std::string timeout = std::to_string(static_cast<double>(random() % 10'000'000) / 1000) + "m";
    std::string dir = "x";
    for (int i = 0; i < 6; ++i)
      dir.insert(random() % 2 == 0 ? 0 : dir.size(), letters[random() % letters.size()]);
    const Parameters first = load(kMinimal, {"--optimizer.lr", fmt::format("{:.20e}", lr), "--run.dir", dir,
                                             "--run.hang_timeout", timeout});
    const train::Job second = load(first.effective_text()).job();
    ASSERT_EQ(second.optimizer.lr, lr);
    ASSERT_EQ(second.run.dir, dir);
    ASSERT_EQ(second.run.hang_timeout, first.job().run.hang_timeout);
  }
}

// Resumes at step 500 a run that `text` began.
std::vector<std::string> resume(const std::string& text, const Arguments& overrides) {
  return load(text, overrides).check_resume(load(text).effective_text(), 500);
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

TEST(ParameterFile, MayBeAPipeButNotMissingADirectoryOrHuge) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  ASSERT_EQ(::write(ends[1], kMinimal.data(), kMinimal.size()), std::ssize(kMinimal));
  ::close(ends[1]);
  EXPECT_EQ(read_parameter_file("/dev/fd/" + std::to_string(ends[0])), kMinimal);
  ::close(ends[0]);

  const testing::Scratch scratch;
  const auto error_reading = [](const std::string& path) {
    return error_from([&] { read_parameter_file(path); });
  };
  EXPECT_THAT(error_reading(scratch / "absent.ini"), HasSubstr("absent.ini: No such file"));
  EXPECT_THAT(error_reading(scratch.path()), HasSubstr("Is a directory"));
  EXPECT_THAT(error_reading(scratch.write("huge.ini", std::string(2 << 20, '#'))),
              HasSubstr("larger than 1.00 MiB"));
}

const char* const kManual = LOCKSTEP_SOURCE_DIR "/docs/parameters.md";

TEST(ParameterManual, ListsTheDeclaredKeys) {
  const std::string page = read_file(kManual);
  const std::string_view marker = "-->\n\n";
  ASSERT_THAT(page, HasSubstr(std::string(marker)));
  const std::string current = page.substr(0, page.find(marker) + marker.size()) + key_reference();
  if (std::getenv("LOCKSTEP_UPDATE_DOCS") != nullptr) replace_file(kManual, current);
  EXPECT_EQ(read_file(kManual), current)
      << "docs/parameters.md is stale; to regenerate it, run this test with LOCKSTEP_UPDATE_DOCS=1";
  EXPECT_THAT(key_help(),
              AllOf(HasSubstr("optimizer.beta2"), HasSubstr("default: 0.999"), HasSubstr("offload_path")));
}

TEST(ParameterManual, ItsExampleLoads) {
  const std::string page = read_file(kManual);
  const std::size_t begin = page.find("[model]");
  EXPECT_EQ(load(page.substr(begin, page.find("```", begin) - begin)).job().train.steps, 200000);
}

TEST(DataKeys, ABlendIsWeightsAndPrefixes) {
  const Parameters parameters = load(kMinimal, {"--data.path= 7e-1  my\\ web\t.3 2024 "});
  const data::Source& source = parameters.job().data.path;
  EXPECT_THAT(source.weights, ElementsAre(0.7, 0.3));
  EXPECT_THAT(source.prefixes, ElementsAre("my web", "2024"));
  EXPECT_THAT(parameters.effective_text(), HasSubstr(R"(path = "0.7 my\ web 0.3 2024")"));
  EXPECT_EQ(load(parameters.effective_text()).job().data.path.prefixes, source.prefixes);
  EXPECT_THAT(load(kMinimal, {"--data.path=./2024 news"}).job().data.path.prefixes,
              ElementsAre("./2024 news"));
}

TEST(DataKeys, WhatDoesNotGoTogetherIsRefused) {
  const auto refused = [](const std::string& more, const Arguments& overrides, const std::string& reason) {
    EXPECT_THAT([&] { load(kMinimal + more, overrides); },
                ::testing::ThrowsMessage<InputError>(HasSubstr(reason)));
  };
  refused("", {"--data.path=-1 a 2 b"}, "has the weight -1");
  refused("", {"--data.path=0 a 0 b"}, "only weights of 0");
  refused("", {"--data.valid_path=b"}, "name the training data in data.train_path");
  refused("", {"--data.order=megatron", "--train.seed=4294967296"}, "use at most 4294967295");
  refused("[data]\ntrain_path = b", {}, "data.train_path = b contradicts");
  refused("[train]\nepochs = 2", {}, "train.epochs = 2 contradicts");
}

TEST(DataKeys, EpochsAreRoundedUpToWholeStepsOfAGrowingBatch) {
  const auto steps = [](const Arguments& overrides) {
    Parameters parameters = load(kMinimal, overrides);
    parameters.settle_epoch(80);
    EXPECT_EQ(parameters.job().optimizer.decay_steps, parameters.job().train.steps);
    return parameters.job().train.steps;
  };
  EXPECT_EQ(steps({}), 1000);
  EXPECT_EQ(steps({"--train.epochs=1.1"}), 11);
  EXPECT_EQ(steps({"--train.epochs=1.11"}), 12);
  EXPECT_EQ(steps({"--train.epochs=1e-9"}), 1);
  EXPECT_EQ(steps({"--train.epochs=1", "--train.rampup_start=4", "--train.rampup_increment=4",
                   "--train.rampup_samples=16"}),
            4 + 8);
}

}  // namespace
}  // namespace lockstep::input
