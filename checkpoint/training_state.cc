#include "dtensor/checkpoint/training_state.h"

#include <algorithm>
#include <cstring>

#include "dtensor/checkpoint/reading.h"
#include "dtensor/checkpoint/team.h"
#include "dtensor/tensor/hash.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

struct RankStream {
  static constexpr int64_t kWords = 3;

  int64_t seed = 0;
  int64_t draws = 0;
  // 0 on a rank with no optimiser.
  int64_t mesh = 0;
};

// Null unless it is there as an optimiser gives it.
const DTensor* FindRandomStream(const StateDict& state) {
  const auto found = state.find(kRandomStreamName);
  if (found == state.end()) return nullptr;
  const DTensor& stream = found->second;
  const bool fits = stream.dtype() == DType::kI64 && stream.shape() == Shape{2} &&
                    stream.local().shape() == Shape{2};
  return fits ? &stream : nullptr;
}

int64_t HashOfTrainingMesh(const StateDict& state) {
  Hasher hasher;
  if (const auto first = state.lower_bound(kOptimizerStatePrefix);
      first != state.end() && first->first.starts_with(kOptimizerStatePrefix))
    hasher.Add(first->second.layout().ranks()).Add(first->second.layout().mesh().shape());
  return static_cast<int64_t>(hasher.value() | 1);
}

DTensor OnEveryRank(World& world, const Tensor& words) {
  return OrThrow(
      DTensor::FromLocal(world, words, OrThrow(Layout::Replicated(world.ranks())), words.shape()));
}

// The caller may have put a prefix before each name.
bool MayBeMissing(std::string_view name) {
  return name.ends_with(kRandomStreamName) ||
         (name.find(kOptimizerStatePrefix) != std::string_view::npos &&
          name.ends_with(absl::StrCat(".", kLearningRateName)));
}

}  // namespace

absl::StatusOr<StateDict> WithStoredRandomStream(World& world, const Team& team,
                                                 StateDict state) try {
  std::string own;
  if (const DTensor* stream = FindRandomStream(state)) {
    const std::vector<int64_t> words = stream->local().ToVector<int64_t>();
    const RankStream record{words[0], words[1], HashOfTrainingMesh(state)};
    own.assign(reinterpret_cast<const char*>(&record), sizeof(record));
  }
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> all, team.Gather(own));
  std::vector<int64_t> by_rank, common;
  bool are_equal = true;
  for (const std::string& bytes : all) {
    RankStream record;
    if (!bytes.empty()) {
      std::memcpy(&record, bytes.data(), sizeof(record));
      if (common.empty()) common = {record.seed, record.draws};
      are_equal &= record.seed == common[0] && record.draws == common[1];
    }
    by_rank.insert(by_rank.end(), {record.seed, record.draws, record.mesh});
  }
  if (common.empty()) return state;
  const std::vector<int64_t>& words = are_equal ? common : by_rank;
  state.insert_or_assign(kRandomStreamName,
                         OnEveryRank(world, Tensor::FromVector({std::ssize(words)}, words)));
  return state;
} catch (const Error& error) {
  return world.Poison(error.status());
}

StateDict FitTrainingState(const Contents& contents, StateDict state) {
  std::erase_if(state, [&](const auto& entry) {
    return MayBeMissing(entry.first) && FindItem(contents.items, entry.first) == nullptr;
  });
  if (const DTensor* stream = FindRandomStream(state)) {
    const Shape& shape = FindItem(contents.items, kRandomStreamName)->shape;
    if (shape.size() == 1 && shape[0] % RankStream::kWords == 0)
      state.insert_or_assign(kRandomStreamName,
                             OnEveryRank(stream->world(), Tensor::Empty(shape, DType::kI64)));
  }
  return state;
}

absl::Status TakeLoadedRandomStream(const StateDict& state, const StateDict& filled) {
  const DTensor* stream = FindRandomStream(state);
  const auto loaded = filled.find(kRandomStreamName);
  if (stream == nullptr || loaded == filled.end() || loaded->second.shape() == stream->shape())
    return absl::OkStatus();
  const World& world = stream->world();
  const Tensor& words = loaded->second.local();
  const int64_t first = world.rank() * RankStream::kWords;
  if (words.size(0) != world.size() * RankStream::kWords ||
      words.data<int64_t>()[first + 2] != HashOfTrainingMesh(state)) {
    return Invalid(
        "the ranks that saved this had different random streams, which go on only on the "
        "same mesh; resume there, or erase ",
        Quoted(kRandomStreamName), " from the state and seed the ranks yourself");
  }
  stream->local().CopyFrom(words.Slice(0, first, first + 2));
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
