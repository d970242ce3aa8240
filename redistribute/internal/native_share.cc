#include "dtensor/redistribute/internal/native_share.h"

#include <algorithm>

#include "dtensor/redistribute/internal/problem.h"

namespace dtensor {
namespace {

bool HasOnlyPlainCuts(const MeshSpec& spec) {
  return std::ranges::all_of(spec.placements, [](const Placement& placement) {
    const auto* shard = std::get_if<Shard>(&placement);
    return shard == nullptr || *shard == Shard{shard->dim};
  });
}

int DimCutBy(const Placement& placement) {
  const auto* shard = std::get_if<Shard>(&placement);
  return shard != nullptr ? shard->dim : -1;
}

// 0 unless the group is equal runs of ranks, on hosts that follow each other.
int RanksOnEachHost(const std::vector<int>& group, const Hosts& hosts) {
  const int size = static_cast<int>(group.size());
  int each = size;
  for (int begin = 0, end = 0; begin < size; begin = end) {
    const int host = hosts.HostOf(group[begin]);
    while (end < size && hosts.HostOf(group[end]) == host) ++end;
    if (begin == 0) each = end;
    if (end - begin != each || (end < size && hosts.HostOf(group[end]) < host)) return 0;
  }
  return each;
}

// Lists what one member of a group does for each box. Members are given by their positions.
class MemberLister {
 public:
  MemberLister(const std::vector<int>& group, int ranks_per_host, int own, Box whole,
               absl::FunctionRef<void(const Transfer&)> visit)
      : group_(group.data()),
        size_(static_cast<int>(group.size())),
        each_(ranks_per_host),
        own_(own),
        host_begin_(own - own % ranks_per_host),
        transfer_{std::move(whole)},
        visit_(visit) {}

  Box& box() { return transfer_.box; }

  void Copy(int from, int to) { Emit(Stage::kFirstCopy, from, Place::kSource, to, Place::kTarget); }

  // The owner adds its own host's addends first.
  void ReduceAt(int owner, bool hosts_reduce_first) {
    const bool has_leaders = hosts_reduce_first && each_ > 1;
    const auto give = [&](int from, Place place) {
      Emit(Stage::kReduce, from, place, owner, Place::kTarget);
    };
    if (owner == own_) {
      for (int at = host_begin_; at < host_begin_ + each_; ++at) give(at, Place::kSource);
      for (int at = has_leaders ? own_ - host_begin_ : 0; at < size_;
           at += has_leaders ? each_ : 1) {
        if (!IsNear(at)) give(at, has_leaders ? Place::kScratch : Place::kSource);
      }
    } else if (IsNear(owner) || !has_leaders) {
      give(own_, Place::kSource);
    } else if (const int leader = NearMatchOf(owner); leader != own_) {
      Emit(Stage::kHostReduce, own_, Place::kSource, leader, Place::kScratch);
    } else {
      for (int at = host_begin_; at < host_begin_ + each_; ++at)
        Emit(Stage::kHostReduce, at, Place::kSource, own_, Place::kScratch);
      give(own_, Place::kScratch);
    }
  }

  // It enters each other host once, and is passed on there.
  void SpreadFrom(int owner, Place place) {
    if (owner == own_) {
      const bool is_gather = place == Place::kSource;
      is_gather ? Copy(own_, own_) : PassOn(Stage::kFirstCopy, place);
      for (int at = own_ - host_begin_; at < size_; at += each_) {
        if (at != own_) Emit(Stage::kFirstCopy, own_, place, at, Place::kTarget);
        if (at == own_ && is_gather) PassOn(Stage::kFirstCopy, place);
      }
    } else if (IsNear(owner)) {
      Emit(Stage::kFirstCopy, owner, place, own_, Place::kTarget);
    } else if (const int entry = NearMatchOf(owner); entry != own_) {
      Emit(Stage::kSecondCopy, entry, Place::kTarget, own_, Place::kTarget);
    } else {
      Emit(Stage::kFirstCopy, owner, place, own_, Place::kTarget);
      PassOn(Stage::kSecondCopy, Place::kTarget);
    }
  }

 private:
  bool IsNear(int member) const { return member >= host_begin_ && member < host_begin_ + each_; }
  // The rank of this host that stands on it as `member` does on its own.
  int NearMatchOf(int member) const { return host_begin_ + member % each_; }

  void PassOn(Stage stage, Place place) {
    for (int at = host_begin_; at < host_begin_ + each_; ++at) {
      if (at != own_) Emit(stage, own_, place, at, Place::kTarget);
    }
  }

  void Emit(Stage stage, int from, Place from_place, int to, Place to_place) {
    transfer_.from_rank = group_[from];
    transfer_.to_rank = group_[to];
    transfer_.stage = stage;
    transfer_.from_place = from_place;
    transfer_.to_place = to_place;
    visit_(transfer_);
  }

  const int* const group_;
  const int size_;
  const int each_;
  const int own_;
  const int host_begin_;
  Transfer transfer_;
  const absl::FunctionRef<void(const Transfer&)> visit_;
};

}  // namespace

std::optional<NativeShare> NativeShare::Of(const BoundLayout& from, const BoundLayout& to,
                                           const Pattern& pattern, const RoutedHosts& routed,
                                           DType dtype, const PlanOptions& options) {
  const MeshSpec *const before = from.layout().mesh_spec(), *const after = to.layout().mesh_spec();
  if (pattern.changed.size() != 1 || before == nullptr || after == nullptr ||
      !before->mesh.SameArrangement(after->mesh) || !HasOnlyPlainCuts(*before) ||
      !HasOnlyPlainCuts(*after) || before->mesh.size() > options.most_sliced_overlaps)
    return std::nullopt;
  const int axis = pattern.changed[0], size = static_cast<int>(before->mesh.shape()[axis]);
  NativeShare share{axis, DimCutBy(before->placements[axis]), DimCutBy(after->placements[axis]),
                    routed.hosts};
  // With plain cuts, the first rank has the most.
  const int64_t largest =
      NumElements((pattern.gathered.empty() ? from : to).LocalShape(before->mesh.ranks()[0]));
  if (ShortRoute::IsPossible(pattern, routed, largest * SizeOf(dtype), options))
    return std::nullopt;
  // Otherwise rows that are replicas of each other share their work.
  if (!pattern.kept_replicas.empty() && !(routed.has_one_host && share.joined_dim >= 0))
    return std::nullopt;
  if (share.joined_dim >= 0) {
    const bool is_all_to_all = share.cut_dim >= 0 && share.cut_dim != share.joined_dim;
    return is_all_to_all || !pattern.gathered.empty() ? std::optional(share) : std::nullopt;
  }
  // An all-reduce of two addends takes one step.
  if (pattern.scattered.empty() && (pattern.all_reduced.empty() || size == 2)) return std::nullopt;
  share.addend_count = size;
  if (!routed.has_one_host) share.scratch_bound = largest;
  return share;
}

bool NativeShare::Visit(const Plan& plan, int rank,
                        absl::FunctionRef<void(const Transfer&)> visit) const {
  const std::vector<Piece> sources = plan.from().Pieces(rank), targets = plan.to().Pieces(rank);
  if (sources.empty() || targets.empty()) return false;
  const DeviceMesh& mesh = plan.from().layout().mesh();
  const std::vector<int> group = mesh.GroupAlong({axis}, rank);
  const int size = static_cast<int>(group.size()), each = RanksOnEachHost(group, hosts);
  const auto own = static_cast<int>((*mesh.CoordinatesOf(rank))[axis]);
  // All that the group holds.
  Box whole = sources[0].box;
  if (joined_dim >= 0) {
    whole.offsets[joined_dim] = targets[0].box.offsets[joined_dim];
    whole.sizes[joined_dim] = targets[0].box.sizes[joined_dim];
  }
  // An all-reduce shares out the row-major elements.
  const bool is_all_reduce = joined_dim < 0 && cut_dim < 0;
  const auto* outermost =
      std::ranges::find_if(whole.sizes, [](int64_t length) { return length > 1; });
  if (each == 0 || outermost == whole.sizes.end()) return false;
  const int owned_dim = is_all_reduce ? static_cast<int>(outermost - whole.sizes.begin())
                                      : std::max(joined_dim, cut_dim);
  for (const int dim : {joined_dim, cut_dim, owned_dim}) {
    if (dim >= 0 && whole.sizes[dim] % size != 0) return false;
  }

  MemberLister lister(group, each, own, whole, visit);
  // Gives what narrows the box to a member's shard of `dim`.
  const auto shards_of = [&](int dim) {
    const int64_t length = lister.box().sizes[dim] /= size, first = whole.offsets[dim];
    return [=, offset = &lister.box().offsets[dim]](int at) { *offset = first + at * length; };
  };
  const bool hosts_reduce_first = HostsReduceFirst(plan.from(), plan.dtype());
  if (joined_dim >= 0 && cut_dim >= 0) {
    const auto from = shards_of(joined_dim), to = shards_of(cut_dim);
    for (int sender = 0; sender < size; ++sender) {
      const Range receivers = sender == own ? Range{0, size} : Range{own, own + 1};
      from(sender);
      for (auto at = static_cast<int>(receivers.begin); at < receivers.end; ++at) {
        to(at);
        lister.Copy(sender, at);
      }
    }
    return true;
  }
  const auto choose = shards_of(owned_dim);
  for (int owner = 0; owner < size; ++owner) {
    choose(owner);
    if (joined_dim < 0) lister.ReduceAt(owner, hosts_reduce_first);
    if (cut_dim < 0) lister.SpreadFrom(owner, is_all_reduce ? Place::kTarget : Place::kSource);
  }
  return true;
}

}  // namespace dtensor
