#include "dtensor/base/status_util.h"
#include "dtensor/python/bindings/shared_world.h"
#include "dtensor/sync/publisher.h"
#include "dtensor/sync/subscriber.h"

namespace dtensor::python {
namespace {

using Text = std::optional<std::string>;

// A Publisher or a Subscriber, which may be closed while another thread is in one of its calls.
template <typename Side>
class OpenSide {
 public:
  OpenSide(std::shared_ptr<SharedWorld> world, Side side)
      : world_(std::move(world)), side_(std::make_shared<Side>(std::move(side))) {}
  OpenSide(OpenSide&&) noexcept = default;
  ~OpenSide() { Close(); }

  // Call these with the GIL.
  std::shared_ptr<Side> Get() const {
    if (side_ != nullptr && getpid() == process_) return side_;
    throw Error(absl::FailedPreconditionError(
        side_ == nullptr ? "it is closed" : "it belongs to the parent process"));
  }
  template <typename Work>
  auto Use(Work work) const {
    return world_->Use([&, side = Get()](World& /*world*/) { return work(*side); });
  }
  void Close() {
    std::shared_ptr<Side> side = std::move(side_);
    // A forked child has none of its threads.
    if (getpid() != process_) new auto(std::move(side));
    const nb::gil_scoped_release release;
    side.reset();
  }

 private:
  std::shared_ptr<SharedWorld> world_;
  std::shared_ptr<Side> side_;
  pid_t process_ = getpid();
};

// From a list of names, tensors, layouts or None, and stored types.
SyncTensors SyncTensorsOf(const nb::list& entries) {
  SyncTensors tensors;
  for (const nb::handle entry : entries) {
    tensors[nb::cast<std::string>(entry[0])] = {ViewOf(entry[1]),
                                                nb::cast<std::optional<BoundLayout>>(entry[2]),
                                                nb::cast<std::string>(entry[3])};
  }
  return tensors;
}

// The caller keeps `read` alive.
OpenSide<Publisher> MakePublisher(const std::shared_ptr<SharedWorld>& world,
                                  const std::string& name, const nb::list& entries,
                                  const std::string& meet, const Text& layout, const Text& config,
                                  int snapshots, int subscribers, int64_t memory,
                                  std::optional<nb::handle> read) {
  PublisherOptions options{meet, layout, config, snapshots, subscribers, memory};
  if (read) {
    options.read = [read = *read](const std::string& tensor, const Tensor& to) {
      const nb::gil_scoped_acquire acquire;
      try {
        read(tensor, Tensor(to));
        return absl::OkStatus();
      } catch (nb::python_error& error) {
        error.restore();
        return absl::UnknownError("a tensor could not be copied to host memory");
      }
    };
  }
  return {world, world->Use([&, tensors = SyncTensorsOf(entries)](World& own) {
            return Publisher::Create(own, name, tensors, options);
          })};
}

OpenSide<Subscriber> MakeSubscriber(const std::shared_ptr<SharedWorld>& world,
                                    const std::string& name, const nb::list& entries,
                                    const std::string& meet, const Text& layout,
                                    const std::vector<std::string>& transforms, const Text& config,
                                    int64_t memory, bool sends_changes) {
  return {world, world->Use([&, tensors = SyncTensorsOf(entries)](World& own) {
            return Subscriber::Create(own, name, tensors,
                                      {meet, layout, transforms, config, memory, sends_changes});
          })};
}

std::vector<int64_t> PullWithStats(const OpenSide<Subscriber>& self, double seconds) {
  return self.Use([&](Subscriber& side) -> absl::StatusOr<std::vector<int64_t>> {
    DT_ASSIGN_OR_RETURN(const int64_t step, side.Pull(FromSeconds(seconds)));
    const auto [copied, received, relayed, through_nccl] = side.stats();
    return std::vector{step, copied, received, relayed};
  });
}

}  // namespace

void BindSync(nb::module_& module) {
  nb::class_<OpenSide<Publisher>>(module, "Publisher")
      .def_static("create", MakePublisher)
      .def("publish",
           [](const OpenSide<Publisher>& self, int64_t step, double seconds) {
             return self.Use(
                 [&](Publisher& side) { return side.Publish(step, FromSeconds(seconds)); });
           })
      .def("close", &OpenSide<Publisher>::Close);
  nb::class_<OpenSide<Subscriber>>(module, "Subscriber")
      .def_static("create", MakeSubscriber)
      .def("pull", PullWithStats)
      .def("version", [](const OpenSide<Subscriber>& self) { return self.Get()->version(); })
      .def("close", &OpenSide<Subscriber>::Close);
}

}  // namespace dtensor::python
