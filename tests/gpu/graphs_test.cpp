// cuDNN compiles the attention of published models for GPUs that are only described to it.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <vector>

#include "cuda/fused_attention.hpp"

namespace lockstep::testing {
namespace {

struct Described {
  const char* name;
  int capability, multiprocessors, shared_bytes;

  std::string json() const {
    return fmt::format(
        R"({{"deviceName": "{}", "deviceVer": {}0, "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {},
            "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024, "warpSize": 32,
            "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
            "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
            "totalGlobalMem": 85000000000, "l2CacheSize": 41943040, "smClockRateKHz": 1410000,
            "memClockRateKHz": 1593000, "supportCoopLaunch": 1, "isTccDriver": 0, "pciDeviceId": 0,
            "cudaDeviceId": 0, "driverVer": 13000}})",
        name, capability, multiprocessors, shared_bytes);
  }
};

struct Case {
  const char* name;
  ops::AttentionSizes sizes;
  Index window = 0;
  float dropout = 0;
  bool reproducible = true;
};

constexpr Precision kBf16 = Precision::bf16;
const std::vector<Case> kCases = {{"GPT-2", {kBf16, 16, 1024, 12, 12, 64}},
                                  {"GPT-2 with dropout", {Precision::fp16, 16, 1024, 12, 12, 64}, 0, 0.1F},
                                  {"GPT-2 on short chats", {kBf16, 16, 1024, 12, 12, 64}, 128, 0.1F},
                                  {"SmolLM2", {kBf16, 8, 1000, 9, 3, 64}},
                                  {"Llama of 1.5B", {kBf16, 4, 2048, 16, 4, 128}},
                                  {"Llama 3 at 32k", {kBf16, 1, 32'768, 32, 8, 128}},
                                  {"Llama 3 at 64k", {kBf16, 1, 65'536, 32, 8, 128}, 0, 0, false},
                                  {"Qwen2 at 16k", {kBf16, 1, 16'384, 28, 4, 128}},
                                  {"Mistral", {kBf16, 1, 8192, 32, 8, 128}, 4096},
                                  {"Pythia", {kBf16, 2, 2048, 32, 32, 80}},
                                  {"Phi-3", {kBf16, 1, 4096, 32, 32, 96}, 2047},
                                  {"Gemma 3", {kBf16, 4, 2048, 4, 1, 256}, 512}};

// As a model lays it out, at an address that nothing reads.
ops::Attention attention_of(const Case& shape, bool masked) {
  alignas(256) static std::byte memory[4];
  const auto [precision, samples, sequence, heads, kv_heads, size] = shape.sizes;
  const Index rows = samples * sequence, stride = (heads + 2 * kv_heads) * size;
  const Tensor q{memory, precision, rows, heads * size, stride}, k = q.slice_cols({0, kv_heads * size});
  return {.in = {q, k, k},
          .sequence = sequence,
          .heads = heads,
          .dropout = {.rate = shape.dropout},
          .out = dense_tensor(memory, precision, rows, heads * size),
          .log_sum = {reinterpret_cast<float*>(memory), rows * heads},
          .first_visible = {reinterpret_cast<std::int32_t*>(memory), masked ? rows : 0},
          .scoring = {.window = shape.window}};
}

// A workspace beyond the planned one is a refusal too.
TEST(Cudnn, TakesEachModelsAttentionWithAndWithoutDocuments) {
  portable::Workspace unused;
  for (const Described& gpu : {Described{"H100", 90, 132, 232'448}, {"A100", 80, 108, 166'912}}) {
    for (const Case& shape : kCases) {
      cuda::FusedAttention fused(cuda::AttentionGraphs::make(gpu.json()), gpu.capability, shape.reproducible,
                                 unused);
      for (const bool masked : {false, true}) {
        SCOPED_TRACE(fmt::format("{} on an {}{}", shape.name, gpu.name, masked ? ", with documents" : ""));
        const ops::Attention attention = attention_of(shape, masked);
        EXPECT_EQ(fused.refusal(attention, /*backward=*/false), "");
        const std::string_view refusal = fused.refusal(attention, /*backward=*/true);
        EXPECT_EQ(refusal.empty(), gpu.capability >= 90 || shape.sizes.head_size <= 128) << refusal;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
