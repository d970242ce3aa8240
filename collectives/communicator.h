#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {

class CallQueue;
class GpuOrder;
class PreparedExchange;
class RepeatedCall;
class Transport;
struct CallSubject;
struct QueuedCall;

#pragma GCC visibility push(default)

// What moves the bytes.
enum class Backend : uint8_t {
  // Shared memory, between the CPUs of one host.
  kShm,
  // MPI between hosts, and shared memory inside each.
  kMpi,
  // NCCL, with one GPU per rank.
  kNccl,
  // UCX between hosts, and shared memory inside each.
  kUcx,
};

// "shm", "mpi", "nccl" and "ucx".
std::string_view ToString(Backend backend);
absl::StatusOr<Backend> ParseBackend(std::string_view name);

// One rank's totals since its world began.
struct CommunicatorStats {
  // Read from other ranks.
  int64_t bytes_received = 0;
  // The part of them that MPI or UCX brought from other hosts.
  int64_t cross_host_bytes = 0;
  // The part that was copied twice, because its tensor was outside the peer's arena.
  int64_t bytes_piped = 0;
  // Phases in which this rank waited for others.
  int64_t synchronizations = 0;
  // The most memory that this rank's arena has held, in use and idle together.
  int64_t arena_high_water_bytes = 0;
};

// A call that may still be running. It keeps the call's tensors alive, and waits when destroyed.
// Until it is done, don't write to the inputs or touch the outputs, except by later calls.
//
// On a GPU it is the current stream that waits, not the host, so a later failure of the call shows
// only in later calls, in World::Synchronize, and in copies to the host.
class [[nodiscard]] Handle {
 public:
  // A call that has already ended.
  explicit Handle(absl::Status status = absl::OkStatus()) : status_(std::move(status)) {}
  Handle(Handle&& other) noexcept = default;
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  bool IsDone() const;
  // May be called again, and gives the same status.
  absl::Status Wait();

 private:
  friend class CallQueue;

  std::shared_ptr<CallQueue> queue_;
  std::shared_ptr<QueuedCall> call_;
  absl::Status status_;
};

// Internal. Hears of each call, on the thread that makes it, once that thread may go on.
class CallObserver {
 public:
  virtual void Observe(const Exchange& exchange, std::chrono::steady_clock::time_point began) = 0;

 protected:
  ~CallObserver() = default;
};

// Runs exchanges, in the order that they are issued. Any two ranks must issue the calls that they
// share in the same order. A call completes only when every peer has finished reading its inputs.
// An input that overlaps an output is copied aside first. Outputs must not overlap each other.
//
// On a GPU, a call follows the work on the current stream. It blocks the host only if it has no
// tensors, or has one on the CPU, which is copied to the GPU and back.
//
// Every failure here poisons the world, since the other ranks can't know of it.
class Communicator {
 public:
  explicit Communicator(std::unique_ptr<Transport> transport);
  // Finishes the calls that are pending.
  ~Communicator();

  Backend backend() const;
  int rank() const;
  int size() const;
  Allocator& allocator() const;
  CommunicatorStats stats() const;
  // Internal. What a rank stages in one round, or 0 if the backend needs no staging.
  int64_t round_bytes() const;
  // Internal. This rank's share of its host's cores.
  int compute_threads() const;
  // Internal. The one observer, or null.
  CallObserver*& observer() { return observer_; }

  // Local. The result can be run any number of times, by this communicator.
  absl::StatusOr<std::shared_ptr<const PreparedExchange>> Prepare(Exchange exchange);

  // Returns at once; a background thread makes the progress. `subject` names what the tensors are,
  // and ranks that give different ones have made different calls.
  Handle Start(std::shared_ptr<const PreparedExchange> exchange, std::vector<Tensor> inputs,
               std::vector<Tensor> outputs, std::string_view subject = {});
  // The same as Start(...).Wait(), without the bookkeeping.
  absl::Status Run(const PreparedExchange& exchange, absl::Span<const Tensor> inputs,
                   absl::Span<const Tensor> outputs, std::string_view subject = {});
  // Internal. A quicker way to Run this again and again, or null. Each run takes these same
  // tensors.
  std::shared_ptr<RepeatedCall> Repeat(const PreparedExchange& exchange, const Tensor& input,
                                       const Tensor& output);
  // Internal. It tells no observer, and marks no output as written.
  absl::Status Run(RepeatedCall& call, const Tensor& input, const Tensor& output);
  // Waits for every call issued so far, as Handle::Wait does, and returns status().
  absl::Status FollowPendingCalls();
  // The same, but the host waits on a GPU too, and for the current stream as well.
  absl::Status WaitForAll();

  // Makes pending and later calls fail on every rank. Returns the world's first cause, which is
  // `cause` with this rank's number unless something else failed earlier. Thread-safe.
  absl::Status Poison(const absl::Status& cause);
  // OK, or the first cause. Thread-safe.
  absl::Status status() const;
  // Internal. See World.
  absl::Status SetTimeout(std::chrono::milliseconds timeout);
  bool HasGone(int peer);

 private:
  // Null unless the exchange's last plain tensors were at the same addresses.
  RepeatedCall* FindRepeat(const PreparedExchange& exchange, const Tensor& input,
                           const Tensor& output);
  absl::Status RunNow(const PreparedExchange& exchange, absl::Span<const Tensor> inputs,
                      absl::Span<const Tensor> outputs, const CallSubject* subject);
  absl::Status Execute(const PreparedExchange& prepared, absl::Span<const Tensor> inputs,
                       absl::Span<const Tensor> outputs, const CallSubject* subject,
                       GpuOrder& order);
  template <typename Work>
  absl::Status PoisonIfThrown(std::string_view description, Work work);

  const std::unique_ptr<Transport> transport_;
  const Device device_;
  // On a GPU it is kept, so that a repeated call allocates nothing.
  Storage kept_scratch_;
  const std::shared_ptr<CallQueue> queue_;
  CallObserver* observer_ = nullptr;
};

#pragma GCC visibility pop

}  // namespace dtensor
