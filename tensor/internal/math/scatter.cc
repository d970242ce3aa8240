#include <algorithm>
#include <numeric>

#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::math {
namespace {

// A GPU sorts by comparing every pair, so it takes this many tokens at a time.
constexpr int64_t kTokensSortedAtOnce = 8192;

// Writes the two columns that the kernel ScatterRows needs.
void SortIds(const Tensor& order, const Tensor& counts, const Tensor& ids) {
  const int64_t tokens = ids.size(0);
  if (!ids.device().is_cpu()) {
    Launcher(Kernel::kSortIds, {tokens, tokens})
        .AddStack(order)
        .AddStack(counts)
        .Add({ids.Transpose(0, 1), ids})
        .AddCounter(0, {1, 0})
        .Run();
    return;
  }
  const std::vector<int64_t> values = Cast(ids, DType::kI64).ToVector<int64_t>();
  const absl::Span<int32_t> sorted(order.data<int32_t>(), tokens);
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::stable_sort(sorted, {}, [&](int32_t token) { return values[token]; });
  counts.Fill(0);
  for (int64_t place = 0, first = 0; place < tokens; ++place) {
    if (values[sorted[place]] != values[sorted[first]]) first = place;
    ++counts.data<int32_t>()[first];
  }
}

}  // namespace

void ScatterRows(const Tensor& table, const Tensor& ids, const Tensor& rows, int64_t first_id) {
  for (int64_t begin = 0; begin < ids.size(0); begin += kTokensSortedAtOnce) {
    const int64_t end = std::min(begin + kTokensSortedAtOnce, ids.size(0));
    const Tensor some = ids.Slice(0, begin, end);
    const Tensor order = Tensor::Empty(some.shape(), DType::kI32, table.allocator());
    const Tensor counts = Tensor::Empty(some.shape(), DType::kI32, table.allocator());
    SortIds(order, counts, some);
    Launcher(Kernel::kScatterRows, {end - begin, table.size(1)})
        .AddStack(table)
        .AddStack(some)
        .AddStack(rows.Slice(0, begin, end))
        .AddStack(order)
        .AddCounter(0, {1, 0})
        .Add(counts)
        .WithInteger(first_id)
        .Run();
  }
}

}  // namespace dtensor::math
