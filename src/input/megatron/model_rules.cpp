#include <filesystem>
#include <optional>

#include "core/error.hpp"
#include "data/corpus.hpp"
#include "input/megatron/rules.hpp"
#include "input/text.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::input::megatron {
namespace {

namespace fs = std::filesystem;

// Sets data.tokenizer, if the flags name files that we can read.
void name_tokenizer(Work& work) {
  const Given& given = work.given;
  const Item* type = given.find("--tokenizer-type");
  const std::string kind = folded(given.text("--tokenizer-type"));
  const Item* model = given.find("--tokenizer-model");
  if (kind.starts_with("bert")) type->refuse("is not supported: it has no end of a document; use a GPT's");
  if (kind == "nulltokenizer") {
    const Item* size = given.find("--vocab-size");
    if (size == nullptr) type->refuse("needs --vocab-size; add it");
    return work.draft.set("data.end_of_document", size->count(), *size);
  }
  if (kind == "gpt2bpetokenizer" || (type == nullptr && model == nullptr)) {
    const Item* vocabulary = given.find("--vocab-file");
    const Item* merges = given.find("--merge-file");
    if (vocabulary == nullptr && merges == nullptr) return;
    if (merges == nullptr) vocabulary->refuse("needs --merge-file; add it");
    if (vocabulary == nullptr) merges->refuse("needs --vocab-file; add it");
    return work.draft.replace("data.tokenizer", text::name_of_pair(vocabulary->text(), merges->text()),
                              vocabulary->citation + ' ' + merges->citation);
  }
  if (model == nullptr) type->refuse("needs --tokenizer-model; add it");
  if (type == nullptr || kind == "hftokenizer") return work.draft.pass_on(model, "data.tokenizer");
  // Training takes only two numbers from a tokenizer, so SentencePiece's own format is not worth reading.
  const fs::path beside = fs::path(model->text()).replace_filename("tokenizer.json");
  if (given.find("--vocab-size") != nullptr) return;
  if (fs::exists(beside)) return work.draft.set("data.tokenizer", beside.string(), *model);
  model->refuse(
      "is a SentencePiece model, which is not read; put its tokenizer.json beside it, or give its "
      "--vocab-size "
      "(and --data.end_of_document=ID for the masks)");
}

Index unpadded_vocabulary(const Work& work) {
  constexpr Index kMost = 1 << 24;
  if (const Assignment* tokenizer = work.draft.find("data.tokenizer")) {
    try {
      return text::open_tokenizer(tokenizer->value)->vocabulary();
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} cannot be used: {}", tokenizer->citation, error.what()));
    }
  }
  if (const Item* size = work.given.find("--vocab-size")) {
    const bool adds_end = folded(work.given.text("--tokenizer-type")) == "nulltokenizer";
    return size->count_within(1, kMost) + (adds_end ? 1 : 0);
  }
  if (const std::optional<Index> recorded = data::Corpus(work.draft.job().data).vocabulary())
    return *recorded;
  throw InputError("the dataset does not record its tokenizer; give --vocab-file and --merge-file");
}

void pad_vocabulary(Work& work) {
  const Item* grain = work.given.find("--make-vocab-size-divisible-by");
  const Index multiple = (grain != nullptr ? grain->count_within(1, 1 << 20) : 128) * work.tensor_ranks();
  work.draft.otherwise("model.vocabulary", round_up(unpadded_vocabulary(work), multiple));
}

void translate_positions(Work& work) {
  const Given& given = work.given;
  const bool rotary = given.is_on("--use-rotary-position-embeddings");
  if (const Item* none = given.find("--no-position-embedding"); none != nullptr && !rotary)
    none->refuse("leaves the model without positions; add --use-rotary-position-embeddings");
  for (const auto& [flag, key] : {std::pair{"--rotary-position-embeddings-theta", "model.rotary_theta"},
                                  {"--rotary-percent", "model.rotary_share"}}) {
    const Item* item = given.find(flag);
    if (rotary) work.draft.pass_on(item, key);
    if (!rotary && item != nullptr) work.draft.note("{} has no effect: positions are not rotary", flag);
  }
  if (rotary || given.find("--num-key-value-heads") != nullptr) {
    work.draft.note(
        "rotary positions and grouped queries are Hugging Face's; upstream's have been broken since December "
        "2024");
  }
}

}  // namespace

void translate_model(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  require(work, "model.sequence", "--seq-length");
  draft.otherwise("model.dropout", 0.1);
  draft.otherwise("model.attention_dropout", 0.1);
  translate_positions(work);
  if (draft.has("model.from")) return;  // its shape stands where the flags say nothing

  require(work, "model.layers", "--num-layers");
  require(work, "model.hidden", "--hidden-size");
  require(work, "model.heads", "--num-attention-heads");
  const Item* unfused = given.find("--no-bias-gelu-fusion --disable-bias-linear");
  if (unfused != nullptr && !draft.has("model.activation")) {
    draft.set("model.activation", "gelu", *unfused);
    draft.note("{} selects the exact GELU, as upstream; --openai-gelu keeps the tanh form", unfused->name);
  }
  if (given.is_on("--swiglu") && given.is_on("--use-rotary-position-embeddings") &&
      given.is_on("--disable-bias-linear") && draft.job().model.norm == model::NormKind::rms) {
    draft.otherwise("model.family", "llama");
    draft.otherwise("model.tied", true);
  }
}

void translate_data(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  if (draft.has("data.train_path") && !draft.has("data.path")) {
    if (given.find("--split") != nullptr)
      draft.note("--split has no effect: each split has files of its own");
    draft.replace("data.split", "", "");
  } else {
    require(work, "data.path", "--data-path");
    draft.otherwise("data.split", "969,30,1");
    for (const char* key : {"data.train_path", "data.valid_path", "data.test_path"}) {
      if (draft.has(key)) draft.note("{} has no effect beside --data-path", draft.find(key)->citation);
      draft.replace(key, "", "");
    }
  }
  draft.otherwise("data.order", "megatron");
  name_tokenizer(work);
  if (!draft.has("model.from") && !draft.has("model.vocabulary")) pad_vocabulary(work);

  if (given.is_on("--eod-mask-loss"))
    draft.note(
        "--eod-mask-loss: the loss is the mean over all unmasked tokens, not over micro-batches' means");
  if (given.is_on("--reset-attention-mask"))
    draft.note("--reset-attention-mask applies in every precision; upstream's fused kernels drop it");
  if (given.is_on("--reset-position-ids") && given.is_on("--use-rotary-position-embeddings"))
    draft.note("--reset-position-ids also resets rotary positions, which upstream does not");
}

}  // namespace lockstep::input::megatron
