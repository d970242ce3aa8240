#include "dtensor/tensor/tensor.h"

#include <dlpack/dlpack.h>
#include <sys/mman.h>

#include <cstdlib>

#include "dtensor/tensor/dlpack.h"
#include "dtensor/tensor/internal/pool_allocator.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

using Ints = std::vector<int32_t>;

TEST(Tensor, HoldsEveryDType) {
  for (const DType dtype : kAllDTypes) {
    const Tensor tensor = Tensor::Iota({2, 3}, dtype);
    EXPECT_EQ(tensor.Transpose(0, 1).ToVector<int32_t>(),
              dtype == DType::kBool ? (Ints{0, 1, 1, 1, 1, 1}) : (Ints{0, 3, 1, 4, 2, 5}));
    EXPECT_EQ(Tensor::Full({70}, 1, dtype).ToVector<int32_t>(), Ints(70, 1));
    EXPECT_EQ(Tensor::Zeros({}, dtype).At({}).ToDouble(), 0);
    EXPECT_EQ(tensor.device(), Device::Cpu());
  }
}

TEST(Tensor, ViewsShareElements) {
  const Tensor tensor = Tensor::Iota({3, 4}, DType::kI32);
  const Tensor middle = tensor.Slice(-1, 1, 3).Transpose(0, 1);
  EXPECT_EQ(middle.strides(), (Dims{1, 4}));
  EXPECT_FALSE(middle.is_contiguous());
  EXPECT_EQ(middle.Reshape({6}).ToVector<int32_t>(), (Ints{1, 5, 9, 2, 6, 10}));
  middle.Slice(0, 1, 2).Fill(-1);
  EXPECT_EQ(tensor.ToVector<int32_t>(), (Ints{0, 1, -1, 3, 4, 5, -1, 7, 8, 9, -1, 11}));
  EXPECT_EQ(tensor.Reshape({2, 6}).bytes(), tensor.bytes());
  EXPECT_EQ(tensor.Slice(0, 0, 1).Slice(1, 0, 2).Expand({2, 2, 2}).ToVector<int32_t>(),
            (Ints{0, 1, 0, 1, 0, 1, 0, 1}));
  EXPECT_TRUE(tensor.Slice(0, 3, 3).ToVector<int32_t>().empty());
}

TEST(Tensor, CopiesBetweenOverlappingViews) {
  const Tensor square = Tensor::Iota({3, 3}, DType::kI32);
  square.CopyFrom(square.Transpose(0, 1));
  EXPECT_EQ(square.ToVector<int32_t>(), (Ints{0, 3, 6, 1, 4, 7, 2, 5, 8}));
  EXPECT_FALSE(MayOverlap(square.Slice(0, 0, 1), square.Slice(0, 1, 3)));
  EXPECT_FALSE(MayOverlap(square, square.Slice(0, 1, 1)));
}

TEST(Tensor, BorrowsMemoryWithAnyStrides) {
  int32_t values[] = {1, 2, 3, 4};
  int releases = 0;
  {
    const Tensor reversed = OrThrow(Tensor::Borrow(
        &values[3], {4}, DType::kI32, {.strides = {-1}, .release = [&] { ++releases; }}));
    EXPECT_EQ(reversed.Slice(0, 1, 4).ToVector<int32_t>(), (Ints{3, 2, 1}));
    EXPECT_EQ(releases, 0);
  }
  EXPECT_EQ(releases, 1);
  EXPECT_TRUE(
      FailsWith(Tensor::Borrow(reinterpret_cast<char*>(values) + 1, {2}, DType::kI32), "aligned"));
  EXPECT_TRUE(FailsWith(Tensor::Borrow(nullptr, {2}, DType::kI32), "null"));
  EXPECT_TRUE(FailsWith(Tensor::Borrow(values, {2}, DType::kI32, {.strides = {1, 1}}), "strides"));
  EXPECT_TRUE(FailsWith(Tensor::Borrow(values, {4}, DType::kI32, {.strides = {int64_t{1} << 61}}),
                        "overflow"));
}

TEST(Tensor, IndexesPast32Bits) {
  constexpr int64_t kRow = (int64_t{1} << 31) + 5;
  void* sparse = mmap(nullptr, 3 * kRow, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(sparse, MAP_FAILED);
  const Tensor huge = OrThrow(Tensor::Borrow(sparse, {3, kRow}, DType::kU8,
                                             {.release = [=] { munmap(sparse, 3 * kRow); }}));
  huge.Slice(1, kRow - 2, kRow).CopyFrom(Tensor::Iota({3, 2}, DType::kU8));
  EXPECT_EQ(huge.num_elements(), 3 * kRow);
  EXPECT_EQ(static_cast<uint8_t*>(sparse)[3 * kRow - 1], 5);
}

TEST(Tensor, MistakesThrowWithTheirCause) {
  const Tensor tensor = Tensor::Zeros({2, 3}, DType::kF32);
  EXPECT_TRUE(ThrowsWith([&] { tensor.Slice(2, 0, 1); }, "dim 2 is out of range"));
  EXPECT_TRUE(ThrowsWith([&] { tensor.Slice(0, 1, 3); }, "outside"));
  EXPECT_TRUE(ThrowsWith([&] { tensor.At({2, 0}); }, "outside"));
  EXPECT_TRUE(ThrowsWith([&] { tensor.Reshape({5}); }, "can't reshape"));
  EXPECT_TRUE(ThrowsWith([&] { tensor.Expand({4, 3}); }, "can't expand"));
  EXPECT_TRUE(ThrowsWith([&] { tensor.data<double>(); }, "f32, not f64"));
  EXPECT_TRUE(
      ThrowsWith([&] { tensor.Expand({2, 2, 3}).CopyFrom(Tensor::Zeros({2, 2, 3}, DType::kF32)); },
                 "share memory"));
  EXPECT_TRUE(ThrowsWith([&] { Tensor::FromVector<float>({3}, {1, 2}); }, "needs 3 values"));
  EXPECT_TRUE(FailsWith(Tensor::Allocate({int64_t{1} << 50}, DType::kF32), "out of memory"));
  const Tensor on_gpu =
      OrThrow(Tensor::Borrow(tensor.bytes(), {6}, DType::kF32, {.device = Device::Cuda(1)}));
  EXPECT_TRUE(ThrowsWith([&] { on_gpu.Fill(0); }, "cuda:1"));
}

TEST(Tensor, PrintsItsValuesAndShortensLongOnes) {
  EXPECT_EQ(Tensor::Iota({2, 2}, DType::kBF16).ToString(), "bf16[2x2]\n[[0, 1],\n [2, 3]]");
  EXPECT_EQ(Tensor::Full({}, 2.5, DType::kF32).ToString(), "f32[scalar] 2.5");
  EXPECT_EQ(Tensor::Iota({1000}, DType::kI64).ValuesToString(), "[0, 1, 2, ..., 997, 998, 999]");
}

class CountingSource final : public MemorySource {
 public:
  explicit CountingSource(int64_t& held) : held_(held) {}
  absl::StatusOr<std::byte*> Acquire(int64_t bytes) override {
    if (held_ + bytes > 20000) return absl::ResourceExhaustedError("full");
    held_ += bytes;
    return static_cast<std::byte*>(std::aligned_alloc(64, bytes));
  }
  void Release(std::byte* data, int64_t bytes) override {
    held_ -= bytes;
    std::free(data);
  }

 private:
  int64_t& held_;
};

TEST(Pool, ReusesBlocksCapsIdleOnesAndOutlivesItsOwner) {
  int64_t held = 0;
  auto pool = std::make_shared<PoolAllocator>(std::make_unique<CountingSource>(held), 8192);
  const std::byte* first = Tensor::Empty({4096}, DType::kU8, *pool).bytes();
  EXPECT_EQ(Tensor::Empty({4000}, DType::kU8, *pool).bytes(), first);
  {
    const Tensor several[] = {Tensor::Empty({4096}, DType::kU8, *pool),
                              Tensor::Empty({4096}, DType::kU8, *pool),
                              Tensor::Empty({4096}, DType::kU8, *pool)};
  }
  EXPECT_EQ(held, 8192);
  EXPECT_EQ(pool->high_water_bytes(), 3 * 4096);
  // It gives idle blocks up before it fails.
  Tensor survivor = Tensor::Zeros({16384}, DType::kU8, *pool);
  EXPECT_TRUE(FailsWith(pool->Allocate(8192), "full"));
  pool.reset();
  EXPECT_EQ(survivor.Slice(0, 0, 64).Clone().At({63}).ToInteger(), 0);
  survivor = Tensor();
  EXPECT_EQ(held, 0);
}

TEST(DLPack, SharesEveryDTypeBothWays) {
  for (const DType dtype : kAllDTypes) {
    const Tensor view = Tensor::Iota({2, 4}, dtype).Slice(1, 1, 3).Transpose(0, 1);
    for (const Tensor& back :
         {OrThrow(FromDLPack(ToDLPack(view))), OrThrow(FromDLPack(ToLegacyDLPack(view)))}) {
      EXPECT_EQ(back.bytes(), view.bytes());
      EXPECT_EQ(back.dtype(), dtype);
      EXPECT_EQ(back.ToVector<double>(), view.ToVector<double>());
    }
  }
  DLManagedTensorVersioned* exported = ToDLPack(Tensor::Full({3, 2}, 1, DType::kBF16));
  EXPECT_EQ(exported->version.major, 1);
  EXPECT_EQ(exported->dl_tensor.dtype.code, kDLBfloat);
  EXPECT_EQ(exported->dl_tensor.dtype.bits, 16);
  EXPECT_EQ(exported->dl_tensor.strides[0], 2);
  EXPECT_EQ(static_cast<uint16_t*>(exported->dl_tensor.data)[5], 0x3f80);
  exported->deleter(exported);
}

TEST(DLPack, HonoursOffsetsFlagsAndOwnership) {
  int32_t values[] = {1, 2, 3, 4, 5};
  int64_t shape[] = {2, 2};
  int deletions = 0;
  DLManagedTensorVersioned managed{
      .version = {1, 0},
      .manager_ctx = &deletions,
      .deleter = [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->manager_ctx); },
      .dl_tensor = {values, {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, nullptr, 4}};
  EXPECT_EQ(OrThrow(FromDLPack(&managed)).ToVector<int32_t>(), (Ints{2, 3, 4, 5}));
  EXPECT_EQ(deletions, 1);
  managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  OrThrow(FromDLPack(&managed)).Fill(0);
  EXPECT_EQ(values[1], 2);
  EXPECT_EQ(deletions, 2);
  managed.dl_tensor.dtype.code = kDLComplex;
  EXPECT_TRUE(FailsWith(FromDLPack(&managed), "not a dtype"));
  managed.version.major = 2;
  EXPECT_TRUE(FailsWith(FromDLPack(&managed), "version 2"));
  EXPECT_EQ(deletions, 2);
}

}  // namespace
}  // namespace dtensor::testing
