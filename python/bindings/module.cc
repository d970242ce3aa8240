#include <dlpack/dlpack.h>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/python/bindings/bindings.h"
#include "dtensor/tensor/dlpack.h"
#include "dtensor/version.h"

namespace dtensor::python {
namespace {

void Raise(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    const absl::Status& status = error.status();
    const char* kind = absl::IsInvalidArgument(status) || absl::IsNotFound(status)
                           ? "InvalidInputError"
                       : absl::IsDataLoss(status)         ? "DamagedCheckpointError"
                       : absl::IsDeadlineExceeded(status) ? "DeadlineError"
                                                          : "Error";
    PyErr_SetString(nb::module_::import_("dtensor._errors").attr(kind).ptr(),
                    Escaped(status.message()).c_str());
  }
}

// A table of functions that DLPack 1.3 gives a tensor's type. It takes a tenth of a microsecond,
// where __dlpack__ takes several.
const DLPackExchangeAPI& ExchangeApiOf(nb::handle tensor) {
  const nb::object capsule = tensor.type().attr("__dlpack_c_exchange_api__");
  const void* api = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (api == nullptr) throw nb::python_error();
  return *static_cast<const DLPackExchangeAPI*>(api);
}

}  // namespace

absl::Status CheckSignals() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0
             ? absl::CancelledError("it was interrupted")
             : absl::OkStatus();
}

std::chrono::milliseconds FromSeconds(double seconds) {
  constexpr double kTenYears = 3e8;
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::min(seconds, kTenYears)));
}

StreamingOptions Streaming(const std::optional<std::string>& memory, int threads) {
  constexpr int kMostThreads = 256;
  if (threads < 0 || threads > kMostThreads)
    throw Error(Invalid("threads is ", threads, "; use 1 to ", kMostThreads));
  StreamingOptions options{.threads = threads,
                           .on_progress = [](int64_t, int64_t) { return InterruptScope::Check(); }};
  if (memory) options.memory_budget = OrThrow(WithContext(ParseBytes(*memory), "memory"));
  return options;
}

Tensor ViewOf(nb::handle tensor) {
  static const DLPackExchangeAPI& api = ExchangeApiOf(tensor);
  std::unique_ptr<DLManagedTensor> record(new DLManagedTensor{
      .dl_tensor = {.device = {kDLCPU}}, .deleter = [](DLManagedTensor* self) { delete self; }});
  DLTensor& view = record->dl_tensor;
  if (api.dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw nb::python_error();
  if (view.device.device_type != kDLCPU && view.device.device_type != kDLCUDAHost)
    throw Error(Invalid("the tensor is not on the CPU"));
  Dims shape(view.shape, view.shape + view.ndim), strides(view.strides, view.strides + view.ndim);
  DLDataType& type = view.dtype;
  if (type.code == kDLComplex) {
    for (int64_t& stride : strides) stride *= 2;
    shape.push_back(2);
    strides.push_back(1);
    type = {kDLFloat, static_cast<uint8_t>(type.bits / 2), 1};
  } else if (type.code == kDLUInt ? type.bits > 8
                                  : type.code > kDLBool && type.code != kDLFloat8_e4m3fn &&
                                        type.code != kDLFloat8_e5m2) {
    type = {kDLInt, static_cast<uint8_t>(type.bits * type.lanes), 1};
  }
  view.ndim = static_cast<int>(shape.size());
  view.shape = shape.data();
  view.strides = strides.data();
  Tensor result = OrThrow(FromDLPack(record.get()));
  std::ignore = record.release();
  return result;
}

}  // namespace dtensor::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace dtensor::python;
  // PyTorch keeps some of our objects beyond the interpreter's end.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(Raise);
  module.attr("VERSION") = DTENSOR_VERSION;
  module.def("parse_bytes",
             [](std::string_view text) { return dtensor::OrThrow(dtensor::ParseBytes(text)); });
  BindPlans(module);
  BindRankPlans(module);
  BindCheckpoints(module);
  BindWorlds(module);
  BindStateDicts(module);
  BindSync(module);
}
