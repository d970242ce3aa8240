#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "dtensor/collectives/communicator.h"

namespace dtensor {

class RepeatedCall;

// An exchange with whatever its backend has worked out ahead of time.
class PreparedExchange : public std::enable_shared_from_this<PreparedExchange> {
 public:
  // The last run on plain tensors. A loop mostly comes back with the same memory.
  struct LastRun {
    const std::byte* input = nullptr;
    const std::byte* output = nullptr;
    // Empty until the first, and null if the backend keeps nothing.
    std::optional<std::shared_ptr<RepeatedCall>> call = std::nullopt;
  };

  explicit PreparedExchange(Exchange exchange) : exchange_(std::move(exchange)) {}
  virtual ~PreparedExchange() = default;

  const Exchange& exchange() const { return exchange_; }
  // Only for the thread that is making the rank's call.
  LastRun& last_run() const { return last_run_; }

 private:
  mutable LastRun last_run_;
  const Exchange exchange_;
};

// What one run of an exchange is for, where equal exchanges serve different tensors.
struct CallSubject {
  uint64_t hash;
  // In place of the exchange's.
  std::string description;
};

// The tensors of one run of an exchange. They match its slots, and no input overlaps an output.
struct BoundTensors {
  const Tensor& operator[](Exchange::SlotId id) const { return by_role[id.role][id.index]; }
  // What ranks compare is the exchange's fingerprint plus this.
  uint64_t subject_hash() const { return subject != nullptr ? subject->hash : 0; }
  const std::string& Describe(const Exchange& exchange) const {
    return subject != nullptr ? subject->description : exchange.description;
  }

  absl::Span<const Tensor> by_role[3];
  const CallSubject* subject = nullptr;
};

// A region of a bound tensor, as an address and strides in elements.
struct RegionView {
  RegionView(const BoundTensors& tensors, const Exchange::Region& region) {
    const Tensor& tensor = tensors[region.slot];
    int64_t offset = 0;
    for (int dim = 0; dim < tensor.ndim(); ++dim) {
      offset += region.box.offsets[dim] * tensor.strides()[dim];
    }
    data = tensor.bytes() + offset * SizeOf(tensor.dtype());
    strides = tensor.strides().data();
    if (!region.strides) return;
    for (const int64_t stride : *region.strides) scaled_.push_back(stride * tensor.strides()[0]);
    strides = scaled_.data();
  }
  RegionView(const RegionView&) = delete;
  RegionView& operator=(const RegionView&) = delete;

  std::byte* data;
  const int64_t* strides;

 private:
  Dims scaled_;
};

// A total that one thread adds to and any may read, so it needs no locked instruction.
class Counter {
 public:
  void Add(int64_t amount) { value_.store(value() + amount, std::memory_order_relaxed); }
  int64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_ = 0;
};

// What a backend keeps between the runs of an exchange on plain tensors at the same addresses.
class RepeatedCall {
 public:
  virtual ~RepeatedCall() = default;
  // As Transport::Execute, but it brings its own scratch.
  virtual absl::Status Execute(const BoundTensors& tensors) = 0;
  // Says that the next run is at other addresses.
  virtual void ForgetAddresses() = 0;
};

// What a backend implements. Communicator adds the buffer rules and the order of calls.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Backend backend() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Memory that peers can read in place.
  virtual Allocator& allocator() = 0;
  // On a GPU, the stream that Execute enqueues on.
  virtual CudaStream stream() const { return nullptr; }
  // What a rank stages in one round, or 0 if it stages nothing.
  virtual int64_t round_bytes() const { return 0; }
  virtual int compute_threads() const { return 1; }
  // Whether Execute may be called on another thread than the caller's, while that one goes on.
  virtual bool allows_background() const { return true; }

  // `exchange` has been checked.
  virtual std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) = 0;
  // Runs the phases, and returns once no peer reads these tensors any more. One call at a time.
  // A failure poisons the world. On a GPU it returns once that work is enqueued.
  virtual absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) = 0;

  // Null if Execute is as quick. `prepared` must outlive its runs.
  virtual std::unique_ptr<RepeatedCall> Repeat(const PreparedExchange& /*prepared*/) {
    return nullptr;
  }

  // The rest are thread-safe. Poison returns the world's first cause, which may be another one.
  virtual absl::Status Poison(const absl::Status& cause) = 0;
  virtual absl::Status status() const = 0;
  virtual CommunicatorStats stats() const = 0;
  virtual absl::Status SetTimeout(std::chrono::milliseconds /*timeout*/) {
    return absl::UnimplementedError("this backend keeps the timeout that it joined with");
  }
  virtual bool HasGone(int /*peer*/) { return false; }
};

}  // namespace dtensor
