// A rank of a trainer or of a server, for sync_faults_test.py to kill and stop. It runs for ever,
// and its rank 0 prints each step.
//
// sync_rank publish NAME MEET FIRST_STEP SNAPSHOTS
// sync_rank pull NAME MEET LAYOUT MEMORY host|network

#include <iostream>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/sync/publisher.h"
#include "dtensor/sync/subscriber.h"

namespace dtensor::testing {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

constexpr int kServers = 3;
constexpr int64_t kRows = 1024, kColumns = 512;

// One element in 16 changes at each step, or at every fifth step all of them.
int32_t ValueAt(int64_t element, int64_t step) {
  return static_cast<int32_t>(element + (step + element % 16) / 16 * 1009 + step / 5 * 31);
}

template <typename Visit>
void ForEachElement(const DTensor& tensor, Visit visit) {
  int32_t* next = tensor.local().data<int32_t>();
  const Box box = tensor.Pieces().front().box;
  for (int64_t row = box.offsets[0]; row < box.end(0); ++row) {
    for (int64_t column = box.offsets[1]; column < box.end(1); ++column)
      visit(*next++, row * kColumns + column);
  }
}

DTensor MakeWeight(World& world, const std::string& layout) {
  return OrThrow(
      DTensor::Zeros(world, {kRows, kColumns}, DType::kI32, OrThrow(Layout::Parse(layout))));
}

void Say(World& world, const std::string& line) {
  if (world.rank() == 0) std::cout << line + "\n" << std::flush;
}

void Train(World& world, const Words& words) {
  const DTensor weight = MakeWeight(world, absl::StrCat("x=", world.size(), ":S(0)"));
  Publisher publisher = OrThrow(Publisher::Create(
      world, words[2], StateDict{{"w", weight}},
      {.meet = words[3], .snapshots = std::stoi(words[5]), .memory_budget = 1 << 20}));
  // With no snapshots, some pulls are cut short. On a busy machine the others need longer.
  std::chrono::milliseconds patience = 100ms;
  for (int64_t step = std::stoll(words[4]);; ++step) {
    ForEachElement(weight,
                   [&](int32_t& value, int64_t element) { value = ValueAt(element, step); });
    const int takers = OrThrow(publisher.Publish(step, step % 3 == 0 ? 3ms : patience));
    if (step % 3 != 0) patience = takers == kServers ? 100ms : std::min(patience * 5 / 4, 3000ms);
    Say(world, absl::StrCat(step));
    std::this_thread::sleep_for(step % 4 * 4ms);
  }
}

void Serve(World& world, const Words& words) {
  const DTensor weight = MakeWeight(world, words[4]);
  Subscriber subscriber =
      OrThrow(Subscriber::Create(world, words[2], StateDict{{"w", weight}},
                                 {.meet = words[3],
                                  .memory_budget = OrThrow(ParseBytes(words[5])),
                                  .shares_memory = words[6] == "host"}));
  for (;;) {
    const std::optional<int64_t> before = subscriber.version();
    const absl::StatusOr<int64_t> step = subscriber.Pull(50ms);
    OrThrow(world.status());
    const std::optional<int64_t> version = subscriber.version();
    bool is_true = step.ok() ? version == *step && *step > before.value_or(-1)
                   : absl::IsDeadlineExceeded(step.status())
                       ? version == before
                       : absl::IsUnavailable(step.status()) && !version;
    if (version)
      ForEachElement(weight, [&](int32_t value, int64_t element) {
        is_true &= value == ValueAt(element, *version);
      });
    const auto all = OrThrow(AllGather(world, world.ranks(),
                                       Tensor::Full({1}, version.value_or(-1), DType::kI64)))
                         .ToVector<int64_t>();
    if (!is_true || std::ranges::count(all, all[0]) != world.size()) {
      std::cout << "wrong: version " << version.value_or(-1) << " after " << step.status() << '\n'
                << std::flush;
    } else if (step.ok() || version != before) {
      Say(world, version ? absl::StrCat(*version) : "mixed");
    }
  }
}

}  // namespace
}  // namespace dtensor::testing

int main(int argc, char** argv) try {
  using namespace dtensor;
  const testing::Words words(argv, argv + argc);
  const auto world = OrThrow(
      JoinWorld({.backend = Backend::kShm, .world = {.compute_threads = 1}, .announce = false}));
  (words.at(1) == "publish" ? testing::Train : testing::Serve)(*world, words);
} catch (const std::exception& error) {
  std::cout << "ended: " << error.what() << '\n';
  return 1;
}
