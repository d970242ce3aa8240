#include "dtensor/models/transform.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

// Each element says where it came from, as "source:row,column" and its casts.
using Dense = std::vector<std::vector<std::string>>;

Dense Labelled(int source, int64_t rows, int64_t columns) {
  Dense dense(rows);
  for (int64_t i = 0; i < rows * columns; ++i)
    dense[i / columns].push_back(absl::StrCat(source, ":", i / columns, ",", i % columns));
  return dense;
}

Dense Transposed(const Dense& dense) {
  Dense result(dense[0].size());
  for (const auto& row : dense) {
    for (size_t column = 0; column < row.size(); ++column) result[column].push_back(row[column]);
  }
  return result;
}

// Changes `dense` by one random step, on whole rows or columns, and returns the step as JSON.
std::string ApplyRandomStep(Dense& dense, Generator& random) {
  const int kind = random.Below(7);
  if (kind > 4) {
    dense = Transposed(dense);
    // The second way moves the dim through a stack's.
    return kind == 5 ? R"([{"transpose": "w"}])"
                     : R"([{"unstack": "w", "into": "w.{#}"}, {"stack": "w.{#}", "into": "w0"},
                           {"stack": "w{#}", "into": "v"}, {"transpose": "v", "dims": [1, 2]},
                           {"unstack": "v", "into": "v{#}"}, {"rename": "v0", "to": "w"}])";
  }
  const int dim = kind < 3 ? random.Below(2) : 0;
  if (dim == 1) dense = Transposed(dense);
  const int length = static_cast<int>(dense.size());
  const int size = 1 + random.Below(length);
  std::string step = R"([{"rename": "w", "to": "w"}])";
  if (kind == 0) {
    dense.resize((length + size - 1) / size * size, std::vector<std::string>(dense[0].size(), "0"));
    step = absl::StrFormat(R"([{"pad": "w", "dim": %d, "multiple": %d}])", dim, size);
  } else if (kind == 1) {
    dense.resize(std::max(size, length - 2));
    step = absl::StrFormat(R"([{"trim": "w", "dim": %d, "size": %d}])", dim, dense.size());
  } else if (kind == 2 && size < length) {
    std::ranges::rotate(dense, dense.begin() + size);
    step = absl::StrFormat(R"([{"unfuse": "w", "into": ["a", "b"], "dim": %d, "sizes": [%d, %d]},
                               {"fuse": ["b", "a"], "into": "w", "dim": %d}])",
                           dim, size, length - size, dim);
  } else if (kind > 2 && length % 6 == 0) {
    const Dense before = dense;
    for (int row = 0; row < length; ++row) {
      const int in_pairs = row - row % 6 + std::array{0, 2, 4, 1, 3, 5}[row % 6];
      kind == 3 ? dense[row] = before[in_pairs] : dense[in_pairs] = before[row];
    }
    step = absl::StrFormat(R"([{"rope": "w", "head_dim": 6, "to": "%s"}])",
                           kind == 3 ? "halves" : "pairs");
  }
  if (dim == 1) dense = Transposed(dense);
  return step;
}

Dense Follow(const BoxMap& map, const Box& box) {
  Dense dense(box.sizes[0], std::vector<std::string>(box.sizes[1]));
  map.ForEachPart(box, [&](const BoxMap::Part& part) {
    EXPECT_FALSE(part.box.empty());
    for (int64_t i = 0; i < part.box.volume(); ++i) {
      const Dims to = part.box.IndexAt(i);
      Dims from = part.from.offsets;
      for (size_t dim = 0; dim < from.size(); ++dim) {
        if (const int64_t along = part.dims[dim]; along >= 0)
          from[dim] += to[along] - part.box.offsets[along];
      }
      dense.at(to[0] - box.offsets[0]).at(to[1] - box.offsets[1]) +=
          part.source == BoxMap::kZeros ? "0"
                                        : absl::StrCat(part.source, ":", from[0], ",", from[1]);
    }
  });
  return dense;
}

TEST(MapTransforms, ChainsOfStepsEqualDenseOnes) {
  for (int seed = 0; seed < 500; seed += kSweepStride) {
    Generator random(seed);
    Dense dense = Labelled(1, 8, 5);
    for (const auto& row : Labelled(0, 4, 5)) dense.push_back(row);
    std::vector<std::string> steps = {R"([{"fuse": ["q", "v"], "into": "w"}])"};
    for (int i = 0; i < 5; ++i) steps.push_back(ApplyRandomStep(dense, random));
    SCOPED_TRACE(::testing::PrintToString(steps));
    const auto mapped =
        OrThrow(MapTransforms({{"v", {4, 5}, DType::kF32}, {"q", {8, 5}, DType::kF32}}, steps));
    ASSERT_EQ(mapped.size(), 1);
    ASSERT_EQ(mapped[0].shape, (Shape{std::ssize(dense), std::ssize(dense[0])}));
    Box box = Box::Whole(mapped[0].shape);
    ASSERT_EQ(Follow(mapped[0].map, box), dense);
    for (int dim = 0; dim < 2; ++dim) {
      box.offsets[dim] = random.Below(static_cast<int>(box.sizes[dim]));
      box.sizes[dim] = 1 + random.Below(static_cast<int>(box.sizes[dim] - box.offsets[dim]));
      dense = Transposed({dense.begin() + box.offsets[dim], dense.begin() + box.end(dim)});
    }
    ASSERT_EQ(Follow(mapped[0].map, box), dense);
  }
}

TEST(MapTransforms, EachPartHasItsOwnCasts) {
  const auto mapped = OrThrow(MapTransforms(
      {{"a", {2}, DType::kF32}, {"b", {3}, DType::kBF16}},
      {R"([{"cast": "a", "to": "bf16"}, {"fuse": ["a", "b"], "into": "w"}, {"cast": "w", "to": "f64"}])"}));
  EXPECT_EQ(mapped[0].dtype, DType::kF64);
  std::map<int, std::vector<DType>> casts;
  mapped[0].map.ForEachPart(Box::Whole({5}),
                            [&](const BoxMap::Part& part) { casts[part.source] = part.casts; });
  EXPECT_EQ(casts, (decltype(casts){{0, {DType::kBF16, DType::kF64}}, {1, {DType::kF64}}}));
}

TEST(MapTransforms, RefusesWhatNoMapCanSay) {
  EXPECT_TRUE(FailsWith(
      MapTransforms({{"a.weight", {2, 2}, DType::kE4M3}, {"a.weight_scale", {}, DType::kF32}},
                    {R"([{"cast": "a.weight", "to": "bf16"}])"}),
      "'a.weight' would be computed from the values of several"));
  EXPECT_TRUE(FailsWith(MapTransforms({{"a", {2}, DType::kF32}, {"a", {2}, DType::kF32}}, {}),
                        "two tensors"));
  EXPECT_TRUE(FailsWith(MapTransforms({{"a", {2}, DType::kF32}}, {R"([{"drop": "b"}])"}),
                        "matches no tensor"));
}

}  // namespace
}  // namespace dtensor::testing
