// The NCCL backend: it compiles each exchange to a Program once, and then only enqueues.

#include <algorithm>
#include <list>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/nccl/connection.h"
#include "dtensor/collectives/internal/nccl/program.h"
#include "dtensor/collectives/internal/rounds.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::nccl {
namespace {

constexpr size_t kMostVariants = 4;

struct Variant {
  bool Fits(const BoundTensors& tensors) const {
    auto next = strides.begin();
    return std::ranges::all_of(tensors.by_role, [&](absl::Span<const Tensor> of_role) {
      return std::ranges::all_of(of_role,
                                 [&](const Tensor& one) { return one.strides() == *next++; });
    });
  }

  Program program;
  std::vector<Dims> strides = {};
  Storage table = {};
};

struct Call final : PreparedExchange {
  using PreparedExchange::PreparedExchange;

  // Of the whole call, by peer.
  std::map<int, uint64_t> fingerprints;
  int64_t bytes_received = 0;
  // Compiled when it runs, for the communicators that there are by then. The last used is first.
  mutable std::list<Variant> variants;
  mutable int comm_count = 0;
  // For check_calls.
  mutable std::optional<Trailers::Check> comparison;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(JoiningRank member, const WorldOptions& options)
      : connection_(std::move(member), options),
        memory_budget_(options.memory_budget),
        checks_calls_(options.check_calls) {}

  absl::Status Open(Hosts& hosts) try {
    connection_.Open(hosts);
    return status();
  } catch (const Error& error) {
    return Poison(error.status());
  }

  Backend backend() const override { return Backend::kNccl; }
  int rank() const override { return connection_.membership().world_rank(); }
  int size() const override { return connection_.membership().world_size; }
  Allocator& allocator() override { return connection_.gpu().allocator(); }
  CudaStream stream() const override { return connection_.stream(); }
  int64_t round_bytes() const override { return RoundBytesFor(memory_budget_); }

  std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) override {
    auto call = std::make_shared<Call>(std::move(exchange));
    const Exchange& kept = call->exchange();
    for (const Exchange::Phase& phase : kept.phases) {
      for (const auto& [peer, fingerprint] : FingerprintsByPeer(kept, phase, rank())) {
        call->fingerprints[peer] = Mix(call->fingerprints[peer] + fingerprint);
      }
    }
    // NCCL's own algorithm involves every member, even one that the plan gives nothing to do.
    for (const Exchange::Collective& collective : kept.collectives) {
      for (const int member : collective.group) {
        if (member != rank()) call->fingerprints.emplace(member, Mix(kept.fingerprint));
      }
    }
    call->bytes_received = kept.BytesReceived(rank(), [](int) { return true; });
    return call;
  }

  absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) override {
    const auto& call = static_cast<const Call&>(prepared);
    const std::string& description = tensors.Describe(call.exchange());
    connection_.watchdog().Begin(description);
    if (const absl::Status agreed =
            connection_.call_log().LogCall(description, call.fingerprints, tensors.subject_hash());
        !agreed.ok()) {
      return Poison(agreed);
    }
    try {
      const cuda::DeviceScope scope(allocator().device().index);
      const bool waits = checks_calls_ && CompareWithOtherHosts(call, tensors);
      Run(FindVariant(call, tensors), call, tensors);
      if (waits) StreamMark(connection_.gpu(), stream()).Wait();
      connection_.watchdog().End(StreamMark(connection_.gpu(), stream()));
    } catch (const Error& error) {
      return Poison(connection_.watchdog().Explain(error.status()));
    }
    bytes_received_.Add(call.bytes_received);
    return status();
  }

  absl::Status Poison(const absl::Status& cause) override {
    connection_.Poison(cause);
    return status();
  }

  absl::Status status() const override { return connection_.status(); }

  CommunicatorStats stats() const override {
    return {.bytes_received = bytes_received_.value(),
            .synchronizations = synchronizations_.value(),
            .arena_high_water_bytes = connection_.gpu().allocator().high_water_bytes()};
  }

 private:
  // Trailers ahead of the data, which calls of different sizes would never reach the end of.
  // Returns whether the call has peers on other hosts.
  bool CompareWithOtherHosts(const Call& call, const BoundTensors& tensors) {
    Trailers* const trailers = connection_.trailers();
    if (trailers != nullptr && !call.comparison)
      call.comparison = trailers->Between(call.fingerprints);
    if (!call.comparison) return false;
    trailers->Run(*call.comparison, tensors.Describe(call.exchange()), tensors.subject_hash());
    StreamMark(connection_.gpu(), stream()).Wait();
    OrThrow(status());
    return true;
  }

  const Variant& FindVariant(const Call& call, const BoundTensors& tensors) {
    Comms& comms = connection_.comms();
    // A rank that has just compiled uses the new communicators, so all the others must too.
    if (call.comm_count != comms.count()) {
      SplitFor(call.exchange());
      call.variants.clear();
      call.comm_count = comms.count();
    }
    const auto found = std::ranges::find_if(
        call.variants, [&](const Variant& variant) { return variant.Fits(tensors); });
    if (found != call.variants.end()) {
      call.variants.splice(call.variants.begin(), call.variants, found);
      return *found;
    }
    Variant variant{Program::Compile(call.exchange(), tensors, rank(), comms,
                                     connection_.trailers(), round_bytes())};
    for (const absl::Span<const Tensor> of_role : tensors.by_role) {
      for (const Tensor& tensor : of_role) variant.strides.push_back(tensor.strides());
    }
    PlaceTable(variant);
    if (call.variants.size() == kMostVariants) call.variants.pop_back();
    return call.variants.emplace_front(std::move(variant));
  }

  // A table that the budget has no room for stays on the host, and goes over a batch at a time.
  void PlaceTable(Variant& variant) {
    Program& program = variant.program;
    if (program.table.empty()) return;
    if (std::ssize(program.table) <= round_bytes()) {
      variant.table = OrThrow(allocator().Allocate(std::ssize(program.table)));
      Upload(variant, {0, std::ssize(program.table)}, stream());
      program.table = std::vector<std::byte>();
      return;
    }
    int64_t largest = 0;
    for (const Program::Step& step : program.steps)
      largest = std::max({largest, step.pack.place().size(), step.unpack.place().size()});
    variant.table = OrThrow(allocator().Allocate(largest));
  }

  // CUDA has read pageable memory when this returns.
  static void Upload(const Variant& variant, Range place, CudaStream on) {
    cuda::Check(cudaMemcpyAsync(variant.table.data(), &variant.program.table[place.begin],
                                place.size(), cudaMemcpyHostToDevice, on),
                "a copy");
  }

  void Launch(const Variant& variant, const cuda::Batch& batch, CudaStream on) {
    if (batch.empty()) return;
    const bool is_there = variant.program.table.empty();
    if (!is_there) Upload(variant, batch.place(), on);
    batch.Launch(variant.table.data() + (is_there ? batch.place().begin : 0), bases_, on);
  }

  void SplitFor(const Exchange& exchange) {
    for (const Exchange::Collective& collective : exchange.collectives) {
      if (!NcclHas(exchange, collective) || !connection_.comms().WantsSplit(collective)) continue;
      std::map<int, uint64_t> everyone;
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank()) everyone[peer] = collective.partition;
      }
      OrThrow(connection_.call_log().LogCall(exchange.description, everyone));
      StreamMark(connection_.gpu(), stream()).Wait();
      connection_.comms().Split(collective);
    }
  }

  void Run(const Variant& variant, const Call& call, const BoundTensors& tensors) {
    const Program& program = variant.program;
    bases_.clear();
    for (int buffer = 0; buffer < Program::kStagingBuffers; ++buffer) {
      Storage& staging = staging_[buffer];
      if (program.staging_bytes[buffer] > (staging ? staging.block()->capacity : 0)) {
        staging = {};
        staging = OrThrow(allocator().Allocate(program.staging_bytes[buffer]));
      }
      bases_.push_back(staging.data());
    }
    for (const absl::Span<const Tensor> of_role : tensors.by_role) {
      for (const Tensor& tensor : of_role) bases_.push_back(tensor.bytes());
    }
    // With one step there is nothing to overlap.
    CudaStream kernels = program.steps.size() > 1 ? connection_.kernel_stream() : stream();
    try {
      RunSteps(variant, kernels, tensors.Describe(call.exchange()), tensors.subject_hash());
    } catch (const Error&) {
      Order(kernels, stream());
      throw;
    }
    // Only a strided tensor in one of NCCL's collectives needs this much.
    for (Storage& staging : staging_) {
      if (staging && staging.block()->capacity > memory_budget_) staging = {};
    }
  }

  // While a step crosses, the one before it is unpacked and the one after it is packed. A staging
  // buffer is safe to use again two steps later: the kernels run in order, and each stream waits
  // for the other once in every step.
  void RunSteps(const Variant& variant, CudaStream kernels, std::string_view description,
                uint64_t subject_hash) {
    const std::vector<Program::Step>& steps = variant.program.steps;
    const auto pack = [&](const Program::Step& step) {
      Launch(variant, step.pack, kernels);
      Order(kernels, stream());
    };
    Order(stream(), kernels);
    for (size_t index = 0; index < steps.size(); ++index) {
      const Program::Step& step = steps[index];
      if (index == 0 || step.depends_on_previous) pack(step);
      connection_.comms().Launch(step.comm, step.operations, bases_, stream());
      synchronizations_.Add(step.operations.empty() ? 0 : 1);
      if (index + 1 < steps.size() && !steps[index + 1].depends_on_previous) pack(steps[index + 1]);
      Order(stream(), kernels);
      for (const Trailers::Check& check : step.checks)
        connection_.trailers()->Run(check, description, subject_hash);
      Launch(variant, step.unpack, kernels);
    }
    Order(kernels, stream());
  }

  void Order(CudaStream earlier, CudaStream later) {
    if (earlier != later) StreamMark(connection_.gpu(), earlier).Precede(later);
  }

  Connection connection_;
  const int64_t memory_budget_;
  const bool checks_calls_;
  Storage staging_[Program::kStagingBuffers];
  std::vector<std::byte*> bases_;
  Counter bytes_received_;
  Counter synchronizations_;
};

absl::StatusOr<std::unique_ptr<Transport>> MakeTransport(JoiningRank member,
                                                         WorldOptions& options) {
  auto transport = std::make_unique<NcclTransport>(std::move(member), options);
  DT_RETURN_IF_ERROR(transport->Open(options.hosts));
  return transport;
}

[[maybe_unused]] const bool is_installed =
    (Backends::Linked()[Backend::kNccl] = MakeTransport) != nullptr;

}  // namespace
}  // namespace dtensor::nccl
