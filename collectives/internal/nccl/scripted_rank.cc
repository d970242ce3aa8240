// One rank for hosts_test.py. It joins, connects to every peer, and then does what its arguments
// say to one tensor. It prints each value that it reads, or else its first error.

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor {
namespace {

// So that no later call waits on the host. Ranks 0 and 1, 2 and 3 and so on get communicators.
void ConnectToAll(World& world) {
  const int size = world.size();
  const auto zeros = [&] { return Tensor::Zeros({2, 3}, DType::kF32, world.allocator()); };
  for (int shift = 1; shift < size; ++shift) {
    OrThrow(SendReceive(world, zeros(), (world.rank() + shift) % size, zeros(),
                        (world.rank() + size - shift) % size));
  }
  OrThrow(AllReduce(world, world.ranks(), zeros()));
  if (size % 2 == 0) {
    const Layout pairs = OrThrow(Layout::Parse(absl::StrCat("a=", size / 2, ",b=2:R,P")));
    OrThrow(OrThrow(DTensor::FromLocal(world, zeros(), pairs, {2, 3}))
                .Redistribute({Replicate{}, Replicate{}}));
  }
  OrThrow(world.Synchronize());
}

// One call, with a phase for each hop.
absl::Status PassAlong(World& world, const Tensor& tensor, const std::vector<int>& path) {
  Exchange exchange{.description = "a relay", .outputs = {{tensor.dtype(), tensor.shape()}}};
  const Exchange::Region whole{{Exchange::SlotId::kOutput, 0}, Box::Whole(tensor.shape())};
  for (size_t hop = 1; hop < path.size(); ++hop) {
    Exchange::Phase& phase = exchange.phases.emplace_back();
    if (path[hop - 1] == world.rank()) phase.sends.push_back({path[hop], whole});
    if (path[hop] == world.rank()) phase.receives.push_back({whole, {path[hop - 1]}});
  }
  return world.communicator().Run(*OrThrow(world.communicator().Prepare(exchange)), {}, {tensor});
}

// `step` is a verb, and then its ranks, if any.
void Do(std::string_view step, std::unique_ptr<World>& world, Tensor& tensor) {
  const std::vector<std::string> words = absl::StrSplit(step, ' ');
  const std::string& verb = words[0];
  std::vector<int> ranks;
  for (size_t i = 1; i < words.size(); ++i)
    ranks.push_back(static_cast<int>(OrThrow(ParseInteger(words[i], "a rank"))));
  if (verb == "send") return OrThrow(Send(*world, tensor, ranks[0]));
  if (verb == "receive") return OrThrow(Receive(*world, tensor, ranks[0]));
  if (verb == "relay") return OrThrow(PassAlong(*world, tensor, ranks));
  if (verb == "sum") return OrThrow(AllReduceInPlace(*world, ranks, tensor));
  if (verb == "avg") return OrThrow(AllReduceInPlace(*world, ranks, tensor, Reduction::kAvg));
  if (verb == "barrier") return OrThrow(Barrier(*world, ranks));
  if (verb == "synchronize") return OrThrow(world->Synchronize());
  if (verb == "fail") return OrThrow(world->Poison(absl::AbortedError("gave up")));
  if (verb == "leave") return world.reset();
  if (verb == "reshape") {
    tensor = tensor.Reshape({3, 2});
  } else if (verb == "read") {
    const float value = tensor.ToVector<float>()[0];
    std::cout << "read " << value << '\n';
  } else if (verb == "pause") {
    std::cout << "paused\n" << std::flush;
    std::cin.get();
  } else {
    throw Error(absl::InvalidArgumentError("unknown step " + verb));
  }
}

}  // namespace
}  // namespace dtensor

int main(int argc, char** argv) try {
  using namespace dtensor;
  std::unique_ptr<World> world = OrThrow(
      JoinWorld({.world = {.check_calls = EnvironmentVariable("CHECK_CALLS").has_value()}}));
  ConnectToAll(*world);
  Tensor tensor = Tensor::Full({2, 3}, world->rank() + 1, DType::kF32, world->allocator());
  for (int i = 1; i < argc; ++i) {
    try {
      Do(argv[i], world, tensor);
    } catch (const Error& error) {
      std::cout << argv[i] << " failed: " << error.status().message() << '\n';
      return 1;
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 2;
}
