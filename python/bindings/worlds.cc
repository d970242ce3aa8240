#include <nanobind/ndarray.h>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/python/bindings/shared_world.h"

namespace dtensor::python {
namespace {

using Sizes = std::vector<int64_t>;

// Over an object with set, get and add. Its first exception is kept, to be raised after the join.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::handle store) : store_(store) {}

  absl::Status Set(std::string_view key, std::string_view value, Timeout /*timeout*/) override {
    return Call([&] {
      store_.attr("set")(key, nb::bytes(value.data(), value.size()));
      return absl::OkStatus();
    });
  }
  absl::StatusOr<std::string> Get(std::string_view key, Timeout timeout) override {
    return Call([&]() -> absl::StatusOr<std::string> {
      const nb::object value =
          store_.attr("get")(key, std::chrono::duration<double>(timeout).count());
      if (value.is_none()) return absl::DeadlineExceededError("nobody has set the key");
      const auto bytes = nb::cast<nb::bytes>(value);
      return std::string(bytes.c_str(), bytes.size());
    });
  }
  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount, Timeout /*timeout*/) override {
    return Call([&]() -> absl::StatusOr<int64_t> {
      return nb::cast<int64_t>(store_.attr("add")(key, amount));
    });
  }

  void Rethrow() const {
    if (thrown_) std::rethrow_exception(thrown_);
  }

 private:
  template <typename Work>
  auto Call(Work work) -> decltype(work()) {
    const nb::gil_scoped_acquire acquire;
    try {
      return work();
    } catch (const std::exception&) {
      if (!thrown_) thrown_ = std::current_exception();
      return absl::AbortedError("it gave up joining");
    }
  }

  nb::handle store_;
  std::exception_ptr thrown_;
};

std::shared_ptr<SharedWorld> Join(int rank, int size, nb::handle given, double seconds,
                                  int64_t arena_bytes, int64_t memory) {
  PythonStore store(given);
  absl::StatusOr<std::unique_ptr<World>> world;
  {
    const nb::gil_scoped_release release;
    world = JoinWorld(rank, size, store,
                      {.world = {.timeout = FromSeconds(seconds),
                                 .memory_budget = memory,
                                 .idle_pool_bytes = memory,
                                 .arena_bytes = arena_bytes},
                       .announce = false});
  }
  if (!world.ok()) store.Rethrow();
  return std::make_shared<SharedWorld>(OrThrow(std::move(world)));
}

nb::ndarray<nb::array_api, uint8_t> Allocate(SharedWorld& self, int64_t bytes) {
  struct Owner {
    Tensor tensor;
    pid_t process = getpid();
  };
  auto* owner = new Owner{self.Use([&](World& world) -> absl::StatusOr<Tensor> {
    return Tensor::Empty({bytes}, DType::kU8, world.allocator());
  })};
  // A forked child would free its parent's pages.
  const nb::capsule capsule(owner, [](void* held) noexcept {
    if (static_cast<Owner*>(held)->process == getpid()) delete static_cast<Owner*>(held);
  });
  return {owner->tensor.bytes(), {static_cast<size_t>(bytes)}, capsule};
}

// A collective in the background. Python keeps its tensors alive, and doesn't drop it unfinished.
class Call {
 public:
  explicit Call(Handle handle) : handle_(std::make_unique<Handle>(std::move(handle))) {}
  ~Call() {
    // Only at the interpreter's end, or in a forked child, where no thread would finish it.
    if (!IsDone()) std::ignore = handle_.release();
  }

  bool IsDone() {
    const std::unique_lock lock(looking_, std::try_to_lock);
    return is_done_ || (lock && handle_->IsDone());
  }
  void Wait() {
    RunLong([&] {
      const std::lock_guard turn(turn_);
      const std::lock_guard lock(looking_);
      absl::Status status = handle_->Wait();
      is_done_ = true;
      return status;
    });
  }

 private:
  std::unique_ptr<Handle> handle_;
  Turn turn_;
  std::mutex looking_;
  std::atomic<bool> is_done_ = false;
};

Tensor Flat(const Tensor& view) {
  return view.ndim() == 1 ? view : view.View({view.num_elements()});
}

Tensor FlatViewOf(nb::handle tensor) { return tensor.is_none() ? Tensor() : Flat(ViewOf(tensor)); }

std::vector<Tensor> FlatViewsOf(const nb::list& tensors) {
  std::vector<Tensor> views;
  for (const nb::handle tensor : tensors) {
    const Tensor view = FlatViewOf(tensor);
    views.push_back(view.num_elements() > 0 ? view : Tensor());
  }
  return views;
}

// Calls `run`, or in the background `start`, on all the world's ranks.
template <typename Run, typename Start, typename... Arguments>
std::shared_ptr<Call> Collect(SharedWorld& self, bool in_background, Run run, Start start,
                              const Arguments&... arguments) {
  return self.Use([&](World& world) -> absl::StatusOr<std::shared_ptr<Call>> {
    if (in_background) return std::make_shared<Call>(start(world, world.ranks(), arguments...));
    DT_RETURN_IF_ERROR(run(world, world.ranks(), arguments...));
    return nullptr;
  });
}

// Tensors are contiguous, and sizes count their elements.
void BindCollectives(nb::class_<SharedWorld>& world) {
  world
      .def(
          "all_reduce",
          [](SharedWorld& self, nb::handle tensor, std::string_view reduction, bool in_background) {
            return Collect(self, in_background, AllReduceInPlace, AllReduceInPlaceAsync,
                           FlatViewOf(tensor), OrThrow(ParseReduction(reduction)));
          })
      .def("sum_if_plain",
           [](SharedWorld& self, nb::handle tensor) {
             const Tensor view = ViewOf(tensor);
             if (!view.is_contiguous()) return false;
             self.Use([&](World& own) { return AllReduceInPlace(own, own.ranks(), Flat(view)); });
             return true;
           })
      .def("broadcast",
           [](SharedWorld& self, nb::handle tensor, int root, bool in_background) {
             return Collect(self, in_background, Broadcast, BroadcastAsync, FlatViewOf(tensor),
                            root);
           })
      .def("all_gather",
           [](SharedWorld& self, nb::handle output, nb::handle input, bool in_background) {
             return Collect(self, in_background, AllGatherInto, AllGatherAsync, FlatViewOf(input),
                            FlatViewOf(output), 0, Sizes());
           })
      .def("reduce_scatter",
           [](SharedWorld& self, nb::handle output, nb::handle input, std::string_view reduction,
              const Sizes& sizes, bool in_background) {
             return Collect(self, in_background, ReduceScatterInto, ReduceScatterAsync,
                            FlatViewOf(input), FlatViewOf(output),
                            OrThrow(ParseReduction(reduction)), 0, sizes);
           })
      .def("all_to_all_single",
           [](SharedWorld& self, nb::handle output, nb::handle input, const Sizes& received,
              const Sizes& sent, bool in_background) {
             return Collect(self, in_background, AllToAllSingleInto, AllToAllSingleAsync,
                            FlatViewOf(input), FlatViewOf(output), sent, received);
           })
      .def("all_to_all",
           [](SharedWorld& self, const nb::list& outputs, const nb::list& inputs,
              bool in_background) {
             return Collect(self, in_background, AllToAll, AllToAllAsync, FlatViewsOf(inputs),
                            FlatViewsOf(outputs));
           })
      .def("barrier",
           [](SharedWorld& self, bool in_background) {
             return Collect(self, in_background, Barrier, BarrierAsync);
           })
      .def("send",
           [](SharedWorld& self, nb::handle tensor, int peer) {
             self.Use([&, view = FlatViewOf(tensor)](World& own) { return Send(own, view, peer); });
           })
      .def("receive", [](SharedWorld& self, nb::handle tensor, int peer) {
        self.Use([&, view = FlatViewOf(tensor)](World& own) { return Receive(own, view, peer); });
      });
}

}  // namespace

void BindWorlds(nb::module_& module) {
  nb::class_<Call>(module, "Call").def("is_done", &Call::IsDone).def("wait", &Call::Wait);
  nb::class_<SharedWorld> world(module, "World", nb::is_weak_referenceable());
  world.def_static("join", Join)
      .def("allocate", Allocate)
      .def("set_timeout",
           [](SharedWorld& self, double seconds) {
             self.Aside([&](World& own) { OrThrow(own.SetTimeout(FromSeconds(seconds))); });
           })
      .def("poison",
           [](SharedWorld& self, std::string_view cause) {
             self.Aside([&](World& own) { own.Poison(absl::AbortedError(cause)).IgnoreError(); });
           })
      .def("has_gone", [](SharedWorld& self, int rank) {
        bool has_gone = false;
        self.Aside([&](World& own) { has_gone = own.HasGone(rank); });
        return has_gone;
      });
  BindCollectives(world);
  // All at once, since ranks on different hosts wait for each other, and may not agree on an order.
  module.def("close_worlds",
             [](const std::vector<std::shared_ptr<SharedWorld>>& worlds, double seconds) {
               const nb::gil_scoped_release release;
               std::vector<std::jthread> threads;
               threads.reserve(worlds.size());
               for (const auto& one : worlds)
                 threads.emplace_back(&SharedWorld::Close, one.get(), FromSeconds(seconds));
             });
}

}  // namespace dtensor::python
