// Times one server rank's plan for DeepSeek-V3, from a trainer of 1,024 ranks to a server of 256.
// It starts from the tensors' names and the layouts' text.

#include <chrono>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "dtensor/sync/link_summary.h"
#include "dtensor/tensor/error.h"

namespace dtensor::bench {
namespace {

// As Hugging Face names them, with one tensor for each expert.
std::vector<TensorDescription> DeepSeekV3() {
  constexpr int64_t kHidden = 7168;
  std::vector<TensorDescription> tensors;
  const auto add = [&](const std::string& name, const Shape& shape) {
    tensors.push_back({name + ".weight", shape, DType::kBF16});
  };
  const auto add_mlp = [&](const std::string& name, int64_t width) {
    add(name + "gate_proj", {width, kHidden});
    add(name + "up_proj", {width, kHidden});
    add(name + "down_proj", {kHidden, width});
  };
  add("model.embed_tokens", {129280, kHidden});
  add("lm_head", {129280, kHidden});
  add("model.norm", {kHidden});
  for (int number = 0; number < 61; ++number) {
    const std::string layer = absl::StrCat("model.layers.", number, ".");
    for (const auto& [name, shape] : {std::pair<const char*, Shape>{"input_layernorm", {kHidden}},
                                      {"post_attention_layernorm", {kHidden}},
                                      {"self_attn.q_a_proj", {1536, kHidden}},
                                      {"self_attn.q_a_layernorm", {1536}},
                                      {"self_attn.q_b_proj", {24576, 1536}},
                                      {"self_attn.kv_a_proj_with_mqa", {576, kHidden}},
                                      {"self_attn.kv_a_layernorm", {512}},
                                      {"self_attn.kv_b_proj", {32768, 512}},
                                      {"self_attn.o_proj", {kHidden, 16384}}}) {
      add(layer + name, shape);
    }
    if (number < 3) {
      add_mlp(layer + "mlp.", 18432);
      continue;
    }
    add(layer + "mlp.gate", {256, kHidden});
    add_mlp(layer + "mlp.shared_experts.", 2048);
    for (int expert = 0; expert < 256; ++expert)
      add_mlp(absl::StrCat(layer, "mlp.experts.", expert, "."), 2048);
  }
  return tensors;
}

// One expert on each rank, and the rest in 32 replicas of tp=8.
constexpr const char* kServer = R"json({"mesh": "dp=32,tp=8", "tensors": [
    {"match": "*.experts.*", "placements": ["S(0)", "S(0)"]},
    {"match": "*.o_proj.*", "placements": ["R", "S(1)"]},
    {"match": "*.down_proj.*", "placements": ["R", "S(1)"]},
    {"match": "*norm.weight", "placements": ["R", "R"]},
    {"match": "*_a_proj*", "placements": ["R", "R"]},
    {"match": "*.gate.weight", "placements": ["R", "R"]},
    {"match": "*", "placements": ["R", "S(0)"]}]})json";
constexpr const char* kStack = R"([{"stack": "{p}.experts.{#}.{w}", "into": "{p}.experts.{w}"}])";

void Measure() {
  const std::vector<TensorDescription> tensors = DeepSeekV3();
  const auto start = std::chrono::steady_clock::now();
  TensorList list = OrThrow(TensorList::Create(tensors));
  const LinkSummary summary = OrThrow(SummariseLink(
      list.Tensors(), OrThrow(list.LayOut("fsdp=1024:S(0)")),
      {.layout = kServer, .transforms = {kStack}}, {.ranks_per_host = 8, .rank = 101}));
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf(R"({"tensors": %zu, "seconds": %.3f, "bytes_received": %ld, "lower_bound": %ld})"
              "\n",
              tensors.size(), seconds.count(), summary.bytes_from_publisher + summary.bytes_relayed,
              summary.bytes_held);
}

}  // namespace
}  // namespace dtensor::bench

int main() try { dtensor::bench::Measure(); } catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
