#include "dtensor/collectives/communicator.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/call_queue.h"
#include "dtensor/collectives/internal/call_tensors.h"
#include "dtensor/collectives/internal/transport.h"

namespace dtensor {
namespace {

std::optional<CallSubject> SubjectOf(const PreparedExchange& prepared, std::string_view subject) {
  if (subject.empty()) return std::nullopt;
  // Descriptions are cut short between ranks, and a batch may have many names.
  constexpr size_t kLongestShown = 100;
  return CallSubject{Hasher().AddBytes(subject).value(),
                     absl::StrCat(subject.substr(0, kLongestShown),
                                  subject.size() > kLongestShown ? "...: " : ": ",
                                  prepared.exchange().description)};
}

}  // namespace

std::string_view ToString(Backend backend) {
  constexpr std::string_view kNames[] = {"shm", "mpi", "nccl", "ucx"};
  return kNames[static_cast<int>(backend)];
}

absl::StatusOr<Backend> ParseBackend(std::string_view name) {
  for (const Backend backend : {Backend::kShm, Backend::kMpi, Backend::kNccl, Backend::kUcx}) {
    if (absl::EqualsIgnoreCase(name, ToString(backend))) return backend;
  }
  return Invalid("unknown backend ", Quoted(name), "; use shm, ucx, mpi or nccl");
}

Communicator::Communicator(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)),
      device_(transport_->allocator().device()),
      queue_(std::make_shared<CallQueue>(
          [this](const absl::Status& cause) { Poison(cause).IgnoreError(); })) {}

Communicator::~Communicator() { queue_->Stop(); }

Backend Communicator::backend() const { return transport_->backend(); }
int Communicator::rank() const { return transport_->rank(); }
int Communicator::size() const { return transport_->size(); }
Allocator& Communicator::allocator() const { return transport_->allocator(); }
CommunicatorStats Communicator::stats() const { return transport_->stats(); }
int Communicator::compute_threads() const { return transport_->compute_threads(); }
int64_t Communicator::round_bytes() const { return transport_->round_bytes(); }
absl::Status Communicator::status() const { return transport_->status(); }

absl::Status Communicator::SetTimeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) return Invalid("the timeout must be more than 0");
  return transport_->SetTimeout(timeout);
}

bool Communicator::HasGone(int peer) {
  return peer >= 0 && peer < size() && transport_->HasGone(peer);
}

absl::Status Communicator::Poison(const absl::Status& cause) {
  const absl::Status failure =
      cause.ok() ? absl::AbortedError("aborted, with no cause given") : cause;
  return transport_->Poison(WithContext(failure, absl::StrCat("rank ", rank())));
}

absl::StatusOr<std::shared_ptr<const PreparedExchange>> Communicator::Prepare(Exchange exchange) {
  const absl::Status checked = exchange.Check(rank(), size());
  if (!checked.ok()) return Poison(WithContext(checked, exchange.description));
  return transport_->Prepare(std::move(exchange));
}

template <typename Work>
absl::Status Communicator::PoisonIfThrown(std::string_view description, Work work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const Error& error) {
    return Poison(WithContext(error.status(), description));
  } catch (const std::exception& error) {
    return Poison(absl::InternalError(absl::StrCat(description, ": ", error.what())));
  }
}

Handle Communicator::Start(std::shared_ptr<const PreparedExchange> exchange,
                           std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                           std::string_view subject) {
  if (!transport_->allows_background()) return Handle(Run(*exchange, inputs, outputs, subject));
  for (const Tensor& output : outputs) output.MarkWritten();
  if (observer_ != nullptr)
    observer_->Observe(exchange->exchange(), std::chrono::steady_clock::now());
  auto call = std::make_shared<QueuedCall>(std::move(inputs), std::move(outputs));
  const absl::Status issued =
      PoisonIfThrown(exchange->exchange().description, [&] { call->order.Issue(device_); });
  if (!issued.ok()) return Handle(issued);
  std::optional<CallSubject> named = SubjectOf(*exchange, subject);
  call->run = [this, exchange = std::move(exchange), named = std::move(named)](QueuedCall& self) {
    return Execute(*exchange, self.inputs, self.outputs, named ? &*named : nullptr, self.order);
  };
  return queue_->Push(std::move(call));
}

[[gnu::flatten]] absl::Status Communicator::Run(const PreparedExchange& exchange,
                                                absl::Span<const Tensor> inputs,
                                                absl::Span<const Tensor> outputs,
                                                std::string_view subject) {
  for (const Tensor& output : outputs) output.MarkWritten();
  if (observer_ == nullptr && subject.empty()) return RunNow(exchange, inputs, outputs, nullptr);
  const std::optional<CallSubject> named = SubjectOf(exchange, subject);
  const auto began = std::chrono::steady_clock::now();
  absl::Status status = RunNow(exchange, inputs, outputs, named ? &*named : nullptr);
  if (observer_ != nullptr) observer_->Observe(exchange.exchange(), began);
  return status;
}

std::shared_ptr<RepeatedCall> Communicator::Repeat(const PreparedExchange& exchange,
                                                   const Tensor& input, const Tensor& output) {
  if (!device_.is_cpu() || !ArePlain(exchange.exchange(), {&input, 1}, {&output, 1}))
    return nullptr;
  return transport_->Repeat(exchange);
}

absl::Status Communicator::Run(RepeatedCall& call, const Tensor& input, const Tensor& output) {
  queue_->WaitForAll();
  absl::Status executed;
  DT_RETURN_IF_ERROR(PoisonIfThrown(
      "a prepared move", [&] { executed = call.Execute({{{&input, 1}, {&output, 1}, {}}}); }));
  return executed;
}

RepeatedCall* Communicator::FindRepeat(const PreparedExchange& exchange, const Tensor& input,
                                       const Tensor& output) {
  PreparedExchange::LastRun& last = exchange.last_run();
  if (!last.call) last.call = transport_->Repeat(exchange);
  if (last.input != input.bytes() || last.output != output.bytes()) {
    last.input = input.bytes();
    last.output = output.bytes();
    if (*last.call) (*last.call)->ForgetAddresses();
    return nullptr;
  }
  return last.call->get();
}

absl::Status Communicator::RunNow(const PreparedExchange& exchange, absl::Span<const Tensor> inputs,
                                  absl::Span<const Tensor> outputs, const CallSubject* subject) {
  queue_->WaitForAll();
  if (device_.is_cpu() && ArePlain(exchange.exchange(), inputs, outputs)) {
    RepeatedCall* const repeat = FindRepeat(exchange, inputs[0], outputs[0]);
    if (repeat != nullptr || exchange.exchange().scratch.empty()) {
      absl::Status executed = repeat != nullptr ? absl::OkStatus() : status();
      if (!executed.ok()) return executed;
      const BoundTensors tensors{{inputs, outputs, {}}, subject};
      DT_RETURN_IF_ERROR(PoisonIfThrown(exchange.exchange().description, [&] {
        executed =
            repeat != nullptr ? repeat->Execute(tensors) : transport_->Execute(exchange, tensors);
      }));
      return executed;
    }
  }
  GpuOrder order;
  if (device_.is_cpu()) return Execute(exchange, inputs, outputs, subject, order);
  absl::Status executed;
  DT_RETURN_IF_ERROR(PoisonIfThrown(exchange.exchange().description, [&] {
    order.Issue(device_);
    executed = Execute(exchange, inputs, outputs, subject, order);
    order.Complete(inputs, outputs);
  }));
  return executed;
}

absl::Status Communicator::FollowPendingCalls() {
  queue_->WaitForAll();
  if (device_.is_cpu()) return status();
  DT_RETURN_IF_ERROR(PoisonIfThrown("waiting for earlier calls", [&] {
    StreamMark(Gpu::Of(device_), transport_->stream()).Precede(CurrentStream(device_));
  }));
  return status();
}

absl::Status Communicator::WaitForAll() {
  DT_RETURN_IF_ERROR(FollowPendingCalls());
  if (device_.is_cpu()) return absl::OkStatus();
  DT_RETURN_IF_ERROR(PoisonIfThrown(
      "waiting for the GPU", [&] { StreamMark(Gpu::Of(device_), CurrentStream(device_)).Wait(); }));
  // An operator's kernel may have found a fault.
  DT_RETURN_IF_ERROR(Gpu::Of(device_).CheckGuard(this));
  return status();
}

absl::Status Communicator::Execute(const PreparedExchange& prepared,
                                   absl::Span<const Tensor> inputs,
                                   absl::Span<const Tensor> outputs, const CallSubject* subject,
                                   GpuOrder& order) {
  DT_RETURN_IF_ERROR(status());
  const Exchange& exchange = prepared.exchange();
  // Peers may be reading these, so they go only after a failure has poisoned the world.
  std::vector<Tensor> staged;
  absl::InlinedVector<Tensor, 2> scratch;
  absl::Status executed;
  const auto execute = [&](absl::Span<const Tensor> read, absl::Span<const Tensor> written,
                           Storage& scratch_storage) {
    staged = StageOverlappingInputs(read, written, allocator());
    if (!exchange.scratch.empty())
      scratch = MakeScratch(exchange.scratch, allocator(), scratch_storage);
    for (const Exchange::Fill& fill : exchange.fills) written[fill.output].Fill(fill.value);
    executed = transport_->Execute(prepared,
                                   {{staged.empty() ? read : staged, written, scratch}, subject});
  };
  const auto execute_on_gpu = [&] {
    const StreamScope scope(device_, transport_->stream());
    order.Begin(transport_->stream());
    std::vector<Tensor> input_copies;
    std::vector<Tensor> output_copies;
    execute(Upload(inputs, allocator(), input_copies), Upload(outputs, allocator(), output_copies),
            kept_scratch_);
    const bool is_barrier =
        inputs.size() + outputs.size() == 0 &&
        std::ranges::any_of(exchange.phases, [](auto& phase) { return !phase.meet.empty(); });
    if (!executed.ok() || (output_copies.empty() && !is_barrier)) return;
    StreamMark(Gpu::Of(device_), transport_->stream()).Wait();
    executed = status();
    for (size_t i = 0; i < output_copies.size() && executed.ok(); ++i) {
      if (outputs[i].device().is_cpu()) outputs[i].CopyFrom(output_copies[i]);
    }
  };

  absl::Status thrown = PoisonIfThrown(exchange.description, [&] {
    OrThrow(CheckTensors(inputs, exchange.inputs, "input", device_));
    OrThrow(CheckTensors(outputs, exchange.outputs, "output", device_));
    if (std::ranges::any_of(outputs, MayOverlapItself))
      ThrowInvalid("an output's elements share memory, as after Expand; Clone it first");
    Storage scratch_storage;
    device_.is_cpu() ? execute(inputs, outputs, scratch_storage) : execute_on_gpu();
  });
  // Even a call that failed may have enqueued work on its tensors.
  if (!device_.is_cpu()) {
    thrown.Update(PoisonIfThrown(exchange.description, [&] { order.End(transport_->stream()); }));
  }
  return thrown.ok() ? executed : thrown;
}

}  // namespace dtensor
