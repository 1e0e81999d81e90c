#pragma once

#include <string>
#include <vector>

#include "interchange/config.hpp"
#include "model/family.hpp"

namespace lockstep::interchange {

// A tensor of a Hugging Face model, as rows of our parameters.
struct Counterpart {
  struct Piece {
    std::string parameter;
    Range rows;
  };

  std::string name;           // with the prefix
  std::vector<Piece> pieces;  // one below the other
  Index cols = 1;             // a vector is one column
  bool is_vector = false;
  bool is_transposed = false;   // then it has one piece, or is interleaved
  Index stacked = 0;            // experts, each of which has as many of the rows, and an index of its own
  bool is_depthwise = false;    // a convolution's [rows, 1, cols]
  bool is_interleaved = false;  // the rows of an expert's pieces take turns

  std::string module() const { return name.substr(0, name.rfind('.')); }
  // Of the module: q_proj.
  std::string last_name() const { return module().substr(module().rfind('.') + 1); }
  Index rows() const;
  std::vector<Index> shape() const;
  // Calls visit(the piece, its rows in this tensor).
  void for_each_piece(const auto& visit) const {
    Range place;
    for (const Piece& piece : pieces) visit(piece, place = {place.end, place.end + piece.rows.size()});
  }
};

// Of all parameters, in their order.
std::vector<Counterpart> counterparts(const model::Settings& settings,
                                      const model::Architecture& architecture);

constexpr const char* kTokenTable = "embedding.tokens";

}  // namespace lockstep::interchange
