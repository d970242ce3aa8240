#include "dtensor/sync/link_summary.h"

#include <algorithm>
#include <map>

#include "dtensor/base/status_util.h"
#include "dtensor/models/internal/layout_chooser.h"
#include "dtensor/sync/internal/link_plan.h"

namespace dtensor {
namespace {

sync::Manifest ManifestOf(const std::vector<TensorDescription>& tensors,
                          const std::vector<BoundLayout>& layouts) {
  sync::Manifest manifest;
  for (size_t index = 0; index < tensors.size(); ++index)
    manifest.tensors.push_back(
        {tensors[index].name, &models::StoredType::Of(tensors[index].dtype), layouts[index]});
  if (!std::ranges::is_sorted(manifest.tensors, {}, &sync::Manifest::Entry::name))
    std::ranges::sort(manifest.tensors, {}, &sync::Manifest::Entry::name);
  for (int index = 0; index < std::ssize(manifest.tensors); ++index)
    manifest.tensors[index].holder = index;
  return manifest;
}

// The bytes of each rank, by arithmetic on each distinct layout.
std::vector<int64_t> ShardBytes(const sync::Manifest& manifest) {
  std::map<uint64_t, std::pair<const BoundLayout*, int64_t>> element_bytes;
  for (const sync::Manifest::Entry& entry : manifest.tensors)
    element_bytes.try_emplace(entry.layout.hash(), &entry.layout, 0).first->second.second +=
        entry.type->size();
  std::vector<int64_t> bytes(1);
  for (const auto& [hash, use] : element_bytes) {
    if (use.first->layout().reduction())
      throw Error(Invalid("a Partial tensor can't be published; use R or S(dim)"));
    for (const int rank : use.first->layout().ranks()) {
      bytes.resize(std::max<size_t>(bytes.size(), rank + 1));
      bytes[rank] += NumElements(use.first->LocalShape(rank)) * use.second;
    }
  }
  return bytes;
}

std::vector<sync::Target> TargetsOf(int rank, const sync::Catalog& catalog,
                                    const models::ItemLayouts& layouts, bool relays) {
  std::vector<sync::Target> targets;
  std::map<uint64_t, sync::Target> by_layout;
  for (int index = 0; index < std::ssize(layouts); ++index) {
    const BoundLayout& layout = *layouts[index];
    const auto [known, is_new] = by_layout.try_emplace(layout.hash());
    sync::Target& like = known->second;
    if (is_new) {
      if (layout.layout().reduction())
        throw Error(Invalid("a subscriber's tensor can't be Partial; use R or S(dim)"));
      like.pieces = layout.Pieces(rank);
      like.shape = layout.LocalShape(rank);
      like.strides = ContiguousStrides(like.shape);
      for (const int other : layout.layout().ranks()) {
        if (relays && !like.pieces.empty() && layout.Pieces(other) == like.pieces)
          like.replicas.push_back(other);
      }
      std::ranges::sort(like.replicas);
    }
    if (like.pieces.empty()) continue;
    sync::Target& target = targets.emplace_back(like);
    target.item = catalog.model().items[index];
    target.twin = index;
  }
  return targets;
}

int64_t BusiestHost(const std::vector<int64_t>& bytes_by_rank, int64_t ranks_per_host) {
  std::vector<int64_t> bytes(bytes_by_rank.size());
  for (size_t rank = 0; rank < bytes.size(); ++rank)
    bytes[rank / ranks_per_host] += bytes_by_rank[rank];
  return std::ranges::max(bytes);
}

}  // namespace

absl::StatusOr<LinkSummary> SummariseLink(const std::vector<TensorDescription>& tensors,
                                          const std::vector<BoundLayout>& layouts,
                                          const SubscriberOptions& subscriber,
                                          const LinkAssumptions& assumptions) try {
  if (tensors.size() != layouts.size() || !subscriber.layout)
    return Invalid("give a layout for each of the publisher's tensors, and the subscriber's");
  const auto& [ranks_per_host, costs, only_rank] = assumptions;
  if (ranks_per_host.value_or(1) < 1) return Invalid("a host has at least one rank");
  sync::Catalog catalog(ManifestOf(tensors, layouts), subscriber.config);
  DT_RETURN_IF_ERROR(catalog.Transform(subscriber.transforms));
  const std::vector<int64_t> shards = ShardBytes(catalog.manifest());
  LinkSummary summary{.snapshot_bytes = std::ranges::max(shards),
                      .warnings = catalog.model().warnings};
  DT_ASSIGN_OR_RETURN(const auto chooser, models::LayoutChooser::Load(*subscriber.layout, "--to"));
  DT_ASSIGN_OR_RETURN(
      const models::ItemLayouts to,
      chooser.Choose(catalog.model().items, catalog.model().usable_config(), summary.warnings));
  const std::vector<int> ranks = chooser.Ranks();
  if (only_rank && std::ranges::count(ranks, *only_rank) == 0)
    return Invalid("the subscriber's layout has no rank ", *only_rank);

  const std::vector<bool> is_near(shards.size(), !ranks_per_host);
  std::vector<int64_t> sent(shards.size()), received(ranks.back() + 1), relayed(received.size());
  for (const int rank : only_rank ? std::vector{*only_rank} : ranks) {
    const std::vector<sync::Target> targets =
        TargetsOf(rank, catalog, to, ranks_per_host.has_value());
    DT_ASSIGN_OR_RETURN(const sync::LinkPlan plan,
                        sync::LinkPlan::Create(catalog, targets, rank, is_near, INT64_MAX));
    for (const sync::Target& target : targets)
      relayed[rank] += NumElements(target.shape) * target.item.type->size();
    summary.bytes_held += relayed[rank];
    for (const auto* moves : {&plan.amax_moves, &plan.moves}) {
      for (const sync::LinkPlan::Move& move : *moves) {
        if (move.rank >= 0) sent[move.rank] += move.read.ResultBytes();
        if (move.rank >= 0 || move.rank == move.kComputed)
          received[rank] += move.read.ResultBytes();
        if (moves == &plan.moves)
          relayed[rank] -= NumElements(move.read.sizes) * targets[move.to.target].item.type->size();
      }
    }
    summary.bytes_from_publisher += received[rank];
    summary.bytes_relayed += relayed[rank];
  }
  summary.max_rank_bytes_sent = std::ranges::max(sent);
  summary.max_rank_bytes_received = std::ranges::max(received);
  const auto within_host = [&](int64_t bytes) {
    return costs.intra_host_latency_seconds +
           static_cast<double>(bytes) / costs.intra_host_bytes_per_second;
  };
  const auto between_hosts = [&](const std::vector<int64_t>& bytes) {
    return costs.inter_host_latency_seconds +
           static_cast<double>(BusiestHost(bytes, *ranks_per_host)) /
               costs.inter_host_bytes_per_second;
  };
  summary.publish_seconds = within_host(summary.snapshot_bytes);
  summary.pull_seconds = within_host(summary.max_rank_bytes_received);
  if (!ranks_per_host) return summary;
  summary.pull_seconds =
      std::max({summary.pull_seconds, between_hosts(sent), between_hosts(received)});
  if (summary.bytes_relayed > 0) {
    summary.pull_seconds += ranks.back() < *ranks_per_host ? within_host(std::ranges::max(relayed))
                                                           : between_hosts(relayed);
  }
  return summary;
} catch (const Error& error) {
  return error.status();
}

}  // namespace dtensor
