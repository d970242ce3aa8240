#include "dtensor/dtensor/internal/agreement.h"

#include <map>
#include <numeric>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/placement/internal/piece_source.h"
#include "dtensor/redistribute/internal/redistribution.h"

namespace dtensor {
namespace {

// A tensor's type and a hash, as a row of integers.
struct Record {
  static constexpr int64_t kLength = 3 + kMaxDims;

  static Record Decode(const int64_t* row) {
    return {{static_cast<DType>(row[0]), Shape(row + 3, row + 3 + row[1])},
            static_cast<uint64_t>(row[2])};
  }

  absl::StatusOr<Tensor> Encode(World& world) const try {
    std::vector<int64_t> row = {static_cast<int64_t>(type.dtype), std::ssize(type.shape),
                                static_cast<int64_t>(hash)};
    row.insert(row.end(), type.shape.begin(), type.shape.end());
    row.resize(kLength);
    return Tensor::FromVector({kLength}, row);
  } catch (const Error& error) {
    return world.Poison(error.status());
  }

  TensorType type;
  uint64_t hash = 0;
};

// Every member's tensor, joined and on the host.
absl::StatusOr<Tensor> GatherToHost(World& world, GroupView group, const Tensor& own,
                                    absl::Span<const int64_t> sizes = {}) try {
  DT_ASSIGN_OR_RETURN(const Tensor all, AllGather(world, group, own, 0, sizes));
  return all.To(Device::Cpu());
} catch (const Error& error) {
  return world.Poison(error.status());
}

}  // namespace

int64_t Checksum(const Tensor& tensor) {
  Hasher hasher;
  ForEachBlockOf(
      Box::Whole(tensor.shape()), (1 << 20) / SizeOf(tensor.dtype()), [&](const Box& box) {
        const Tensor part = tensor.Slice(box).To(Device::Cpu()).Contiguous();
        hasher.AddBytes(
            {reinterpret_cast<const char*>(part.bytes()), static_cast<size_t>(part.num_bytes())});
      });
  return static_cast<int64_t>(hasher.value());
}

absl::StatusOr<TensorType> BroadcastType(World& world, GroupView group, const Tensor& tensor,
                                         int root) {
  DT_ASSIGN_OR_RETURN(const Tensor row, Record{{tensor.dtype(), tensor.shape()}}.Encode(world));
  DT_RETURN_IF_ERROR(Broadcast(world, group, row, root));
  return Record::Decode(row.data<int64_t>()).type;
}

absl::StatusOr<std::vector<Shape>> GatherLocalShapes(World& world, const Tensor& local,
                                                     const Layout& layout, DimsView global_shape) {
  DT_RETURN_IF_ERROR(CheckRanksInWorld(layout, world));
  const Record own{{local.dtype(), local.shape()},
                   Hasher().Add(layout.hash()).Add(global_shape).value()};
  DT_ASSIGN_OR_RETURN(const Tensor row, own.Encode(world));
  DT_ASSIGN_OR_RETURN(const Tensor rows, GatherToHost(world, layout.ranks(), row));
  std::vector<Shape> shapes;
  const Record first = Record::Decode(rows.data<int64_t>());
  for (int index = 0; index < layout.mesh().size(); ++index) {
    Record record = Record::Decode(rows.data<int64_t>() + index * Record::kLength);
    const auto disagree = [&](std::string_view what) {
      return Invalid("rank ", layout.ranks()[0], " and rank ", layout.ranks()[index],
                     " give different ", what, "; pass the same on every rank");
    };
    if (record.type.dtype != first.type.dtype) return disagree("dtypes");
    if (record.hash != first.hash) return disagree("layouts or global shapes");
    if (record.type.shape.size() != first.type.shape.size()) return disagree("numbers of dims");
    shapes.push_back(std::move(record.type.shape));
  }
  return shapes;
}

absl::Status CheckReplicas(const DTensor& tensor) try {
  World& world = tensor.world();
  const std::vector<int>& ranks = tensor.layout().ranks();
  const Tiling tiling = tensor.bound_layout().source().MakeTiling();
  const size_t addends = tensor.layout().addend_count();
  const std::vector<Piece> pieces = tensor.Pieces();

  // Each rank sends one checksum for each replicated tile that it holds, in the order of tiles.
  std::vector<int64_t> counts(ranks.size());
  std::vector<int64_t> own;
  for (int tile = 0; tile < tiling.size(); ++tile) {
    if (tiling.replicas(tile).size() == addends) continue;
    for (const int index : tiling.replicas(tile)) ++counts[index];
    for (const Piece& piece : pieces) {
      if (piece.box.Contains(tiling.box(tile))) {
        own.push_back(Checksum(tensor.LocalView(piece, tiling.box(tile))));
      }
    }
  }
  const Tensor own_checksums = Tensor::FromVector({std::ssize(own)}, own);
  DT_ASSIGN_OR_RETURN(const Tensor checksums, GatherToHost(world, ranks, own_checksums, counts));

  std::vector<int64_t> next(ranks.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  for (int tile = 0; tile < tiling.size(); ++tile) {
    if (tiling.replicas(tile).size() == addends) continue;
    std::map<int, std::pair<int, int64_t>> first_of_addend;
    for (const int index : tiling.replicas(tile)) {
      const int64_t checksum = checksums.data<int64_t>()[next[index]++];
      const auto [rank, expected] =
          first_of_addend
              .try_emplace(tensor.layout().AddendOf(ranks[index]), ranks[index], checksum)
              .first->second;
      if (checksum != expected) {
        return Invalid("rank ", rank, " and rank ", ranks[index], " are replicas of ",
                       tiling.box(tile).ToString(),
                       " but hold different values; make them equal, or declare the axis Partial");
      }
    }
  }
  return absl::OkStatus();
} catch (const Error& error) {
  return tensor.world().Poison(error.status());
}

}  // namespace dtensor
