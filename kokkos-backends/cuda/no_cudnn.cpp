#include "cuda/attention_graph.hpp"

namespace lockstep::cuda {

std::unique_ptr<AttentionGraphs> AttentionGraphs::make(Memory /*workspace*/) { return nullptr; }
std::string AttentionGraphs::version() { return {}; }

}  // namespace lockstep::cuda
