#include "dtensor/tensor/internal/cpu/strided_loop.h"

#include <hwy/targets.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <random>

#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

// Random bits, NaNs and subnormals among them, with rows that start anywhere in a cache line.
struct Operand {
  Operand(DType dtype, DimsView sizes, std::mt19937_64& random)
      : element_bytes(SizeOf(dtype)), strides(sizes.size()) {
    int64_t extent = random() % 6 == 0 ? 2 : 1;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      strides[dim] = extent;
      extent = extent * sizes[dim] + (random() % 2 == 0 ? 0 : random() % 5);
    }
    first = static_cast<int64_t>(random() % 64);
    words.resize((first + extent) * element_bytes / 8 + 1);
    for (uint64_t& word : words) {
      word = random() & (dtype == DType::kBool ? 0x0101010101010101 : ~uint64_t{0});
    }
  }

  std::byte* At(DimsView sizes, int64_t position) {
    int64_t offset = first;
    for (size_t dim = sizes.size(); dim-- > 0; position /= sizes[dim]) {
      offset += position % sizes[dim] * strides[dim];
    }
    return reinterpret_cast<std::byte*>(words.data()) + offset * element_bytes;
  }

  int64_t element_bytes;
  Dims strides;
  int64_t first;
  std::vector<uint64_t> words;
};

template <typename T>
T ReduceInOrder(const std::vector<T>& values, Reduction reduction) {
  T total = values.front();
  for (size_t i = 1; i < values.size(); ++i) {
    const T next = values[i];
    if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
      if (std::isnan(next) || (reduction == Reduction::kMax ? next > total : next < total)) {
        total = next;
      }
    } else if constexpr (std::is_integral_v<T>) {
      total = static_cast<T>(reduction == Reduction::kProd ? static_cast<uint64_t>(total) * next
                                                           : static_cast<uint64_t>(total) + next);
    } else {
      total = reduction == Reduction::kProd ? total * next : total + next;
    }
  }
  return reduction == Reduction::kAvg ? total / static_cast<T>(values.size()) : total;
}

void StoreExpected(DType dtype, Reduction reduction, const std::vector<const std::byte*>& sources,
                   std::byte* to) {
  std::vector<double> doubles;
  std::vector<float> floats;
  std::vector<int64_t> integers;
  for (const std::byte* source : sources) {
    const Scalar value = Scalar::Load(dtype, source);
    doubles.push_back(value.ToDouble());
    floats.push_back(static_cast<float>(value.ToDouble()));
    integers.push_back(value.ToInteger());
  }
  const Scalar total = dtype == DType::kF64 ? Scalar(ReduceInOrder(doubles, reduction))
                       : IsFloating(dtype)  ? Scalar(ReduceInOrder(floats, reduction))
                                            : Scalar(ReduceInOrder(integers, reduction));
  total.Store(dtype, to);
}

void CheckOneLoop(DType dtype, Reduction reduction, int source_count, std::mt19937_64& random) {
  Dims sizes(random() % 4);
  for (int64_t& size : sizes) size = 1 + static_cast<int64_t>(random() % 3);
  if (!sizes.empty()) {
    sizes.back() = random() % 2 == 0 ? 1 << random() % 7 : 1 + static_cast<int64_t>(random() % 400);
  }
  // Many short rows.
  if (random() % 6 == 0)
    sizes = {300 + static_cast<int64_t>(random() % 100), 1 + static_cast<int64_t>(random() % 20)};
  const int64_t count = NumElements(sizes);
  Operand found(dtype, sizes, random);
  Operand expected = found;
  std::vector<Operand> sources;
  sources.reserve(source_count);
  for (int i = 0; i < source_count; ++i) sources.emplace_back(dtype, sizes, random);

  cpu::StridedLoop loop;
  loop.Reset(dtype, sizes,
             {.reduction = reduction, .divisor = source_count, .stream = random() % 2 == 0});
  loop.AddOperand(found.At(sizes, 0), found.strides.data());
  for (Operand& source : sources) loop.AddOperand(source.At(sizes, 0), source.strides.data());
  loop.Prepare();
  const int64_t cut = random() % 2 == 0 ? 0 : static_cast<int64_t>(random() % (count + 1));
  loop.Run({cut, count});
  loop.Run({0, cut});

  for (int64_t position = 0; position < count; ++position) {
    std::vector<const std::byte*> addends;
    addends.reserve(sources.size());
    for (Operand& source : sources) addends.push_back(source.At(sizes, position));
    std::byte* to = expected.At(sizes, position);
    if (source_count == 1) {
      std::memcpy(to, addends.front(), SizeOf(dtype));
      continue;
    }
    StoreExpected(dtype, reduction, addends, to);
    // Any NaN will do.
    if (std::isnan(Scalar::Load(dtype, to).ToDouble()) &&
        std::isnan(Scalar::Load(dtype, found.At(sizes, position)).ToDouble())) {
      std::memcpy(to, found.At(sizes, position), SizeOf(dtype));
    }
  }
  // The gaps between rows are compared too.
  ASSERT_TRUE(found.words == expected.words)
      << ToString(dtype) << " " << ToString(reduction) << " of " << source_count << " on "
      << ShapeToString(sizes);
}

TEST(StridedLoop, MatchesScalarArithmeticOnEveryInstructionSet) {
  const int64_t supported = hwy::SupportedTargets();
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
    if ((supported & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    std::mt19937_64 random(target);
    for (const DType dtype : kAllDTypes) {
      for (const Reduction reduction : kAllReductions) {
        for (int round = 0; round < 60 && CheckReduction(reduction, dtype).ok();
             round += kSweepStride) {
          ASSERT_NO_FATAL_FAILURE(
              CheckOneLoop(dtype, reduction, std::array{1, 2, 3, 2, 11}[round % 5], random));
        }
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(StridedLoop, PacksAnyRangeForAPeerAndWritesNothingElse) {
  constexpr std::byte kUnwritten{0x5a};
  for (int seed = 0; seed < 300; seed += kSweepStride) {
    std::mt19937_64 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    const DType dtype = kAllDTypes[below(std::ssize(kAllDTypes))];
    const int64_t element = SizeOf(dtype);
    const Dims sizes =
        seed % 2 == 0 ? Dims{1 + below(40000)} : Dims{1 + below(3), 1 + below(60), 1 + below(300)};
    Operand source(dtype, sizes, random);
    const int64_t count = NumElements(sizes), begin = below(2) * below(count);
    const Range range{begin, count - below(2) * below(count - begin)};

    // Every third is just ahead of its source within a page, and the others anywhere.
    std::vector<std::byte> found((count + 4096) * element + 4096, kUnwritten);
    std::vector<std::byte> expected = found;
    const uintptr_t level = reinterpret_cast<uintptr_t>(source.At(sizes, begin)) -
                            reinterpret_cast<uintptr_t>(found.data());
    const int64_t offset =
        static_cast<int64_t>(level % 4096) + element * below(seed % 3 == 0 ? 8 : 4096);
    for (int64_t at = 0; at < range.size(); ++at)
      std::memcpy(&expected[offset + at * element], source.At(sizes, begin + at), element);

    cpu::StridedLoop loop;
    loop.Reset(dtype, sizes, {.stream = seed % 5 == 0});
    loop.AddPackedOperand();
    loop.AddOperand(source.At(sizes, 0), source.strides.data());
    loop.Prepare();
    loop.PackForPeer(range, &found[offset]);
    ASSERT_TRUE(found == expected) << "seed " << seed;
  }
}

TEST(StridedLoop, AccumulatesBF16InF32AndRoundsOnce) {
  // 256 + 1 + 1. Each 1 on its own would be rounded away.
  const uint16_t addends[] = {0x4380, 0x3f80, 0x3f80};
  uint16_t sum = 0;
  cpu::StridedLoop loop;
  loop.Reset(DType::kBF16, {}, {});
  loop.AddOperand(reinterpret_cast<std::byte*>(&sum), nullptr);
  for (const uint16_t& addend : addends) {
    loop.AddOperand(reinterpret_cast<const std::byte*>(&addend), nullptr);
  }
  loop.Prepare();
  loop.Run({0, 1});
  EXPECT_EQ(Scalar::Load(DType::kBF16, &sum).ToDouble(), 258);
}

}  // namespace
}  // namespace dtensor::testing
