#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/tokens/corpus.hpp"
#include "input/text.hpp"
#include "megatron/rules.hpp"
#include "text/sentencepiece.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::megatron {
namespace {

namespace fs = std::filesystem;

constexpr Index kMostTokens = 1 << 24;
constexpr std::size_t kMostModelBytes = 32 << 20;  // 256,000 pieces take 4 MiB

std::optional<text::SentencePieces> parse_model_file(const Item& flag, const std::string& path) {
  try {
    return text::parse_sentencepiece(read_file(path, kMostModelBytes));
  } catch (const std::system_error& error) {
    flag.refuse(fmt::format("cannot be read: {}: {}; give the path of a readable tokenizer.model", path,
                            error.code().message()));
  }
}

text::SentencePieces read_sentencepiece(const Item& flag, const std::string& path) {
  if (std::optional<text::SentencePieces> model = parse_model_file(flag, path)) return std::move(*model);
  flag.refuse(
      "is not a whole SentencePiece model of up to 32 MiB; copy it again, or give a tokenizer.json with "
      "--tokenizer-type HFTokenizer");
}

// Upstream's plain SentencePieceTokenizer appends the special tokens that the model lacks.
void add_special_pieces(text::SentencePieces& model) {
  const auto id_of = [&](const char* piece) {
    const Index id =
        std::ranges::find(model.pieces, piece, &text::SentencePieces::Piece::text) - model.pieces.begin();
    if (id == std::ssize(model.pieces)) model.pieces.push_back({piece});
    return id;
  };
  for (const char* piece : {"<CLS>", "<SEP>", "<EOD>", "<MASK>"}) id_of(piece);
  if (!model.padding) id_of("<PAD>");
  if (!model.begin) id_of("<BOS>");
  if (!model.end) id_of("<EOS>");
  model.end = id_of("<EOD>");
}

// Whether the flag's file or directory opens as a tokenizer with just these ids.
bool can_be_carried(const Item& flag, const text::SentencePieces& model) try {
  const auto tokenizer = text::open_tokenizer(flag.path());
  return tokenizer->vocabulary() == std::ssize(model.pieces) && tokenizer->end_of_document() == model.end;
} catch (const InputError&) {
  return false;
}

// Training takes two numbers from a tokenizer. Returns the size, and sets the end of a document.
Index use_sentencepiece(Rules& rules, const Item& flag, const std::string& path, bool adds_special_pieces) {
  text::SentencePieces model = read_sentencepiece(flag, path);
  if (adds_special_pieces) add_special_pieces(model);
  if (model.end) rules.draft.set("data.end_of_document", *model.end, flag);
  if (!adds_special_pieces && can_be_carried(flag, model)) {
    rules.draft.pass_on(&flag, "data.tokenizer");
  } else {
    rules.draft.note(
        "{} is SentencePiece's: it gives the size and the end of a document, and is not exported",
        flag.citation);
  }
  return std::ssize(model.pieces);
}

// Sets data.tokenizer if the flags name one that checkpoints can carry. Of any other, returns the size.
std::optional<Index> name_tokenizer(Rules& rules) {
  const Given& given = rules.given;
  const Item* type = given.find("--tokenizer-type");
  const std::string kind = input::folded(given.text("--tokenizer-type"));
  const Item* model = given.find("--tokenizer-model");
  const Item* size = given.find("--vocab-size");
  if (kind.starts_with("bert")) type->refuse("is not supported: it has no end of a document; use a GPT's");
  if (kind == "nulltokenizer") {
    if (size == nullptr) type->refuse("needs --vocab-size; add it");
    rules.draft.set("data.end_of_document", size->count_within(1, kMostTokens), *size);
    return size->count() + 1;
  }
  const Item* vocabulary = given.find("--vocab-file");
  const Item* merges = given.find("--merge-file");
  const bool is_pair = kind == "gpt2bpetokenizer" || (type == nullptr && model == nullptr);
  if (is_pair && vocabulary == nullptr && merges == nullptr)
    return size != nullptr ? std::optional(size->count_within(1, kMostTokens)) : std::nullopt;

  if (size != nullptr) rules.draft.note("{} has no effect beside a tokenizer's files", size->citation);
  if (is_pair) {
    if (merges == nullptr) vocabulary->refuse("needs --merge-file; add it");
    if (vocabulary == nullptr) merges->refuse("needs --vocab-file; add it");
    rules.draft.replace("data.tokenizer", text::name_of_pair(vocabulary->text(), merges->text()),
                        vocabulary->citation + ' ' + merges->citation);
    return std::nullopt;
  }
  if (model == nullptr) type->refuse("needs --tokenizer-model; add it");
  const fs::path path = model->path();
  if (type != nullptr ? kind != "hftokenizer" : path.extension() == ".model")
    return use_sentencepiece(rules, *model, path, kind == "sentencepiecetokenizer");
  std::error_code unreadable;
  if (const fs::path inside = path / "tokenizer.model"; fs::is_regular_file(inside, unreadable)) {
    // Llama 3 has tiktoken's file under that name.
    if (parse_model_file(*model, inside))
      return use_sentencepiece(rules, *model, inside, /*adds_special_pieces=*/false);
  }
  rules.draft.pass_on(model, "data.tokenizer");
  return std::nullopt;
}

Index size_of_tokenizer(const Rules& rules, std::optional<Index> from_flags) {
  if (const Assignment* tokenizer = rules.draft.find("data.tokenizer")) {
    try {
      return text::open_tokenizer(tokenizer->value)->vocabulary();
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} cannot be used: {}", tokenizer->citation, error.what()));
    }
  }
  if (from_flags) return *from_flags;
  if (const std::optional<Index> recorded = data::Corpus(rules.draft.job().data).vocabulary())
    return *recorded;
  throw InputError("the dataset does not record its tokenizer; give --vocab-file and --merge-file");
}

}  // namespace

void Rules::translate_tokenizer() {
  const std::optional<Index> size = name_tokenizer(*this);
  if (draft.has("model.from") || draft.has("model.vocabulary")) return;
  // The dataset would be asked next, by settings that may be among the problems.
  if (!size && !draft.has("data.tokenizer") && !problems.all().empty()) return;
  const Item* grain = given.find("--make-vocab-size-divisible-by");
  const Index multiple = (grain != nullptr ? grain->count_within(1, 1 << 20) : 128) * tensor_ranks();
  draft.otherwise("model.vocabulary", round_up(size_of_tokenizer(*this, size), multiple));
}

}  // namespace lockstep::megatron
