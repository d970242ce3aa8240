#include "dtensor/redistribute/internal/redistribution.h"

#include <algorithm>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/recent_cache.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/internal/exchange_builder.h"
#include "dtensor/redistribute/internal/native_collectives.h"

namespace dtensor {
namespace {

using Request = Redistribution::Request;

bool Answers(const Redistribution& cached, absl::Span<const Request> requests, bool may_share) {
  return cached.may_share == may_share &&
         std::ranges::equal(cached.items, requests, [](const auto& item, const Request& request) {
           return item.from == *request.from && item.requested == *request.to &&
                  item.dtype == request.dtype;
         });
}

uint64_t HashOfRequests(absl::Span<const Request> requests, bool may_share) {
  Hasher hasher;
  for (const Request& request : requests) {
    hasher.Add(request.from->hash()).Add(request.to->hash() + static_cast<int>(request.dtype));
  }
  return hasher.value() + (may_share ? 1 : 0);
}

auto& PlansOf(World& world) {
  return world.Cache<RecentCache<std::shared_ptr<const Redistribution>>>();
}

std::string Describe(const std::vector<Plan>& plans) {
  if (plans.empty()) return "Redistribute of no tensors";
  const Plan& first = plans.front();
  return absl::StrCat("Redistribute of ",
                      plans.size() > 1 ? absl::StrCat(plans.size(), " tensors, first ") : "",
                      TypeToString(first.dtype(), first.from().shape()), " from ",
                      first.from().layout().ToString(), " to ", first.to().layout().ToString());
}

absl::StatusOr<std::vector<Plan>> PlanAll(const World& world, absl::Span<const Request> requests) {
  BatchPlanner planner({.hosts = world.hosts(), .memory_budget = world.options().memory_budget},
                       requests.size());
  std::vector<Plan> plans;
  for (const Request& request : requests) {
    const absl::Status fits = CheckRanksInWorld(*request.to, world);
    absl::StatusOr<Plan> plan = fits.ok() ? planner.PlanFor(request.from->shape(), request.dtype,
                                                            request.from->layout(), *request.to)
                                          : fits;
    if (!plan.ok()) {
      return requests.size() == 1
                 ? plan.status()
                 : WithContext(plan.status(), absl::StrCat("tensor ", plans.size()));
    }
    plans.push_back(*std::move(plan));
  }
  return plans;
}

absl::StatusOr<std::shared_ptr<const Redistribution>> Prepare(World& world,
                                                              absl::Span<const Request> requests,
                                                              bool may_share) {
  DT_ASSIGN_OR_RETURN(const std::vector<Plan> plans, PlanAll(world, requests));
  const RoundSchedule schedule = RoundSchedule::Of(plans);
  Redistribution prepared;
  prepared.may_share = may_share;
  const int64_t round_bytes = world.communicator().round_bytes();
  ExchangeBuilder builder(world.rank(), round_bytes);
  Hasher fingerprint;
  int slots = 0;
  for (size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i];
    const bool is_shared = may_share && plan.is_identity();
    fingerprint.Add(plan.from().hash()).Add(plan.to().hash()).Add(plan.dtype());
    prepared.items.push_back({*requests[i].from, *requests[i].to, plan.dtype(), plan.to(),
                              is_shared ? Redistribution::kShared : slots++});
    if (is_shared) continue;
    builder.Add(
        plan, schedule.first_round[i],
        round_bytes > 0 ? AsCollective(plan, world.rank(), world.size(), slots - 1) : std::nullopt);
  }
  DT_ASSIGN_OR_RETURN(prepared.exchange, world.communicator().Prepare(std::move(builder).Build(
                                             Describe(plans), fingerprint.value())));
  return std::make_shared<const Redistribution>(std::move(prepared));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Redistribution>> Redistribution::Find(
    World& world, absl::Span<const Request> requests, bool may_share) {
  DT_RETURN_IF_ERROR(world.status());
  if (const Redistribution* cached = FindCached(world, requests, may_share))
    return cached->shared_from_this();
  DT_ASSIGN_OR_RETURN(auto prepared, Prepare(world, requests, may_share));
  return *PlansOf(world).Insert(HashOfRequests(requests, may_share), std::move(prepared));
}

const Redistribution* Redistribution::FindCached(World& world, absl::Span<const Request> requests,
                                                 bool may_share) {
  const auto* cached = PlansOf(world).Find(HashOfRequests(requests, may_share));
  return cached != nullptr && Answers(**cached, requests, may_share) ? cached->get() : nullptr;
}

absl::Status CheckRanksInWorld(const Layout& layout, const World& world) {
  const int highest = std::ranges::max(layout.ranks());
  if (highest < world.size()) return absl::OkStatus();
  return Invalid("the layout names rank ", highest, ", but the world has only ",
                 Counted(world.size(), "rank"), "; use a smaller mesh, or start more ranks");
}

}  // namespace dtensor
