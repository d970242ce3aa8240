// Times the planner at cluster scale. Every figure starts from the layouts' text, with no cache.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "dtensor/placement/layout_rules.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/plan_file.h"
#include "dtensor/tensor/error.h"

namespace dtensor::bench {
namespace {

template <typename Work>
double MedianSeconds(int repeats, Work work) {
  std::vector<double> times;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

PlanOptions OptionsFor(int ranks_per_host) {
  return {.hosts = ranks_per_host > 0 ? *Hosts::WithRanksPerHost(ranks_per_host) : Hosts()};
}

void MeasureOneTensor(const char* from, const char* to, int64_t side = 16384) {
  for (const int ranks_per_host : {0, 8}) {
    PlanOptions options = OptionsFor(ranks_per_host);
    // So that a share is one round.
    options.memory_budget = int64_t{1} << 40;
    const auto plan = [&] {
      return OrThrow(Plan::Create({side, side}, DType::kBF16, OrThrow(Layout::Parse(from)),
                                  OrThrow(Layout::Parse(to)), options));
    };
    double share = 0;
    for (const int rank : {0, 9001}) {
      const auto list = [&] { plan().ForEachTransferOf(rank, 0, [](const Transfer&) {}); };
      share = std::max(share, MedianSeconds(5, list));
    }
    const double summary = MedianSeconds(1, [&] { OrThrow(PlanReport::Create({plan()})); });
    std::printf(
        R"({"from": "%s", "to": "%s", "ranks_per_host": %d, "share_ms": %.2f, "summary_s": %.3f})"
        "\n",
        from, to, ranks_per_host, share * 1e3, summary);
  }
}

std::vector<std::pair<std::string, Shape>> Llama405B() {
  constexpr int64_t kHidden = 16384;
  constexpr int64_t kMlp = 53248;
  constexpr int64_t kKeys = 8 * 128;
  constexpr int64_t kVocabulary = 128256;
  std::vector<std::pair<std::string, Shape>> tensors = {
      {"embed_tokens.weight", {kVocabulary, kHidden}},
      {"norm.weight", {kHidden}},
      {"lm_head.weight", {kVocabulary, kHidden}}};
  const std::pair<const char*, Shape> layer[] = {
      {"q_proj", {kHidden, kHidden}},         {"k_proj", {kKeys, kHidden}},
      {"v_proj", {kKeys, kHidden}},           {"o_proj", {kHidden, kHidden}},
      {"gate_proj", {kMlp, kHidden}},         {"up_proj", {kMlp, kHidden}},
      {"down_proj", {kHidden, kMlp}},         {"input_layernorm", {kHidden}},
      {"post_attention_layernorm", {kHidden}}};
  for (int number = 0; number < 126; ++number) {
    for (const auto& [name, shape] : layer) {
      tensors.emplace_back(absl::StrCat("layers.", number, ".", name, ".weight"), shape);
    }
  }
  return tensors;
}

// Plans, counts and writes as JSON.
void MeasureModel() {
  PlanSummary summary;
  const double seconds = MedianSeconds(3, [&] {
    const LayoutRules from = OrThrow(LayoutRules::Load("examples/llama_trainer.json"));
    const LayoutRules to = OrThrow(LayoutRules::Load("examples/llama_server.json"));
    PlanFile file{.options = OptionsFor(8)};
    BatchPlanner planner(file.options);
    for (const auto& [name, shape] : Llama405B()) {
      file.names.push_back(name);
      file.plans.push_back(OrThrow(
          planner.PlanFor(shape, DType::kBF16, OrThrow(from.Find(name)), OrThrow(to.Find(name)))));
    }
    const PlanReport report = OrThrow(PlanReport::Create(file.plans));
    std::ostringstream json;
    file.Write(report, {}, json);
    summary = report.summary;
  });
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf(
      R"({"model": "Llama-3.1-405B", "seconds": %.3f, "peak_mib": %ld, "bytes_received": %ld, "lower_bound": %ld})"
      "\n",
      seconds, usage.ru_maxrss / 1024, summary.bytes_received, *summary.lower_bound);
}

}  // namespace
}  // namespace dtensor::bench

int main() try {
  dtensor::bench::MeasureModel();  // First, so that the peak memory is its own.
  for (const auto& [from, to] :
       {std::pair{"x=16384:S(0)", "x=16384:R"},
        {"x=16384:S(0)", "x=16384:S(1)"},
        {"x=16384:P", "x=16384:R"},
        {"x=16384:P", "x=16384:S(0)"},
        {"x=1:R", "x=16384:R"},
        {"x=2:P", "x=16384:R"},
        {"x=16384:P", "x=16384:P(max)"},
        {"a=8192,b=2:S(0),R", "a=8192,b=2:R,R"},
        {"dp=2048,tp=8:S(0),S(1)", "dp=2048,tp=8:R,S(0)"},
        {"dp=2048,tp=8:S(0),R", "dp=2048,tp=8:S(1),R"},
        {"dp=2048,tp=8:S(0),P", "dp=2048,tp=8:S(1),S(1)"},
        {"a=128,b=128:P,S(0)", "a=128,b=128:S(1),S(1)"},
        {"fsdp=2048,tp=8:S(0),S(0)", "replica=1024,tp=16:R,S(1)"},
        {"dp=2,fsdp=1024,tp=8:R,S(0),S(0)", "replica=1024,tp=16:R,S(1)"}}) {
    dtensor::bench::MeasureOneTensor(from, to);
  }
  dtensor::bench::MeasureOneTensor("x=131072:S(0)", "x=131072:S(1)", 131072);
  dtensor::bench::MeasureOneTensor("x=131072:P", "x=131072:R", 131072);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
