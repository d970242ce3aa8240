#pragma once

#include <string_view>
#include <vector>

#include "dtensor/collectives/exchange.h"
#include "dtensor/tensor/tensor.h"

// What a call's tensors go through before a backend gets them.
namespace dtensor {

// `role` is "input" or "output", and `device` the backend's.
absl::Status CheckTensors(absl::Span<const Tensor> tensors,
                          const std::vector<Exchange::Slot>& slots, std::string_view role,
                          Device device);

// Returns `inputs` with a copy in place of each that may overlap an output, or nothing if none
// does.
std::vector<Tensor> StageOverlappingInputs(absl::Span<const Tensor> inputs,
                                           absl::Span<const Tensor> outputs, Allocator& allocator);

// Whether it is the usual small call, which may skip all the others here but MakeScratch: from one
// contiguous tensor on the CPU to another, both as the exchange wants them.
bool ArePlain(const Exchange& exchange, absl::Span<const Tensor> inputs,
              absl::Span<const Tensor> outputs);

// Gives a copy on the GPU in place of each tensor that is on the host. `copies` holds the new list.
absl::Span<const Tensor> Upload(absl::Span<const Tensor> tensors, Allocator& gpu,
                                std::vector<Tensor>& copies);

// Views of `storage`, which is replaced if it is too small.
absl::InlinedVector<Tensor, 2> MakeScratch(const std::vector<Exchange::Slot>& slots,
                                           Allocator& allocator, Storage& storage);

}  // namespace dtensor
