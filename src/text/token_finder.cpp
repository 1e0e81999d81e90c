#include "text/token_finder.hpp"

#include <algorithm>
#include <string>

#include "text/encoding.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

unsigned char byte_at(std::string_view text, std::size_t at) { return static_cast<unsigned char>(text[at]); }

std::size_t pair_before(std::string_view text, std::size_t at) {
  return byte_at(text, at - 1) << 8 | byte_at(text, at);
}

bool touches_word(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin > 0 && is_word_character(character_before(text, begin).code)) ||
         (end < text.size() && is_word_character(character_at(text, end).code));
}

}  // namespace

std::int32_t TokenFinder::child_of(std::int32_t node, char byte) const {
  std::int32_t child = nodes_[node].first_child;
  while (child != 0 && nodes_[child].byte != byte) child = nodes_[child].sibling;
  return child;
}

void TokenFinder::add(std::string_view content, const AddedToken& token) {
  if (content.empty()) return;
  const auto add_node = [&](Node node) {
    nodes_.push_back(node);
    return static_cast<std::int32_t>(nodes_.size() - 1);
  };
  std::int32_t& root = roots_[byte_at(content, 0)];
  if (root == 0) root = add_node({});
  std::int32_t node = root;
  for (std::size_t at = 1; at < content.size(); ++at) {
    neighbours_.set(pair_before(content, at));
    std::int32_t child = child_of(node, content[at]);
    if (child == 0) {
      child = add_node({.sibling = nodes_[node].first_child, .byte = content[at]});
      nodes_[node].first_child = child;
    }
    node = child;
  }
  nodes_[node].token = &token;
  last_bytes_.set(byte_at(content, content.size() - 1));
  strips_ = strips_ || token.lstrip || token.rstrip;
  has_single_words_ = has_single_words_ || token.single_word;
}

std::optional<TokenFinder::Found> TokenFinder::find(std::string_view text, const Found& last) const {
  if (nodes_.size() == 1) return std::nullopt;
  for (std::size_t at = last.end_of_content; at < text.size(); ++at) {
    const AddedToken* token = nullptr;
    std::size_t end = 0;
    std::int32_t node = roots_[byte_at(text, at)];
    for (std::size_t read = at + 1; node != 0; ++read) {
      if (nodes_[node].token != nullptr) {
        token = nodes_[node].token;
        end = read;
      }
      node = read < text.size() ? child_of(node, text[read]) : 0;
    }
    if (token == nullptr) continue;
    if (token->single_word && touches_word(text, at, end)) {
      at = end - 1;
      continue;
    }
    // A token of white space is found even where the last one has stripped it.
    Found found{token->id, at, end, end};
    if (token->rstrip) found.end = skip_spaces(text, std::max(end, last.end));
    if (token->lstrip) {
      found.begin = last.end + skip_spaces_back(text.substr(last.end), at - std::min(at, last.end));
    }
    if (found.begin < found.end) return found;
    at = end - 1;
  }
  return std::nullopt;
}

bool TokenFinder::ignores_cut(const Cut& cut, bool starts_matter) const {
  std::string text;
  append_character(text, cut.before);
  const std::size_t at = text.size();
  append_character(text, cut.after);
  if (neighbours_[pair_before(text, at)]) return false;
  if (strips_ && character_at(text, 0).kind == Kind::space) return false;
  if (has_single_words_ && roots_[byte_at(text, at)] != 0) return false;
  return !(starts_matter || strips_ || has_single_words_) || !last_bytes_[byte_at(text, at - 1)];
}

}  // namespace lockstep::text
