// The text of a parameter file, as people type and save it.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <random>

#include "parameter_samples.hpp"
#include "support/scratch.hpp"

namespace lockstep::input {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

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
  for (const std::string& text : {little, big}) {
    EXPECT_EQ(load(text).job().run.dir, "größe-😀");
    EXPECT_THAT(error_from([&] { load(text.substr(2)); }), HasSubstr("UTF-8"));
  }
  EXPECT_THAT(error_from([] { load("[run]\r\ndir = gr\xf6sse"); }),
              HasSubstr(":2: the text is not valid UTF-8; save the file as UTF-8"));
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
    ASSERT_THAT(load(text).check_resume({effective, 1}).notes, IsEmpty()) << text;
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
    const Job second = load(first.effective_text()).job();
    ASSERT_EQ(second.optimizer.lr, lr);
    ASSERT_EQ(second.run.dir, dir);
    ASSERT_EQ(second.run.hang_timeout, first.job().run.hang_timeout);
  }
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

}  // namespace
}  // namespace lockstep::input
