#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"
#include "dtensor/sync/internal/manifest.h"
#include "dtensor/sync/internal/reads.h"

namespace dtensor::sync {

// A publisher's tensors as a subscriber sees them: a model whose sources are the manifest's
// entries.
class Catalog {
 public:
  // Throws Error. `config` is a path, or "none", and by default the publisher's is used.
  Catalog(Manifest manifest, const std::optional<std::string>& config);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  const Manifest& manifest() const { return manifest_; }
  const models::Model& model() const { return model_; }
  absl::Status Transform(const std::vector<std::string>& transforms);
  // The first item that has the same elements, which tied tensors do.
  int TwinOf(int item) const { return twins_[item]; }

  // Covers `box` of a source with reads, each from one rank. Of a tensor's replicas it takes one
  // that `is_near`, if any is, and spreads different `turn`s over them.
  void ForEachRead(int source, const Box& box, const std::vector<bool>& is_near, int turn,
                   absl::FunctionRef<void(int rank, const Box&, Read)> visit) const;

  // What reading an item's values calls.
  std::function<absl::Status(int source, const Box& box, const View& to)> read_source;

 private:
  void FindTwins();

  const Manifest manifest_;
  std::vector<std::shared_ptr<const models::PartMap>> maps_;
  models::Model model_;
  std::vector<int> twins_;
};

}  // namespace dtensor::sync
