#include "dtensor/checkpoint/internal/formats/rank_parts.h"

#include <set>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::checkpoint {

absl::Status Links::Add(int rank, const ExtentStore& store) {
  DT_ASSIGN_OR_RETURN(const auto file, store.files().Open(store.files().size() - 1));
  const int first = first_rank_.try_emplace(file->version(), rank).first->second;
  if (first != rank) same_as_[rank] = first;
  return absl::OkStatus();
}

bool Links::IsRepeat(int rank, const BoundLayout& layout) const {
  const auto same = same_as_.find(rank);
  return same != same_as_.end() && layout.Pieces(rank) == layout.Pieces(same->second);
}

absl::Status AssembleFromRanks(Item& item, const BoundLayout& layout, std::vector<Part> parts,
                               const Links& links, const ExtentStore& store, PartMaps& maps) {
  if (layout.layout().reduction()) {
    return Invalid("tensor ", Quoted(item.name),
                   " has a Partial layout, but a checkpoint holds "
                   "values, not addends; reduce it first");
  }
  DT_RETURN_IF_ERROR(item.type->CheckShape(layout.shape()));
  for (size_t index = 0; index < parts.size(); ++index) {
    if (links.IsRepeat(layout.layout().ranks()[index], layout)) parts[index] = {};
  }
  auto map = maps.ForLayout(layout);
  item.shape = layout.shape();
  item.layout = layout.layout();
  item.chunks = map->tiles.size();
  if (item.problem.ok())
    item.values = MakeStoredValues(store, *item.type, std::move(map), std::move(parts));
  return absl::OkStatus();
}

std::vector<int> RanksOf(const std::map<std::string, BoundLayout>& layouts) {
  std::set<int> ranks;
  for (const auto& [name, layout] : layouts)
    ranks.insert(layout.layout().ranks().begin(), layout.layout().ranks().end());
  return {ranks.begin(), ranks.end()};
}

}  // namespace dtensor::checkpoint
