#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// A RedistributeInto between two tensors that is set up once, and made many times. That saves a
// small move about a third of its time. It keeps the tensors alive.
class PreparedMove {
 public:
  // It doesn't wait for other ranks, except to confirm a bad argument.
  static absl::StatusOr<PreparedMove> Create(const DTensor& source, const DTensor& output);

  // Collective. They move the source's values as they are now. Other ranks may make the same move
  // without preparing it.
  absl::Status Run() const;
  Handle Start() const;

 private:
  struct Data;
  explicit PreparedMove(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

  std::shared_ptr<const Data> data_;
};

}  // namespace dtensor

#pragma GCC visibility pop
