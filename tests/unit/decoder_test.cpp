#include <gmock/gmock.h>

#include <numeric>

#include "core/error.hpp"
#include "infer/batcher.hpp"
#include "infer/plan.hpp"
#include "infer/weights.hpp"
#include "kernel_fixture.hpp"
#include "model/transformer.hpp"
#include "support/watched_kernels.hpp"

namespace lockstep::infer {
namespace {

constexpr Index kSequence = 80;
constexpr Index kVocabulary = 300;

model::Settings tiny_gpt() {
  static const model::Family kFamily = model::transformer("tiny", "Tiny");
  return {.family = &kFamily,
          .layers = 2,
          .hidden = 32,
          .heads = 2,
          .kv_heads = 2,
          .head_size = 16,
          .ffn_hidden = 64,
          .sequence = kSequence,
          .max_positions = kSequence,
          .vocabulary = kVocabulary,
          .tied = true,
          .init_std = 0.3,
          .norm_epsilon = 1e-5};
}

model::Settings tiny_llama() {
  model::Settings settings = tiny_gpt();
  settings.heads = 6;
  settings.head_size = 12;
  settings.norm = model::NormKind::rms;
  settings.activation = model::Activation::swiglu;
  settings.positions = model::Positions::rotary;
  settings.rotary_theta = 100;
  settings.rotary_share = settings.rotary_factor = settings.rotary_high_frequency = 1;
  settings.biases = model::Biases::qkv;
  settings.tied = false;
  return settings;
}

model::Settings tiny_mixture() {
  model::Settings settings = tiny_llama();
  settings.experts = {.count = 7, .per_token = 2, .hidden = 40};
  return settings;
}

model::Settings tiny_hybrid() {
  model::Settings settings = tiny_llama();
  settings.attention_gate = settings.attention_sinks = true;
  settings.delta = {{1, 0}, 2, 4, 6, 5, 4};
  return settings;
}

// A model with random weights and biases.
struct Tiny {
  Tiny(const model::Settings& settings, Precision precision)
      : model(model::make_model(settings, {.precision = precision})),
        weights(model.parameters, precision,
                [&](const model::Parameter& parameter, Range some, Precision wanted, std::byte* to) {
                  with_storage_type(wanted, [&]<class Real>(Real /*zero*/) {
                    const RandomKey key = RandomKey(1).at(parameter.name);
                    for (Index i = 0; i < some.size(); ++i) {
                      const float uniform =
                          static_cast<float>(key.at(some.begin + i).bits() >> 40) * 0x1p-24F;
                      reinterpret_cast<Real*>(to)[i] = Real(parameter.initial.mean + 0.6F * (uniform - 0.5F));
                    }
                  });
                }) {}

  model::Model model;
  Weights weights;
};

std::vector<std::int32_t> random_ids(Index count, std::mt19937& random) {
  std::vector<std::int32_t> ids(count);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % 256);
  return ids;
}

// Of predicting ids[t + 1] from ids[t], by the pass that evaluation makes.
std::vector<float> losses_of_a_whole_pass(const Tiny& tiny, const ops::Kernels& kernels,
                                          const std::vector<std::int32_t>& ids) {
  std::vector<std::int32_t> positions(kSequence);
  std::iota(positions.begin(), positions.end(), 0);
  const ops::Allocation allocation("test", 12 << 20);
  const auto part = [&](Index number) {
    return allocation.memory().slice(piece_of(12 << 20, 2 << 20, number));
  };
  const auto words = vector_of<std::int32_t>(part(0));
  ops::copy_to_device(ids.data(), words.slice({0, kSequence + 1}));
  ops::copy_to_device(positions.data(), words.slice({2 * kSequence, 3 * kSequence}));
  const model::MicroBatch batch{
      .fields = {words.slice({0, kSequence}), words.slice({1, kSequence + 1}),
                 words.slice({2 * kSequence, 3 * kSequence}), words.slice({3 * kSequence, 4 * kSequence})},
      .metrics = {vector_of<float>(part(1)).data, 1, kSequence}};
  for (Index unit = 0; unit < std::ssize(tiny.model.units); ++unit) {
    tiny.model.units[unit]->forward({.kernels = kernels,
                                     .batch = batch,
                                     .weights = tiny.weights.tensors(),
                                     .input = part(2 + unit % 2),
                                     .output = part(3 - unit % 2),
                                     .saved = part(4),
                                     .scratch = part(5)});
  }
  std::vector<float> losses(kSequence);
  ops::copy_to_host(batch.metric(0), losses.data());
  return losses;
}

class Decoding : public testing::EachBackEnd {};
LOCKSTEP_FOR_EACH_BACK_END(Decoding);

TEST(Decoder, ReadsOnlyTheChosenExperts) {
  const model::Settings settings = tiny_mixture();
  const Tiny tiny(settings, Precision::fp32);
  Index matrices = 0;
  const auto kernels = testing::watched_kernels([&](const ops::Product& product) {
    matrices += std::ranges::count(std::array{product.b.rows(), product.b.cols()}, settings.experts.hidden);
  });
  const Plan plan = make_plan(settings, Precision::fp32, {1, 1, kSequence, kVocabulary}, {},
                              {0, comm::Topology(1, 1)}, ops::Target::cpu);
  Decoder(plan.model, *kernels, tiny.weights.tensors(), plan.capacity).run(std::array{Token{5, 0, 0}}, 1);
  EXPECT_EQ(matrices, settings.layers * settings.experts.per_token * 3);
}

TEST_P(Decoding, TokenByTokenEqualsTheWholePass) {
  std::mt19937 random(1);
  for (const model::Settings& settings : {tiny_gpt(), tiny_llama(), tiny_hybrid()}) {
    for (const auto& [precision, tolerance] :
         {std::pair(Precision::fp32, 1e-5), {Precision::bf16, 2e-2}, {Precision::fp16, 3e-3}}) {
      const Tiny tiny(settings, precision);
      const std::vector<std::int32_t> ids = random_ids(kSequence + 1, random);
      Decoder decoder(tiny.model, kernels(), tiny.weights.tensors(), {kSequence, 2, kSequence, kVocabulary});
      std::vector<Token> tokens;
      std::vector<double> losses;
      std::vector<float> newest;
      for (std::int32_t t = 0; t < kSequence; ++t) {
        tokens.push_back({ids[t], 1, t});
        const std::span<float> logits = decoder.run(std::span(tokens).last(1), 1);
        newest.assign(logits.begin(), logits.end());
        double sum = 0;
        for (const float logit : logits) sum += std::exp(logit);
        losses.push_back(std::log(sum) - logits[ids[t + 1]]);
      }
      EXPECT_LT(testing::relative_error(losses_of_a_whole_pass(tiny, kernels(), ids), losses), tolerance);

      // As a prompt in two passes, in another slot, it has the very same logits.
      for (Token& token : tokens) token.slot = 0;
      EXPECT_TRUE(decoder.run(std::span(tokens).first(37), 0).empty());
      EXPECT_TRUE(std::ranges::equal(decoder.run(std::span(tokens).subspan(37), 1), newest));
    }
  }
}

std::vector<Reply> replies(const Tiny& tiny, std::span<const Request> requests, const Capacity& capacity,
                           Rates& rates, const text::Tokenizer& tokenizer = *text::open_tokenizer("bytes")) {
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  Decoder decoder(tiny.model, *kernels, tiny.weights.tensors(), capacity);
  Batcher batcher(decoder, tokenizer, rates);
  for (Index number = 0; number < std::ssize(requests); ++number) batcher.add(number, requests[number]);
  std::vector<Reply> all(requests.size());
  while (batcher.unfinished() > 0) {
    for (const Batcher::Finished& finished : batcher.step()) all[finished.number] = finished.reply;
  }
  return all;
}

std::vector<Reply> replies(const Tiny& tiny, std::span<const Request> requests, Index slots, Index pass) {
  Rates rates;
  return replies(tiny, requests, {pass, slots, kSequence, kVocabulary}, rates);
}

TEST(Batcher, EachReplyIsAsItWouldBeAlone) {
  std::mt19937 random(2);
  const Tiny tiny(tiny_llama(), Precision::bf16);
  std::vector<Request> requests(40);
  for (Request& request : requests) {
    request.prompt = random_ids(1 + random() % kSequence, random);
    request.tokens = 1 + random() % 20;
    request.sampling = {.temperature = 0.5 * (random() % 4), .top_p = 0.95, .seed = random()};
    request.stop_ids = random_ids(8, random);
    if (random() % 2 == 0) continue;
    request.repetition_penalty = 1.5;
    request.sampling.typical_p = 0.9;
    request.rules = std::make_shared<LogitRules>(
        LogitRules{.no_repeat_ngram_size = 2, .min_new_tokens = 3, .begin_suppress = random_ids(99, random)});
    request.last_texts = {"a", "b"};
  }
  requests[1] = {.prompt = random_ids(kSequence - 2, random), .tokens = 20};
  requests[2].stop_ids = random_ids(10'000, random);
  requests[2].rules = nullptr;
  const std::vector<Reply> alone = replies(tiny, requests, 1, kSequence);
  std::array<int, 3> endings{};
  for (const Reply& reply : alone) {
    EXPECT_LE(std::ranges::max(reply.ids), 256) << "the tokenizer has no such id";
    ++endings[static_cast<int>(reply.ending)];
  }
  EXPECT_GT(std::ranges::min(endings), 0);
  for (const auto& [slots, pass] : {std::pair(3, 7), {40, 64}}) {
    const std::vector<Reply> batched = replies(tiny, requests, slots, pass);
    ASSERT_EQ(batched.size(), alone.size());
    for (std::size_t i = 0; i < alone.size(); ++i) {
      EXPECT_EQ(std::tie(batched[i].ids, batched[i].text), std::tie(alone[i].ids, alone[i].text)) << i;
    }
  }
}

// The prompts are prefixes of one text, each with an end of its own. Passes are short, so that a window's
// ring wraps, and the replies cross the length at which a rotation changes.
TEST(Batcher, ASharedBeginningChangesNoBit) {
  constexpr Index kContext = 260;
  model::Settings plain = tiny_llama();
  plain.sequence = 24;
  plain.max_positions = kContext;
  model::Settings window = plain;
  window.window = 30;
  model::Settings dynamic = plain;
  dynamic.rotary_scaling = model::RotaryScaling::dynamic;
  dynamic.rotary_factor = 8;
  dynamic.rotary_original_positions = 90;
  model::Settings longrope = dynamic;
  longrope.rotary_scaling = model::RotaryScaling::longrope;
  longrope.longrope_short.assign(6, 1);
  longrope.longrope_long.assign(6, 7);
  model::Settings recurrent = plain;
  model::Settings everything = dynamic;
  recurrent.delta = everything.delta = tiny_hybrid().delta;
  everything.window = window.window;

  std::mt19937 random(3);
  const std::vector<std::int32_t> text = random_ids(200, random);
  std::vector<Request> requests;
  for (int prompt = 0; prompt < 16; ++prompt) {
    Request request{.prompt = random_ids(1 + random() % 12, random),
                    .tokens = static_cast<Index>(1 + random() % 45),
                    .sampling = {.temperature = 1},
                    .logprobs = 0};
    request.prompt.insert(request.prompt.begin(), text.begin(),
                          text.begin() + std::array{10, 75, 85, 200}[random() % 4]);
    for (; request.sample < 1 + prompt % 2; ++request.sample) requests.push_back(request);
  }
  for (const model::Settings& settings : {plain, window, dynamic, longrope, recurrent, everything}) {
    const Tiny tiny(settings, Precision::fp32);
    const auto run = [&](std::span<const Request> some, Index batch, Rates& rates) {
      std::vector<float> logprobs;
      for (const Reply& reply :
           replies(tiny, some, capacity_for(settings, {99, 24, kContext}, batch), rates)) {
        for (const Logprobs& token : reply.logprobs) logprobs.push_back(token.chosen);
      }
      return logprobs;
    };
    Rates rates;
    std::vector<float> alone;
    for (const Request& request : requests)
      std::ranges::copy(run({&request, 1}, 1, rates), std::back_inserter(alone));
    for (const Index batch : {1, 3, 16}) {
      rates = {};
      EXPECT_TRUE(run(requests, batch, rates) == alone) << batch;
      EXPECT_GT(rates.reused, 0);
    }
  }
}

TEST(Batcher, ARecurrentModelComputesASharedBeginningOnce) {
  constexpr Index kShared = 50;
  std::mt19937 random(5);
  const std::vector<std::int32_t> shared = random_ids(kShared, random);
  std::vector<Request> requests(9, {.prompt = shared, .tokens = 3});
  for (std::int32_t number = 0; number < 9; ++number)
    requests[number].prompt.insert(requests[number].prompt.end(), {number / 2, number, 7});
  const Tiny tiny(tiny_hybrid(), Precision::fp32);
  for (const Index batch : {3, 9}) {
    Rates rates;
    replies(tiny, requests, capacity_for(tiny_hybrid(), {9, kSequence, kSequence}, batch), rates);
    EXPECT_EQ(rates.reused, 8 * kShared) << batch;
  }
}

TEST(Batcher, AStreamOfPromptsStarvesNobody) {
  std::mt19937 random(4);
  const Tiny tiny(tiny_llama(), Precision::fp32);
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  const auto tokenizer = text::open_tokenizer("bytes");
  Decoder decoder(tiny.model, *kernels, tiny.weights.tensors(), {16, 4, kSequence, kVocabulary});
  Rates rates;
  Batcher batcher(decoder, *tokenizer, rates);
  for (Index number = 0; number < 40; ++number)
    batcher.add(number, {.prompt = random_ids(20, random), .tokens = number == 0 ? 4 : 1});
  for (Index place = 0; batcher.unfinished() > 0;) {
    for (const Batcher::Finished& finished : batcher.step()) EXPECT_LE(place++, finished.number + 4);
  }
}

TEST(Batcher, OnlyAReplyThatBeginsATextLosesItsFirstSpace) {
  const auto tokenizer = text::tokenizer_from_json(R"({"type": "hugging_face", "tokenizer": {
      "model": {"type": "BPE", "vocab": {"</s>": 0, "▁a": 1}, "merges": []},
      "decoder": {"type": "Metaspace", "replacement": "▁"}}})");
  const Tiny tiny(tiny_llama(), Precision::bf16);
  std::vector<Request> requests = {{.prompt = {0}, .tokens = 2}, {.prompt = {0, 1}, .tokens = 2}};
  for (Request& request : requests) request.rules = std::make_shared<LogitRules>(LogitRules{.suppress = {0}});
  std::vector<std::string> texts;
  Rates rates;
  for (const Reply& reply :
       replies(tiny, requests, {kSequence, 1, kSequence, kVocabulary}, rates, *tokenizer))
    texts.push_back(reply.text);
  EXPECT_EQ(texts, (std::vector<std::string>{"a a", " a a"}));
}

TEST(GenerationPlan, TakesAsManySequencesAsFit) {
  Demand demand;
  demand.add({.prompt = {1, 2, 3}, .tokens = 1000}, /*samples=*/8, kSequence);
  const auto plan = [&](std::optional<Index> available) {
    return make_plan(tiny_gpt(), Precision::fp32, capacity_for(tiny_gpt(), demand, 16), available);
  };
  const Plan roomy = plan({});
  EXPECT_EQ(roomy.capacity.slots, 8);
  EXPECT_EQ(roomy.capacity.positions, kSequence);
  EXPECT_EQ(plan(roomy.bytes - 1).capacity.slots, 7);
  EXPECT_THAT([&] { plan(roomy.weight_bytes); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("lower --tokens")));
  EXPECT_THAT([&] { plan(1000); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("--precision bf16")));
}

}  // namespace
}  // namespace lockstep::infer
