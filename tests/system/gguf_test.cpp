// `lockstep export --format gguf`, as a command.
#include <gmock/gmock.h>

#include "core/file.hpp"
#include "support/gguf_file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

class GgufExport : public ::testing::Test {
 protected:
  Outcome convert(const Words& words, int ranks = 0) const {
    return run_lockstep(Words{"export"} + words, {.ranks = ranks, .directory = run_.scratch().path()});
  }
  std::string file_from(const Words& words, int ranks = 0) const {
    const Outcome outcome =
        convert(words + Words{"--format=gguf", "--output=out/model.gguf", "--overwrite"}, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_file(run_.scratch() / "out/model.gguf");
  }
  Index files_in_out() const {
    return std::distance(std::filesystem::directory_iterator(run_.scratch() / "out"), {});
  }

  TinyRun run_;
};

TEST_F(GgufExport, ARunAndItsDirectoryGiveOneFileOnAnyRanks) {
  ASSERT_EQ(run_.train("run", {"--model.family=qwen2", "--model.hidden=96", "--train.steps=2"}).status, 0);
  ASSERT_EQ(convert({"run", "--output=directory"}).status, 0);
  const std::string file = file_from({"run", "--weights=q4_0"});
  EXPECT_TRUE(file_from({"run", "--weights=q4_0"}, 3) == file);
  EXPECT_TRUE(file_from({"directory", "--weights=q4_0"}) == file);
  EXPECT_EQ(read_gguf(run_.scratch() / "out/model.gguf").tensors.at("blk.1.ffn_down.weight").type, "Q4_0");
  EXPECT_EQ(files_in_out(), 1);
}

TEST_F(GgufExport, MergesAdapters) {
  const std::string adapters = recorded_model("adapters/llama");
  ASSERT_EQ(convert({adapters, "--output=merged"}).status, 0);
  EXPECT_TRUE(file_from({adapters}) == file_from({"merged"}));
  EXPECT_FALSE(file_from({adapters}) == file_from({recorded_model("llama"), "--precision=fp32"}));
}

TEST_F(GgufExport, LosesNoFileAndLeavesNoDraft) {
  const std::string model = recorded_model("gpt2");
  const std::string file = file_from({model});
  // It fails after most of the file is written.
  std::filesystem::copy(model, run_.scratch() / "huge");
  RawTensors tensors = read_weights(model);
  tensors.at("transformer.h.1.mlp.c_proj.weight").bytes[3] = 0x50;
  write_tensors(run_.scratch() / "huge/model.safetensors", tensors);

  const Words gguf = {"--format=gguf", "--output=out/model.gguf"};
  for (const auto& [words, message] : std::vector<std::pair<Words, std::string>>{
           {Words{model} + gguf, "pass --overwrite"},
           {Words{"huge", "--precision=fp16", "--overwrite"} + gguf, "beyond the range of fp16"},
           {Words{recorded_model("qwen3"), "--overwrite"} + gguf, "qwen3 lacks model.biases = attention"},
           {{model, "--format=gguf", "--output=tiny.ini", "--overwrite"}, "is no GGUF file"},
           {{model, "--format=gguf", "--output=out", "--overwrite"}, "is a directory"},
           {{model, "--format=onnx", "--output=out/x"}, "neither safetensors nor gguf"},
           {{model, "--weights=q8_0", "--output=out/x"}, "--weights needs --format gguf"},
           {Words{model, "--adapter"} + gguf, "leave out --adapter"}}) {
    const Outcome outcome = convert(words);
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(outcome.err, ::testing::HasSubstr(message));
    EXPECT_TRUE(read_file(run_.scratch() / "out/model.gguf") == file);
    EXPECT_EQ(files_in_out(), 1) << message;
  }
}

}  // namespace
}  // namespace lockstep::testing
