#include "dtensor/collectives/collectives.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/redistribute_checker.h"

namespace dtensor::testing {
namespace {

using Values = std::vector<double>;

double ValueAt(int rank, int64_t row, int64_t column) {
  return static_cast<double>((rank * 5 + row * 3 + column) % 4 + (rank + column) % 2);
}

// A matrix whose values, and their sums, are small enough for any dtype but e5m2 and bool.
template <typename Value>
Values Matrix(int64_t rows, int64_t columns, Value value) {
  Values values;
  for (int64_t i = 0; i < rows * columns; ++i) values.push_back(value(i / columns, i % columns));
  return values;
}

// One seeded scenario, the same on every rank.
struct Scenario {
  Scenario(World& world, int seed) : world(world), random(seed), group(world.ranks()) {
    for (int i = 1; i < world.size(); ++i) std::swap(group[i], group[random.Below(i + 1)]);
    group.resize(1 + random.Below(world.size()));
    index = static_cast<int>(std::ranges::find(group, world.rank()) - group.begin());
    dtype = std::array{DType::kF32, DType::kF64, DType::kBF16, DType::kF16,
                       DType::kI64, DType::kI16, DType::kU8}[random.Below(7)];
    memory = static_cast<Memory>((random.Below(4) + world.rank() * random.Below(2)) % 4);
    rows = random.Below(40);
    for (size_t i = 0; i < group.size(); ++i) {
      sizes.push_back(random.OneIn(4) ? 0 : random.Below(30));
    }
    starts.resize(sizes.size() + 1);
    std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  }

  bool is_member() const { return index < std::ssize(group); }
  int MemberAt(int64_t position) const {
    return static_cast<int>(std::ranges::upper_bound(starts, position) - starts.begin()) - 1;
  }

  Tensor Own(int64_t row_count, int64_t columns) const {
    Tensor tensor = MakeLocal(world, {row_count, columns}, dtype, memory);
    const Values values = Matrix(row_count, columns, [&](int64_t row, int64_t column) {
      return ValueAt(world.rank(), row, column);
    });
    tensor.CopyFrom(Tensor::FromVector({row_count, columns}, values).To(dtype));
    return tensor;
  }

  double Reduced(Reduction reduction, int64_t row, int64_t column) const {
    Values addends;
    for (const int rank : group) addends.push_back(ValueAt(rank, row, column));
    return ReduceDense(addends, reduction);
  }

  World& world;
  Generator random;
  std::vector<int> group;
  int index;
  DType dtype;
  Memory memory;
  int64_t rows;
  std::vector<int64_t> sizes;
  std::vector<int64_t> starts;
};

// Runs `check` on the members of many random sub-groups of five ranks. The others go on ahead.
void ForRandomGroups(const std::function<void(Scenario&)>& check) {
  // With the small budget, a backend that stages data needs many rounds.
  for (const int64_t budget : {int64_t{4} << 10, WorldOptions().memory_budget}) {
    RunOptions options = TestOptions();
    options.world.memory_budget = budget;
    OnRanks(
        5,
        [&](World& world) {
          for (int seed = budget > 4 << 10 ? 0 : 100; seed < (budget > 4 << 10 ? 100 : 150);
               seed += SweepStride()) {
            SCOPED_TRACE(seed);
            if (Scenario scenario(world, seed); scenario.is_member()) check(scenario);
          }
        },
        options);
  }
}

Reduction AnyExactReduction(Scenario& s) {
  return std::array{Reduction::kSum, Reduction::kMax, Reduction::kMin}[s.random.Below(3)];
}

TEST(Collectives, AllGather) {
  ForRandomGroups([](Scenario& s) {
    const Tensor gathered =
        OrThrow(AllGather(s.world, s.group, s.Own(s.rows, s.sizes[s.index]), -1, s.sizes));
    EXPECT_EQ(gathered.shape(), (Shape{s.rows, s.starts.back()}));
    EXPECT_EQ(gathered.ToVector<double>(),
              Matrix(s.rows, s.starts.back(), [&](int64_t row, int64_t column) {
                return ValueAt(s.group[s.MemberAt(column)], row,
                               column - s.starts[s.MemberAt(column)]);
              }));
    EXPECT_EQ(OrThrow(AllGather(s.world, s.group, s.Own(2, 3))).ToVector<double>(),
              Matrix(2 * std::ssize(s.group), 3, [&](int64_t row, int64_t column) {
                return ValueAt(s.group[row / 2], row % 2, column);
              }));
  });
}

TEST(Collectives, ReduceScatter) {
  ForRandomGroups([](Scenario& s) {
    const Reduction reduction = AnyExactReduction(s);
    EXPECT_EQ(OrThrow(ReduceScatter(s.world, s.group, s.Own(s.rows, s.starts.back()), reduction, 1,
                                    s.sizes))
                  .ToVector<double>(),
              Matrix(s.rows, s.sizes[s.index], [&](int64_t row, int64_t column) {
                return s.Reduced(reduction, row, s.starts[s.index] + column);
              }));
    const int64_t chunk = (5 + std::ssize(s.group) - 1) / std::ssize(s.group);
    EXPECT_EQ(OrThrow(ReduceScatter(s.world, s.group, s.Own(5, 2))).ToVector<double>(),
              Matrix(std::clamp<int64_t>(5 - chunk * s.index, 0, chunk), 2,
                     [&](int64_t row, int64_t column) {
                       return s.Reduced(Reduction::kSum, chunk * s.index + row, column);
                     }));
  });
}

TEST(Collectives, AllReduce) {
  ForRandomGroups([](Scenario& s) {
    const Reduction reduction = AnyExactReduction(s);
    const Tensor own = s.Own(s.rows, s.sizes[0]);
    const Values expected = Matrix(s.rows, s.sizes[0], [&](int64_t row, int64_t column) {
      return s.Reduced(reduction, row, column);
    });
    EXPECT_EQ(OrThrow(AllReduce(s.world, s.group, own, reduction)).ToVector<double>(), expected);
    EXPECT_OK(AllReduceInPlace(s.world, s.group, own, reduction));
    EXPECT_EQ(own.ToVector<double>(), expected);
  });
}

// Small ones read a copy, which must be made after the earlier calls and be new each time.
TEST(Collectives, AllReducesInPlaceFollowEachOtherAtEverySize) {
  for (const int ranks : {2, 3, 4}) {
    OnRanks(ranks, [&](World& world) {
      for (const int64_t size : {0, 1, 7, 2047, 2048, 2049, 5000}) {
        for (const int64_t stride : {1, 2}) {
          const Tensor whole = Tensor::Iota({size, stride}, DType::kI32, world.allocator());
          const Tensor own = whole.Slice(1, 0, 1);
          std::vector<int64_t> expected = whole.ToVector<int64_t>();
          for (int repeat = 0; repeat < 3; ++repeat) {
            Handle earlier = AllReduceInPlaceAsync(world, world.ranks(), own);
            EXPECT_OK(AllReduceInPlace(world, world.ranks(), own));
            EXPECT_OK(earlier.Wait());
            for (int64_t row = 0; row < size; ++row)
              expected[row * stride] *= int64_t{ranks} * ranks;
            EXPECT_EQ(whole.ToVector<int64_t>(), expected) << size << " at stride " << stride;
          }
        }
      }
    });
  }
}

TEST(Collectives, AllToAllSingle) {
  ForRandomGroups([](Scenario& s) {
    const auto count = [&](int from, int to) { return (s.sizes[from] + 3 * s.sizes[to] + to) % 5; };
    std::vector<int64_t> sent;
    std::vector<int64_t> received;
    Values expected;
    for (int member = 0; member < std::ssize(s.group); ++member) {
      sent.push_back(count(s.index, member));
      received.push_back(count(member, s.index));
      int64_t first = 0;
      for (int earlier = 0; earlier < s.index; ++earlier) first += count(member, earlier);
      for (const double value : Matrix(received.back(), s.rows, [&](int64_t row, int64_t column) {
             return ValueAt(s.group[member], first + row, column);
           })) {
        expected.push_back(value);
      }
    }
    EXPECT_EQ(OrThrow(AllToAllSingle(s.world, s.group,
                                     s.Own(std::reduce(sent.begin(), sent.end()), s.rows), sent,
                                     received))
                  .ToVector<double>(),
              expected);
    EXPECT_EQ(
        OrThrow(AllToAllSingle(s.world, s.group, s.Own(std::ssize(s.group), 2))).ToVector<double>(),
        Matrix(std::ssize(s.group), 2, [&](int64_t row, int64_t column) {
          return ValueAt(s.group[row], s.index, column);
        }));
  });
}

TEST(Collectives, BroadcastAndShift) {
  ForRandomGroups([](Scenario& s) {
    const int size = static_cast<int>(s.group.size());
    const auto values_of = [&](int rank) {
      return Matrix(s.rows, 7,
                    [&](int64_t row, int64_t column) { return ValueAt(rank, row, column); });
    };
    const int root = s.group[s.random.Below(size)];
    const Tensor tensor = s.Own(s.rows, 7);
    EXPECT_OK(Broadcast(s.world, s.group, tensor, root));
    EXPECT_EQ(tensor.ToVector<double>(), values_of(root));
    // In place, so the input is staged.
    const Tensor shifted = s.Own(s.rows, 7);
    const int previous = s.group[(s.index + size - 1) % size];
    EXPECT_OK(SendReceive(s.world, shifted, s.group[(s.index + 1) % size], shifted, previous));
    EXPECT_EQ(shifted.ToVector<double>(), values_of(previous));
  });
}

TEST(Collectives, BlockingCallsWriteIntoTheCallersTensors) {
  ForRandomGroups([](Scenario& s) {
    const auto size = static_cast<int>(s.group.size());
    const auto buffer = [&](int64_t rows) {
      return MakeLocal(s.world, {rows, s.rows}, s.dtype, s.memory);
    };
    const Tensor own = s.Own(size, s.rows), part = buffer(1), sum = buffer(size),
                 swapped = buffer(size);
    ASSERT_OK(ReduceScatterInto(s.world, s.group, own, part));
    ASSERT_OK(AllGatherInto(s.world, s.group, part, sum));
    EXPECT_EQ(sum.ToVector<double>(), Matrix(size, s.rows, [&](int64_t row, int64_t column) {
                return s.Reduced(Reduction::kSum, row, column);
              }));
    ASSERT_OK(AllToAllSingleInto(s.world, s.group, own, swapped));
    EXPECT_EQ(swapped.ToVector<double>(), Matrix(size, s.rows, [&](int64_t row, int64_t column) {
                return ValueAt(s.group[row], s.index, column);
              }));

    // Each member sends only to itself and to later ones.
    std::vector<Tensor> inputs(size), outputs(size);
    for (int member = 0; member < size; ++member) {
      if (member >= s.index) inputs[member] = own.Slice(0, member, member + 1);
      if (member <= s.index) outputs[member] = buffer(1);
    }
    ASSERT_OK(s.index % 2 == 0 ? AllToAll(s.world, s.group, inputs, outputs)
                               : AllToAllAsync(s.world, s.group, inputs, outputs).Wait());
    for (int member = 0; member <= s.index; ++member)
      EXPECT_EQ(outputs[member].ToVector<double>(),
                swapped.Slice(0, member, member + 1).ToVector<double>());
  });
}

TEST(Collectives, AsynchronousCallsRunInOrderIntoTheCallersTensors) {
  ForRandomGroups([](Scenario& s) {
    const auto size = static_cast<int>(s.group.size());
    const auto buffer = [&](int64_t rows) {
      return MakeLocal(s.world, {rows, s.rows}, s.dtype, s.memory);
    };
    const auto expect = [&](const Tensor& result, auto value) {
      EXPECT_EQ(result.ToVector<double>(), Matrix(result.shape()[0], s.rows, value));
    };
    const Tensor own = s.Own(size, s.rows);
    const Tensor part = buffer(1);
    const Tensor gathered = buffer(size);
    const Tensor largest = buffer(size);
    const Tensor swapped = buffer(size);
    const Tensor shifted = buffer(size);
    const Tensor in_place = s.Own(size, s.rows);
    const Tensor overlapped = s.Own(size, s.rows);
    const Tensor spread = s.Own(size, s.rows);
    const int previous = s.group[(s.index + size - 1) % size];
    Handle handles[] = {
        ReduceScatterAsync(s.world, s.group, own, part),
        AllGatherAsync(s.world, s.group, part, gathered),
        AllReduceAsync(s.world, s.group, own, largest, Reduction::kMax),
        AllReduceInPlaceAsync(s.world, s.group, in_place),
        AllReduceAsync(s.world, s.group, overlapped, overlapped),
        AllToAllSingleAsync(s.world, s.group, own, swapped),
        BroadcastAsync(s.world, s.group, spread, s.group.back()),
        SendReceiveAsync(s.world, own, s.group[(s.index + 1) % size], shifted, previous),
        BarrierAsync(s.world, s.group)};
    for (Handle& handle : handles) EXPECT_OK(handle.Wait());
    for (const Tensor& sum : {gathered, in_place, overlapped})
      expect(sum,
             [&](int64_t row, int64_t column) { return s.Reduced(Reduction::kSum, row, column); });
    expect(largest,
           [&](int64_t row, int64_t column) { return s.Reduced(Reduction::kMax, row, column); });
    expect(swapped,
           [&](int64_t row, int64_t column) { return ValueAt(s.group[row], s.index, column); });
    expect(spread,
           [&](int64_t row, int64_t column) { return ValueAt(s.group.back(), row, column); });
    expect(shifted, [&](int64_t row, int64_t column) { return ValueAt(previous, row, column); });
    if (size == 1 || s.index > 1) return;
    EXPECT_OK((s.index == 0 ? SendAsync(s.world, own, s.group[1])
                            : ReceiveAsync(s.world, own, s.group[0]))
                  .Wait());
    expect(own, [&](int64_t row, int64_t column) { return ValueAt(s.group[0], row, column); });
  });
}

TEST(Collectives, EachValueOfALargeTensorEntersAHostOnce) {
  RunOptions options = TestOptions();
  options.world.hosts = *Hosts::WithRanksPerHost(3);
  if (TestBackend::Current().backend != Backend::kMpi &&
      TestBackend::Current().backend != Backend::kUcx)
    GTEST_SKIP() << "only a network counts what crosses";
  OnRanks(
      6,
      [](World& world) {
        const Tensor own = Tensor::Full({6000}, 1, DType::kF32, world.allocator());
        // In tensors of that size, over both directions.
        const auto crossing = [&](auto call) {
          const int64_t before = world.stats().cross_host_bytes;
          OrThrow(call());
          const Tensor bytes =
              Tensor::Full({}, world.stats().cross_host_bytes - before, DType::kF64);
          return OrThrow(AllReduce(world, world.ranks(), bytes)).At({}).ToDouble() / 24000;
        };
        EXPECT_EQ(crossing([&] { return AllGather(world, world.ranks(), own); }), 6);
        EXPECT_EQ(crossing([&] { return ReduceScatter(world, world.ranks(), own); }), 1);
        EXPECT_EQ(crossing([&] { return AllReduce(world, world.ranks(), own); }), 2);
        EXPECT_EQ(crossing([&] { return AllReduceInPlace(world, world.ranks(), own); }), 2);
        EXPECT_EQ(crossing([&] { return Broadcast(world, world.ranks(), own, 4); }), 1);
      },
      options);
}

TEST(Collectives, SmallOnesBetweenHostsAreRightAndAgreeInEveryBit) {
  for (const int ranks_per_host : {1, 2, 3}) {
    RunOptions options = TestOptions();
    options.world.hosts = *Hosts::WithRanksPerHost(ranks_per_host);
    const auto body = [](World& world) {
      const auto on_device = [&](const std::vector<float>& values) {
        return Tensor::FromVector({std::ssize(values)}, values).Clone(world.allocator());
      };
      const auto r = static_cast<float>(world.rank());
      const Tensor own = on_device({r, 2 * r, 3 * r, 4 * r, 5 * r, 6 * r});
      EXPECT_EQ(OrThrow(AllGather(world, world.ranks(), on_device({r}))).ToVector<float>(),
                (std::vector<float>{0, 1, 2, 3, 4, 5}));
      EXPECT_EQ(OrThrow(ReduceScatter(world, world.ranks(), own)).ToVector<float>(),
                std::vector<float>{15 * (r + 1)});
      EXPECT_EQ(OrThrow(AllReduce(world, world.ranks(), own, Reduction::kAvg)).ToVector<float>(),
                (std::vector<float>{2.5, 5, 7.5, 10, 12.5, 15}));
      // Its sum depends on the order.
      const float addend = world.rank() % 3 == 0 ? 1 : world.rank() % 3 == 1 ? 1e8F : -1e8F;
      const Tensor sum = OrThrow(AllReduce(world, world.ranks(), on_device({addend})));
      EXPECT_EQ(OrThrow(AllGather(world, world.ranks(), sum)).ToVector<float>(),
                std::vector<float>(6, sum.ToVector<float>()[0]));
    };
    OnRanks(6, body, options);
  }
}

// On a network, some of these go one at a time, on all the ranks or on only a few.
TEST(Collectives, LargeSwapsArriveWhoeverSwapsAndWhoeverIsLate) {
  OnRanks(8, [](World& world) {
    for (int seed = 0; seed < 24; ++seed) {
      Generator random(seed);
      const int distances = random.Below(256), members = seed % 2 == 0 ? 8 : 3 + random.Below(5);
      const int uneven = random.Below(16), late = random.Below(16), rank = world.rank();
      if (rank >= members) continue;
      const int one_way = random.Below(8);
      const auto sends = [&](int from, int to) {
        return (from ^ to) == one_way ? from < to : (distances >> (from ^ to) & 1) != 0;
      };
      std::vector<Tensor> inputs(members), outputs(members);
      for (int peer = 0; peer < members; ++peer) {
        const auto full = [&](int value) {
          return Tensor::Full({rank + peer == uneven ? 50'000 : 20'000}, value, DType::kI32,
                              world.allocator());
        };
        if (sends(rank, peer)) inputs[peer] = full(100 * seed + 10 * rank + peer);
        if (sends(peer, rank)) outputs[peer] = full(-1);
      }
      if (rank == late) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      ASSERT_OK(AllToAll(world, GroupView(world.ranks()).first(members), inputs, outputs));
      for (int peer = 0; peer < members; ++peer) {
        if (!sends(peer, rank)) continue;
        ASSERT_EQ(outputs[peer].ToVector<int32_t>(),
                  std::vector<int32_t>(outputs[peer].num_elements(), 100 * seed + 10 * peer + rank))
            << seed;
      }
    }
  });
}

TEST(Collectives, ASourceMayBeReusedAsSoonAsItsCallReturns) {
  OnRanks(2, [](World& world) {
    const Tensor buffer = Tensor::Empty({5000}, DType::kI32, world.allocator());
    for (int round = 0; round < 500; round += SweepStride()) {
      if (world.rank() == 0) {
        buffer.Fill(round);
        ASSERT_OK(Send(world, buffer, 1));
      } else {
        ASSERT_OK(Receive(world, buffer, 0));
        ASSERT_EQ(buffer.ToVector<int32_t>(), std::vector<int32_t>(5000, round));
      }
    }
  });
}

TEST(Collectives, NoRankPassesABarrierEarly) {
  OnRanks(6, [](World& world) {
    // All the ranks of a test have one clock.
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    for (int round = 0; round < 24; ++round) {
      const GroupView group = GroupView(world.ranks()).subspan(round % 2);
      if (world.rank() < group.front()) continue;
      if (world.rank() == round / 2 % 6) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const Tensor arrival = Tensor::Full({}, now(), DType::kI64);
      ASSERT_OK(Barrier(world, group));
      const int64_t departure = now();
      EXPECT_LE(OrThrow(AllReduce(world, group, arrival, Reduction::kMax)).At({}).ToInteger(),
                departure);
    }
  });
}

TEST(Collectives, EveryDTypeHasEveryReduction) {
  // The groups of a whole world and of a part may take different routes.
  OnRanks(4, [](World& world) {
    for (const GroupView group : {GroupView(world.ranks()), GroupView(world.ranks()).subspan(2)}) {
      for (const DType dtype : kAllDTypes) {
        for (const Reduction reduction : kAllReductions) {
          if (world.rank() < group.front() || !CheckReduction(reduction, dtype).ok()) continue;
          SCOPED_TRACE(std::string(ToString(dtype)) + " " + std::string(ToString(reduction)));
          // Every partial result is exact, even in e5m2.
          const auto addend = [&](int rank, int64_t i) {
            const auto bit = static_cast<double>(i >> rank & 1);
            return dtype == DType::kBool ? bit
                                         : (1 + bit) * (i >= 16 && dtype != DType::kU8 ? -1 : 1);
          };
          const Values own =
              Matrix(32, 1, [&](int64_t i, int64_t) { return addend(world.rank(), i); });
          const Values expected = Matrix(32, 1, [&](int64_t i, int64_t) {
            Values addends;
            for (const int rank : group) addends.push_back(addend(rank, i));
            const double total = ReduceDense(addends, reduction);
            return dtype == DType::kBool ? std::min(total, 1.0) : total;
          });
          const Tensor input = Tensor::FromVector({32}, own).To(dtype).Clone(world.allocator());
          EXPECT_EQ(OrThrow(AllReduce(world, group, input, reduction)).ToVector<double>(),
                    expected);
          const Tensor part = OrThrow(ReduceScatter(world, group, input, reduction));
          EXPECT_EQ(OrThrow(AllGather(world, group, part)).ToVector<double>(), expected);
        }
      }
    }
  });
}

TEST(Collectives, ReductionsKeepTheirPromisesAtTheEdges) {
  OnRanks(3, [](World& world) {
    const auto reduced = [&](Scalar own, DType dtype, Reduction reduction) {
      const Tensor input = Tensor::Full({6}, own, dtype, world.allocator());
      return OrThrow(AllReduce(world, world.ranks(), input, reduction)).At({5}).ToDouble();
    };
    for (const DType dtype : {DType::kF64, DType::kF32, DType::kF16, DType::kBF16, DType::kE4M3}) {
      for (int holder = 0; holder < 3; ++holder) {
        const double own = world.rank() == holder ? std::nan("") : 1;
        EXPECT_TRUE(std::isnan(reduced(own, dtype, Reduction::kMax))) << ToString(dtype);
        EXPECT_TRUE(std::isnan(reduced(own, dtype, Reduction::kMin))) << ToString(dtype);
      }
    }
    EXPECT_EQ(reduced(60000, DType::kF16, Reduction::kAvg), 60000);
    // With a third rounded to bf16 first, it would be 5.03.
    EXPECT_EQ(reduced(5, DType::kBF16, Reduction::kAvg), 5);
    EXPECT_EQ(reduced(0x1p-149, DType::kF32, Reduction::kAvg), 0x1p-149);
    // Summed as float8, 16 + 1 + 1 would stay 16.
    EXPECT_EQ(reduced(world.rank() == 0 ? 16 : 1, DType::kE4M3, Reduction::kSum), 18);
    EXPECT_EQ(reduced(30000, DType::kI16, Reduction::kSum), 90000 - 65536);
  });
}

TEST(Collectives, AGroupOfOneMakesNoCopy) {
  OnRanks(2, [](World& world) {
    const std::vector<int> self = {world.rank()};
    const Tensor tensor = Tensor::Iota({4, 2}, DType::kF32);
    const int64_t before = world.stats().arena_high_water_bytes;
    for (const auto& result :
         {AllGather(world, self, tensor), ReduceScatter(world, self, tensor),
          AllReduce(world, self, tensor, Reduction::kAvg), AllToAllSingle(world, self, tensor)}) {
      EXPECT_EQ(OrThrow(result).bytes(), tensor.bytes());
    }
    EXPECT_EQ(world.stats().arena_high_water_bytes, before);
  });
}

TEST(Collectives, LargeTensorsAreStreamedBufferedAndSharedAmongThreads) {
  RunOptions options = TestOptions();
  options.world.pipe_bytes = WorldOptions().pipe_bytes;
  options.world.compute_threads = 3;
  OnRanks(
      2,
      [](World& world) {
        constexpr int64_t kRows = 1201;
        constexpr int64_t kColumns = 1001;
        const Tensor own = Tensor::Iota({kRows, kColumns}, DType::kI64,
                                        world.rank() == 0 ? world.allocator() : HeapAllocator());
        const Tensor sum = OrThrow(AllReduce(world, world.ranks(), own));
        const Tensor joined = OrThrow(AllGather(world, world.ranks(), own, 1));
        const std::vector<int64_t> sums = sum.ToVector<int64_t>();
        const std::vector<int64_t> halves = joined.ToVector<int64_t>();
        int64_t wrong = 0;
        for (int64_t i = 0; i < kRows * kColumns; ++i) {
          const int64_t* left = &halves[i + i / kColumns * kColumns];
          wrong += sums[i] != 2 * i || left[0] != i || left[kColumns] != i ? 1 : 0;
        }
        EXPECT_EQ(wrong, 0);
        EXPECT_EQ(world.stats().bytes_received, 2 * own.num_bytes());
        if (world.backend() != Backend::kShm) return;
        EXPECT_EQ(world.stats().bytes_piped, world.rank() == 0 ? 2 * own.num_bytes() : 0);
      },
      options);
}

TEST(Collectives, SharedMistakesLeaveTheWorldUsable) {
  OnRanks(2, [](World& world) {
    const Tensor tensor = Tensor::Full({4}, 1, DType::kI32);
    EXPECT_TRUE(
        FailsWith(AllGather(world, world.ranks(), tensor, 1), "all_gather: dim 1 is out of range"));
    EXPECT_TRUE(FailsWith(AllGather(world, world.ranks(), tensor, 0, {4}), "one per member"));
    EXPECT_TRUE(FailsWith(ReduceScatter(world, world.ranks(), tensor, Reduction::kSum, 0, {1, 1}),
                          "add up to 2"));
    EXPECT_TRUE(FailsWith(ReduceScatter(world, world.ranks(), tensor, Reduction::kSum, 0, {5, -1}),
                          "negative"));
    EXPECT_TRUE(
        FailsWith(AllReduce(world, world.ranks(), tensor, Reduction::kAvg), "avg is not defined"));
    EXPECT_TRUE(FailsWith(Barrier(world, {0, 1, 1}), "rank 1 is repeated"));
    EXPECT_TRUE(FailsWith(Barrier(world, {0, 1, 2}), "outside the world"));
    EXPECT_TRUE(FailsWith(Broadcast(world, world.ranks(), tensor, 7), "not in the group"));
    EXPECT_EQ(OrThrow(AllReduce(world, world.ranks(), tensor)).At({3}).ToInteger(), 2);
  });
}

TEST(Exchange, CanBeWrittenByHandAndStartedManyTimes) {
  OnRanks(2, [](World& world) {
    // Each rank's output is its input's first half plus the peer's second half, and then its own.
    using Id = Exchange::SlotId;
    const Exchange::Region scratch{{Id::kScratch, 0}, {{0}, {2}}};
    const int peer = 1 - world.rank();
    const auto prepared = OrThrow(world.communicator().Prepare(
        {.description = "by hand",
         .inputs = {{DType::kI32, {4}}},
         .outputs = {{DType::kI32, {3}}},
         .scratch = {{DType::kI32, {2}}},
         .fills = {{0, -1}},
         .phases = {{.sends = {{peer, {{Id::kInput, 0}, {{2}, {2}}}}},
                     .receives = {{scratch, {0, 1}, {{{Id::kInput, 0}, {{0}, {2}}}}}}},
                    {.sends = {{peer, scratch}},
                     .receives = {{{{Id::kOutput, 0}, {{0}, {2}}, Dims{2}}, {peer}}}}}}));
    std::vector<Tensor> outputs;
    std::vector<Handle> handles;
    for (int i = 0; i < 20; ++i) {
      outputs.push_back(Tensor::Empty({3}, DType::kI32));
      handles.push_back(world.communicator().Start(
          prepared, {Tensor::FromVector<int32_t>({4}, {100 * world.rank(), 0, i, 7})},
          {outputs.back()}));
    }
    for (int i = 19; i >= 0; --i) {
      EXPECT_OK(handles[i].Wait());
      EXPECT_EQ(outputs[i].ToVector<int32_t>(), (std::vector<int32_t>{100 * peer + i, -1, 7}));
    }
  });
}

}  // namespace
}  // namespace dtensor::testing
