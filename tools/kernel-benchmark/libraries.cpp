// The libraries are opened at run time, so that the build needs none of them.
#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <string>

#include "benchmarks.hpp"
#include "core/stopwatch.hpp"
#include "model/arena.hpp"

namespace lockstep::benchmark {
namespace {

struct Contender {
  std::string name;
  std::function<void(const ops::Product&)> multiply;
};

template <class Function>
Function* find(const char* library, const char* symbol) {
  void* const handle = dlopen(library, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  return handle == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(handle, symbol));
}

const float* floats(const ops::Factor& factor) { return factor.matrix.as<float>().data; }

std::vector<Contender> installed_libraries() {
  std::vector<Contender> found;
  using Long = std::int64_t;
  using Dnnl =
      int(char, char, Long, Long, Long, float, const float*, Long, const float*, Long, float, float*, Long);
  for (const char* library : {"libdnnl.so.3", "libdnnl.so.2"}) {
    Dnnl* const sgemm = find<Dnnl>(library, "dnnl_sgemm");
    if (sgemm == nullptr) continue;
    found.push_back({"oneDNN", [sgemm](const ops::Product& p) {
                       sgemm(p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.out.rows, p.out.cols,
                             p.a.cols(), 1, floats(p.a), p.a.matrix.stride, floats(p.b), p.b.matrix.stride, 0,
                             p.out.as<float>().data, p.out.stride);
                     }});
    break;
  }
  using Cblas =
      void(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
  for (const auto& [name, library] : {std::pair{"OpenBLAS", "libopenblas.so.0"}, {"BLIS", "libblis.so.4"}}) {
    Cblas* const sgemm = find<Cblas>(library, "cblas_sgemm");
    if (sgemm == nullptr) continue;
    found.push_back({name, [sgemm](const ops::Product& p) {
                       constexpr int kRowMajor = 101;
                       constexpr int kPlain = 111;  // and 112 is transposed
                       sgemm(kRowMajor, kPlain + p.a.transposed, kPlain + p.b.transposed, p.out.rows,
                             p.out.cols, p.a.cols(), 1, floats(p.a), p.a.matrix.stride, floats(p.b),
                             p.b.matrix.stride, 0, p.out.as<float>().data, p.out.stride);
                     }});
  }
  return found;
}

// A linear layer's matrices, laid out as in a step.
struct Layer {
  Tensor x, d_x, y, weight, d_weight;

  Layer(model::Arena& arena, Index in, Index out)
      : x(arena.per_token(in)),
        d_x(arena.per_token(in)),
        y(arena.per_token(out)),
        weight(dense(arena, out, in)),
        d_weight(dense(arena, out, in)) {}

  static Tensor dense(model::Arena& arena, Index rows, Index cols) {
    return dense_tensor(reinterpret_cast<std::byte*>(arena.floats(rows * cols).data), Precision::fp32, rows,
                        cols);
  }
};

}  // namespace

void compare_libraries(const plan::Machine& machine, const Job& job) {
  const ops::Kernels& kernels = machine.kernels();
  std::vector<Contender> contenders = installed_libraries();
  contenders.insert(contenders.begin(),
                    {"Lockstep", [&](const ops::Product& product) { kernels.matmul(product); }});
  fmt::print("Share of peak, over a layer's three products.\n\n| tokens x in x out |");
  for (const Contender& contender : contenders) fmt::print(" {} |", contender.name);
  fmt::print("\n|---|");
  for (std::size_t column = 0; column < contenders.size(); ++column) fmt::print("--:|");

  const Index tokens = job.train.micro_batch * job.model.sequence;
  const Index hidden = job.model.hidden;
  const Index ffn = job.model.ffn_hidden;
  for (const auto& [in, out] : {std::pair{hidden, job.model.query_width() + 2 * job.model.kv_width()},
                                {job.model.query_width(), hidden},
                                {hidden, ffn},
                                {ffn, hidden},
                                {hidden, job.model.vocabulary}}) {
    const model::BatchShape shape{1, tokens, Precision::fp32, ops::Target::cpu};
    model::Arena counter(shape);
    Layer layer(counter, in, out);
    const ops::Allocation memory("benchmark::layer", counter.used());
    kernels.fill_normal(RandomKey(1), 0, 0, 1, vector_of<float>(memory.memory()));
    model::Arena arena(shape, memory.memory());
    layer = Layer(arena, in, out);
    const double flops = 6.0 * tokens * in * out;
    const Index repeats = 1 + static_cast<Index>(0.1 * *machine.peak() / flops);
    std::vector<std::vector<double>> shares(contenders.size());
    for (int round = 0; round < 5; ++round) {
      const double peak = *ops::measure_peak(machine.instruction_set(), 0.1);
      for (std::size_t i = 0; i < contenders.size(); ++i) {
        const Stopwatch watch;
        for (Index repeat = 0; repeat < repeats; ++repeat) {
          contenders[i].multiply({ops::plain(layer.x), ops::transposed(layer.weight), layer.y});
          contenders[i].multiply({ops::plain(layer.y), ops::plain(layer.weight), layer.d_x});
          contenders[i].multiply({ops::transposed(layer.y), ops::plain(layer.x), layer.d_weight});
        }
        shares[i].push_back(flops * repeats / watch.seconds() / peak);
      }
    }
    fmt::print("\n| {} x {} x {} |", tokens, in, out);
    for (const std::vector<double>& share : shares) fmt::print(" {:.0f}% |", 100 * median(share));
  }
  fmt::print("\n");
}

}  // namespace lockstep::benchmark
