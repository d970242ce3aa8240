#include <dlpack/dlpack.h>

#include "dtensor/checkpoint/reshard.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/checkpoint/tensor_list.h"
#include "dtensor/python/bindings/bindings.h"
#include "dtensor/tensor/dlpack.h"

namespace dtensor::python {
namespace {

using Texts = std::vector<std::string>;
using Text = std::optional<std::string>;

// A consumer renames the capsule when it takes the tensor.
template <typename Managed>
void DeleteUnlessTaken(PyObject* capsule) {
  const char* name = PyCapsule_GetName(capsule);
  if (!std::string_view(name).starts_with("dltensor")) return;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  managed->deleter(managed);
}

// `code` is DLPack's for the stored type, of which the tensor may only have the width.
template <typename Managed>
nb::object AsCapsule(Managed* managed, const char* name, std::optional<uint8_t> code) {
  if (code) managed->dl_tensor.dtype.code = *code;
  return nb::steal(PyCapsule_New(managed, name, DeleteUnlessTaken<Managed>));
}

void BindTensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("shape", [](const Tensor& self) { return TupleOf(self.shape()); })
      .def("text", &Tensor::ValuesToString)
      .def("clone", [](const Tensor& self) { return self.Clone(); })
      .def("bytes", [](const Tensor& self) { return nb::bytes(self.bytes(), self.num_bytes()); })
      // Every n-th element of each dim, in the shape given.
      .def("every",
           [](const Tensor& self, const std::vector<int64_t>& steps,
              const std::vector<int64_t>& shape) {
             Dims sizes = self.shape(), strides = self.strides();
             for (int dim = 0; dim < self.ndim(); ++dim) {
               sizes[dim] = (sizes[dim] + steps.at(dim) - 1) / steps[dim];
               strides[dim] *= steps[dim];
             }
             return self.WithStrides(sizes, strides).Contiguous().View(shape);
           })
      .def(
          "capsule",
          [](const Tensor& self, bool is_versioned, std::optional<uint8_t> code) {
            return is_versioned ? AsCapsule(ToDLPack(self), "dltensor_versioned", code)
                                : AsCapsule(ToLegacyDLPack(self), "dltensor", code);
          },
          nb::arg(), nb::arg().none());
}

absl::StatusOr<Checkpoint> OpenTransformed(const std::string& path, const Texts& transforms,
                                           const OpenOptions& options) {
  if (transforms.empty()) return Checkpoint::Open(path, options);
  TensorList list = OrThrow(TensorList::Open(path, options));
  OrThrow(list.Transform(transforms));
  if (std::optional<Checkpoint> values = list.Values()) return *std::move(values);
  return absl::InvalidArgumentError("that is a list of tensors, with no values");
}

void BindCheckpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static("open",
                  [](const std::string& path, const Texts& transforms, const OpenOptions& options) {
                    return RunLong([&] { return OpenTransformed(path, transforms, options); });
                  })
      .def_static("outline",
                  [](const std::string& path, const Texts& transforms, const OpenOptions& options) {
                    return RunLong([&] {
                      return OutlineCheckpoint(path, {.transforms = transforms, .source = options});
                    });
                  })
      .def("format", &Checkpoint::format)
      .def("warnings", &Checkpoint::warnings)
      .def("check_whole", [](const Checkpoint& self) { OrThrow(self.CheckWhole()); })
      .def("entries",
           [](const Checkpoint& self) {
             nb::dict entries;
             for (const Checkpoint::Entry& entry : self.entries())
               entries[nb::cast(entry.name)] =
                   nb::make_tuple(TupleOf(entry.shape), entry.stored_type, ToString(entry.dtype));
             return entries;
           })
      .def("other_entries", &Checkpoint::OtherEntries)
      .def("read_other",
           [](const Checkpoint& self, std::string_view name) {
             const std::string bytes = RunLong([&] { return self.ReadOtherEntry(name); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("read", [](const Checkpoint& self,
                      std::string_view name) { return RunLong([&] { return self.Read(name); }); })
      .def("read_box",
           [](const Checkpoint& self, std::string_view name, std::string_view dtype,
              const std::vector<int64_t>& offsets, const std::vector<int64_t>& sizes) {
             Tensor values = Tensor::Empty(sizes, OrThrow(ParseDType(dtype)));
             RunLong([&] {
               return self.ReadBox(name, {{offsets.begin(), offsets.end()}, values.shape()},
                                   values);
             });
             return values;
           })
      .def(
          "verify",
          [](const Checkpoint& self, const Text& memory) {
            RunLong([&] { return self.Verify(Streaming(memory)); });
          },
          nb::arg().none())
      .def(
          "diff",
          [](const Checkpoint& self, const Checkpoint& other, const Text& memory) {
            nb::dict details;
            for (const TensorDifference& one :
                 RunLong([&] { return Diff(self, other, Streaming(memory)); }))
              details[nb::cast(one.name)] = one.detail;
            return details;
          },
          nb::arg(), nb::arg().none());
}

nb::dict ToPython(const ReshardReport& report) {
  nb::dict result, files;
  for (const ReshardReport::File& file : report.files) files[nb::cast(file.name)] = file.bytes;
  result["source_format"] = report.source_format;
  result["format"] = ToString(report.format);
  result["files"] = files;
  result["bytes_needed"] = report.bytes_needed;
  result["bytes_read"] = report.bytes_read;
  result["left_out"] = report.left_out;
  result["warnings"] = report.warnings;
  return result;
}

}  // namespace

void BindCheckpoints(nb::module_& module) {
  nb::class_<OpenOptions>(module, "OpenOptions")
      .def(nb::init<Text, Text, bool, bool>(), nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg());
  BindTensor(module);
  BindCheckpoint(module);
  module.def(
      "reshard",
      [](const std::string& source, const std::string& destination, const Text& to,
         const Text& plan, const Texts& transforms, const Text& format, int64_t max_file_size,
         bool overwrite, bool sync, bool dry_run, const OpenOptions& open, const Text& memory,
         int threads) {
        ReshardOptions options{.to = to,
                               .plan = plan,
                               .transforms = transforms,
                               .max_file_size = max_file_size,
                               .overwrite = overwrite,
                               .sync = sync,
                               .dry_run = dry_run,
                               .source = open,
                               .streaming = Streaming(memory, threads)};
        if (format) options.format = OrThrow(ParseCheckpointFormat(*format));
        return ToPython(RunLong([&] { return Reshard(source, destination, options); }));
      },
      nb::arg(), nb::arg(), nb::arg("to").none(), nb::arg("plan").none(), nb::arg("transforms"),
      nb::arg("format").none(), nb::arg("max_file_size"), nb::arg("overwrite"), nb::arg("sync"),
      nb::arg("dry_run"), nb::arg("source"), nb::arg("memory").none(), nb::arg("threads"));
}

}  // namespace dtensor::python
