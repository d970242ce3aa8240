#include <algorithm>
#include <iostream>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/float8_state.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/checkpoint/internal/training_state.h"
#include "dtensor/checkpoint/internal/workers.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/layout_chooser.h"
#include "dtensor/models/internal/transforms.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor {
namespace {

using namespace checkpoint;

// With `state`, only the chunks that this rank has pieces of can be read.
absl::StatusOr<Contents> Open(const std::string& path, const LoadOptions& options,
                              const StateDict* state, bool will_read_others = false) {
  SourceOptions source{.open = options.source, .will_read_others = will_read_others};
  if (state != nullptr && options.transforms.empty()) {
    source.will_read = [state](const std::string& name, const Box& box) {
      const auto found = state->find(name);
      return found != state->end() &&
             std::ranges::any_of(found->second.Pieces(), [&](const Piece& piece) {
               return piece.box.ndim() == box.ndim() && OverlapVolume(piece.box, box) > 0;
             });
    };
  }
  DT_ASSIGN_OR_RETURN(Contents contents, OpenContents(path, source));
  DT_RETURN_IF_ERROR(CheckLayoutWasNeeded(options.source, contents));
  DT_RETURN_IF_ERROR(ApplyTransforms(options.transforms, contents));
  if (!options.converts_floats || state == nullptr) return contents;
  for (Item& item : contents.items) {
    const auto wanted = state->find(item.name);
    // Float8 is left out, since its values mean nothing without their scales.
    if (wanted == state->end() || std::max(item.type->dtype, wanted->second.dtype()) > DType::kBF16)
      continue;
    DT_ASSIGN_OR_RETURN(
        item, WithContext(Cast(item, wanted->second.dtype()), "tensor " + Quoted(wanted->first)));
  }
  return contents;
}

absl::Status AddFills(const Contents& contents, const std::string& name, const DTensor& tensor,
                      PartMaps& maps, std::vector<Fill>& fills) {
  DT_ASSIGN_OR_RETURN(const Item* item, FindReadable(contents, name));
  const Item wanted{.type = &StoredType::Of(tensor.dtype()), .shape = tensor.shape()};
  if (item->type->dtype != tensor.dtype() || item->shape != wanted.shape) {
    return Invalid("tensor ", Quoted(name), " is ", item->Describe(), " in the checkpoint, but ",
                   wanted.Describe(), " here; make them equal, or give a transform");
  }
  if (tensor.layout().reduction() || MayOverlapItself(tensor.local())) {
    return Invalid("tensor ", Quoted(name),
                   " is Partial or expanded; load into one that is neither");
  }
  const auto map = maps.ForLayout(tensor.bound_layout());
  const std::optional<int> own = tensor.layout().mesh().IndexOf(tensor.world().rank());
  for (const Piece& piece : tensor.Pieces()) {
    map->tiles.ForEachOverlap(piece.box, [&](int tile, int64_t /*volume*/) {
      const Box box = map->tiles.box(tile);
      const bool is_first_replica = map->spots[map->tiles.replicas(tile).front()].part == own;
      fills.push_back({item, box, tensor.LocalView(piece, box), is_first_replica});
    });
  }
  return absl::OkStatus();
}

absl::Status FillAll(const Workers& workers, const Contents& contents, const StateDict& state,
                     const LoadOptions& options) {
  DT_ASSIGN_OR_RETURN(
      const bool is_same,
      workers.AreEqual(
          Hasher().Add(contents.store->extent_count()).Add(contents.items.size()).value()));
  if (!is_same)
    return Invalid("the ranks see different checkpoints; give each the same path and options");
  for (const std::string& warning : contents.warnings) {
    if (options.on_warning) {
      options.on_warning(warning);
    } else if (workers.rank() == 0) {
      std::cerr << "dtensor: warning: " + Escaped(warning) + "\n";
    }
  }
  std::vector<Fill> fills;
  PartMaps maps;
  absl::Status status;
  for (const auto& [name, tensor] : state)
    status.Update(AddFills(contents, name, tensor, maps, fills));
  DT_RETURN_IF_ERROR(workers.Agree(status));
  Checksums checksums(*contents.store);
  DT_RETURN_IF_ERROR(workers.Agree(FillTensors(contents, fills, &checksums, options.streaming)));
  DT_RETURN_IF_ERROR(workers.Combine(checksums));
  return workers.Agree(UnlessChanged(contents, checksums.Check()));
}

absl::StatusOr<StateDict> MakeTensors(World& world, Contents& contents, const std::string& layout) {
  DT_RETURN_IF_ERROR(contents.incomplete);
  DT_RETURN_IF_ERROR(CheckReadable(contents));
  DT_ASSIGN_OR_RETURN(const LayoutChooser chooser, LayoutChooser::Load(layout, "the layout"));
  DT_ASSIGN_OR_RETURN(const ItemLayouts layouts,
                      chooser.Choose(contents.items, contents.usable_config(), contents.warnings));
  StateDict state;
  for (size_t index = 0; index < layouts.size(); ++index) {
    if (!layouts[index]) continue;
    const Item& item = contents.items[index];
    DT_ASSIGN_OR_RETURN(DTensor tensor, DTensor::Empty(world, item.shape, item.type->dtype,
                                                       layouts[index]->layout()));
    state.emplace(item.name, std::move(tensor));
  }
  return state;
}

}  // namespace

absl::StatusOr<Checkpoint> OutlineCheckpoint(const std::string& path, const LoadOptions& options) {
  const StateDict nothing;
  DT_ASSIGN_OR_RETURN(Contents contents, Open(path, options, &nothing, /*will_read_others=*/true));
  contents.unreadable = Invalid("an outline has no tensors' values; use Checkpoint::Open");
  return Checkpoint(std::move(contents));
}

absl::Status LoadStateDictInto(World& world, const std::string& path, const StateDict& state,
                               const LoadOptions& options) {
  const Workers workers(&world);
  const absl::StatusOr<StateDict> stored = AsLoaded(state);
  const absl::StatusOr<Contents> contents =
      stored.ok() ? Open(path, options, &*stored) : stored.status();
  DT_RETURN_IF_ERROR(workers.Agree(contents.status()));
  for (const auto& [name, tensor] : state) tensor.local().MarkWritten();
  const StateDict filled = FitTrainingState(*contents, *stored);
  DT_RETURN_IF_ERROR(FillAll(workers, *contents, filled, options));
  DT_RETURN_IF_ERROR(workers.Agree(TakeLoadedRandomStream(state, filled)));
  return workers.Agree(TakeLoadedScales(state, *stored));
}

absl::StatusOr<StateDict> LoadStateDict(World& world, const std::string& path,
                                        const std::string& layout, const LoadOptions& options) {
  // It is opened once for the shapes, and again for this rank's chunks.
  const StateDict nothing;
  absl::StatusOr<Contents> outline = Open(path, options, &nothing);
  absl::StatusOr<StateDict> state =
      outline.ok() ? MakeTensors(world, *outline, layout) : outline.status();
  const Workers workers(&world);
  DT_RETURN_IF_ERROR(workers.Agree(state.status()));
  const bool is_complete = outline->format != "dcp" || !options.transforms.empty();
  absl::StatusOr<Contents> own = is_complete ? *outline : Open(path, options, &*state);
  DT_RETURN_IF_ERROR(workers.Agree(own.status()));
  own->warnings = outline->warnings;
  DT_RETURN_IF_ERROR(FillAll(workers, *own, *state, options));
  return state;
}

}  // namespace dtensor
