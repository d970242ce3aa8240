#include "dtensor/collectives/communicator.h"

#include <algorithm>

#include "dtensor/collectives/call_queue.h"
#include "dtensor/collectives/transport.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor {
namespace {

absl::Status CheckTensors(absl::Span<const Tensor> tensors,
                          const std::vector<Exchange::Slot>& slots, std::string_view role) {
  if (tensors.size() != slots.size()) {
    return Invalid("the call takes ", Counted(std::ssize(slots), role), ", not ", tensors.size());
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.dtype() != slots[i].dtype || tensor.shape() != slots[i].shape) {
      return Invalid(role, " ", i, " is ", ToString(tensor.dtype()), "[",
                     ShapeToString(tensor.shape()), "], but must be ", ToString(slots[i].dtype),
                     "[", ShapeToString(slots[i].shape), "]");
    }
    if (!tensor.device().is_cpu()) {
      return Invalid(role, " ", i, " is on ", tensor.device().ToString(),
                     ", but this backend moves only CPU tensors");
    }
  }
  return absl::OkStatus();
}

// Returns `inputs` with a copy in place of each that may overlap an output, or nothing if none
// does.
std::vector<Tensor> StageOverlappingInputs(absl::Span<const Tensor> inputs,
                                           absl::Span<const Tensor> outputs, Allocator& allocator) {
  // Sorted by start, and each with the furthest end so far, so that a state dict isn't quadratic.
  absl::InlinedVector<Range, 4> written;
  for (const Tensor& output : outputs) written.push_back(AddressRange(output));
  std::ranges::sort(written, {}, &Range::begin);
  for (size_t i = 1; i < written.size(); ++i) {
    written[i].end = std::max(written[i].end, written[i - 1].end);
  }

  std::vector<Tensor> staged;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Range read = AddressRange(inputs[i]);
    const auto* after = std::ranges::lower_bound(written, read.end, {}, &Range::begin);
    if (after == written.begin() || std::prev(after)->end <= read.begin) continue;
    if (staged.empty()) staged.assign(inputs.begin(), inputs.end());
    staged[i] = inputs[i].Clone(allocator);
  }
  return staged;
}

// Views of one buffer.
absl::InlinedVector<Tensor, 2> MakeScratch(const std::vector<Exchange::Slot>& slots,
                                           Allocator& allocator) {
  absl::InlinedVector<Tensor, 2> views;
  if (slots.empty()) return views;
  int64_t bytes = 0;
  for (const Exchange::Slot& slot : slots) {
    bytes = std::max(bytes, slot.shape[0] * SizeOf(slot.dtype));
  }
  const Storage storage = OrThrow(allocator.Allocate(bytes));
  for (const Exchange::Slot& slot : slots) views.emplace_back(storage, slot.shape, slot.dtype);
  return views;
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)), queue_(std::make_shared<CallQueue>()) {}

Communicator::~Communicator() { queue_->Stop(); }

std::string_view Communicator::backend() const { return transport_->name(); }
int Communicator::rank() const { return transport_->rank(); }
int Communicator::size() const { return transport_->size(); }
Allocator& Communicator::allocator() const { return transport_->allocator(); }
CommunicatorStats Communicator::stats() const { return transport_->stats(); }
absl::Status Communicator::status() const { return transport_->status(); }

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

Handle Communicator::Start(std::shared_ptr<const PreparedExchange> exchange,
                           std::vector<Tensor> inputs, std::vector<Tensor> outputs) {
  return queue_->Push(
      [this, exchange = std::move(exchange), inputs = std::move(inputs),
       outputs = std::move(outputs)] { return Execute(*exchange, inputs, outputs); });
}

absl::Status Communicator::Run(const PreparedExchange& exchange, absl::Span<const Tensor> inputs,
                               absl::Span<const Tensor> outputs) {
  queue_->WaitForAll();
  return Execute(exchange, inputs, outputs);
}

absl::Status Communicator::WaitForAll() {
  queue_->WaitForAll();
  return status();
}

absl::Status Communicator::Execute(const PreparedExchange& prepared,
                                   absl::Span<const Tensor> inputs,
                                   absl::Span<const Tensor> outputs) {
  DT_RETURN_IF_ERROR(status());
  const Exchange& exchange = prepared.exchange();
  // Peers may be reading these, so they go only after a failure has poisoned the world.
  std::vector<Tensor> staged;
  absl::InlinedVector<Tensor, 2> scratch;
  try {
    OrThrow(CheckTensors(inputs, exchange.inputs, "input"));
    OrThrow(CheckTensors(outputs, exchange.outputs, "output"));
    if (std::ranges::any_of(outputs, MayOverlapItself)) {
      throw Error(Invalid("an output's elements share memory, as after Expand; Clone it first"));
    }
    staged = StageOverlappingInputs(inputs, outputs, allocator());
    scratch = MakeScratch(exchange.scratch, allocator());
    for (const Exchange::Fill& fill : exchange.fills) outputs[fill.output].Fill(fill.value);
    return transport_->Execute(prepared, {{staged.empty() ? inputs : staged, outputs, scratch}});
  } catch (const Error& error) {
    return Poison(WithContext(error.status(), exchange.description));
  } catch (const std::exception& error) {
    return Poison(absl::InternalError(absl::StrCat(exchange.description, ": ", error.what())));
  }
}

}  // namespace dtensor
