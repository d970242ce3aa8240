#include <algorithm>
#include <atomic>
#include <iostream>
#include <optional>
#include <thread>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/float8_state.h"
#include "dtensor/checkpoint/internal/output_job.h"
#include "dtensor/checkpoint/internal/storage/streamer.h"
#include "dtensor/checkpoint/internal/training_state.h"
#include "dtensor/checkpoint/internal/upload_job.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor {
namespace {

using namespace checkpoint;

absl::StatusOr<StateDict> WithoutPartials(const StateDict& state) {
  StateDict reduced = state;
  for (auto& [name, tensor] : reduced) {
    if (!tensor.layout().reduction()) continue;
    const Layout layout = autograd::WithoutPartials(tensor.bound_layout()).layout();
    DT_ASSIGN_OR_RETURN(tensor, tensor.Redistribute(layout));
  }
  return reduced;
}

std::string Describe(const StateDict& state) {
  JsonWriter json;
  json.BeginObject();
  for (const auto& [name, tensor] : state) {
    json.Key(name)
        .BeginObject()
        .Field("shape", tensor.shape())
        .Field("dtype", ToString(tensor.dtype()));
    WriteLayout(tensor.layout(), json.Key("layout"));
    json.End();
  }
  return json.End().text();
}

// The tensors of all the ranks. The result is the same on each.
absl::StatusOr<std::vector<Item>> GatherItems(const Workers& workers, const StateDict& state) {
  std::vector<std::string> descriptions = {Describe(state)};
  DT_ASSIGN_OR_RETURN(const bool are_equal,
                      workers.AreEqual(Hasher().AddBytes(descriptions[0]).value()));
  if (!are_equal) {
    DT_ASSIGN_OR_RETURN(descriptions, workers.Gather(descriptions[0]));
    descriptions.erase(std::ranges::unique(descriptions).begin(), descriptions.end());
  }
  std::map<std::string, Item> by_name;
  for (const std::string& description : descriptions) {
    DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::ParseMachineWritten(description));
    DT_ASSIGN_OR_RETURN(const auto tensors, json.AsObject());
    for (const auto& [name, about] : tensors) {
      Item item{.name = name};
      DT_ASSIGN_OR_RETURN(const DType dtype, ReadDType(about["dtype"]));
      item.type = &StoredType::Of(dtype);
      DT_ASSIGN_OR_RETURN(item.shape, ReadShape(about["shape"]));
      DT_ASSIGN_OR_RETURN(item.layout, ReadLayout(about["layout"]));
      const Item& known = by_name.try_emplace(name, item).first->second;
      if (known.type == item.type && known.shape == item.shape && known.layout == item.layout)
        continue;
      return Invalid("ranks give tensor ", Quoted(name), " as ", known.Describe(), " on ",
                     known.layout->ToString(), " and as ", item.Describe(), " on ",
                     item.layout->ToString(), "; give each tensor its own name");
    }
  }
  return VectorOf(by_name, [](auto& named) { return std::move(named.second); });
}

// Adds what the options say of state that comes from PyTorch.
absl::Status AddPyTorchState(const Workers& workers, const SaveOptions& options,
                             std::vector<Item>& items) {
  Hasher hasher;
  for (const auto& [name, bytes] : options.other_entries) hasher.AddBytes(name).Add(bytes.size());
  for (const auto& [name, type] : options.stored_types) hasher.AddBytes(name).AddBytes(type);
  DT_ASSIGN_OR_RETURN(const bool are_equal, workers.AreEqual(hasher.value()));
  if (!are_equal)
    return Invalid("the ranks give different other_entries or stored_types; give each the same");
  for (const auto& [name, bytes] : options.other_entries)
    items.push_back({.name = name, .kind = Item::Kind::kOpaque, .shape = {std::ssize(bytes)}});
  for (Item& item : items) {
    if (const auto path = options.paths.find(item.name); path != options.paths.end())
      item.path = path->second;
    const auto named = options.stored_types.find(item.name);
    if (named == options.stored_types.end()) continue;
    const StoredType* type = StoredType::Find(&StoredType::name, named->second);
    if (type == nullptr || type->dtype != item.type->dtype || type->lanes != 1) {
      return Invalid("tensor ", Quoted(item.name), " is ", item.Describe(), ", which can't carry ",
                     Quoted(named->second));
    }
    item.type = type;
  }
  return SortItems(items);
}

// What this rank has of one tensor's chunks, for an upload to read.
class ValuesInMemory final : public Values {
 public:
  absl::Status Read(const Box& box, const View& to, const Reading& /*reading*/) const override {
    for (const auto& [held, values] : chunks) {
      if (OverlapVolume(held, box) == 0) continue;
      const Box overlap = Intersect(held, box);
      to.Part(overlap, box)
          .CopyFrom(View{values.bytes(), values.strides(), to.element_bytes}.Part(overlap, held),
                    overlap.sizes);
    }
    return absl::OkStatus();
  }
  Hints hints() const override { return {}; }

  std::vector<std::pair<Box, Tensor>> chunks;
};

}  // namespace

class PendingSave::Job {
 public:
  Job(World& world, const std::string& path, const StateDict& state, SaveOptions options,
      bool in_background)
      : world_(world), workers_(&world), options_(std::move(options)) {
    const absl::StatusOr<StateDict> stored = AsStored(state);
    absl::Status begun = workers_.Agree(stored.status());
    if (begun.ok()) begun = Begin(path, *stored, in_background);
    if (!begun.ok()) {
      upload_.reset();
      output_.reset();
      result_ = begun;
      is_done_ = true;
    } else if (in_background) {
      thread_ = std::thread(&Job::Write, this);
    } else {
      Write();
    }
  }

  bool IsDone() const { return is_done_; }

  bool was_waited_for() const { return was_waited_for_; }

  absl::Status Wait() {
    was_waited_for_ = true;
    if (thread_.joinable()) thread_.join();
    const auto go_on = [] { return absl::OkStatus(); };
    if (!result_)
      result_ = upload_ ? upload_->Commit(written_, go_on) : output_->Commit(written_, go_on);
    upload_.reset();
    output_.reset();
    return *result_;
  }

 private:
  struct Chunk {
    size_t item;
    Box box;
    Tensor values;
  };

  absl::Status Begin(const std::string& path, const StateDict& given, bool copies) {
    DT_ASSIGN_OR_RETURN(StateDict state, WithoutPartials(given));
    DT_ASSIGN_OR_RETURN(state, WithStoredRandomStream(world_, workers_, std::move(state)));
    DT_ASSIGN_OR_RETURN(contents_.items, GatherItems(workers_, state));
    DT_RETURN_IF_ERROR(AddPyTorchState(workers_, options_, contents_.items));
    const OutputPlace place{Staging::PathFor(path), path};
    DT_ASSIGN_OR_RETURN(const bool is_one_path,
                        workers_.AreEqual(Hasher().AddBytes(place.staged).value()));
    if (!is_one_path) return Invalid("the ranks give different paths; give each the same");
    DT_ASSIGN_OR_RETURN(auto output,
                        LayOutDcp(contents_, place, std::numeric_limits<int64_t>::max()));
    output_.emplace(workers_, std::move(output), std::vector<Companion>(), options_.sync);
    DT_RETURN_IF_ERROR(workers_.Agree(TakeChunks(state, copies)));
    if (!s3::IsUrl(path)) return output_->Begin({.overwrite = options_.overwrite}, nullptr);
    return upload_.emplace(workers_, output_->output(), contents_, options_.streaming)
        .Begin({.overwrite = options_.overwrite}, {}, nullptr);
  }

  bool IsOwn(int file) const { return output_->output().files()[file].rank == workers_.rank(); }

  absl::Status TakeChunks(const StateDict& state, bool copies) try {
    const Output& output = output_->output();
    for (const auto& [name, tensor] : state) {
      if (FindItem(contents_.items, name) == nullptr)
        return Invalid("the name ", Quoted(name), " is not UTF-8");
      if (&tensor.world() != &world_)
        return Invalid("tensor ", Quoted(name), " is of another world");
    }
    for (size_t index = 0; index < contents_.items.size(); ++index) {
      const Item& item = contents_.items[index];
      if (!item.is_tensor()) {
        if (workers_.rank() != 0) continue;
        const Tensor bytes = Tensor::Empty(item.shape, DType::kU8);
        std::ranges::copy(options_.other_entries.at(item.name), bytes.data<uint8_t>());
        chunks_.push_back({index, Box::Whole(item.shape), bytes});
        continue;
      }
      const auto held = state.find(item.name);
      if (held == state.end()) {
        if (!item.layout->mesh().Contains(workers_.rank())) continue;
        return Invalid("it is in the layout of tensor ", Quoted(item.name),
                       ", but doesn't pass it");
      }
      const auto& [map, extents] = output.destinations()[index];
      for (const Piece& piece : held->second.Pieces()) {
        map->ForEachSpot(piece.box, [&](const PartMap::Spot& spot, const Box& box,
                                        int64_t /*start*/) {
          if (!IsOwn(output.store().extent(extents[spot.part]).file)) return;
          const Tensor view = held->second.LocalView(piece, box);
          chunks_.push_back(
              {index, box, copies || !view.device().is_cpu() ? view.Clone(HeapAllocator()) : view});
        });
      }
    }
    return absl::OkStatus();
  } catch (const Error& error) {
    return error.status();
  }

  // It doesn't touch the world.
  void Write() {
    written_ = upload_ ? UploadChunks() : WriteChunks();
    is_done_ = true;
  }

  absl::Status UploadChunks() {
    std::map<size_t, std::shared_ptr<ValuesInMemory>> of_items;
    for (Chunk& chunk : std::exchange(chunks_, {})) {
      std::shared_ptr<ValuesInMemory>& values = of_items[chunk.item];
      if (values == nullptr)
        contents_.items[chunk.item].values = values = std::make_shared<ValuesInMemory>();
      values->chunks.emplace_back(chunk.box, std::move(chunk.values));
    }
    absl::Status status = upload_->Upload(
        IndicesWhere(output_->output().files().size(), [this](int file) { return IsOwn(file); }),
        options_.streaming);
    for (Item& item : contents_.items) item.values = nullptr;
    return status;
  }

  absl::Status WriteChunks() {
    auto streams = VectorOf(chunks_, [](const Chunk& chunk) {
      const int64_t size = SizeOf(chunk.values.dtype());
      return Stream{chunk.box, size, {.scratch_bytes = size}};
    });
    const SlabWriter writer = output_->writer(output_->checksums());
    const absl::Status written =
        Streamer(std::move(streams), options_.streaming)
            .Run([&](int index, const Box& slab, Workspace& workspace) {
              const auto& [item, box, values] = chunks_[index];
              return writer.Write(
                  output_->output().destinations()[item], slab,
                  View{values.bytes(), values.strides(), SizeOf(values.dtype())}.Part(slab, box),
                  workspace);
            });
    chunks_.clear();
    DT_RETURN_IF_ERROR(written);
    return output_->FinishFiles([this](int file) { return IsOwn(file); });
  }

  World& world_;
  const Workers workers_;
  const SaveOptions options_;
  Contents contents_;
  std::optional<OutputJob> output_;
  // Only for S3.
  std::optional<UploadJob> upload_;
  std::vector<Chunk> chunks_;
  absl::Status written_;
  std::optional<absl::Status> result_;
  std::atomic<bool> is_done_ = false;
  bool was_waited_for_ = false;
  std::thread thread_;
};

PendingSave::PendingSave(std::unique_ptr<Job> job) : job_(std::move(job)) {}
PendingSave::PendingSave(PendingSave&&) noexcept = default;

PendingSave::~PendingSave() {
  if (job_ == nullptr || job_->was_waited_for()) return;
  if (const absl::Status status = job_->Wait(); !status.ok())
    std::cerr << "dtensor: a checkpoint was not saved: " + Escaped(status.message()) + "\n";
}

bool PendingSave::IsDone() const { return job_->IsDone(); }
absl::Status PendingSave::Wait() { return job_->Wait(); }

absl::Status SaveStateDict(World& world, const std::string& path, const StateDict& state,
                           const SaveOptions& options) {
  return PendingSave::Job(world, path, state, options, /*in_background=*/false).Wait();
}

PendingSave SaveStateDictAsync(World& world, const std::string& path, const StateDict& state,
                               const SaveOptions& options) {
  return PendingSave(
      std::make_unique<PendingSave::Job>(world, path, state, options, /*in_background=*/true));
}

}  // namespace dtensor
