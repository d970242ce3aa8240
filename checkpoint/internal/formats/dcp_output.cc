// Writes PyTorch Distributed Checkpoint.

#include <algorithm>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/formats/pickle_writer.h"
#include "dtensor/checkpoint/internal/formats/zip.h"

namespace dtensor::checkpoint {
namespace {

using namespace opcode;

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

// What torch.save would put around these elements.
ZipFrame FrameOf(const Item& item, const Shape& shape, uint32_t crc) {
  if (!item.is_tensor()) return {};
  const StoredType& type = *item.type;
  const bool is_typed = !type.torch_storage.empty();
  const int64_t bytes = NumElements(shape) * type.size();
  PickleWriter pickle;
  pickle.Global("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3").Op(kMark);
  pickle.Op(kMark).String("storage");
  is_typed ? pickle.Global("torch", type.torch_storage)
           : pickle.Global("torch.storage", "UntypedStorage");
  pickle.String("0")
      .String("cpu")
      .Integer(is_typed ? NumElements(shape) : bytes)
      .Op(kTuple)
      .Op(kPersistentId);
  pickle.Integer(0).Tuple(shape).Tuple(ContiguousStrides(shape)).Op(kFalse);
  pickle.Global("collections", "OrderedDict").Op(kEmptyTuple).Op(kReduce);
  if (!is_typed) pickle.Global("torch", type.torch);
  return FrameAsZip({{"data.pkl", pickle.Op(kTuple).Op(kReduce).Finish()},
                     {"byteorder", "little"},
                     {"version", "3\n"}},
                    "data/0", bytes, crc);
}

void WriteSize(DimsView sizes, PickleWriter& pickle) {
  pickle.Global("torch", "Size").Tuple(sizes).Op(kTuple1).Op(kReduce);
}

void WriteProperties(const StoredType& type, PickleWriter& pickle) {
  pickle.Global(kMetadataModule, "TensorProperties").Op(kEmptyTuple).Op(kNewObject);
  pickle.Op(kMark).Global("torch", type.torch);
  pickle.Global("torch.serialization", "_get_layout")
      .String("torch.strided")
      .Op(kTuple1)
      .Op(kReduce);
  pickle.Op(kFalse);  // requires_grad
  pickle.Global(kMetadataModule, "_MEM_FORMAT_ENCODING").Integer(0).Op(kTuple1).Op(kReduce);
  pickle.Op(kFalse).Op(kTuple).Op(kBuild);  // pin_memory
}

class DcpOutput final : public Output {
 public:
  DcpOutput(const Contents& contents, OutputPlace place)
      : Output(contents.items, std::move(place)) {}

  absl::Status LayOut(int64_t max_file_size) {
    PartMaps layout_maps;
    for (size_t index = 0; index < items_.size(); ++index) {
      const Item& item = items_[index];
      if (item.type->torch.empty()) {
        return Invalid(
            "tensor ", Quoted(item.name), " is ", item.Describe(),
            ", which PyTorch lacks; use --format hf or ranks, or drop it with --transform");
      }
      if (!item.layout) {
        destinations_[index].map = maps_.ForWhole(item.shape);
        if (!item.is_tensor() || item.bytes() > 0) AddChunk(index, 0, max_file_size);
        continue;
      }
      DT_ASSIGN_OR_RETURN(const BoundLayout bound, BoundLayout::Create(*item.layout, item.shape));
      const auto held = layout_maps.ForLayout(bound);
      const auto boxes =
          VectorOf(Indices(held->tiles.size()), [&](int tile) { return held->tiles.box(tile); });
      DT_ASSIGN_OR_RETURN(destinations_[index].map,
                          maps_.ForBoxes(item.shape, boxes, [](int) { return std::string(); }));
      for (int tile = 0; tile < held->tiles.size(); ++tile) {
        const auto rank_of = [&](int spot) { return item.layout->ranks()[held->spots[spot].part]; };
        const int emptiest = std::ranges::min(held->tiles.replicas(tile), {}, [&](int spot) {
          return writers_[rank_of(spot)].bytes;
        });
        AddChunk(index, rank_of(emptiest), max_file_size);
      }
    }
    return absl::OkStatus();
  }

  bool has_checksums() const override { return true; }

  absl::Status ForEachFrame(int file, Range bytes, const Checksums& checksums,
                            VisitFrame visit) const override {
    for (const auto [item, part] : ChunksFramedIn(file, bytes)) {
      const int index = destinations_[item].extents[part];
      const Extent& extent = store_.extent(index);
      const ZipFrame frame =
          FrameOf(items_[item], destinations_[item].map->part_shapes[part], checksums.CrcOf(index));
      absl::Status status = visit(extent.offset - std::ssize(frame.before), frame.before);
      if (status.ok()) status = visit(extent.offset + extent.length, frame.after);
      if (!status.ok()) return WithContext(status, store_.TensorOf(index));
    }
    return absl::OkStatus();
  }

  std::vector<int> ExtentsFramedIn(int file, Range bytes) const override {
    return VectorOf(ChunksFramedIn(file, bytes),
                    [&](auto chunk) { return destinations_[chunk.first].extents[chunk.second]; });
  }

  std::vector<Companion> MakeIndex(const Checksums& /*checksums*/) const override {
    PickleWriter pickle;
    pickle.BeginObject(kMetadataModule, "Metadata").String("state_dict_metadata").BeginDict();
    for (size_t item = 0; item < items_.size(); ++item)
      WriteDescription(item, pickle.String(items_[item].name));
    pickle.EndDict().String("planner_data").BeginDict();
    for (const Item& item : items_) {
      pickle.String(item.name).Op(kMark);
      for (const auto& step : item.path.empty() ? KeyPath{item.name} : item.path) {
        step.index() == 0 ? pickle.String(std::get<0>(step)) : pickle.Integer(std::get<1>(step));
      }
      pickle.Op(kTuple);
    }
    pickle.EndDict().String("storage_data").BeginDict();
    for (size_t item = 0; item < items_.size(); ++item) WritePlaces(item, pickle);
    pickle.EndDict().String("storage_meta").Op(kNone).String("version").String("1.0.0");
    return {{".metadata", "", pickle.EndObject().Finish()}};
  }

 private:
  struct Writer {
    int64_t bytes = 0;
    int files = 0;
    int file = -1;
  };

  std::vector<std::pair<size_t, int>> ChunksFramedIn(int file, Range bytes) const {
    const auto& all = chunks_of_file_[file];
    const auto extent_of = [&](auto chunk) {
      return destinations_[chunk.first].extents[chunk.second];
    };
    std::vector<std::pair<size_t, int>> chunks;
    for (auto chunk = std::ranges::upper_bound(
             all, bytes.begin, {}, [&](auto one) { return framed_[extent_of(one)].end; });
         chunk != all.end() && framed_[extent_of(*chunk)].begin < bytes.end; ++chunk) {
      const Extent& extent = store_.extent(extent_of(*chunk));
      const bool has_frame = framed_[extent_of(*chunk)].size() > extent.length;
      if (has_frame && (bytes.begin < extent.offset || bytes.end > extent.offset + extent.length))
        chunks.push_back(*chunk);
    }
    return chunks;
  }

  // For the item's next part.
  void AddChunk(size_t item, int rank, int64_t max_file_size) {
    Destination& destination = destinations_[item];
    const int part = static_cast<int>(destination.extents.size());
    const Shape& shape = destination.map->part_shapes[part];
    const ZipFrame frame = FrameOf(items_[item], shape, 0);
    const int64_t length = NumElements(shape) * items_[item].type->size();
    const int64_t bytes = std::ssize(frame.before) + length + std::ssize(frame.after);
    Writer& writer = writers_[rank];
    if (writer.file < 0 || files_[writer.file].bytes + bytes > max_file_size) {
      writer.file =
          AddFile({.name = absl::StrCat("__", rank, "_", writer.files++, ".distcp"), .rank = rank});
      chunks_of_file_.emplace_back();
    }
    int64_t& end = files_[writer.file].bytes;
    const int64_t begin = end + std::ssize(frame.before);
    destination.extents.push_back(
        store_.AddExtent(writer.file, items_[item].name, {begin, begin + length}));
    framed_.push_back({end, end + bytes});
    chunks_of_file_[writer.file].emplace_back(item, part);
    end += bytes;
    writer.bytes += bytes;
  }

  void WriteDescription(size_t item, PickleWriter& pickle) const {
    if (!items_[item].is_tensor()) {
      pickle.Global(kMetadataModule, "BytesStorageMetadata").Op(kEmptyTuple).Op(kNewObject);
      return;
    }
    pickle.BeginObject(kMetadataModule, "TensorStorageMetadata");
    WriteProperties(*items_[item].type, pickle.String("properties"));
    WriteSize(items_[item].shape, pickle.String("size"));
    pickle.String("chunks").Op(kEmptyList).Op(kMark);
    const Tiling& tiles = destinations_[item].map->tiles;
    for (int tile = 0; tile < tiles.size(); ++tile) {
      pickle.BeginObject(kMetadataModule, "ChunkStorageMetadata");
      const Box box = tiles.box(tile);
      WriteSize(box.offsets, pickle.String("offsets"));
      WriteSize(box.sizes, pickle.String("sizes"));
      pickle.EndObject();
    }
    pickle.Op(kAppends).EndObject();
  }

  void WritePlaces(size_t item, PickleWriter& pickle) const {
    const auto& [map, extents] = destinations_[item];
    for (int tile = 0; tile < std::ssize(extents); ++tile) {
      pickle.BeginObject(kMetadataModule, "MetadataIndex").String("fqn").String(items_[item].name);
      int extent = extents.front();
      if (items_[item].is_tensor()) {
        WriteSize(map->tiles.box(tile).offsets,
                  pickle.String("index").Integer(tile).String("offset"));
        extent = extents[map->spots[tile].part];
      }
      pickle.EndObject().BeginObject("torch.distributed.checkpoint.filesystem", "_StorageInfo");
      pickle.String("relative_path").String(files_[store_.extent(extent).file].name);
      pickle.String("offset").Integer(framed_[extent].begin);
      pickle.String("length").Integer(framed_[extent].size()).EndObject();
    }
  }

  std::map<int, Writer> writers_;
  std::vector<std::vector<std::pair<size_t, int>>> chunks_of_file_;
  // Each extent's bytes in its file, with its frame.
  std::vector<Range> framed_;
};

}  // namespace

bool IsOwnDcpMetadata(std::string_view bytes) {
  // Python's pickler would remember each object, and use a later protocol.
  std::string start = PickleWriter().BeginObject(kMetadataModule, "Metadata").Finish();
  start.pop_back();
  return bytes.starts_with(start);
}

absl::StatusOr<std::unique_ptr<Output>> LayOutDcp(const Contents& contents, OutputPlace place,
                                                  int64_t max_file_size) {
  auto output = std::make_unique<DcpOutput>(contents, std::move(place));
  DT_RETURN_IF_ERROR(output->LayOut(max_file_size));
  return output;
}

}  // namespace dtensor::checkpoint
