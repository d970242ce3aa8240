#pragma once

#include <memory>
#include <string_view>

#include "dtensor/collectives/communicator.h"

namespace dtensor {

// An exchange with whatever its backend has worked out ahead of time.
class PreparedExchange {
 public:
  explicit PreparedExchange(Exchange exchange) : exchange_(std::move(exchange)) {}
  virtual ~PreparedExchange() = default;

  const Exchange& exchange() const { return exchange_; }

 private:
  const Exchange exchange_;
};

// The tensors of one run of an exchange. They match its slots, and no input overlaps an output.
struct BoundTensors {
  const Tensor& operator[](Exchange::SlotId id) const { return by_role[id.role][id.index]; }

  absl::Span<const Tensor> by_role[3];
};

// What a backend implements. Communicator adds the buffer rules and the order of calls.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string_view name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Memory that peers can read in place.
  virtual Allocator& allocator() = 0;

  // `exchange` has been checked.
  virtual std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) = 0;
  // Runs the phases, and returns once no peer reads these tensors any more. One call at a time.
  // A failure poisons the world.
  virtual absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) = 0;

  // These three are thread-safe. Poison returns the world's first cause, which may be another one.
  virtual absl::Status Poison(const absl::Status& cause) = 0;
  virtual absl::Status status() const = 0;
  virtual CommunicatorStats stats() const = 0;
};

}  // namespace dtensor
