#include "dtensor/checkpoint/internal/training_state.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_split.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/workers.h"

namespace dtensor::checkpoint {
namespace {

struct RankStream {
  static constexpr int64_t kWords = 3;

  int64_t seed = 0;
  int64_t draws = 0;
  // 0 on a rank with no optimiser.
  int64_t mesh = 0;
};

// As an optimiser gives it. Here and below, the caller may have put a prefix before each name.
bool IsRandomStream(const StateDict::value_type& entry) {
  const auto& [name, stream] = entry;
  return name.ends_with(kRandomStreamName) && stream.dtype() == DType::kI64 &&
         stream.shape() == Shape{2} && stream.local().shape() == Shape{2};
}

bool IsParameterState(const StateDict::value_type& entry) {
  return entry.first.find(kOptimizerStatePrefix) != std::string::npos;
}

int64_t HashOfTrainingMesh(const StateDict& state) {
  Hasher hasher;
  if (const auto first = std::ranges::find_if(state, IsParameterState); first != state.end())
    hasher.Add(first->second.layout().ranks()).Add(first->second.layout().mesh().shape());
  return static_cast<int64_t>(hasher.value() | 1);
}

DTensor OnEveryRank(World& world, const Tensor& words) {
  return OrThrow(
      DTensor::FromLocal(world, words, OrThrow(Layout::Replicated(world.ranks())), words.shape()));
}

bool MayBeMissing(const StateDict::value_type& entry) {
  return entry.first.ends_with(kRandomStreamName) ||
         (IsParameterState(entry) && entry.first.ends_with(absl::StrCat(".", kLearningRateName)));
}

}  // namespace

absl::StatusOr<StateDict> WithStoredRandomStream(World& world, const Workers& workers,
                                                 StateDict state) try {
  // A record, and then each name that this rank has the stream under.
  std::string own;
  for (const auto& entry : state) {
    if (!IsRandomStream(entry)) continue;
    const std::vector<int64_t> words = entry.second.local().ToVector<int64_t>();
    const RankStream record{words[0], words[1], HashOfTrainingMesh(state)};
    if (own.empty()) own.assign(reinterpret_cast<const char*>(&record), sizeof(record));
    own.append(entry.first).push_back('\0');
  }
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> all, workers.Gather(own));
  std::vector<int64_t> by_rank, common;
  std::set<std::string_view> names;
  bool are_equal = true;
  for (const std::string_view bytes : all) {
    RankStream record;
    if (!bytes.empty()) {
      std::memcpy(&record, bytes.data(), sizeof(record));
      if (common.empty()) common = {record.seed, record.draws};
      are_equal &= record.seed == common[0] && record.draws == common[1];
      for (const std::string_view name :
           absl::StrSplit(bytes.substr(sizeof(record)), '\0', absl::SkipEmpty()))
        names.insert(name);
    }
    by_rank.insert(by_rank.end(), {record.seed, record.draws, record.mesh});
  }
  const std::vector<int64_t>& words = are_equal ? common : by_rank;
  for (const std::string_view name : names) {
    state.insert_or_assign(std::string(name),
                           OnEveryRank(world, Tensor::FromVector({std::ssize(words)}, words)));
  }
  return state;
} catch (const Error& error) {
  return world.Poison(error.status());
}

StateDict FitTrainingState(const Contents& contents, StateDict state) {
  std::erase_if(state, [&](const auto& entry) {
    return MayBeMissing(entry) && FindItem(contents.items, entry.first) == nullptr;
  });
  for (auto& entry : state) {
    if (!IsRandomStream(entry)) continue;
    const Shape& shape = FindItem(contents.items, entry.first)->shape;
    if (shape.size() == 1 && shape[0] % RankStream::kWords == 0)
      entry.second = OnEveryRank(entry.second.world(), Tensor::Empty(shape, DType::kI64));
  }
  return state;
}

absl::Status TakeLoadedRandomStream(const StateDict& state, const StateDict& filled) {
  for (const auto& entry : state) {
    if (!IsRandomStream(entry)) continue;
    const auto& [name, stream] = entry;
    const auto loaded = filled.find(name);
    if (loaded == filled.end() || loaded->second.shape() == stream.shape()) continue;
    const World& world = stream.world();
    const Tensor& words = loaded->second.local();
    const int64_t first = world.rank() * RankStream::kWords;
    if (words.size(0) != world.size() * RankStream::kWords ||
        words.data<int64_t>()[first + 2] != HashOfTrainingMesh(state)) {
      return Invalid(
          "the ranks that saved this had different random streams, which go on only on the "
          "same mesh; resume there, or erase ",
          Quoted(name), " from the state and seed the ranks yourself");
    }
    stream.local().CopyFrom(words.Slice(0, first, first + 2));
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
