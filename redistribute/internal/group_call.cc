#include "dtensor/redistribute/internal/group_call.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "dtensor/base/internal/recent_cache.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/collectives/internal/transport.h"
#include "dtensor/redistribute/internal/exchange_builder.h"

namespace dtensor::group_call {
namespace {

struct CachedCall {
  CallKey key;
  std::shared_ptr<const PreparedExchange> prepared;
};

// At one address, which lets the communicator keep a call's loops.
struct InputCopy {
  Storage storage = OrThrow(HeapAllocator().Allocate(kMostCopiedBytes));
};

// Leaves one slot: the output, which is then read too, or the input of a rank that has no result.
void MakeInPlace(Exchange& exchange, bool has_result) {
  Collective& collective = exchange.collectives.front();
  collective.from = collective.to = has_result ? kOutput : kInput;
  (has_result ? exchange.inputs : exchange.outputs).clear();
  const auto redirect = [&](Exchange::Region& region) {
    if (region.slot == kInput) region.slot = collective.from;
  };
  for (Exchange::Phase& phase : exchange.phases) {
    for (Exchange::Send& send : phase.sends) redirect(send.region);
    for (Exchange::Receive& receive : phase.receives) {
      if (receive.own) redirect(*receive.own);
    }
  }
}

}  // namespace

Builder::Builder(World& world, std::string_view name, GroupView group, DType dtype)
    : world_(world),
      name_(name),
      group_(group),
      dtype_(dtype),
      index_(static_cast<int>(std::ranges::find(group, world.rank()) - group.begin())) {}

absl::Status Builder::CheckGroup() const {
  DT_RETURN_IF_ERROR(CheckRanks(group_));
  if (const int highest = std::ranges::max(group_); highest >= world_.size()) {
    return Invalid("rank ", highest, " is outside the world of ", Counted(world_.size(), "rank"));
  }
  if (index_ < size()) return absl::OkStatus();
  return Poison(Invalid("this rank is not in the group; only members make the call"));
}

absl::Status Builder::Poison(const absl::Status& cause) const {
  return world_.Poison(WithContext(cause, name_));
}

void Builder::Identify(std::string_view details) {
  exchange_.description = absl::StrCat(name_, details, " on ranks ", absl::StrJoin(group_, ","));
  exchange_.fingerprint = Hasher().AddBytes(exchange_.description).value();
}

std::string Builder::Of(DimsView shape) const {
  return absl::StrCat(" of ", TypeToString(dtype_, shape));
}

Layout Builder::Over(Placement placement) const {
  return OrThrow(Layout::Create(
      OrThrow(DeviceMesh::Create({{"member", size()}}, {group_.begin(), group_.end()})),
      {std::move(placement)}));
}

absl::Status Builder::Move(DimsView shape, const Layout& from, const Layout& to,
                           Collective collective, bool is_in_place) {
  // A collective takes more memory rather than be refused for its number of rounds.
  constexpr int64_t kMostBytesPerBudgetByte = 1024;
  const int64_t budget =
      std::max({world_.options().memory_budget, PlanOptions::kSmallestMemoryBudget,
                NumElements(shape) / kMostBytesPerBudgetByte * SizeOf(dtype_)});
  DT_ASSIGN_OR_RETURN(
      const Plan plan,
      Plan::Create(shape, dtype_, from, to,
                   {.hosts = world_.hosts(), .memory_budget = budget, .is_in_place = is_in_place}));
  collective.group.assign(group_.begin(), group_.end());
  collective.from = kInput;
  collective.to = kOutput;
  const auto differ = [](const Box& a, const Box& b) { return a.sizes != b.sizes; };
  if (std::ranges::adjacent_find(collective.parts, differ) != collective.parts.end())
    collective.parts.clear();
  ExchangeBuilder builder(world_.rank(), world_.communicator().round_bytes());
  builder.Add(plan, 0, std::move(collective));
  // On a grid, a call's own messages join all its ranks.
  if (!plan.takes_grid())
    builder.Meet(group_, from.reduction() ? Stage::kReduce : Stage::kFirstCopy);
  exchange_ = std::move(builder).Build(std::move(exchange_.description), exchange_.fingerprint);
  if (is_in_place) MakeInPlace(exchange_, to.mesh().Contains(world_.rank()));
  return absl::OkStatus();
}

Prepared FindOrBuild(World& world, const CallKey& key, GroupView group, DType dtype,
                     absl::FunctionRef<absl::Status(Builder&)> build) {
  if (absl::Status status = world.status(); !status.ok()) return {world, group, std::move(status)};
  auto& cache = world.Cache<RecentCache<CachedCall>>();
  const uint64_t hash = key.Hash();
  if (const CachedCall* cached = cache.Find(hash); cached != nullptr && cached->key == key)
    return {world, group, &cached->prepared};
  Builder builder(world, key.name(), group, dtype);
  absl::Status built = builder.CheckGroup();
  if (built.ok()) built = build(builder);
  if (!built.ok())
    return {world, group,
            FailTogether(world, {group.begin(), group.end()}, WithContext(built, key.name()))};
  auto prepared = world.communicator().Prepare(std::move(builder.exchange()));
  if (!prepared.ok()) return {world, group, prepared.status()};
  return {world, group, &cache.Insert(hash, {key, *std::move(prepared)})->prepared};
}

absl::StatusOr<Tensor> Prepared::RunToNewTensor(const Tensor& input) const {
  if (!found.ok()) return found.status();
  if (group.size() == 1) {
    DT_RETURN_IF_ERROR(world.communicator().FollowPendingCalls());
    return input;
  }
  const PreparedExchange& call = ***found;
  absl::StatusOr<Tensor> output =
      Tensor::Allocate(call.exchange().outputs[0].shape, input.dtype(), world.allocator());
  if (!output.ok()) return world.Poison(output.status());
  DT_RETURN_IF_ERROR(world.communicator().Run(call, {&input, 1}, {&*output, 1}));
  return output;
}

absl::Status Prepared::RunInPlace(const Tensor& tensor) const {
  if (!found.ok()) return found.status();
  if (group.size() == 1) return world.communicator().FollowPendingCalls();
  const PreparedExchange& call = ***found;
  const size_t inputs = call.exchange().inputs.size(), outputs = call.exchange().outputs.size();
  // The communicator copies any other input that overlaps its output.
  if (inputs + outputs == 2 && tensor.device().is_cpu() && tensor.is_contiguous() &&
      tensor.num_bytes() > 0 && tensor.num_bytes() <= kMostCopiedBytes) {
    DT_RETURN_IF_ERROR(world.communicator().FollowPendingCalls());
    const Tensor copy(world.Cache<InputCopy>().storage, tensor.shape(), tensor.dtype());
    std::memcpy(copy.bytes(), tensor.bytes(), tensor.num_bytes());
    return world.communicator().Run(call, {&copy, 1}, {&tensor, 1});
  }
  return world.communicator().Run(call, {&tensor, inputs}, {&tensor, outputs});
}

absl::Status Prepared::RunInto(const Tensor& input, const Tensor& output) const {
  if (!found.ok()) return found.status();
  return world.communicator().Run(***found, {&input, 1}, {&output, 1});
}

Handle Prepared::Start(const Tensor& input, const Tensor& output) const {
  if (!found.ok()) return Handle(found.status());
  const Exchange& exchange = (**found)->exchange();
  return world.communicator().Start(**found, std::vector(exchange.inputs.size(), input),
                                    std::vector(exchange.outputs.size(), output));
}

}  // namespace dtensor::group_call
