#include <algorithm>
#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/storage/mismatch.h"

namespace dtensor {
namespace {

using namespace checkpoint;
using Kind = TensorDifference::Kind;

struct Pair {
  const Item* first;
  const Item* second;
  Mismatch values = {};
};

absl::Status CompareValues(std::vector<Pair>& pairs, const ExtentStore& first_store,
                           const ExtentStore& second_store, const StreamingOptions& options) {
  std::vector<Stream> streams;
  for (const Pair& pair : pairs) {
    Stream& stream = streams.emplace_back(StreamOf(*pair.first, Box::Whole(pair.first->shape), 2));
    stream.hints.scratch_bytes += pair.second->values->hints().scratch_bytes;
    stream.hints.runs = std::max(stream.hints.runs, pair.second->values->hints().runs);
  }
  Checksums first_checksums(first_store);
  Checksums second_checksums(second_store);
  std::mutex mutex;
  const auto compare = [&](int index, const Box& slab, Workspace& workspace) {
    auto& [first, second, total] = pairs[index];
    const int64_t size = first->type->size();
    const int64_t bytes = slab.volume() * size;
    const Workspace::Buffer a(workspace, bytes);
    const Workspace::Buffer b(workspace, bytes);
    DT_RETURN_IF_ERROR(first->values->Read(slab, View::Packed(a.data(), slab, size),
                                           {workspace, &first_checksums}));
    DT_RETURN_IF_ERROR(second->values->Read(slab, View::Packed(b.data(), slab, size),
                                            {workspace, &second_checksums}));
    const Mismatch found = Mismatch::Find(slab, *first->type, a.data(), b.data());
    const std::scoped_lock lock(mutex);
    total.Merge(found);
    return absl::OkStatus();
  };
  DT_RETURN_IF_ERROR(Streamer(std::move(streams), options,
                              {first_store.files().is_remote() || second_store.files().is_remote(),
                               first_store.expanded_bytes + second_store.expanded_bytes})
                         .Run(compare));
  DT_RETURN_IF_ERROR(first_checksums.Check());
  return second_checksums.Check();
}

const Item* FindTensor(const Contents& contents, const std::string& name) {
  const Item* item = FindItem(contents.items, name);
  return item != nullptr && item->is_tensor() ? item : nullptr;
}

absl::StatusOr<std::map<std::string, PlainValue>> OtherEntriesOf(const Contents& contents) {
  std::map<std::string, PlainValue> leaves;
  for (const Item& item : contents.items) {
    if (item.is_tensor()) continue;
    DT_ASSIGN_OR_RETURN(const PlainValue value, item.read_plain());
    value.Flatten(item.name, leaves);
  }
  return leaves;
}

absl::Status CompareOtherEntries(const Contents& first, const Contents& second,
                                 std::vector<TensorDifference>& differences) {
  DT_ASSIGN_OR_RETURN(const auto first_leaves, OtherEntriesOf(first));
  DT_ASSIGN_OR_RETURN(auto second_leaves, OtherEntriesOf(second));
  for (const auto& [name, value] : first_leaves) {
    const auto other = second_leaves.extract(name);
    if (!other) {
      differences.push_back({name, Kind::kOnlyInFirst, "only in the first"});
    } else if (value != other.mapped()) {
      differences.push_back(
          {name, Kind::kValues, value.ToString() + " against " + other.mapped().ToString(), 1});
    }
  }
  for (const auto& [name, value] : second_leaves)
    differences.push_back({name, Kind::kOnlyInSecond, "only in the second"});
  return absl::OkStatus();
}

}  // namespace

bool ComparesOtherEntries(const Checkpoint& first, const Checkpoint& second) {
  const auto can_hold_them = [](const Checkpoint& one) {
    return one.format() == "dcp" || one.format() == "torch" || !one.OtherEntries().empty();
  };
  return can_hold_them(first) && can_hold_them(second);
}

absl::StatusOr<std::vector<TensorDifference>> Diff(const Checkpoint& first,
                                                   const Checkpoint& second,
                                                   const StreamingOptions& options) {
  DT_RETURN_IF_ERROR(first.contents().unreadable);
  DT_RETURN_IF_ERROR(second.contents().unreadable);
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
      pairs.push_back({&a, b});
    } else {
      differences.push_back({a.name, a.shape != b->shape ? Kind::kShape : Kind::kDType,
                             absl::StrCat(a.Describe(), " against ", b->Describe())});
    }
  }
  for (const Checkpoint::Entry& entry : second.entries()) {
    if (FindTensor(first.contents(), entry.name) != nullptr) continue;
    differences.push_back({entry.name, Kind::kOnlyInSecond, "only in the second"});
  }

  absl::Status status =
      CompareValues(pairs, *first.contents().store, *second.contents().store, options);
  if (status.ok() && ComparesOtherEntries(first, second))
    status = CompareOtherEntries(first.contents(), second.contents(), differences);
  DT_RETURN_IF_ERROR(UnlessChanged(first.contents(), UnlessChanged(second.contents(), status)));
  for (const auto& [item, other, values] : pairs) {
    if (values.count == 0) continue;
    std::string detail =
        absl::StrFormat("%d of %d elements differ, the first at [%s]", values.count,
                        NumElements(item->shape), absl::StrJoin(values.first_index, ", "));
    if (item->type->is_native()) absl::StrAppendFormat(&detail, ", by at most %g", values.largest);
    differences.push_back({item->name, Kind::kValues, std::move(detail), values.count,
                           values.first_index, values.largest});
  }
  std::ranges::sort(differences, {}, &TensorDifference::name);
  return differences;
}

}  // namespace dtensor
