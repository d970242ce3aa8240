#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "dtensor/base/interrupt.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/tensor.h"

// The module dtensor._native. Names, defaults and documentation are in the Python that wraps it.
namespace dtensor::python {

namespace nb = nanobind;

void BindPlans(nb::module_& module);
void BindRankPlans(nb::module_& module);
void BindCheckpoints(nb::module_& module);
void BindWorlds(nb::module_& module);
void BindStateDicts(nb::module_& module);
void BindSync(nb::module_& module);

// Runs Python's signal handlers. Their exception stays set, and replaces the call's own.
absl::Status CheckSignals();

// Releases the GIL, and lets Ctrl-C stop the calls that are made meanwhile.
class LongCall {
  InterruptScope interrupts_{CheckSignals};
  nb::gil_scoped_release release_;
};

// Returns the value of `work`'s status, or raises its failure.
template <typename Work>
auto RunLong(Work work) {
  auto result = [&] {
    const LongCall scope;
    return work();
  }();
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return OrThrow(std::move(result));
}

std::chrono::milliseconds FromSeconds(double seconds);

// These too stop at Ctrl-C.
StreamingOptions Streaming(const std::optional<std::string>& memory, int threads = 0);

// A view of a torch.Tensor on the CPU, which the caller keeps alive. A type that dtensor lacks is
// seen as integers of its width, and a complex one as a last dim of two.
Tensor ViewOf(nb::handle tensor);

template <typename Values>
nb::tuple TupleOf(const Values& values) {
  nb::list list;
  for (const auto& value : values) list.append(value);
  return nb::tuple(list);
}

}  // namespace dtensor::python
