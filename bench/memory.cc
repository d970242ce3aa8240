// Measures what a rank uses beyond its source and result, for a 2 GiB tensor under a 64 MiB budget:
// the growth of its arena's high-water mark, plus that of its private memory.

#include <atomic>
#include <cstdio>
#include <fstream>
#include <thread>

#include "dtensor/bench/suites.h"

namespace dtensor::bench {
namespace {

constexpr int64_t kBudget = 64 << 20;
constexpr int64_t kRows = 32768;
constexpr int64_t kColumns = 16384;

struct MemoryCase {
  const char* from;
  const char* to;
  int ranks;
  int ranks_per_host;
  bool caller_owns_source;
};

int64_t PrivateBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "RssAnon:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

// The kernel's own peak counts shared pages too, so this samples.
template <typename Work>
int64_t PrivateGrowthDuring(Work work) {
  const int64_t before = PrivateBytes();
  std::atomic<int64_t> peak = before;
  {
    const std::jthread sampler([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        peak = std::max(peak.load(), PrivateBytes());
      }
    });
    work();
  }
  return std::max(peak.load(), PrivateBytes()) - before;
}

template <typename Visit>
void ForEachElement(const DTensor& tensor, Visit visit) {
  for (const Piece& piece : tensor.Pieces()) {
    const Tensor view = tensor.LocalView(piece);
    for (int64_t row = 0; row < view.size(0); ++row) {
      float* elements = view.data<float>() + row * view.strides()[0];
      const int64_t first = (piece.box.offsets[0] + row) * 31 + piece.box.offsets[1];
      for (int64_t column = 0, count = view.size(1); column < count; ++column) {
        visit(elements[column], static_cast<float>(first + column));
      }
    }
  }
}

void Measure(World& world, const MemoryCase& which) {
  const Layout from = OrThrow(Layout::Parse(which.from));
  const Shape local_shape =
      OrThrow(BoundLayout::Create(from, {kRows, kColumns})).LocalShape(world.rank());
  const Tensor local = Tensor::Empty(
      local_shape, DType::kF32, which.caller_owns_source ? HeapAllocator() : world.allocator());
  const DTensor source = OrThrow(DTensor::FromLocal(world, local, from, {kRows, kColumns}));
  const DTensor result =
      OrThrow(DTensor::Empty(world, source.shape(), DType::kF32, OrThrow(Layout::Parse(which.to))));
  ForEachElement(source, [](float& element, float value) { element = value; });

  const int64_t arena_before = world.stats().arena_high_water_bytes;
  const int64_t private_bytes =
      PrivateGrowthDuring([&] { OrThrow(source.RedistributeInto(result)); });
  const int64_t arena_bytes = world.stats().arena_high_water_bytes - arena_before;

  int64_t wrong = 0;
  const auto addends = static_cast<float>(from.addend_count());
  ForEachElement(result,
                 [&](float element, float value) { wrong += element != value * addends ? 1 : 0; });
  if (wrong > 0) throw Error(absl::DataLossError("wrong result"));
  const Tensor own =
      Tensor::FromVector<int64_t>({3}, {arena_bytes, private_bytes, arena_bytes + private_bytes});
  const std::vector<int64_t> most =
      OrThrow(AllReduce(world, world.ranks(), own, Reduction::kMax)).ToVector<int64_t>();
  if (world.rank() != 0) return;
  std::printf(
      R"({"from": "%s", "to": "%s", "ranks_per_host": %d, "source": "%s", "budget": %ld, "arena": %ld, "private": %ld, "total": %ld})"
      "\n",
      which.from, which.to, which.ranks_per_host, which.caller_owns_source ? "heap" : "arena",
      kBudget, most[0], most[1], most[2]);
}

}  // namespace

void MeasureMemory() {
  for (const MemoryCase& which : {MemoryCase{"x=2:S(0)", "x=2:S(1)", 2, 2, false},
                                  {"x=2:S(0)", "x=2:S(1)", 2, 2, true},
                                  {"x=2:P", "y=2@2:S(1)", 4, 4, false},
                                  {"x=2:P", "y=2@2:S(1)", 4, 4, true},
                                  {"x=4:P", "x=4:S(0)", 4, 2, false}}) {
    OnRanks(which.ranks, [&](World& world) { Measure(world, which); },
            {.memory_budget = kBudget, .hosts = *Hosts::WithRanksPerHost(which.ranks_per_host)});
  }
}

}  // namespace dtensor::bench
