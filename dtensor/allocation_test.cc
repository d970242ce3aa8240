// A program of its own, because it replaces operator new.

#include <cstdlib>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace {

thread_local int64_t allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace dtensor::testing {
namespace {

TEST(Redistribute, ACachedPlanAllocatesNothingOnTheHeap) {
  const std::vector<Layout> layouts = EveryLayout("a=2,b=2", 2, {Reduction::kSum});
  const auto body = [&](World& world) {
    for (const Layout& from : layouts) {
      for (const Layout& to : layouts) {
        const DTensor in_arena = OrThrow(DTensor::Zeros(world, {32, 32}, DType::kF32, from));
        const DTensor on_heap = OrThrow(
            DTensor::FromLocal(world, in_arena.local().Clone(HeapAllocator()), from, {32, 32}));
        const DTensor output = OrThrow(DTensor::Empty(world, {32, 32}, DType::kF32, to));
        const auto count_allocations = [&] {
          const int64_t before = allocations;
          OrThrow(in_arena.Redistribute(to));
          OrThrow(on_heap.RedistributeInto(output));
          return allocations - before;
        };
        EXPECT_GT(count_allocations(), 0);
        for (int run = 0; run < 3; ++run) EXPECT_EQ(count_allocations(), 0) << from << " to " << to;
      }
    }
  };
  EXPECT_OK(TryOnRanks(4, body, TestOptions()));
}

}  // namespace
}  // namespace dtensor::testing
