#include "dtensor/collectives/group_call.h"

#include "dtensor/collectives/recent_cache.h"
#include "dtensor/collectives/shared_error.h"
#include "dtensor/collectives/transport.h"

namespace dtensor::group_call {
namespace {

struct CachedCall {
  CallKey key;
  std::shared_ptr<const PreparedExchange> prepared;
};

absl::StatusOr<const PreparedExchange*> FindOrBuild(World& world, const CallKey& key,
                                                    GroupView group, DType dtype, Build build) {
  DT_RETURN_IF_ERROR(world.status());
  auto& cache = world.Cache<RecentCache<CachedCall>>();
  const uint64_t hash = key.Hash();
  if (const CachedCall* cached = cache.Find(hash); cached != nullptr && cached->key == key) {
    return cached->prepared.get();
  }
  Builder builder(world, key.name(), group, dtype);
  absl::Status built = builder.CheckGroup();
  if (built.ok()) built = build(builder);
  if (!built.ok())
    return FailTogether(world, {group.begin(), group.end()}, WithContext(built, key.name()));
  DT_ASSIGN_OR_RETURN(auto prepared, world.communicator().Prepare(std::move(builder.exchange())));
  return cache.Insert(hash, {key, std::move(prepared)})->prepared.get();
}

}  // namespace

absl::StatusOr<Tensor> RunToNewTensor(World& world, const CallKey& key, GroupView group,
                                      const Tensor& input, Build build) {
  DT_ASSIGN_OR_RETURN(const PreparedExchange* prepared,
                      FindOrBuild(world, key, group, input.dtype(), build));
  if (group.size() == 1) {
    DT_RETURN_IF_ERROR(world.communicator().FollowPendingCalls());
    return input;
  }
  absl::StatusOr<Tensor> output =
      Tensor::Allocate(prepared->exchange().outputs[0].shape, input.dtype(), world.allocator());
  if (!output.ok()) return world.Poison(output.status());
  DT_RETURN_IF_ERROR(world.communicator().Run(*prepared, {&input, 1}, {&*output, 1}));
  return output;
}

absl::Status RunInPlace(World& world, const CallKey& key, GroupView group, const Tensor& tensor,
                        Build build) {
  DT_ASSIGN_OR_RETURN(const PreparedExchange* prepared,
                      FindOrBuild(world, key, group, tensor.dtype(), build));
  if (group.size() == 1) return world.communicator().FollowPendingCalls();
  const Exchange& exchange = prepared->exchange();
  return world.communicator().Run(*prepared, {&tensor, exchange.inputs.size()},
                                  {&tensor, exchange.outputs.size()});
}

}  // namespace dtensor::group_call
