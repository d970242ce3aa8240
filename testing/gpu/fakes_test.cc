// The fakes catch what they are meant to catch.

#include "dtensor/testing/gpu/fakes.h"

#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>

#include "dtensor/collectives/run_ranks.h"
#include "dtensor/tensor/internal/math/float8.h"
#include "dtensor/tensor/tensor.h"
#include "dtensor/testing/gpu/warp.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing::gpu {
namespace {

constexpr size_t kCount = 8;

// Two ranks with two communicators, all driven by one thread.
class Fakes : public ::testing::Test {
 protected:
  Fakes() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (auto& pair : comms) {
      ncclUniqueId id;
      ncclGetUniqueId(&id);
      for (int rank = 0; rank < 2; ++rank) {
        cudaSetDevice(rank);
        EXPECT_EQ(ncclCommInitRankConfig(&pair[rank], 2, id, rank, &config), ncclInProgress);
      }
      for (ncclComm_t comm : pair) Settle(comm);
    }
    for (int rank = 0; rank < 2; ++rank) {
      buffers[rank] =
          Tensor::Full({4 * kCount}, rank + 1, DType::kF32, AllocatorOf(Device::Cuda(rank)));
    }
  }

  ~Fakes() override {
    for (int rank = 0; rank < 2; ++rank) {
      ncclGroupStart();
      for (auto& pair : comms) ncclCommAbort(pair[rank]);
      ncclGroupEnd();
      RunAllThatCan(rank);
    }
    EXPECT_EQ(TakeViolations(), std::vector<std::string>());
  }

  static void Settle(ncclComm_t comm) {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
      ncclCommGetAsyncError(comm, &state);
  }

  float* On(int rank) {
    cudaSetDevice(rank);
    return buffers[rank].data<float>();
  }

  void AllReduce(int rank, int comm, size_t count = kCount) {
    ncclAllReduce(On(rank), On(rank), count, ncclFloat32, ncclSum, comms[comm][rank], nullptr);
    Settle(comms[comm][rank]);
  }

  static bool Finishes(int rank) {
    cudaSetDevice(rank);
    cudaEvent_t event = nullptr;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaEventRecord(event, nullptr);
    return cudaEventQuery(event) == cudaSuccess;
  }

  static ::testing::AssertionResult Broke(std::string_view words) {
    const std::vector<std::string> violations = TakeViolations();
    return Contains(violations.empty() ? "nothing" : violations.front(), words);
  }

  ncclComm_t comms[2][2] = {};
  Tensor buffers[2];
};

TEST_F(Fakes, CallsInOneOrderFinish) {
  for (int rank = 0; rank < 2; ++rank) {
    AllReduce(rank, 0);
    AllReduce(rank, 1);
  }
  EXPECT_EQ(buffers[0].At({0}).ToInteger(), 6);
}

TEST_F(Fakes, CallsOnTwoCommunicatorsInDifferentOrdersDeadlock) {
  for (int rank = 0; rank < 2; ++rank) {
    AllReduce(rank, rank);
    AllReduce(rank, 1 - rank);
  }
  EXPECT_FALSE(Finishes(0));
}

TEST_F(Fakes, TwoRanksThatSendFirstDeadlockUnlessTheyGroup) {
  for (const bool groups : {true, false}) {
    for (int rank = 0; rank < 2; ++rank) {
      if (groups) ncclGroupStart();
      ncclSend(On(rank), kCount, ncclFloat32, 1 - rank, comms[0][rank], nullptr);
      Settle(comms[0][rank]);
      ncclRecv(On(rank) + kCount, kCount, ncclFloat32, 1 - rank, comms[0][rank], nullptr);
      if (groups) ncclGroupEnd();
      Settle(comms[0][rank]);
    }
    EXPECT_EQ(Finishes(0), groups);
  }
}

TEST_F(Fakes, CountsMustMatch) {
  for (int rank = 0; rank < 2; ++rank) AllReduce(rank, 0, kCount + rank);
  EXPECT_FALSE(Finishes(0));
  EXPECT_TRUE(Broke("differ in order, kind, count"));
}

TEST_F(Fakes, TheHostsRulesAreEnforced) {
  ncclComm_t comm = comms[0][0];
  ncclAllGather(On(0) + kCount, On(0), kCount, ncclFloat32, comm, nullptr);
  EXPECT_TRUE(Broke("in place"));
  ncclAllReduce(On(0), On(0), kCount, ncclFloat8e4m3, ncclSum, comm, nullptr);
  EXPECT_TRUE(Broke("float8"));
  ncclGroupEnd();
  EXPECT_TRUE(Broke("never began"));
  ncclGroupStart();
  for (int i = 0; i < 2; ++i) ncclRecv(On(0), kCount, ncclFloat32, 1, comm, nullptr);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  EXPECT_TRUE(Broke("writes what another of its group uses"));
  EXPECT_EQ(ncclAllGather(On(0), On(0), kCount, ncclFloat32, comm, nullptr), ncclInProgress);
  ncclAllGather(On(0), On(0), kCount, ncclFloat32, comm, nullptr);
  EXPECT_TRUE(Broke("in progress"));
  Settle(comm);
  ncclComm_t child = nullptr;
  ncclCommSplit(comm, 0, 0, &child, nullptr);
  EXPECT_TRUE(Broke("split while"));
}

TEST_F(Fakes, AMissingEventGivesAStaleValueOrAUseAfterFree) {
  On(0);
  cudaStream_t other = nullptr;
  cudaStreamCreateWithPriority(&other, cudaStreamNonBlocking, 0);
  EXPECT_EQ(buffers[0].At({0}).ToInteger(), 1);
  buffers[0].Fill(5);
  float value = 0;
  const auto read = [&](const void* address) {
    cudaMemcpyAsync(&value, address, sizeof(value), cudaMemcpyDeviceToHost, other);
    cudaStreamSynchronize(other);
  };
  read(On(0));
  EXPECT_EQ(value, 1);
  const void* freed = std::exchange(buffers[0], {}).bytes();
  RunAllThatCan(0);
  read(freed);
  EXPECT_TRUE(Broke("after it is freed"));
}

TEST_F(Fakes, ABadAccessFailsAllLaterWorkOfItsGpu) {
  cudaMemcpyAsync(On(0), On(0) + 3 * kCount, 8 * kCount, cudaMemcpyDeviceToDevice, nullptr);
  for (int i = 0; i < 2; ++i)
    EXPECT_TRUE(ThrowsWith([&] { buffers[0].At({0}); }, "illegal memory access"));
  EXPECT_TRUE(ThrowsWith([&] { buffers[0].Fill(1); }, "illegal memory access"));
  EXPECT_EQ(buffers[1].At({0}).ToInteger(), 2);
  EXPECT_TRUE(Broke("outside its allocation"));
}

TEST_F(Fakes, AForkedProcessCannotUseTheGpus) {
  const pid_t child = fork();
  if (child == 0) _exit(cudaSetDevice(0) == cudaErrorInitializationError ? 0 : 1);
  int how = -1;
  waitpid(child, &how, 0);
  EXPECT_EQ(how, 0);
  EXPECT_TRUE(FailsWith(RunRanks(2, [](World&) {}, {.backend = Backend::kNccl}), "has used a GPU"));
}

TEST_F(Fakes, AnotherGpusMemoryAndUnpinnedHostMemoryAreOutOfReach) {
  float on_host[4] = {};
  RunAllThatCan(1);
  for (const auto& [address, words] : {std::pair{On(1), "another GPU"}, {on_host, "host memory"}}) {
    OrThrow(Tensor::Borrow(address, {4}, DType::kF32, {.device = Device::Cuda(0)})).Fill(1);
    RunAllThatCan(0);
    EXPECT_TRUE(Broke(words));
  }
}

TEST_F(Fakes, PinnedMemoryThatIsWrittenAgainTooSoonGivesTheLaterValue) {
  float* pinned = nullptr;
  cudaHostAlloc(reinterpret_cast<void**>(&pinned), sizeof(float), cudaHostAllocDefault);
  *pinned = 7;
  cudaMemcpyAsync(On(0), pinned, sizeof(float), cudaMemcpyHostToDevice, nullptr);
  *pinned = 8;
  EXPECT_EQ(buffers[0].At({0}).ToInteger(), 8);
}

TEST(Warp, ShowsAVectorThatIsNotAligned) {
  alignas(16) const std::byte bytes[32] = {};
  EXPECT_EQ(math::warp::RunWarp([&] { math::warp::LoadVector(bytes[16]); }), nullptr);
  EXPECT_STREQ(math::warp::RunWarp([&] { math::warp::LoadVector(bytes[8]); }),
               "a vector is not aligned");
}

TEST(Warp, ShowsAMissingShuffleAndOneThatSomeLanesSkip) {
  namespace warp = math::warp;
  if (warp::kMostThreads == 1) GTEST_SKIP() << "a sanitizer's warp has one lane";
  std::vector<int> sums(32), seen(32);
  int written = 0;
  EXPECT_EQ(nullptr, warp::RunWarp([&] {
              if (warp::Thread() == 0) written = 1;
              seen[warp::Thread()] = written;
              sums[warp::Thread()] =
                  warp::GroupFold(warp::GroupFold(warp::Thread(), std::plus()), std::plus());
            }));
  EXPECT_EQ(sums, std::vector<int>(32, 32 * 496));
  EXPECT_EQ(std::ranges::count(seen, 0), 31);
  for (const int absent : {0, 31}) {
    EXPECT_NE(nullptr, warp::RunWarp([&] {
                if (warp::Thread() != absent) warp::GroupFold(1, std::plus());
              }));
  }
}

Tensor OnGpu(DimsView shape, const std::vector<float>& values, DType dtype = DType::kF32) {
  return Tensor::FromVector(shape, values).To(dtype).To(Device::Cuda(0));
}

TEST(Arithmetic, ANanLosesItsSign) {
  const Tensor product = math::Mapped(math::Function::kMul, OnGpu({1}, {-NAN}), 2);
  EXPECT_EQ(std::bit_cast<uint32_t>(product.ToVector<float>()[0]), 0x7fffffff);
}

TEST(Arithmetic, Float8SumsLoseWhatIsBelowTheirFourteenthBit) {
  const Tensor one = OnGpu({}, {1}), out = OnGpu({1, 1}, {0});
  for (const auto& [small, sum] : {std::pair{8.0f, 65536.0f + 31 * 8}, {4.0f, 65536.0f}}) {
    std::vector<float> a(32, small), b(32, 1);
    a[0] = b[0] = 256;
    math::ScaledMatMul(out, {OnGpu({1, 32}, a, DType::kE4M3), one},
                       {OnGpu({32, 1}, b, DType::kE4M3), one}, {}, false);
    EXPECT_EQ(out.ToVector<float>()[0], sum);
  }
}

TEST(MatMul, IsPlannedOnceAndRunsWhereCublasHasNoAlgorithm) {
  for (const int64_t columns : {kColumnsWithNoMatmul, kColumnsWithNoMatmul + 1}) {
    std::vector<float> values(2 * columns), expected;
    std::iota(values.begin(), values.end(), 0.0f);
    for (const float first : {1.0f, 3.0f}) {
      for (int64_t i = 0; i < columns; ++i)
        expected.push_back(3 * (first * values[i] + (first + 1) * values[columns + i]));
    }
    const Tensor a = OnGpu({2, 2}, {1, 2, 3, 4}, DType::kBF16);
    const Tensor b = OnGpu({2, columns}, values, DType::kBF16), out = OnGpu({2, columns}, values);
    const Counts before = CountsOf(0);
    for (int i = 0; i < 3; ++i) math::MatMul(out, a, b, {.accumulates = i > 0});
    EXPECT_EQ((CountsOf(0) - before).matmul_searches, 1);
    EXPECT_EQ(out.ToVector<float>(), expected);
  }
}

}  // namespace
}  // namespace dtensor::testing::gpu
