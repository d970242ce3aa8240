// One rank of a job in which a seeded fault happens, for faults.py. The ranks make checked calls
// until one fails, and each then prints a line of JSON.
//
// Usage: fault_rank SEED none|kill|stall|diverge RANKS_PER_HOST [THREADS]

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/collectives/run_ranks.h"
#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor::testing {
namespace {

constexpr int kLatestFaultyStep = 12;
constexpr int kMostSteps = 1'000'000;

void Report(int rank, std::string_view event, std::string_view text = "") {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  const std::string line =
      absl::StrFormat(R"({"rank": %d, "pid": %d, "time": %.6f, "event": "%s", "text": %s})"
                      "\n",
                      rank, getpid(), now.count(), event, JsonQuoted(text));
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) std::abort();
}

// No two steps in a row are the same call, or have the same values.
void Step(World& world, uint32_t seed, int step) {
  std::mt19937 random(seed * 1000 + step);
  const int size = world.size();
  const int64_t rows = size * (random() % 3 == 0 ? 40 : 1);
  const int64_t columns = size * (2 * (1 + random() % 60) + step % 2);
  const auto layout = [&](const char* placement) {
    return OrThrow(Layout::Parse(absl::StrCat("a=", size, ":", placement)));
  };
  constexpr std::pair<const char*, const char*> kMoves[] = {
      {"S(0)", "R"}, {"S(1)", "R"}, {"S(0)", "S(1)"}, {"P", "R"}, {"P", "S(1)"}};
  const auto [from, to] = kMoves[random() % std::size(kMoves)];
  const auto whole_times = [&](int factor) {
    const Tensor whole = Tensor::Empty({rows, columns}, DType::kI32);
    for (int i = 0; i < rows * columns; ++i) whole.data<int32_t>()[i] = (i + step) * factor;
    return whole;
  };
  const Shape shape = {rows, columns};
  const Box held = OrThrow(BoundLayout::Create(layout(from), shape)).Pieces(world.rank())[0].box;
  const Tensor local =
      whole_times(1).Slice(held).Clone(random() % 4 == 0 ? HeapAllocator() : world.allocator());
  const DTensor source = OrThrow(DTensor::FromLocal(world, local, layout(from), shape));
  const DTensor result = OrThrow(random() % 2 == 0 ? source.Redistribute(layout(to))
                                                   : source.RedistributeAsync(layout(to)).Wait());
  const Tensor expected = whole_times(*from == 'P' ? size : 1).Slice(result.Pieces()[0].box);
  if (result.local().ToVector<int32_t>() != expected.ToVector<int32_t>())
    Report(world.rank(), "wrong");
}

void Strike(World& world, std::string_view fault, std::chrono::microseconds delay, bool is_thread) {
  const int rank = world.rank();
  if (is_thread) {
    Report(rank, "fault");
    if (fault == "kill") throw std::runtime_error("died");
    while (world.status().ok()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return;
  }
  // From another thread, so that it may come in the middle of a call.
  std::thread([=, signal = fault == "kill" ? SIGKILL : SIGSTOP] {
    std::this_thread::sleep_for(delay);
    Report(rank, "fault");
    kill(getpid(), signal);
  }).detach();
}

absl::Status RunRank(World& world, uint32_t seed, std::string_view fault, bool is_thread) try {
  std::mt19937 random(seed);
  const bool is_victim = static_cast<int>(random() % world.size()) == world.rank();
  const int faulty_step = static_cast<int>(random() % kLatestFaultyStep);
  const std::chrono::microseconds delay(random() % 3000);
  OrThrow(Barrier(world, world.ranks()));
  for (int step = 0; step < (fault == "none" ? kLatestFaultyStep : kMostSteps); ++step) {
    if (is_victim && step == faulty_step && fault == "diverge") {
      Report(world.rank(), "fault");
      // It skips a call, or makes one too many.
      if (seed % 2 == 0) continue;
      OrThrow(Barrier(world, world.ranks()));
    } else if (is_victim && step == faulty_step && fault != "none") {
      Strike(world, fault, delay, is_thread);
    }
    Step(world, seed, step);
  }
  Report(world.rank(), "done");
  return world.Synchronize();
} catch (const std::exception& error) {
  absl::Status first = world.Poison(absl::AbortedError(error.what()));
  Report(world.rank(), "error", first.message());
  return first;
}

}  // namespace
}  // namespace dtensor::testing

int main(int argc, char** argv) try {
  using namespace dtensor;
  if (argc < 4) return 2;
  const auto seed = static_cast<uint32_t>(OrThrow(ParseInteger(argv[1], "SEED")));
  WorldOptions options{
      .memory_budget = seed % 5 == 0 ? 256 << 10 : 256 << 20,
      .hosts = OrThrow(Hosts::WithRanksPerHost(OrThrow(ParseInteger(argv[3], "RANKS_PER_HOST")))),
      .check_calls = true};
  const auto body = [&](World& world) { return testing::RunRank(world, seed, argv[2], argc > 4); };
  if (argc == 4) return body(*OrThrow(JoinWorld({.world = options}))).ok() ? 0 : 1;
  options.timeout = OrThrow(ParseTimeout(EnvironmentVariable("DTENSOR_TIMEOUT").value_or("60")));
  const auto threads = static_cast<int>(OrThrow(ParseInteger(argv[4], "THREADS")));
  return RunRanks(threads, body, {.mode = RunOptions::Mode::kThreads, .world = options}).ok() ? 0
                                                                                              : 1;
} catch (const std::exception& error) {
  dtensor::testing::Report(-1, "error", error.what());
  return 1;
}
