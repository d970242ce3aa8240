#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "dtensor/checkpoint/reshard.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/collectives/join.h"
#include "dtensor/sync/link_summary.h"
#include "dtensor/sync/publisher.h"
#include "dtensor/sync/save_published.h"
#include "dtensor/sync/subscriber.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/gpu/fakes.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/sync_channel.h"

namespace dtensor::testing {
namespace {

using namespace std::chrono_literals;
using Wholes = std::map<std::string, Tensor>;

#ifdef __SANITIZE_THREAD__
// UCX has a thread of its own, and isn't built for ThreadSanitizer.
constexpr bool kNetworks[] = {false};
#else
constexpr bool kNetworks[] = {false, true};
#endif

void OnThreads(int count, const RankBody& body) {
  EXPECT_OK(RunRanks(count, body, {.mode = RunOptions::Mode::kThreads}));
}

// With `first_gpu`, a job on NCCL that has the fake GPUs from that one on.
void OnJob(int count, std::optional<int> first_gpu, const RankBody& body) {
  if (!first_gpu) return OnThreads(count, body);
  const std::string name = std::to_string(std::random_device()());
  std::vector<std::jthread> ranks;
  ranks.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto store = OrThrow(OpenHostStore({.is_server = rank == 0, .name = name}));
      body(*OrThrow(
          JoinWorld(rank, count, *store,
                    {.backend = Backend::kNccl, .gpu = *first_gpu + rank, .announce = false})));
    });
  }
}

// A rank's elements, by the dense reference.
Tensor PartOf(const Tensor& whole, const Layout& layout, int rank) {
  const DenseLayout dense(layout, whole.shape());
  if (!dense.by_rank.contains(rank)) return Tensor::Empty({0}, whole.dtype());
  const DenseShard& shard = dense.by_rank.at(rank);
  const Tensor part = Tensor::Empty(shard.local_shape, whole.dtype());
  const int64_t size = SizeOf(whole.dtype());
  for (size_t at = 0; at < shard.elements.size(); ++at)
    std::copy_n(whole.bytes() + shard.elements[at] * size, size, part.bytes() + at * size);
  return part;
}

// With any strides, and bits that no test expects.
SyncTensor Scribbled(const Tensor& whole, const Layout& layout, int rank, bool is_transposed,
                     Allocator& allocator = HeapAllocator()) {
  Shape shape = PartOf(whole, layout, rank).shape();
  is_transposed &= shape.size() > 1;
  if (is_transposed) std::swap(shape.front(), shape.back());
  const Tensor local = Tensor::Full(shape, 77, whole.dtype(), allocator);
  return {is_transposed ? local.Transpose(0, -1) : local,
          OrThrow(BoundLayout::Create(layout, whole.shape()))};
}

Layout LayoutWithoutPartial(Generator& random, DimsView shape, int ranks) {
  for (;;) {
    if (Layout layout = random.RandomLayout(shape, ranks); !layout.reduction()) return layout;
  }
}

enum class Gpus : uint8_t { kNone, kOwn, kShared };

// Two jobs with random layouts, in one world of threads each, take each version in turn.
void ExpectSynced(Generator& random, bool uses_network, const std::vector<Wholes>& published,
                  const std::vector<Wholes>& expected,
                  const std::vector<std::string>& transforms = {}, Gpus gpus = Gpus::kNone) {
  const Channel channel(uses_network);
  const int trainers = 1 + random.Below(3), servers = 1 + random.Below(3);
  const int snapshots = gpus != Gpus::kNone ? 0 : random.OneIn(2) ? 2 : random.Below(2);
  const auto from_gpu = [&](int first) {
    return gpus == Gpus::kNone ? std::nullopt : std::optional(first);
  };
  std::atomic<int64_t> through_nccl = 0, through_host = 0;
  const int64_t memory = random.OneIn(2) ? 1 << 10 : 1 << 20;
  const bool is_transposed = random.OneIn(2);
  std::map<std::string, Layout> from, to;
  for (const auto& [name, whole] : published[0])
    from.emplace(name, LayoutWithoutPartial(random, whole.shape(), trainers));
  for (const auto& [name, whole] : expected[0])
    to.emplace(name, LayoutWithoutPartial(random, whole.shape(), servers));
  std::vector<std::promise<void>> taken(published.size());
  std::vector<std::shared_future<void>> waits;
  waits.reserve(taken.size());
  for (auto& promise : taken) waits.emplace_back(promise.get_future());

  const std::jthread trainer([&] {
    OnJob(trainers, from_gpu(0), [&](World& world) {
      SyncTensors tensors;
      for (const auto& [name, whole] : published[0])
        tensors[name] = Scribbled(whole, from.at(name), world.rank(),
                                  snapshots > 0 && !is_transposed, world.allocator());
      Publisher publisher = channel.Publish(world, tensors, {.snapshots = snapshots});
      for (int step = 0; step < std::ssize(published); ++step) {
        for (const auto& [name, whole] : published[step])
          tensors[name].local.CopyFrom(PartOf(whole, from.at(name), world.rank()));
        ASSERT_EQ(OrThrow(publisher.Publish(-step, 60s)), snapshots == 0 ? 1 : 0);
        for (const auto& [name, tensor] : tensors) tensor.local.Fill(0);
        ASSERT_EQ(waits[step].wait_for(60s), std::future_status::ready);
      }
    });
  });
  OnJob(servers, from_gpu(trainers - (gpus == Gpus::kShared)), [&](World& world) {
    SyncTensors into;
    for (const auto& [name, whole] : expected[0])
      into[name] = Scribbled(whole, to.at(name), world.rank(), is_transposed, world.allocator());
    Subscriber subscriber =
        channel.Subscribe(world, into, {.transforms = transforms, .memory_budget = memory});
    for (int step = 0; step < std::ssize(expected); ++step) {
      EXPECT_EQ(OrThrow(subscriber.Pull(60s)), -step);
      if (world.rank() == 0) taken[step].set_value();
      for (const auto& [name, whole] : expected[step]) {
        EXPECT_EQ(BytesOf(into[name].local), BytesOf(PartOf(whole, to.at(name), world.rank())))
            << name << " at step " << step << " to " << to.at(name);
      }
    }
    through_nccl += subscriber.stats().bytes_through_nccl;
    through_host += subscriber.stats().bytes_received;
  });
  if (gpus != Gpus::kOwn || transforms.empty()) {
    EXPECT_EQ(gpus == Gpus::kOwn ? through_host : through_nccl, 0);
  }
  EXPECT_EQ(gpu::TakeViolations(), std::vector<std::string>());
}

// Three versions, each of which differs from the last in a few elements.
std::vector<Wholes> RandomVersions(Generator& random,
                                   const std::vector<TensorDescription>& tensors) {
  std::vector<Wholes> versions(3);
  for (const auto& [name, shape, dtype] : tensors) {
    std::vector<float> values(NumElements(shape));
    for (Wholes& version : versions) {
      for (float& value : values) {
        if (&version == &versions[0] || random.OneIn(20))
          value = static_cast<float>(random.Below(12000)) / 97;
      }
      version[name] = Tensor::FromVector(shape, values).To(dtype);
    }
  }
  return versions;
}

TEST(Sync, AnyLayoutsGiveTheDenseReferencesElements) {
  for (int seed = 0; seed < 70; seed += kSweepStride) {
    SCOPED_TRACE(seed);
    Generator random(seed);
    std::vector<TensorDescription> tensors = {{"large", {40, 33}, DType::kBF16}};
    for (const DType dtype : kAllDTypes)
      tensors.push_back({std::string(ToString(dtype)), random.RandomShape(), dtype});
    const std::vector<Wholes> versions = RandomVersions(random, tensors);
    ExpectSynced(random, kNetworks[seed % std::size(kNetworks)], versions, versions);
    if (seed % 3 == 0) {
      ExpectSynced(random, kNetworks[seed % std::size(kNetworks)], versions, versions, {},
                   seed % 9 == 3 ? Gpus::kShared : Gpus::kOwn);
    }
  }
}

std::string Written(const Wholes& wholes) {
  std::vector<NamedTensor> tensors;
  for (const auto& [name, tensor] : wholes) tensors.push_back({name, tensor});
  OrThrow(WriteSafetensors(TempPath("in.safetensors"), tensors));
  return TempPath("in.safetensors");
}

// The transforms' own tests hold files to dense arithmetic, and to PyTorch.
Wholes ThroughFiles(const Wholes& wholes, const std::vector<std::string>& transforms) {
  TensorList list = OrThrow(TensorList::Open(Written(wholes)));
  OrThrow(list.Transform(transforms));
  Wholes results;
  for (const TensorDescription& tensor : list.Tensors())
    results[tensor.name] = OrThrow(list.Values()->Read(tensor.name));
  return results;
}

TEST(Sync, ChainsOfTransformsGiveTheBitsThatFilesGet) {
  const std::string adapter = TempPath("adapter");
  std::filesystem::create_directories(adapter);
  std::ofstream(adapter + "/adapter_config.json") << R"({"peft_type": "LORA", "lora_alpha": 3})";
  ASSERT_OK(WriteSafetensors(adapter + "/adapter_model.safetensors",
                             {{"e.2.lora_A.weight", Tensor::Iota({2, 10}, DType::kF32)},
                              {"e.2.lora_B.weight", Tensor::Iota({12, 2}, DType::kBF16)}}));
  const std::vector<std::string> chains[] = {
      {R"([{"rope": "e.*", "head_dim": 4, "to": "halves"}, {"stack": "e.{#}.weight", "into": "e.weight"},
           {"pad": "e.weight", "dim": 2, "multiple": 8}, {"fuse": ["q", "k"], "into": "qk"}, {"cast": "*", "to": "f16"}])"},
      {R"([{"cast": "q", "to": "bf16"}, {"cast": "q", "to": "f64"}, {"cast": "e.*", "to": "f32"},
           {"trim": "k", "size": 3}, {"unfuse": "e.0.weight", "into": ["a", "b"], "dim": 1}])"},
      {R"([{"stack": "e.{#}.weight", "into": "e.weight"}, {"pad": "e.weight", "dim": 1, "multiple": 7},
           {"fuse": ["q", "k"], "into": "qk"}, {"quantize": "*", "to": "e4m3", "block": [5, 4]}])"},
      {R"([{"quantize": "*", "to": "e5m2", "block": [4, 3]}, {"stack": "e.{#}.weight", "into": "e.weight"},
           {"fuse": ["q", "k"], "into": "qk"}, {"rope": "qk", "head_dim": 2, "to": "pairs"}, {"pad": "qk", "multiple": 8}])"},
      {R"([{"quantize": "*.weight", "to": "e4m3", "block": [8, 4]}, {"cast": "*.weight", "to": "bf16"},
           {"quantize": "e.1.weight", "to": "e4m3", "block": [1, 128]}])"},
      {R"([{"stack": "e.{#}.weight", "into": "e.weight"}, {"transpose": "e.weight", "dims": [0, 2]},
           {"unstack": "e.weight", "into": "f.{#}.weight"}, {"transpose": "q"}, {"cast": "f.*", "to": "f32"}])"},
      {R"([{"transpose": "q"}, {"quantize": "q", "to": "e4m3", "block": [2, 5]}, {"stack": "e.{#}.weight", "into": "e.weight"},
           {"quantize": "e.weight", "to": "e4m3", "block": "row"}, {"unstack": "e.weight", "into": "f.{#}.weight"},
           {"quantize": "k", "to": "e4m3", "block": "tensor"}, {"transpose": "q"}])"},
      {R"([{"merge": ")" + adapter +
       R"("}, {"quantize": "e.2.weight", "to": "e4m3", "block": "tensor"}])"}};
  for (int seed = 0; seed < 56; seed += kSweepStride) {
    SCOPED_TRACE(seed);
    Generator random(seed);
    std::vector<TensorDescription> tensors = {{"q", {12, 9}, DType::kF32},
                                              {"k", {6, 9}, DType::kF32}};
    for (int expert = 0; expert < 11; ++expert)
      tensors.push_back({absl::StrFormat("e.%d.weight", expert), {12, 10}, DType::kBF16});
    const std::vector<Wholes> versions = RandomVersions(random, tensors);
    const std::vector<std::string>& chain = chains[seed % std::size(chains)];
    std::vector<Wholes> expected;
    expected.reserve(versions.size());
    for (const Wholes& version : versions) expected.push_back(ThroughFiles(version, chain));
    ExpectSynced(random, kNetworks[seed / std::size(chains) % std::size(kNetworks)], versions,
                 expected, chain);
    if (seed % 3 == 0) ExpectSynced(random, false, versions, expected, chain, Gpus::kOwn);
  }
}

Tensor Counting(DimsView shape, DType dtype = DType::kF32) { return Tensor::Iota(shape, dtype); }
Tensor Blank(DimsView shape, DType dtype = DType::kF32) { return Tensor::Zeros(shape, dtype); }

TEST(Sync, OnlyChangesTravelUnlessTheSubscriberHasWrittenToItsTensors) {
  if (std::size(kNetworks) == 1) GTEST_SKIP() << "it needs UCX";
  OnThreads(1, [](World& world) {
    const Channel channel(true);
    const Tensor trained = Counting({1 << 20}, DType::kI32), served = Blank({1 << 20}, DType::kI32);
    Publisher publisher = channel.Publish(world, SyncTensors{{"w", {trained}}});
    const auto received = [&](Subscriber& subscriber, int step) {
      const int64_t before = subscriber.stats().bytes_received;
      EXPECT_OK(publisher.Publish(step));
      EXPECT_EQ(OrThrow(subscriber.Pull()), step);
      EXPECT_TRUE(BytesOf(served) == BytesOf(trained));
      return subscriber.stats().bytes_received - before;
    };
    // Each subscriber's first try of changes doesn't depend on any time.
    for (const bool is_written_to : {false, true}) {
      Subscriber subscriber = channel.Subscribe(world, {{"w", {served}}});
      EXPECT_EQ(received(subscriber, 1), 4 << 20);
      ++trained.data<int32_t>()[3];
      ASSERT_OK(publisher.Publish(2));
      ++trained.data<int32_t>()[200];
      if (is_written_to) served.data<int32_t>()[900'000] = -1;
      EXPECT_EQ(received(subscriber, 3), 2 * 5 + (is_written_to ? 1 << 20 : 0));
    }
  });
}

TEST(Sync, EachByteLeavesThePublisherOnceInTheNarrowerDTypeAsThePlanSays) {
  if (std::size(kNetworks) == 1) GTEST_SKIP() << "it needs UCX";
  const Channel channel(true);
  const std::vector<TensorDescription> tensors = {{"narrowed", {1025, 1024}, DType::kF32},
                                                  {"widened", {7, 6}, DType::kBF16}};
  const SubscriberOptions options{
      .layout = "dp=2,tp=2:R,S(1)",
      .transforms = {R"([{"cast": "narrowed", "to": "bf16"}, {"cast": "widened", "to": "f32"}])"}};
  const Layout rows = L("x=4:S(0)");
  std::atomic<int64_t> received = 0, relayed = 0;
  OnThreads(4, [&](World& world) {
    StateDict trained;
    for (const auto& [name, shape, dtype] : tensors)
      trained.emplace(name, OrThrow(DTensor::FromWhole(world, Counting(shape).To(dtype), rows)));
    trained.emplace("widened too", trained.at("widened"));
    SyncTensors into = {{"narrowed", {Blank({1025, 512}, DType::kBF16)}},
                        {"widened", {Blank({7, 3})}},
                        {"widened too", {Blank({7, 3})}}};
    Publisher publisher = channel.Publish(world, trained);
    SubscriberOptions with_tie = options;
    with_tie.transforms.emplace_back(R"([{"cast": "widened too", "to": "f32"}])");
    Subscriber subscriber = channel.Subscribe(world, into, with_tie);
    ASSERT_OK(publisher.Publish(0));
    ASSERT_OK(subscriber.Pull());
    for (const auto& [name, tensor] : into) {
      const Tensor whole =
          Counting(trained.at(name).shape()).To(DType::kBF16).To(tensor.local.dtype());
      EXPECT_TRUE(BytesOf(tensor.local) == BytesOf(PartOf(whole, L(*options.layout), world.rank())))
          << name;
    }
    received += subscriber.stats().bytes_received;
    relayed += subscriber.stats().bytes_relayed;
  });
  EXPECT_EQ(received, 2 * (1025 * 1024 + 7 * 6));
  const LinkSummary summary =
      OrThrow(SummariseLink(tensors,
                            {OrThrow(BoundLayout::Create(rows, {1025, 1024})),
                             OrThrow(BoundLayout::Create(rows, {7, 6}))},
                            options, {.ranks_per_host = 4}));
  EXPECT_EQ(summary.bytes_from_publisher, received);
  EXPECT_EQ(summary.bytes_relayed, relayed);
  EXPECT_EQ(summary.bytes_held, 2 * (2 * 1025 * 1024 + 4 * 7 * 6));
}

TEST(Sync, AMismatchIsNamedOnEveryRankBeforeAnythingIsWritten) {
  const Channel channel(false);
  OnThreads(2, [&](World& world) {
    Publisher publisher =
        channel.Publish(world, SyncTensors{{"a", {Counting({2, 4})}}, {"b", {Counting({2, 4})}}},
                        {.layout = "x=2:S(0)"});
    ASSERT_OK(publisher.Publish(1));
    const auto refuses = [&](const SyncTensors& into, const char* words,
                             const char* layout = "x=2:S(1)") {
      Subscriber subscriber = channel.Subscribe(world, into, {.layout = layout});
      const absl::Status status = subscriber.Pull().status();
      EXPECT_TRUE(absl::IsInvalidArgument(status) && FailsWith(status, words)) << status;
      EXPECT_EQ(subscriber.version(), std::nullopt);
      for (const auto& [name, tensor] : into)
        EXPECT_EQ(BytesOf(tensor.local), std::string(tensor.local.num_bytes(), '\0'));
    };
    const SyncTensor a{Blank({4, 2})}, b{Blank({4, 2})};
    refuses({{"a", a}}, "has 'b', which the subscriber lacks");
    refuses(world.rank() == 0 ? SyncTensors{{"a", a}, {"b", b}} : SyncTensors{{"a", a}},
            "rank 1: the publisher has 'b'");
    refuses({{"a", a}, {"b", b}, {"c", {Blank({1})}}}, "has no tensor 'c'");
    refuses({{"a", a}, {"b", {Blank({4, 2 + world.rank()})}}},
            "rank 1: tensor 'b': it is 4x3 here");
    refuses({{"a", a}, {"b", {Blank({4, 2}, DType::kE4M3)}}},
            "'b': the publisher has f32[4x4], and this is e4m3[4x4]");
    refuses({{"a", a}, {"b", a}}, "'b': it shares its memory with 'a'");
    refuses({{"a", a}, {"b", b}}, "the job has 2 ranks", "x=4:S(1)");
    refuses({{"a", a}, {"b", b}}, "Partial", "x=2:P");
    EXPECT_TRUE(FailsWith(
        Subscriber::Create(world, "x", SyncTensors{{"a", a}, {"b", {a.local.Slice(0, 1, 2)}}}),
        "'a' and 'b' overlap"));
    EXPECT_TRUE(
        FailsWith(Subscriber::Create(world, "x", SyncTensors{{"a", {Blank({1}).Expand({3})}}}),
                  "'a' is expanded"));
    EXPECT_TRUE(FailsWith(Subscriber::Create(world, "x", SyncTensors{}, {.transforms = {"fuze"}}),
                          "unknown transform"));
    EXPECT_TRUE(FailsWith(Subscriber::Create(world, std::to_string(world.rank()), SyncTensors{}),
                          "different names"));
    for (const char* meet :
         {"tcp://host", "tcp://:80", "host:80", "s3://bucket", "tcp://host:70000"})
      EXPECT_TRUE(FailsWith(Subscriber::Create(world, "x", SyncTensors{}, {.meet = meet}),
                            "tcp://HOST:PORT"));
  });
}

TEST(Sync, APublisherRefusesRanksThatDisagree) {
  const Channel channel(false);
  OnThreads(2, [&](World& world) {
    const auto create = [&](const Tensor& tensor, const PublisherOptions& options = {}) {
      return Publisher::Create(world, channel.name, SyncTensors{{"w", {tensor}}}, options);
    };
    EXPECT_TRUE(FailsWith(create(Tensor::Full({3}, world.rank(), DType::kF32)),
                          "different values for 'w'"));
    EXPECT_TRUE(
        FailsWith(create(Blank({1 + world.rank()})), "'w': the ranks give it different shapes"));
    EXPECT_TRUE(FailsWith(create(Blank({1}, kAllDTypes[world.rank()])), "different dtypes"));
    EXPECT_TRUE(FailsWith(create(Blank({2, 2}).Transpose(0, 1), {.snapshots = 0}), "'w' is not"));
    EXPECT_TRUE(FailsWith(create(Blank({2}), {.snapshots = 3}), "use 0, 1 or 2"));
    EXPECT_TRUE(FailsWith(create(Blank({2}), {.layout = "x=2:P"}), "Partial"));
    Publisher publisher = OrThrow(create(Blank({2})));
    EXPECT_TRUE(FailsWith(publisher.Publish(world.rank()), "different steps"));
    EXPECT_OK(publisher.Publish(0));
  });
}

TEST(Sync, ASubscriberSkipsToTheLatestAndFollowsARestartToAnEarlierStep) {
  for (const bool uses_network : kNetworks) {
    OnThreads(1, [&](World& world) {
      const Channel channel(uses_network);
      const Tensor trained = Blank({5}), served = Blank({5});
      Subscriber subscriber = channel.Subscribe(world, {{"w", {served}}, {"tied", {served}}});
      EXPECT_TRUE(FailsWith(subscriber.Pull(0s), "nobody publishes it"));
      for (const int last : {9, 9, 2}) {
        Publisher publisher = channel.Publish(world, SyncTensors{{"w", {trained}}});
        EXPECT_TRUE(absl::IsDeadlineExceeded(subscriber.Pull(0s).status()));
        for (int step = 0; step <= last; ++step) {
          trained.Fill(step);
          ASSERT_OK(publisher.Publish(step));
        }
        EXPECT_EQ(OrThrow(subscriber.Pull(0s)), last);
        EXPECT_TRUE(absl::IsDeadlineExceeded(subscriber.Pull(10ms).status()));
        EXPECT_EQ(subscriber.version(), last);
        EXPECT_EQ(served.ToVector<int>(), std::vector(5, last));
      }
      EXPECT_TRUE(absl::IsDeadlineExceeded(subscriber.Pull(0s).status()));
      EXPECT_EQ(subscriber.version(), 2);
    });
  }
}

TEST(Sync, InAFolderALaterPublisherTakesOverFromOneThatStillRuns) {
  if (std::size(kNetworks) == 1) GTEST_SKIP() << "it needs UCX";
  OnThreads(1, [](World& world) {
    const Channel channel(true);
    const SyncTensors tensors = {{"w", {Blank({1})}}};
    Subscriber subscriber = channel.Subscribe(world, tensors);
    Publisher first = channel.Publish(world, tensors);
    ASSERT_OK(first.Publish(1));
    EXPECT_EQ(OrThrow(subscriber.Pull(0s)), 1);
    // One that has ended doesn't.
    ASSERT_OK(channel.Publish(world, tensors).Publish(9));
    ASSERT_OK(first.Publish(2));
    EXPECT_EQ(OrThrow(subscriber.Pull(0s)), 2);
    Publisher second = channel.Publish(world, tensors);
    ASSERT_OK(second.Publish(0));
    EXPECT_EQ(OrThrow(subscriber.Pull(0s)), 0);
  });
}

TEST(Sync, APullThatHasWrittenOutwaitsItsTimeoutForTheVersionThatReplacedItsOwn) {
  const Channel channel(false);
  std::atomic<bool> is_over = false;
  const std::jthread trainer([&] {
    OnThreads(1, [&](World& world) {
      int step = 0;
      const auto slowly = [&](const std::string& /*name*/, const Tensor& to) {
        std::this_thread::sleep_for(5ms);
        to.Fill(step);
        return absl::OkStatus();
      };
      Publisher publisher = channel.Publish(world, SyncTensors{{"w", {Blank({1 << 18})}}},
                                            {.snapshots = 1, .read = slowly});
      for (; !is_over; ++step) {
        EXPECT_OK(publisher.Publish(step));
        std::this_thread::sleep_for(1ms * (1 << step % 12));
      }
    });
  });
  OnThreads(1, [&](World& world) {
    const Tensor served = Blank({1 << 18});
    Subscriber subscriber = channel.Subscribe(world, {{"w", {served}}}, {.memory_budget = 1});
    for (int taken = 0; taken < 5 && !::testing::Test::HasFailure();) {
      const absl::StatusOr<int64_t> step = subscriber.Pull(0s);
      if (absl::IsDeadlineExceeded(step.status())) continue;
      EXPECT_TRUE(served.ToVector<int64_t>() == std::vector(1 << 18, OrThrow(step)));
      ++taken;
    }
  });
  is_over = true;
}

TEST(Sync, TiedWeightsStayTiedWhenTheyAreQuantised) {
  OnThreads(1, [](World& world) {
    const Channel channel(false);
    const SyncTensor trained{Tensor::Full({4, 4}, 896, DType::kF32)},
        values{Blank({4, 4}, DType::kE4M3)}, scales{Blank({2, 1})};
    Publisher publisher = channel.Publish(world, SyncTensors{{"a", trained}, {"b", trained}});
    ASSERT_OK(publisher.Publish(1));
    ASSERT_OK(
        channel
            .Subscribe(world, {{"a", values}, {"b", values}, {"b_scale_inv", scales}},
                       {.transforms = {R"([{"quantize": "*", "to": "e4m3", "block": [2, 4]}])"}})
            .Pull());
    EXPECT_EQ(values.local.ToVector<int>(), std::vector(16, 448));
    EXPECT_EQ(scales.local.ToVector<int>(), std::vector(2, 2));
  });
}

TEST(Sync, AFailureMidwayKeepsTheOldVersionOnlyWhereThereIsRoom) {
  for (const bool uses_network : kNetworks) {
    for (const int64_t memory : {1 << 10, 1 << 20}) {
      OnThreads(1, [&](World& world) {
        const Channel channel(uses_network);
        const Tensor trained = Blank({5000}), served = Blank({5000}, DType::kF16);
        // With one snapshot, a subscriber on this host keeps what it reads aside too.
        Publisher publisher =
            channel.Publish(world, SyncTensors{{"w", {trained}}}, {.snapshots = 1});
        Subscriber subscriber =
            channel.Subscribe(world, {{"w", {served}}}, {.memory_budget = memory});
        ASSERT_OK(publisher.Publish(1));
        ASSERT_OK(subscriber.Pull());
        trained.Fill(2);
        trained.data<float>()[4999] = 1e9;
        ASSERT_OK(publisher.Publish(2));
        const absl::Status status = subscriber.Pull().status();
        EXPECT_TRUE(FailsWith(status, "'w' holds 1e+09, which doesn't fit f16"));
        const bool has_room = memory > served.num_bytes();
        EXPECT_EQ(subscriber.version(), has_room ? std::optional<int64_t>(1) : std::nullopt);
        EXPECT_EQ(served.ToVector<int>() == std::vector(5000, 0), has_room);
        EXPECT_NE(Contains(status.message(), "parts of two versions"), has_room);
        trained.Fill(3);
        ASSERT_OK(publisher.Publish(3));
        EXPECT_EQ(OrThrow(subscriber.Pull()), 3);
        EXPECT_EQ(served.ToVector<int>(), std::vector(5000, 3));
      });
    }
  }
}

TEST(Sync, WithNoSnapshotsTheTrainerWaitsOnlyUntilItsDeadline) {
  OnThreads(1, [](World& world) {
    const Channel channel(false);
    Publisher publisher =
        channel.Publish(world, SyncTensors{{"w", {Counting({3})}}}, {.snapshots = 0});
    EXPECT_EQ(OrThrow(publisher.Publish(1, 20ms)), 0);
    // The trainer may have changed its weights by now.
    EXPECT_TRUE(absl::IsDeadlineExceeded(
        channel.Subscribe(world, {{"w", {Blank({3})}}}).Pull(0s).status()));
  });
}

TEST(Sync, ACheckpointIsPublishedAndSavedAgain) {
  const Wholes wholes = {
      {"a", Counting({300, 1000})}, {"b", Counting({}, DType::kI64)}, {"c", Blank({0, 2})}};
  const Checkpoint checkpoint = OrThrow(Checkpoint::Open(Written(wholes)));
  const Channel channel(false);
  OnThreads(2, [&](World& world) {
    Publisher publisher = channel.Publish(world, checkpoint);
    ASSERT_OK(publisher.Publish(5));
    if (world.rank() == 0) {
      EXPECT_EQ(OrThrow(SavePublished(channel.name, "", TempPath("out"), {.to = "x=3:S(0)"})).step,
                5);
      EXPECT_TRUE(OrThrow(Diff(checkpoint, OrThrow(Checkpoint::Open(TempPath("out"))))).empty());
    }
    EXPECT_OK(publisher.Publish(6));
  });
}

}  // namespace
}  // namespace dtensor::testing
