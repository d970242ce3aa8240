#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/sync/internal/catalog.h"
#include "dtensor/sync/internal/job.h"

namespace dtensor::sync {

// One of a subscriber's tensors on one rank, with the item that fills it. None is empty.
struct Target {
  // Equal on the ranks that hold the same.
  uint64_t Fingerprint() const;
  // The local rows that its replica at `position` takes from the publisher. A tensor that isn't
  // shared out by rows has one.
  Range ShareOf(size_t position) const;
  bool IsSharedOutByRows() const;

  // In the tensor's dtype.
  models::Item item;
  // As Catalog::TwinOf.
  int twin;
  std::vector<Piece> pieces;
  Shape shape;
  Dims strides;
  // Undefined in a plan that is only summed up.
  Tensor local = {};
  // The ranks that share out the work of fetching it, if there are several.
  std::vector<int> replicas = {};
  // Other memory that is to have the same elements.
  std::vector<Tensor> tied = {};
};

// Collective. Checks that every tensor has one item of the same shape, and every item some rank's
// tensor. With `relays`, it finds the replicas.
absl::StatusOr<std::vector<Target>> MatchTargets(const Job& job, const Catalog& catalog,
                                                 const SyncTensors& tensors,
                                                 const std::optional<std::string>& layout,
                                                 bool relays);

// Fails unless no two tensors overlap, but for those that are the same view.
absl::Status CheckWritable(const SyncTensors& tensors);

}  // namespace dtensor::sync
