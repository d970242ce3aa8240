#include <algorithm>

#include "dtensor/tensor/internal/math/math.h"
#include "dtensor/tensor/internal/math/row.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::math {
namespace {

// From [..., n] to [n, ..., 1].
Tensor RowsAsStack(const Tensor& x) {
  Shape shape = x.shape();
  Dims strides = x.strides();
  shape.insert(shape.begin(), x.size(-1));
  strides.insert(strides.begin(), x.strides().back());
  shape.back() = 1;
  return x.WithStrides(shape, strides);
}

void SortOnCpu(const Tensor& out, const Tensor& rows, bool is_descending) {
  const int64_t length = rows.size(1), count = out.size(1), bytes = SizeOf(rows.dtype());
  ThreadScope::Share(rows.size(0), rows.num_elements() >> 13, [&](Range share) {
    std::vector<std::pair<int64_t, int64_t>> keyed(length);
    for (int64_t number = share.begin; number < share.end; ++number) {
      const Row row{reinterpret_cast<int64_t>(rows.bytes() + number * rows.strides()[0] * bytes),
                    rows.strides()[1] * bytes, static_cast<Element>(rows.dtype())};
      for (int64_t i = 0; i < length; ++i) keyed[i] = {row.SortKey(i, is_descending), i};
      std::ranges::nth_element(keyed, keyed.begin() + count);
      std::sort(keyed.begin(), keyed.begin() + count);
      for (int64_t i = 0; i < count; ++i) out.data<int64_t>()[number * count + i] = keyed[i].second;
    }
  });
}

// A merge sort, with a launch for each doubling of the runs.
Tensor SortOnGpu(const Tensor& rows, bool is_descending) {
  Tensor order = Tensor::Empty(rows.shape(), DType::kI64, rows.allocator());
  Tensor merged = Tensor::Empty(rows.shape(), DType::kI64, rows.allocator());
  Launcher(Kernel::kMapIntegers, rows.shape()).Add(order).AddCounter(0, {0, 1}).Add({0, 0}).Run();
  for (int64_t run = 1; run < rows.size(1); run *= 2, std::swap(order, merged)) {
    Launcher(Kernel::kMergeRuns, rows.shape())
        .AddStack(RowsAsStack(merged))
        .AddStack(RowsAsStack(order))
        .AddStack(RowsAsStack(rows))
        .AddCounter(0, {0, 1})
        .Add(is_descending)
        .WithInteger(run)
        .Run();
  }
  return order;
}

}  // namespace

void Gather(const Tensor& out, const Tensor& x, const Tensor& indices, int64_t first,
            int64_t limit) {
  Launcher(Kernel::kGather, out.shape())
      .Add({out, indices})
      .AddStack(RowsAsStack(x))
      .Add(limit)
      .WithInteger(first)
      .Run();
}

void ScatterAdd(const Tensor& sums, const Tensor& indices, const Tensor& addends, int64_t first,
                int64_t limit) {
  Launcher(Kernel::kScatterAdd, indices.shape())
      .AddStack(RowsAsStack(sums))
      .Add({indices, addends, limit})
      .WithInteger(first)
      .Run();
}

Tensor SortedIndices(const Tensor& x, int64_t count, bool is_descending) {
  Shape shape = x.shape();
  shape.back() = count;
  Tensor indices = Tensor::Empty(shape, DType::kI64, x.allocator());
  if (indices.num_elements() == 0) return indices;
  const Tensor out = indices.View({indices.num_elements() / count, count});
  const Tensor rows = x.ViewOrCopy({out.size(0), x.size(-1)});
  x.device().is_cpu() ? SortOnCpu(out, rows, is_descending)
                      : out.CopyFrom(SortOnGpu(rows, is_descending).Slice(1, 0, count));
  return indices;
}

}  // namespace dtensor::math
