#include "dtensor/collectives/internal/call_tensors.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {

absl::Status CheckTensors(absl::Span<const Tensor> tensors,
                          const std::vector<Exchange::Slot>& slots, std::string_view role,
                          Device device) {
  if (tensors.size() != slots.size()) {
    return Invalid("the call takes ", Counted(std::ssize(slots), role), ", not ", tensors.size());
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.dtype() != slots[i].dtype || tensor.shape() != slots[i].shape) {
      return Invalid(role, " ", i, " is ", TypeToString(tensor.dtype(), tensor.shape()),
                     ", but must be ", TypeToString(slots[i].dtype, slots[i].shape));
    }
    if (!tensor.device().is_cpu() && tensor.device() != device) {
      return Invalid(role, " ", i, " is on ", tensor.device().ToString(),
                     ", but this rank's backend works on ", device.ToString(),
                     device.is_cpu() ? "; copy it to the CPU, or use nccl" : "; copy it there");
    }
  }
  return absl::OkStatus();
}

std::vector<Tensor> StageOverlappingInputs(absl::Span<const Tensor> inputs,
                                           absl::Span<const Tensor> outputs, Allocator& allocator) {
  if (inputs.empty() || outputs.empty()) return {};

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

[[gnu::flatten]] bool ArePlain(const Exchange& exchange, absl::Span<const Tensor> inputs,
                               absl::Span<const Tensor> outputs) {
  const auto is_plain = [](absl::Span<const Tensor> tensors,
                           const std::vector<Exchange::Slot>& slots) {
    if (tensors.size() != 1 || slots.size() != 1) return false;
    const Tensor& tensor = tensors[0];
    return tensor.dtype() == slots[0].dtype && tensor.device().is_cpu() &&
           std::ranges::equal(tensor.shape(), slots[0].shape,
                              [](int64_t a, int64_t b) { return a == b; }) &&
           IsContiguous(tensor.shape(), tensor.strides().data());
  };
  const auto ends_before = [](const Tensor& a, const Tensor& b) {
    return std::less_equal()(a.bytes() + a.num_bytes(), b.bytes());
  };
  return exchange.fills.empty() && is_plain(inputs, exchange.inputs) &&
         is_plain(outputs, exchange.outputs) &&
         (ends_before(inputs[0], outputs[0]) || ends_before(outputs[0], inputs[0]));
}

absl::Span<const Tensor> Upload(absl::Span<const Tensor> tensors, Allocator& gpu,
                                std::vector<Tensor>& copies) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].device().is_cpu()) continue;
    if (copies.empty()) copies.assign(tensors.begin(), tensors.end());
    copies[i] = tensors[i].Clone(gpu);
  }
  return copies.empty() ? tensors : copies;
}

absl::InlinedVector<Tensor, 2> MakeScratch(const std::vector<Exchange::Slot>& slots,
                                           Allocator& allocator, Storage& storage) {
  absl::InlinedVector<Tensor, 2> views;
  int64_t bytes = 0;
  for (const Exchange::Slot& slot : slots) {
    bytes = std::max(bytes, slot.shape[0] * SizeOf(slot.dtype));
  }
  if (!storage || storage.block()->capacity < bytes) storage = OrThrow(allocator.Allocate(bytes));
  for (const Exchange::Slot& slot : slots) views.emplace_back(storage, slot.shape, slot.dtype);
  return views;
}

}  // namespace dtensor
