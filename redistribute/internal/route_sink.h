#pragma once

#include <vector>

#include "absl/types/span.h"
#include "dtensor/redistribute/internal/cell.h"

namespace dtensor {

// Takes the route of a cell as steps, each of which stands for many transfers. The methods here say
// what a step means, by spelling it out as calls of Copy and Combine. A consumer overrides those
// that it can skip, or count at once.
class RouteSink {
 public:
  static constexpr int kAnySource = -1;
  static constexpr int kEveryRow = -1;

  virtual ~RouteSink() = default;

  // The steps that follow bring `range` to the cell's destinations.
  virtual void Begin(const Cell& cell, Range range) = 0;
  // The steps that follow are about one owner's share of a reduction.
  virtual void BeginShare(const Cell& /*cell*/, Range /*share*/, int /*number*/) {}
  // The destinations' hosts for which it wants the steps that start from rank `sender`.
  virtual Runs HostsOfInterest(const Cell& cell, int /*sender*/) const {
    return {0, cell.host_count()};
  }

  // The destinations from `begin` to `end` that lack the value, which share a host, copy it.
  virtual void FanOut(const Cell& cell, Stage stage, Range range, const Origin& from, int begin,
                      int end);
  // On each of `hosts`, which have equally many destinations, the one at `index` copies the value,
  // and in the next stage the others copy from it.
  virtual void Enter(const Cell& cell, Stage stage, Range range, const Origin& from, Runs hosts,
                     int index);
  // On one host, each destination copies from the replica in its own row of the mesh.
  virtual void CopyByRows(const Cell& cell, Range range, const HostRun& sources,
                          const HostRun& destinations);
  // On one host, the copies of the whole cell are laid end to end, and each source sends an equal
  // run of that line. Three copies over two sources: each sends one and a half.
  virtual void CopyInEqualRuns(const Cell& cell, const HostRun& sources,
                               const HostRun& destinations);
  // The source at `owner` combines the addends on its own host with every other part of them.
  virtual void Reduce(const Cell& cell, Range range, int owner, Place place);
  // In a grid, each source of one column combines its row's addends, and then the source at `owner`
  // combines those results. Every owner takes them in the same order, and gets the same bits.
  void ReduceInColumn(const Cell& cell, Range range, int column, int owner);
  // The cell's one destination gets the value of its one source by way of `relay`.
  void PassOn(const Cell& cell, Range range, const Origin& relay);

 protected:
  // The ranks `to` copy into their targets. `range` is not empty.
  virtual void Copy(Stage stage, Range range, const Origin& from, absl::Span<const Member> to) = 0;
  // `at` combines the sources of `addend_set`, on its own host, and then the values of `others`.
  virtual void Combine(Stage stage, Range range, const Origin& at, absl::Span<const int> addend_set,
                       absl::Span<const Origin> others) = 0;

  // What one source does in CopyInEqualRuns.
  void SendEqualRun(const Cell& cell, const HostRun& sources, const HostRun& destinations,
                    int source);
  // What the parts from `parts.begin` to `parts.end` do in Reduce.
  void ReduceParts(const Cell& cell, Range range, int owner, Place place, Range parts);

 private:
  // Reused, so that routing a cell allocates nothing.
  std::vector<Origin> others_;
};

}  // namespace dtensor
