// Tensors on a GPU. Each test runs inside a rank, so that the test program itself never uses CUDA,
// and can still fork.

#include <dlpack/dlpack.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "dtensor/collectives/collectives.h"
#include "dtensor/tensor/dlpack.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"
#include "dtensor/tensor/internal/cuda/batch.h"
#include "dtensor/tensor/internal/cuda/cuda_gpu.h"
#include "dtensor/tensor/internal/cuda/runtime.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/redistribute_checker.h"

namespace dtensor::testing {
namespace {

Tensor RandomBytes(int64_t count, DType dtype, int seed) {
  std::mt19937 random(seed);
  const Tensor tensor = Tensor::Empty({count}, dtype);
  for (int64_t at = 0; at < tensor.num_bytes(); ++at) {
    tensor.bytes()[at] = static_cast<std::byte>(random() & (dtype == DType::kBool ? 1 : 255));
  }
  return tensor;
}

// Bit for bit, except that any NaN equals any other.
::testing::AssertionResult AreEqual(const Tensor& on_gpu, const Tensor& expected) {
  const Tensor found = on_gpu.To(Device::Cpu());
  const int64_t size = SizeOf(found.dtype());
  for (int64_t at = 0; at < found.num_bytes(); at += size) {
    if (std::memcmp(found.bytes() + at, expected.bytes() + at, size) == 0) continue;
    const double is = Scalar::Load(found.dtype(), found.bytes() + at).ToDouble();
    const double should_be = Scalar::Load(found.dtype(), expected.bytes() + at).ToDouble();
    if (std::isnan(is) && std::isnan(should_be)) continue;
    return ::testing::AssertionFailure() << is << " is not " << should_be << " at " << at / size;
  }
  return ::testing::AssertionSuccess();
}

// A box of a 1-D buffer, with its dims in any order, some of them backwards, and gaps.
struct View {
  View(Generator& random, DimsView shape) : strides(shape.size()) {
    std::vector<size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (random.OneIn(3) && order.size() > 1)
      std::swap(order[0], order[random.Below(std::ssize(order))]);
    offset = random.OneIn(2) ? 0 : random.Below(17);
    int64_t stride = 1;
    for (const size_t dim : order) {
      const bool is_backwards = random.OneIn(12);
      strides[dim] = is_backwards ? -stride : stride;
      if (is_backwards) offset += stride * (shape[dim] - 1);
      stride *= shape[dim] + (random.OneIn(2) ? 0 : 1 << random.Below(5));
    }
    extent = stride + 17;
  }

  Tensor Of(const Tensor& buffer, DimsView shape) const {
    return OrThrow(Tensor::Borrow(buffer.bytes() + offset * SizeOf(buffer.dtype()), shape,
                                  buffer.dtype(), {strides, buffer.device()}));
  }

  Dims strides;
  int64_t offset;
  int64_t extent;
};

Shape RandomShape(Generator& random) {
  Shape shape(random.Below(6));
  for (int64_t& size : shape) size = 1 + random.Below(3);
  if (!shape.empty() && shape.size() < 4)
    shape.back() = random.OneIn(2) ? 16 << random.Below(9) : 1 + random.Below(700);
  return shape;
}

void Launch(cuda::Batch batch, absl::Span<const Tensor> buffers) {
  std::vector<std::byte> tasks;
  batch.MoveTasksTo(tasks);
  const Tensor table = OrThrow(Tensor::Borrow(tasks.data(), {std::ssize(tasks)}, DType::kU8))
                           .To(buffers[0].device());
  std::vector<std::byte*> bases;
  for (const Tensor& buffer : buffers) bases.push_back(buffer.bytes());
  batch.Launch(table.bytes(), bases, CurrentStream(table.device()));
}

class OwnStream {
 public:
  OwnStream() {
    cuda::Check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0), "a test");
  }
  ~OwnStream() { cudaStreamDestroy(stream_); }
  operator CudaStream() const { return stream_; }

 private:
  CudaStream stream_ = nullptr;
};

TEST(GpuTensor, IsMadeReadAndPrintedLikeAnyOther) {
  OnRanks(1, [](World& world) {
    const Tensor tensor = Tensor::Iota({2, 3}, DType::kBF16, AllocatorOf(Device::Cuda(0)));
    EXPECT_EQ(tensor.device(), world.device());
    EXPECT_EQ(tensor.Transpose(0, 1).ToString(),
              "bf16[3x2] on cuda:0\n[[0, 3],\n [1, 4],\n [2, 5]]");
    EXPECT_EQ(tensor.To(DType::kI8).device(), world.device());
    const Tensor numbers = Tensor::FromVector<int32_t>({4}, {1, 2, 3, 4}, world.allocator());
    numbers.Slice(0, 1, 4).CopyFrom(numbers.Slice(0, 0, 3));
    EXPECT_EQ(numbers.ToVector<int32_t>(), (std::vector<int32_t>{1, 1, 2, 3}));
    EXPECT_EQ(numbers.To(Device::Cuda(GpuCount() - 1)).At({3}).ToInteger(), 3);
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, 0);
    EXPECT_EQ(
        Tensor::Zeros({0, 2}, DType::kF32, world.allocator()).Clone().ToVector<float>().size(), 0);
    EXPECT_TRUE(ThrowsWith([&] { numbers.To(Device::Cuda(99)); }, "can't use cuda:99"));
    EXPECT_TRUE(FailsWith(Tensor::Allocate({int64_t{1} << 45}, DType::kU8, world.allocator()),
                          "out of memory: can't allocate 32 TiB on cuda:0"));
  });
}

TEST(GpuTensor, CopiesAndFillsOfAnyStridesMatchTheCpu) {
  OnRanks(1, [](World& world) {
    for (int seed = 0; seed < 600; seed += kSweepStride) {
      Generator random(seed);
      const DType dtype = kAllDTypes[random.Below(std::size(kAllDTypes))];
      const Shape shape = RandomShape(random);
      const View to(random, shape);
      const View from(random, shape);
      const Tensor source = RandomBytes(from.extent, dtype, seed);
      const Tensor expected = RandomBytes(to.extent, dtype, -seed);
      // Either side may be on the host.
      const Tensor found = expected.Clone(seed % 5 == 0 ? HeapAllocator() : world.allocator());
      const Tensor sent = source.Clone(seed % 5 == 1 ? HeapAllocator() : world.allocator());
      for (const auto& [target, origin] : {std::pair(expected, source), {found, sent}}) {
        seed % 5 == 2 ? to.Of(target, shape).Fill(-3)
                      : to.Of(target, shape).CopyFrom(from.Of(origin, shape));
      }
      ASSERT_TRUE(AreEqual(found, expected)) << "seed " << seed;
    }
  });
}

TEST(GpuTensor, TransposesMatchTheCpu) {
  OnRanks(1, [](World& world) {
    for (const DType dtype : {DType::kE4M3, DType::kBF16, DType::kI32}) {
      for (const Shape& shape : {Shape{1, 272, 48}, {3, 32, 288}, {2, 24, 20}}) {
        const Tensor source = RandomBytes(NumElements(shape), dtype, 1).View(shape);
        for (const int64_t first : {0, 1, 16}) {
          const auto turned = [&](const Tensor& x) {
            return x.Slice(2, first, x.size(2)).Transpose(1, 2).Clone();
          };
          ASSERT_TRUE(AreEqual(turned(source.To(world.device())), turned(source)));
        }
      }
    }
  });
}

TEST(GpuTensor, CopiesToAndFromTheHostGoRoundTheirPinnedMemory) {
  OnRanks(1, [](World& world) {
    constexpr int64_t kRing = cuda::HostCopier::kRingBytes / 8;
    const OwnStream own;
    const Tensor source = Tensor::Empty({kRing * 3 / 2 + 5}, DType::kI64);
    std::vector<Tensor> copies;
    for (const int64_t count :
         {kRing / 5, kRing / 3, int64_t{7}, kRing / 2, source.size(0), kRing / 7}) {
      const StreamScope scope(world.device(), copies.size() == 2 ? CudaStream{own} : nullptr);
      std::iota(source.data<int64_t>(), source.data<int64_t>() + count, count);
      copies.push_back(source.Slice(0, 0, count).To(world.device()));
    }
    cuda::Check(cudaStreamSynchronize(own), "a test");
    for (const Tensor& copy : copies) {
      std::vector<int64_t> expected(copy.size(0));
      std::iota(expected.begin(), expected.end(), copy.size(0));
      EXPECT_TRUE(copy.ToVector<int64_t>() == expected) << copy.size(0);
    }
  });
}

TEST(GpuKernel, ABatchOfReductionsGivesTheBitsOfTheCpu) {
  OnRanks(1, [](World& world) {
    for (int seed = 0; seed < 40; seed += kSweepStride) {
      Generator random(seed);
      cuda::Batch batch;
      std::vector<Tensor> on_host;
      std::vector<Tensor> on_gpu;
      for (const DType dtype : kAllDTypes) {
        const Reduction reduction = kAllReductions[random.Below(5)];
        if (!CheckReduction(reduction, dtype).ok()) continue;
        const Shape shape = RandomShape(random);
        const int sources = 1 + random.Below(4);
        cpu::StridedLoop loop;
        loop.Reset(dtype, shape, {reduction, 3});
        std::vector<cuda::Strided> operands;
        for (int operand = 0; operand <= sources; ++operand) {
          View view(random, shape);
          if (seed % 2 == 0) view.offset = 0, view.strides = ContiguousStrides(shape);
          on_host.push_back(
              RandomBytes(view.extent, dtype, seed * 100 + static_cast<int>(on_host.size())));
          on_gpu.push_back(on_host.back().To(world.device()));
          loop.AddOperand(view.Of(on_host.back(), shape).bytes(), view.strides.data());
          operands.push_back(
              {static_cast<int>(on_gpu.size()) - 1, view.offset * SizeOf(dtype), view.strides});
        }
        loop.Prepare();
        loop.Run({0, NumElements(shape)});
        sources == 1 ? batch.Copy(dtype, shape, operands[0], operands[1])
                     : batch.Reduce(dtype, shape, operands, reduction, 3);
      }
      Launch(std::move(batch), on_gpu);
      for (size_t i = 0; i < on_gpu.size(); ++i) {
        ASSERT_TRUE(AreEqual(on_gpu[i], on_host[i]))
            << "seed " << seed << ", " << ToString(on_gpu[i].dtype());
      }
    }
  });
}

TEST(GpuKernel, EveryNarrowFloatIsRoundedAsDenseArithmeticDoes) {
  OnRanks(1, [](World& world) {
    // Every pair of float8 values, and every 16-bit value with some other.
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kE4M3, DType::kE5M2}) {
      const int64_t size = SizeOf(dtype);
      const Tensor left = Tensor::Empty({1 << 16}, dtype);
      const Tensor right = Tensor::Empty({1 << 16}, dtype);
      const Tensor expected = Tensor::Empty({1 << 16}, dtype);
      for (const Reduction reduction : {Reduction::kSum, Reduction::kProd}) {
        for (int64_t i = 0; i < 1 << 16; ++i) {
          const int64_t other = size == 1 ? i >> 8 : i ^ (i * 2654435761 >> 7 & 0x8fff);
          std::memcpy(left.bytes() + i * size, &i, size);
          std::memcpy(right.bytes() + i * size, &other, size);
          const auto a = static_cast<float>(Scalar::Load(dtype, &i).ToDouble());
          const auto b = static_cast<float>(Scalar::Load(dtype, &other).ToDouble());
          Scalar(reduction == Reduction::kSum ? a + b : a * b)
              .Store(dtype, expected.bytes() + i * size);
        }
        const std::vector<Tensor> buffers = {left.To(world.device()), right.To(world.device())};
        cuda::Batch batch;
        batch.Reduce(dtype, left.shape(), {{0, 0, {1}}, {0, 0, {1}}, {1, 0, {1}}}, reduction, 1);
        Launch(std::move(batch), buffers);
        EXPECT_TRUE(AreEqual(buffers[0], expected))
            << ToString(dtype) << " " << ToString(reduction);
      }
    }
  });
}

TEST(GpuKernel, ABatchPacksBoxesOfEqualAndUnequalNumbersOfTiles) {
  OnRanks(1, [](World& world) {
    for (int seed = 0; seed < 40; seed += kSweepStride) {
      Generator random(seed);
      // Rows of any alignment, shorter and longer than a block's step, in up to three outer dims.
      const int64_t row =
          (int64_t{1} << seed % 5) * (1 + 2 * random.Below(seed % 3 == 0 ? 200 : 5));
      Shape shape = {2 + 8000 / row, 12, row};
      shape.insert(shape.begin(), seed / 5 % 3, 3);
      const Tensor source = RandomBytes(NumElements(shape), DType::kU8, seed).View(shape);
      const Tensor on_gpu = source.To(world.device());
      const Tensor packed = Tensor::Zeros({NumElements(shape)}, DType::kU8, world.allocator());
      const Tensor expected = Tensor::Zeros(packed.shape(), DType::kU8);
      cuda::Batch batch;
      int64_t offset = 0;
      for (const Range part : {Range{0, 4}, {4, 5}, {5, 9}, {9, 10}, {10, 12}}) {
        Tensor box = source.Slice(-2, part.begin, part.end);
        // Else the outer dims would merge.
        for (int dim = 1; dim < box.ndim() - 2; ++dim) box = box.Slice(dim, 0, box.size(dim) - 1);
        const Tensor place =
            expected.Slice(0, offset, offset + box.num_elements()).View(box.shape());
        place.CopyFrom(box);
        batch.Copy(DType::kU8, box.shape(), {0, offset, place.strides()},
                   {1, part.begin * row, box.strides()});
        offset += box.num_elements();
      }
      Launch(std::move(batch), {packed, on_gpu});
      ASSERT_TRUE(AreEqual(packed, expected)) << "seed " << seed;
    }
  });
}

TEST(GpuKernel, ABatchMayHaveMoreTensorsThanOneLaunchTakes) {
  OnRanks(1, [](World& world) {
    constexpr int kCount = 4500;
    const Tensor source = Tensor::Iota({kCount}, DType::kI32, world.allocator());
    std::vector<Tensor> buffers = {Tensor::Zeros({kCount}, DType::kI32, world.allocator())};
    cuda::Batch batch;
    for (int i = 0; i < kCount; ++i) {
      buffers.push_back(source.Slice(0, i, i + 1));
      batch.Copy(DType::kI32, {}, {0, int64_t{4} * i, {}}, {i + 1, 0, {}});
    }
    Launch(std::move(batch), buffers);
    EXPECT_EQ(buffers[0].ToVector<int32_t>(), source.ToVector<int32_t>());
  });
}

TEST(GpuStreams, CallsAreOrderedOnTheCallersOwn) {
  OnRanks(2, [](World& world) {
    const OwnStream own;
    const StreamScope scope(world.device(), own);
    EXPECT_EQ(CurrentStream(world.device()), own);
    const Tensor tensor = Tensor::Empty({1000}, DType::kF32, world.allocator());
    std::vector<Tensor> sums;
    for (int round = 0; round < 10; ++round) {
      tensor.Fill(round);
      sums.push_back(OrThrow(AllReduce(world, world.ranks(), tensor)));
    }
    for (int round = 0; round < 10; ++round)
      EXPECT_EQ(sums[round].At({999}).ToInteger(), 2 * round);
  });
}

TEST(GpuStreams, MemoryIsNotFreedUnderAnotherStream) {
  OnRanks(2, [](World& world) {
    const OwnStream own;
    Tensor source = Tensor::Iota({1 << 16}, DType::kI32, world.allocator());
    Tensor other = source.Clone();
    ASSERT_OK(world.Synchronize());
    std::optional<StreamScope> scope(std::in_place, world.device(), own);
    const Tensor copy = source.Clone();
    const Tensor sum = OrThrow(AllReduce(world, world.ranks(), other));
    scope.reset();
    source = other = Tensor();
    EXPECT_EQ(Tensor::Full({1 << 16}, 7, DType::kI32, world.allocator()).At({5}).ToInteger(), 7);
    scope.emplace(world.device(), own);
    EXPECT_EQ(copy.At({5}).ToInteger(), 5);
    EXPECT_EQ(sum.At({5}).ToInteger(), 10);
  });
}

TEST(GpuStreams, OneHandleMayNameAnotherStreamInEachThread) {
  OnRanks(1, [](World& world) {
    const Tensor ones = Tensor::Full({cuda::HostCopier::kRingBytes}, 1, DType::kU8);
    const Tensor sent = Tensor::Empty(ones.shape(), DType::kU8, world.allocator());
    const Tensor twos = Tensor::Full({8}, 2, DType::kU8, world.allocator());
    ASSERT_OK(world.Synchronize());
    const StreamScope scope(world.device(), cudaStreamPerThread);
    sent.CopyFrom(ones);
    std::thread([&] {
      const StreamScope its_own(world.device(), cudaStreamPerThread);
      EXPECT_EQ(twos.At({0}).ToInteger(), 2);
    }).join();
    EXPECT_TRUE(sent.ToVector<uint8_t>() == ones.ToVector<uint8_t>());
  });
}

TEST(GpuDLPack, AnExportIsReadyOnTheConsumersStreamAndOutlastsItsWork) {
  OnRanks(1, [](World& world) {
    const OwnStream consumer;
    const Tensor copy = Tensor::Zeros({500}, DType::kI32, world.allocator());
    DLManagedTensorVersioned* managed =
        ToDLPack(Tensor::Full({500}, 7, DType::kI32, world.allocator()), consumer);
    EXPECT_EQ(managed->dl_tensor.device.device_type, kDLCUDA);
    cuda::Check(cudaMemcpyAsync(copy.bytes(), managed->dl_tensor.data, 2000,
                                cudaMemcpyDeviceToDevice, consumer),
                "a test");
    managed->deleter(managed);
    EXPECT_EQ(Tensor::Zeros({500}, DType::kI32, world.allocator()).At({0}).ToInteger(), 0);
    const StreamScope scope(world.device(), consumer);
    EXPECT_EQ(copy.At({499}).ToInteger(), 7);
  });
}

TEST(GpuDLPack, TheStreamMinusOneAsksForNoOrder) {
  OnRanks(1, [](World& world) {
    const auto none = std::bit_cast<CudaStream>(intptr_t{-1});
    const Tensor made = Tensor::Full({5}, 7, DType::kI32, world.allocator());
    EXPECT_EQ(OrThrow(FromDLPack(ToDLPack(made, none), none)).Clone().At({4}).ToInteger(), 7);
  });
}

TEST(GpuDLPack, AnImportWaitsForTheProducerWhoWaitsBeforeReusingIt) {
  OnRanks(1, [](World& world) {
    for (const bool names_stream : {true, false}) {
      const OwnStream producer;
      DLManagedTensor* managed = nullptr;
      {
        const StreamScope scope(world.device(), producer);
        const Tensor made = Tensor::Full({500}, 7, DType::kI32, world.allocator());
        managed = ToLegacyDLPack(made);
        if (!names_stream) made.At({0});
      }
      const Tensor copy =
          OrThrow(FromDLPack(managed,
                             names_stream ? std::optional<CudaStream>(producer) : std::nullopt))
              .Clone();
      cuda::Check(cudaStreamSynchronize(producer), "a test");
      EXPECT_EQ(copy.At({499}).ToInteger(), 7);
    }
  });
}

TEST(GpuTrailers, FollowTheCollectivesOfAWorldAndOfItsSplits) {
  RunOptions options = TestOptions();
  options.world.hosts = *Hosts::WithRanksPerHost(1);
  const auto body = [](World& world) {
    const Tensor own = Tensor::Full({8}, 1 << world.rank(), DType::kF32, world.allocator());
    const Move move{{16}, L("a=2,b=2:S(0),P"), L("a=2,b=2:S(0),R")};
    for (int round = 0; round < 2; ++round) {
      EXPECT_EQ(OrThrow(AllReduce(world, world.ranks(), own)).At({7}).ToInteger(), 15);
      EXPECT_TRUE(HoldsSource(OrThrow(MakeSource(world, move).Redistribute(move.to)), move));
      ASSERT_OK(Barrier(world, world.ranks()));
    }
  };
  OnRanks(4, body, options);
}

TEST(GpuFaults, WhatAnAbortedCallLeavesCannotBeRead) {
  const auto body = [](World& world) {
    const Tensor own = Tensor::Full({8}, 1, DType::kF32, world.allocator());
    ASSERT_OK(AllReduce(world, world.ranks(), own));
    ASSERT_OK(Barrier(world, world.ranks()));
    if (world.rank() == 1) return;
    EXPECT_TRUE(ThrowsWith([&] { OrThrow(AllReduce(world, world.ranks(), own)).ToVector<float>(); },
                           "rank 1 has finished without making the call"));
  };
  EXPECT_FALSE(TryOnRanks(2, body, TestOptions()).ok());
}

}  // namespace
}  // namespace dtensor::testing
