#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/reading.h"
#include "dtensor/tensor/status_util.h"

namespace dtensor {
namespace {

using namespace checkpoint;
using Kind = TensorDifference::Kind;

struct Pair {
  const Item* first;
  const Item* second;
  TensorDifference values;
};

// NaN stays, once it is met.
double Larger(double a, double b) { return std::isnan(b) || b > a ? b : a; }

TensorDifference CompareSlabs(const Box& slab, DType dtype, const std::byte* first,
                              const std::byte* second) {
  TensorDifference found{};
  const int64_t size = SizeOf(dtype);
  for (int64_t i = 0, count = slab.volume(); i < count; ++i, first += size, second += size) {
    if (std::memcmp(first, second, size) == 0) continue;
    if (found.count++ == 0) found.first_index = slab.IndexAt(i);
    found.largest = Larger(found.largest, std::abs(Scalar::Load(dtype, first).ToDouble() -
                                                   Scalar::Load(dtype, second).ToDouble()));
  }
  return found;
}

absl::Status CompareValues(std::vector<Pair>& pairs, const Store& first_store,
                           const Store& second_store, const StreamingOptions& options) {
  std::vector<Stream> streams;
  for (const Pair& pair : pairs) {
    Stream& stream = streams.emplace_back(StreamOf(*pair.first, Box::Whole(pair.first->shape), 2));
    stream.hints.scratch_bytes += pair.second->values->hints().scratch_bytes;
    stream.hints.runs = std::max(stream.hints.runs, pair.second->values->hints().runs);
  }
  Tally first_tally(first_store);
  Tally second_tally(second_store);
  std::mutex mutex;
  const auto compare = [&](int index, const Box& slab, Workspace& workspace) {
    auto& [first, second, total] = pairs[index];
    const DType dtype = first->type->dtype;
    const int64_t bytes = slab.volume() * SizeOf(dtype);
    const Workspace::Buffer a(workspace, bytes);
    const Workspace::Buffer b(workspace, bytes);
    DT_RETURN_IF_ERROR(
        first->values->Read(slab, View::Packed(a.data(), slab, dtype), {workspace, &first_tally}));
    DT_RETURN_IF_ERROR(second->values->Read(slab, View::Packed(b.data(), slab, dtype),
                                            {workspace, &second_tally}));
    if (std::memcmp(a.data(), b.data(), bytes) == 0) return absl::OkStatus();
    const TensorDifference found = CompareSlabs(slab, dtype, a.data(), b.data());
    const std::scoped_lock lock(mutex);
    if (total.count == 0 || found.first_index < total.first_index)
      total.first_index = found.first_index;
    total.count += found.count;
    total.largest = Larger(total.largest, found.largest);
    return absl::OkStatus();
  };
  DT_RETURN_IF_ERROR(Streamer(std::move(streams), options).Run(compare));
  DT_RETURN_IF_ERROR(first_tally.Check());
  return second_tally.Check();
}

const Item* FindTensor(const Contents& contents, const std::string& name) {
  const Item* item = FindItem(contents.items, name);
  return item != nullptr && item->is_tensor() ? item : nullptr;
}

}  // namespace

absl::StatusOr<std::vector<TensorDifference>> Diff(const Checkpoint& first,
                                                   const Checkpoint& second,
                                                   const StreamingOptions& options) {
  std::vector<TensorDifference> differences;
  std::vector<Pair> pairs;
  for (const Item& a : first.contents().items) {
    if (!a.is_tensor()) continue;
    const Item* b = FindTensor(second.contents(), a.name);
    if (b == nullptr) {
      differences.push_back({a.name, Kind::kOnlyInFirst, "only in the first"});
      continue;
    }
    DT_RETURN_IF_ERROR(a.problem);
    DT_RETURN_IF_ERROR(b->problem);
    if (a.shape == b->shape && a.type == b->type) {
      pairs.push_back({&a, b, {a.name, Kind::kValues}});
    } else {
      differences.push_back({a.name, a.shape != b->shape ? Kind::kShape : Kind::kDType,
                             absl::StrCat(a.Describe(), " against ", b->Describe())});
    }
  }
  for (const Checkpoint::Entry& entry : second.entries()) {
    if (FindTensor(first.contents(), entry.name) != nullptr) continue;
    differences.push_back({entry.name, Kind::kOnlyInSecond, "only in the second"});
  }

  DT_RETURN_IF_ERROR(
      CompareValues(pairs, *first.contents().store, *second.contents().store, options));
  for (auto& [item, other, values] : pairs) {
    if (values.count == 0) continue;
    values.detail =
        absl::StrFormat("%d of %d elements differ, the first at [%s]", values.count,
                        NumElements(item->shape), absl::StrJoin(values.first_index, ", "));
    if (item->type->is_native())
      absl::StrAppendFormat(&values.detail, ", by at most %g", values.largest);
    differences.push_back(std::move(values));
  }
  std::ranges::sort(differences, {}, &TensorDifference::name);
  return differences;
}

}  // namespace dtensor
