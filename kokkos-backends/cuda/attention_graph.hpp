#pragma once

#include <array>
#include <compare>
#include <memory>
#include <string>

#include "core/view.hpp"

// cuDNN's fused attention. Its headers take minutes to compile, so this is all that sees them.
namespace lockstep::cuda {

enum Operand { kQ, kK, kV, kOut, kDOut, kDQ, kDK, kDV, kStatistics, kSeed, kOffset, kOperands };

// The first operands are matrices, [samples * sequence, heads * head size], whose rows begin on 16 bytes.
// kStatistics is fp32 [samples, heads, sequence]: the natural logarithm of each softmax's denominator. kSeed
// and kOffset are one int64 each, and key the dropout. All are on the device.
constexpr int kMatrices = kStatistics;

struct AttentionShape {
  Precision precision;
  Index samples, heads, kv_heads, sequence, head_size;
  Index window;  // 0: none
  float scale;
  float dropout;
  bool backward;
  bool deterministic;
  std::array<Index, kMatrices> strides;

  auto operator<=>(const AttentionShape&) const = default;
};

class AttentionGraphs {
 public:
  // Null in a build without cuDNN.
  static std::unique_ptr<AttentionGraphs> make(Memory workspace);
  // It begins with a comma unless it is empty.
  static std::string version();

  virtual ~AttentionGraphs() = default;

  // Builds the shape's kernels, once. Returns why cuDNN refuses it, or nothing.
  virtual const std::string& refusal(const AttentionShape& shape) = 0;
  // For a shape that was not refused. Operands that it does not have are null.
  virtual void run(const AttentionShape& shape, const std::array<const void*, kOperands>& operands) = 0;
};

}  // namespace lockstep::cuda
