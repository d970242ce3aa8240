// The calls on a world that take laid-out tensors.

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/python/bindings/shared_world.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor::python {
namespace {

struct LaidOut {
  std::string name;
  Tensor local;
  BoundLayout layout;
};

// From a list of names, tensors and layouts.
std::vector<LaidOut> Unpack(const nb::list& entries) {
  std::vector<LaidOut> tensors;
  for (const nb::handle entry : entries)
    tensors.push_back(
        {nb::cast<std::string>(entry[0]), ViewOf(entry[1]), nb::cast<BoundLayout>(entry[2])});
  return tensors;
}

DTensor Wrap(World& world, const Tensor& local, const BoundLayout& layout) {
  return OrThrow(DTensor::FromLocal(world, local, layout.layout(), layout.shape()));
}

StateDict StateOf(World& world, const std::vector<LaidOut>& tensors) {
  StateDict state;
  for (const auto& [name, local, layout] : tensors) state.emplace(name, Wrap(world, local, layout));
  return state;
}

void RedistributeAll(SharedWorld& self, const nb::list& plans, const nb::list& inputs,
                     const nb::list& outputs) {
  struct Move {
    const Plan* plan;
    Tensor input, output;
  };
  absl::InlinedVector<Move, 1> moves;
  for (size_t i = 0; i < plans.size(); ++i)
    moves.push_back({nb::cast<const Plan*>(plans[i]), ViewOf(inputs[i]), ViewOf(outputs[i])});
  self.Use([&](World& world) {
    std::vector<DTensor> sources, targets;
    for (const auto& [plan, input, output] : moves) {
      sources.push_back(Wrap(world, input, plan->from()));
      targets.push_back(Wrap(world, output, plan->to()));
    }
    return RedistributeInto(sources, targets);
  });
}

std::shared_ptr<PendingSave> Save(SharedWorld& self, const std::string& path,
                                  const nb::list& entries, const nb::dict& others,
                                  decltype(SaveOptions::paths) paths,
                                  decltype(SaveOptions::stored_types) stored_types, bool overwrite,
                                  bool sync, bool in_background) {
  SaveOptions options{.overwrite = overwrite,
                      .sync = sync,
                      .streaming = Streaming({}),
                      .paths = std::move(paths),
                      .stored_types = std::move(stored_types)};
  for (const auto [name, value] : others) {
    const auto bytes = nb::cast<nb::bytes>(value);
    options.other_entries[nb::cast<std::string>(name)].assign(bytes.c_str(), bytes.size());
  }
  return self.Use(
      [&, tensors = Unpack(entries)](World& world) -> absl::StatusOr<std::shared_ptr<PendingSave>> {
        const StateDict state = StateOf(world, tensors);
        if (in_background)
          return std::make_shared<PendingSave>(SaveStateDictAsync(world, path, state, options));
        DT_RETURN_IF_ERROR(SaveStateDict(world, path, state, options));
        return nullptr;
      });
}

std::vector<std::string> Load(SharedWorld& self, const std::string& path, const nb::list& entries,
                              const std::vector<std::string>& transforms,
                              const OpenOptions& source) {
  std::vector<std::string> warnings;
  const LoadOptions options{
      .transforms = transforms,
      .source = source,
      .streaming = Streaming({}),
      .on_warning = [&](const std::string& text) { warnings.push_back(text); },
      .converts_floats = true};
  self.Use([&, tensors = Unpack(entries)](World& world) {
    return LoadStateDictInto(world, path, StateOf(world, tensors), options);
  });
  return warnings;
}

}  // namespace

void BindStateDicts(nb::module_& module) {
  nb::class_<PendingSave>(module, "PendingSave")
      .def("wait", [](PendingSave& self, SharedWorld& world) {
        world.Use([&](World& /*own*/) { return self.Wait(); });
      });
  module.def("redistribute", RedistributeAll);
  module.def("hash_of", [](nb::handle bytes) {
    const Tensor view = ViewOf(bytes);
    const nb::gil_scoped_release release;
    return Hasher()
        .AddBytes(
            {reinterpret_cast<const char*>(view.bytes()), static_cast<size_t>(view.num_bytes())})
        .value();
  });
  module.def("save", Save);
  module.def("load", Load);
}

}  // namespace dtensor::python
