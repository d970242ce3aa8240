// The two consumers of routes that spell them out as transfers. The third counts: see traffic.h.

#include <algorithm>

#include "dtensor/redistribute/internal/router.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {
namespace {

// Calls add(tile of `own`, tile of `other`) for the cells of the pieces that `rank` has in
// `layout`.
template <typename Add>
void ForEachCellOf(const BoundLayout& layout, int rank, const Side& own, const Side& other,
                   Add add) {
  for (const Piece& piece : layout.Pieces(rank)) {
    own.tiles().ForEachOverlap(piece.box, [&](int own_tile, int64_t) {
      other.tiles().ForEachOverlap(own.tiles().view(own_tile),
                                   [&](int other_tile, int64_t) { add(own_tile, other_tile); });
    });
  }
}

using Visit = absl::FunctionRef<void(const Transfer&)>;

class TransferLister : public RouteSink {
 public:
  TransferLister(const Plan& plan, Visit visit)
      : problem_(plan.problem()),
        router_(problem_, *this),
        visit_(visit),
        box_(Box::Whole(plan.from().shape())),
        transfer_{box_} {}

  void List(int source_tile, int target_tile, int lane) {
    const BoxView source = problem_.source.tiles().view(source_tile),
                  target = problem_.target.tiles().view(target_tile);
    int64_t *const offsets = box_.offsets.data(), *const sizes = box_.sizes.data();
    int64_t volume = 1;
    for (int dim = 0; dim < source.ndim; ++dim) {
      const int64_t begin = std::max(source.offsets[dim], target.offsets[dim]);
      volume *= sizes[dim] = std::min(source.end(dim), target.end(dim)) - begin;
      offsets[dim] = begin;
    }
    volume_ = volume;
    boxed_ = {};
    router_.Route(source_tile, target_tile, lane, volume_);
  }

  void Begin(const Cell& cell, Range range) override {
    if (cell.is_partial) return;
    for (const Cell::InBoth& both : cell.both) Keep(cell, range, both.destination);
  }

 protected:
  void Keep(const Cell& cell, Range range, int destination) {
    const Member& member = cell.destinations[destination];
    Copy(Stage::kFirstCopy, range, {member.rank, member.host, Place::kSource}, {&member, 1});
  }

  void Copy(Stage stage, Range range, const Origin& from, absl::Span<const Member> to) final {
    ForEachBox(range, [&] {
      for (const Member& member : to)
        Emit(stage, from.rank, from.place, member.rank, Place::kTarget);
    });
  }

  [[gnu::flatten]] void Combine(Stage stage, Range range, const Origin& at,
                                absl::Span<const int> addend_set,
                                absl::Span<const Origin> others) override {
    ForEachBox(range, [&] {
      for (const int rank : addend_set) Emit(stage, rank, Place::kSource, at.rank, at.place);
      for (const Origin& other : others) Emit(stage, other.rank, other.place, at.rank, at.place);
    });
  }

 private:
  // Gives the transfer each box of the cell's `range` in turn.
  template <typename Then>
  void ForEachBox(Range range, Then then) {
    while (!range.empty()) {
      // A share is often passed on by the next steps.
      if (range != boxed_) {
        boxed_ = {range.begin, range.begin + FirstBoxOfRange(box_, volume_, range, transfer_.box)};
      }
      range.begin = boxed_.end;
      then();
    }
  }

  void Emit(Stage stage, int from_rank, Place from_place, int to_rank, Place to_place) {
    transfer_.from_rank = from_rank;
    transfer_.to_rank = to_rank;
    transfer_.stage = stage;
    transfer_.from_place = from_place;
    transfer_.to_place = to_place;
    visit_(transfer_);
  }

  const Problem& problem_;
  Router router_;
  const Visit visit_;
  // The cell's.
  Box box_;
  int64_t volume_ = 0;
  Transfer transfer_;
  // The part of the cell that is the transfer's box.
  Range boxed_;
};

// Narrows each step to what involves one rank, without visiting the rest. Its steps are flattened,
// so that their calls of each other are not virtual.
class ShareLister final : public TransferLister {
 public:
  ShareLister(const Plan& plan, Visit visit, int rank, int64_t round, int64_t rounds)
      : TransferLister(plan, visit),
        rank_(rank),
        host_(plan.problem().hosts.Covers(rank) ? plan.problem().hosts.HostOf(rank) : -1),
        round_(round),
        rounds_(rounds) {}

  void Begin(const Cell& cell, Range range) override {
    window_ = range;
    if (std::exchange(sources_id_, cell.sources.id) != cell.sources.id)
      source_ = cell.sources.Find(cell.problem.source.KeyOf(rank_));
    if (std::exchange(destinations_id_, cell.destinations.id) != cell.destinations.id) {
      run_ = cell.destinations.FindRun(host_);
      destination_ = run_ < 0 ? -1 : cell.destinations.Find(cell.problem.target.KeyOf(rank_));
    }
    const bool is_reducer =
        cell.is_partial && source_ >= 0 && cell.cover.roles[source_].reducing_host >= 0;
    role_ = is_reducer ? &cell.cover.roles[source_] : nullptr;
    if (!cell.is_partial && source_ >= 0 && destination_ >= 0) Keep(cell, range, destination_);
  }

  // Shares smaller than the number of rounds are spread over them.
  void BeginShare(const Cell& cell, Range share, int number) override {
    if (rounds_ == 1) return;
    const Range part = EvenPart(share.size(), rounds_,
                                (round_ + cell.source_tile + cell.target_tile + number) % rounds_);
    window_ = {share.begin + part.begin, share.begin + part.end};
  }

  Runs HostsOfInterest(const Cell& cell, int sender) const override {
    if (sender == kAnySource ? source_ >= 0 : sender == rank_) return {0, cell.host_count()};
    return {std::max(run_, 0), run_ + 1};
  }

  [[gnu::flatten]] void FanOut(const Cell& cell, Stage stage, Range range, const Origin& from,
                               int begin, int end) override {
    if (from.rank != rank_) {
      begin = std::max(begin, destination_);
      end = std::min(end, destination_ + 1);
    }
    range = Clip(range);
    if (begin < end && !range.empty()) RouteSink::FanOut(cell, stage, range, from, begin, end);
  }

  [[gnu::flatten]] void Enter(const Cell& cell, Stage stage, Range range, const Origin& from,
                              Runs hosts, int index) override {
    const int entry = cell.destinations.runs[hosts.first].begin + index;
    if (from.rank == rank_ || entry == destination_ || hosts.last - hosts.first > 1)
      return RouteSink::Enter(cell, stage, range, from, hosts, index);
    if (hosts.first == run_ && destination_ >= 0)
      FanOut(cell, After(stage), range, cell.TargetAt(entry), destination_, destination_ + 1);
  }

  void CopyByRows(const Cell& cell, Range range, const HostRun& sources,
                  const HostRun& destinations) override {
    if (sources.Has(source_)) {
      RouteSink::CopyByRows(cell, range, sources, destinations);
    } else if (destinations.Has(destination_)) {
      RouteSink::CopyByRows(cell, range, sources, {.begin = destination_, .end = destination_ + 1});
    }
  }

  void CopyInEqualRuns(const Cell& cell, const HostRun& sources,
                       const HostRun& destinations) override {
    if (sources.Has(source_)) return SendEqualRun(cell, sources, destinations, source_);
    if (!destinations.Has(destination_) || cell.IsSupplied(destination_)) return;
    const int64_t before = cell.LackingIn({.begin = destinations.begin, .end = destination_});
    for (const auto& [sender, part] :
         SliceEvenly({0, cell.volume}, before * cell.volume,
                     cell.LackingIn(destinations) * cell.volume, sources.size(), sources.size())) {
      FanOut(cell, Stage::kFirstCopy, part, cell.SourceAt(sources.begin + sender), destination_,
             destination_ + 1);
    }
  }

  [[gnu::flatten]] void Reduce(const Cell& cell, Range range, int owner, Place place) override {
    range = Clip(range);
    if (role_ == nullptr || range.empty()) return;
    const int part = cell.cover.HostOf(source_).part;
    ReduceParts(cell, range, owner, place,
                owner == source_ ? Range{0, cell.cover.part_count()} : Range{part, part + 1});
  }

 private:
  [[gnu::flatten]] void Combine(Stage stage, Range range, const Origin& at,
                                absl::Span<const int> addend_set,
                                absl::Span<const Origin> others) override {
    if (at.rank == rank_) return TransferLister::Combine(stage, range, at, addend_set, others);
    // A grid's row is a part of an addend set.
    if (!addend_set.empty() && addend_set[role_->slot % addend_set.size()] == rank_) {
      TransferLister::Combine(stage, range, at, {&rank_, 1}, {});
    } else if (const auto* own = std::ranges::find(others, rank_, &Origin::rank);
               own != others.end()) {
      TransferLister::Combine(stage, range, at, {}, {own, 1});
    }
  }

  Range Clip(Range range) const {
    return {std::max(range.begin, window_.begin), std::min(range.end, window_.end)};
  }

  const int rank_;
  const int host_;
  const int64_t round_;
  const int64_t rounds_;
  // The part of the cell that is in this round.
  Range window_;
  int sources_id_ = -1;
  int destinations_id_ = -1;
  // The rank's positions in those two groups, and its host's in the destinations' runs, or -1.
  int source_ = -1;
  int destination_ = -1;
  int run_ = -1;
  // Null unless its addend is used.
  const HostReductions::Role* role_ = nullptr;
};

}  // namespace

void Plan::ForEachTransfer(absl::FunctionRef<void(const Transfer&)> visit) const {
  const Problem& problem = this->problem();
  TransferLister lister(*this, visit);
  const Tiling& tiles = problem.source.tiles();
  for (int source_tile = 0; source_tile < tiles.size(); ++source_tile) {
    problem.target.tiles().ForEachOverlap(tiles.view(source_tile), [&](int target_tile, int64_t) {
      for (int lane = 0; lane < problem.source.lanes(); ++lane)
        lister.List(source_tile, target_tile, lane);
    });
  }
}

void Plan::RouteShare(int rank, int64_t round, int64_t rounds, Visit visit) const {
  const Side& source = problem().source;
  const Side& target = problem().target;
  // In the order of their source tiles, and then of their target tiles.
  PooledVector<uint64_t> sent, received;
  sent.reserve(target.tiles().size());
  received.reserve(source.tiles().size());
  const auto add_cells_from = [&](int sender) {
    ForEachCellOf(from_, sender, source, target,
                  [&](uint64_t own, uint64_t other) { sent.push_back(own << 32 | other); });
  };
  const DeviceMesh& mesh = from_.layout().mesh();
  if (const ShortRoute& route = problem().short_route; route.has_relays() && mesh.Contains(rank)) {
    for (int column = 0; column < route.width; ++column)
      add_cells_from(mesh.ranks()[route.RelayAt(*mesh.IndexOf(rank), column)]);
  } else {
    add_cells_from(rank);
  }
  ForEachCellOf(to_, rank, target, source,
                [&](uint64_t own, uint64_t other) { received.push_back(other << 32 | own); });
  for (auto* cells : {&sent, &received}) {
    if (!std::ranges::is_sorted(*cells)) std::ranges::sort(*cells);
  }
  ShareLister lister(*this, visit, rank, round, rounds);
  const int lane = source.KeyOf(rank) >= 0 ? source.LaneOf(rank) : 0;
  for (auto a = sent.begin(), b = received.begin(); a != sent.end() || b != received.end();) {
    const uint64_t cell = b == received.end() || (a != sent.end() && *a < *b) ? *a : *b;
    lister.List(static_cast<int>(cell >> 32), static_cast<int>(cell & UINT32_MAX), lane);
    while (a != sent.end() && *a == cell) ++a;
    while (b != received.end() && *b == cell) ++b;
  }
}

}  // namespace dtensor
