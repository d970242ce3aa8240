#pragma once

#include <vector>

#include "dtensor/redistribute/internal/route_sink.h"

// The routes that Router chooses among. Whichever is taken, each destination receives each element
// once, and each host at most once.
namespace dtensor {

// The destinations' hosts that one value is delivered to, besides its own: every `step`-th from
// `first` that doesn't reduce for itself.
struct FarHosts {
  int first = 0;
  int step = 1;
  // A host that is taken care of otherwise.
  int served_run = -1;
};

// How finished values reach their destinations.
class CopyRoutes {
 public:
  CopyRoutes(const Cell& cell, RouteSink& sink) : cell_(cell), sink_(sink) {}

  void SendFromSources(Range range);
  void Spread(Stage stage, Range range, const Origin& origin, FarHosts far);

 private:
  void ShareOnHost(Range range, const Cell::InBoth& host);
  int SendToFarHosts(Range range, Runs hosts, int64_t far_ordinal);
  void SpreadFromSources(Stage stage, Range range, const Cell::InBoth& host);
  Runs AlikeFrom(int run, int limit) const;
  const Slices& EntrySlices(Range range, int run_size);

  const Cell& cell_;
  RouteSink& sink_;
  // Hosts nearly always have equal runs, so the last answer of EntrySlices is kept.
  Slices entry_slices_;
  Range entry_range_;
  int entry_run_size_ = 0;
};

// How a few ranks feed many, without any of them sending more than twice what one receives.
class RelayRoutes {
 public:
  RelayRoutes(const Cell& cell, RouteSink& sink, CopyRoutes& copies)
      : cell_(cell), sink_(sink), copies_(copies) {}

  bool AreSourcesHot(Range range) const;
  bool AreOwnersHot(Range range, int owners, const Member& first, FarHosts far) const;
  void FromSources(Range range);
  void FromOwner(Range range, const Origin& owner, FarHosts far);

 private:
  bool IsTooMuch(Range range, int64_t copies, int64_t senders) const;
  bool NeedsTree() const;
  void RelayOnHost(Range range, const Origin& owner, const HostRun& run);
  Stage Descend(Stage stage, Range range, const Origin& from, const HostRun& run);
  void DescendFarHosts(Range range, const Origin& from, FarHosts far);
  bool IsFar(int run, FarHosts far) const;

  const Cell& cell_;
  RouteSink& sink_;
  CopyRoutes& copies_;
};

// How addends become finished values. Each element has an owner, which holds an addend and, where
// it can, also needs the result. `owners` is a buffer.
void RouteReduction(const Cell& cell, Range range, RouteSink& sink, std::vector<int>& owners);

// See ShortRoute::kGrid.
void RouteOnGrid(const Cell& cell, Range range, RouteSink& sink);

}  // namespace dtensor
