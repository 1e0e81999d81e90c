// cuDNN's attention by its definition, behind the interface of attention_graph.cpp. graphs_test.cpp gives
// that file to the real library.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/random.hpp"
#include "cuda/attention_graph.hpp"
#include "cuda/runtime.hpp"
#include "device.hpp"

namespace lockstep::cuda {
namespace {

using namespace stand_in;

class Call {
 public:
  Call(const AttentionShape& shape, const std::array<const void*, kOperands>& operands) : shape_(shape) {
    const Index rows = shape.samples * shape.sequence;
    for (int operand = 0; operand < (shape.backward ? kMatrices : int{kDOut}); ++operand) {
      require(shape.strides[operand] % 8 == 0, "attention's rows begin on 16 bytes");
      const Index cols = (is_shared(operand) ? shape.kv_heads : shape.heads) * shape.head_size;
      data_[operand] = reach(operands[operand], 2 * ((rows - 1) * shape.strides[operand] + cols), 16);
    }
    data_[kStatistics] = reach(operands[kStatistics], 4 * rows * shape.heads, 16);
    if (shape.masked) data_[kMask] = reach(operands[kMask], 2 * rows * shape.sequence, 16);
    if (shape.dropout == 0) return;
    const auto number = [&](Operand operand) {
      return *reinterpret_cast<Index*>(reach(operands[operand], 8, 16));
    };
    key_ = RandomKey(number(kSeed)).at(number(kOffset));
  }

  void run(Index sample, Index kv_head) {
    const Index group = shape_.heads / shape_.kv_heads, size = shape_.head_size;
    sample_ = sample;
    d_k_.assign(shape_.sequence * size, 0);
    d_v_ = d_k_;
    for (head_ = kv_head * group; head_ < (kv_head + 1) * group; ++head_) {
      for (Index query = 0; query < shape_.sequence; ++query) attend(query);
    }
    head_ = kv_head * group;
    for (Index i = 0; shape_.backward && i < shape_.sequence * size; ++i) {
      write(kDK, i / size, i % size, d_k_[i]);
      write(kDV, i / size, i % size, d_v_[i]);
    }
  }

 private:
  static bool is_shared(int operand) {
    return operand == kK || operand == kV || operand == kDK || operand == kDV;
  }

  Index place(Operand operand, Index position) const {
    const Index head = is_shared(operand) ? head_ / (shape_.heads / shape_.kv_heads) : head_;
    return (sample_ * shape_.sequence + position) * shape_.strides[operand] + head * shape_.head_size;
  }
  void write(Operand operand, Index position, Index col, double value) const {
    write_element(data_[operand], shape_.precision, place(operand, position) + col, value);
  }
  double dot(Operand a, Index at_a, Operand b, Index at_b) const {
    const Index left = place(a, at_a), right = place(b, at_b);
    double sum = 0;
    for (Index c = 0; c < shape_.head_size; ++c)
      sum += read_element(data_[a], shape_.precision, left + c) *
             read_element(data_[b], shape_.precision, right + c);
    return sum;
  }
  void add(double factor, Operand operand, Index position, double* sums) const {
    const Index first = place(operand, position);
    for (Index c = 0; c < shape_.head_size; ++c)
      sums[c] += factor * read_element(data_[operand], shape_.precision, first + c);
  }

  void attend(Index query) {
    const Index first = shape_.window > 0 ? std::max<Index>(query + 1 - shape_.window, 0) : 0;
    const Index number = (sample_ * shape_.heads + head_) * shape_.sequence + query;
    const Index mask_row = (sample_ * shape_.sequence + query) * shape_.sequence;
    std::vector<double> powers(query + 1);
    double sum = 0;
    for (Index key = first; key <= query; ++key) {
      const double bias = shape_.masked ? read_element(data_[kMask], shape_.precision, mask_row + key) : 0;
      sum += powers[key] = std::exp(shape_.scale * dot(kQ, query, kK, key) + bias);
    }
    float& statistic = reinterpret_cast<float*>(data_[kStatistics])[number];
    if (!shape_.backward) statistic = static_cast<float>(std::log(sum));
    const double mean = shape_.backward ? dot(kOut, query, kDOut, query) : 0;
    std::vector<double> result(shape_.head_size);
    for (Index key = first; key <= query; ++key) {
      const double p = powers[key] / std::exp(double{statistic});
      const bool drops = static_cast<float>(key_.at(number).at(key).bits() >> 40) < shape_.dropout * 0x1p24F;
      const double kept = drops ? 0 : 1 / (1.0 - shape_.dropout);
      if (!shape_.backward) {
        add(p * kept, kV, key, result.data());
        continue;
      }
      const double d_dot = shape_.scale * p * (kept * dot(kDOut, query, kV, key) - mean);
      add(d_dot, kK, key, result.data());
      add(d_dot, kQ, query, &d_k_[key * shape_.head_size]);
      add(p * kept, kDOut, query, &d_v_[key * shape_.head_size]);
    }
    for (Index c = 0; c < shape_.head_size; ++c) write(shape_.backward ? kDQ : kOut, query, c, result[c]);
  }

  const AttentionShape& shape_;
  std::array<std::byte*, kOperands> data_{};
  RandomKey key_;
  Index sample_ = 0, head_ = 0;
  std::vector<double> d_k_, d_v_;
};

class DefinedGraphs final : public AttentionGraphs {
 public:
  const Built& build(const AttentionShape& /*shape*/) override { return built_; }

  void run(const AttentionShape& shape, const std::array<const void*, kOperands>& operands,
           Memory workspace) override {
    require(workspace.size >= built_.workspace, "cuDNN has the workspace that it asked for");
    require((shape.window > 0 ? shape.window : shape.sequence) <= setting("STAND_IN_WINDOW", shape.sequence),
            "cuDNN is told which keys it can skip");
    launch(kernel_stream(), [=] {
      std::memset(reach(workspace.data, workspace.size, 256), 0xff, workspace.size);
      Call call(shape, operands);
      for (Index i = 0; i < shape.samples * shape.kv_heads; ++i)
        call.run(i / shape.kv_heads, i % shape.kv_heads);
    });
  }

 private:
  Built built_{.workspace = 4096};
};

}  // namespace

std::unique_ptr<AttentionGraphs> AttentionGraphs::make(std::string_view /*described*/) {
  return std::make_unique<DefinedGraphs>();
}
std::string AttentionGraphs::version() { return ", a stand-in for cuDNN"; }

}  // namespace lockstep::cuda
