#include "dtensor/checkpoint/internal/storage/stored_values.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/mismatch.h"
#include "dtensor/checkpoint/internal/storage/strided_read.h"

namespace dtensor::checkpoint {
namespace {

// `start` and the spot's strides are those of a row-major part.
StoredBox Locate(const Part& part, const PartMap::Spot& spot, const Box& box, int64_t start) {
  StoredBox stored{part.extent, part.start, box.sizes, spot.strides};
  if (part.strides == nullptr) {
    stored.start += start;
  } else if (part.strides->size() == 1) {
    stored.start += start * part.strides->front();
    for (int64_t& stride : stored.strides) stride *= part.strides->front();
  } else {
    stored.strides = *part.strides;
    for (int dim = 0; dim < box.ndim(); start %= spot.strides[dim++]) {
      stored.start += start / spot.strides[dim] * stored.strides[dim];
    }
  }
  return stored;
}

class StoredValues final : public Values {
 public:
  StoredValues(const ExtentStore& store, const StoredType& type, std::shared_ptr<const PartMap> map,
               std::vector<Part> parts, std::vector<int> also_checked)
      : store_(store),
        type_(type),
        map_(std::move(map)),
        parts_(std::move(parts)),
        also_checked_(std::move(also_checked)) {}

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    for (const int extent : also_checked_) {
      if (reading.checksums != nullptr) reading.checksums->Include(extent);
    }
    absl::Status status;
    std::optional<Box> last_read;
    int first_extent = -1;
    map_->ForEachSpot(box, [&](const PartMap::Spot& spot, const Box& overlap, int64_t start) {
      const Part& part = parts_[spot.part];
      if (part.extent < 0 || !status.ok()) return;
      Reading own = reading;
      own.counts &= part.counts;
      if (last_read != overlap) {
        status = ReadPart(spot, overlap, start, to.Part(overlap, box), own);
        last_read = overlap;
        first_extent = part.extent;
      } else if (reading.compares_replicas && !store_.takes_first_replica) {
        status = CompareReplica(spot, overlap, start, to.Part(overlap, box), first_extent, own);
      }
    });
    return status;
  }

  Hints hints() const override {
    const bool has_replicas = std::ssize(map_->spots) > map_->tiles.size();
    // A slab of a transposed part is many short runs, which only a large slab makes longer.
    const bool is_strided = std::ranges::any_of(parts_, [](auto& part) { return !!part.strides; });
    return {.scratch_bytes = has_replicas ? 2 * type_.size() : 0,
            .runs = is_strided ? std::numeric_limits<int>::max() : map_->columns};
  }

 private:
  absl::Status ReadPart(const PartMap::Spot& spot, const Box& box, int64_t start, const View& to,
                        const Reading& reading) const {
    const Part& part = parts_[spot.part];
    if (part.decoded == nullptr)
      return ReadStrided(store_, Locate(part, spot, box, start), to, reading);
    const Shape& shape = map_->part_shapes[spot.part];
    if (shape.size() == box.sizes.size())
      return part.decoded->Read({Box::Whole(shape).IndexAt(start), box.sizes}, to, reading);
    // A piece of a flat layout is read through the run of the part that it spans.
    const Box run{{start}, {SpanOf(box.sizes, spot.strides)}};
    const Workspace::Buffer buffer(reading.workspace, run.volume() * type_.size());
    DT_RETURN_IF_ERROR(
        part.decoded->Read(run, View::Packed(buffer.data(), run, type_.size()), reading));
    to.CopyFrom({buffer.data(), spot.strides, type_.size()}, box.sizes);
    return absl::OkStatus();
  }

  absl::Status CompareReplica(const PartMap::Spot& spot, const Box& box, int64_t start,
                              const View& first, int first_extent, const Reading& reading) const {
    const int64_t bytes = box.volume() * type_.size();
    const Workspace::Buffer replica(reading.workspace, bytes);
    DT_RETURN_IF_ERROR(
        ReadPart(spot, box, start, View::Packed(replica.data(), box, type_.size()), reading));
    const bool is_packed = IsContiguous(box.sizes, first.strides.data());
    const Workspace::Buffer copy(reading.workspace, is_packed ? 0 : bytes);
    if (!is_packed) View::Packed(copy.data(), box, type_.size()).CopyFrom(first, box.sizes);
    const Mismatch mismatch =
        Mismatch::Find(box, type_, is_packed ? first.data : copy.data(), replica.data());
    if (mismatch.count == 0) return absl::OkStatus();

    const int extent = parts_[spot.part].extent;
    // Damage explains a difference, and has another remedy.
    Checksums both(store_);
    both.Include(first_extent);
    both.Include(extent);
    DT_RETURN_IF_ERROR(both.Check());
    return absl::DataLossError(absl::StrFormat(
        "the replicas of %s differ between %s and %s: in %d of the %d elements of %s%s; they have "
        "drifted apart, or are not replicas. To keep the first file's, give --first-replica",
        store_.TensorOf(extent), store_.FileOf(first_extent), store_.FileOf(extent), mismatch.count,
        box.volume(), box.ToString(),
        type_.is_native() ? absl::StrFormat(", by up to %g", mismatch.largest) : ""));
  }

  const ExtentStore& store_;
  const StoredType& type_;
  const std::shared_ptr<const PartMap> map_;
  const std::vector<Part> parts_;
  const std::vector<int> also_checked_;
};

}  // namespace

std::shared_ptr<const Values> MakeStoredValues(const ExtentStore& store, const StoredType& type,
                                               std::shared_ptr<const PartMap> map,
                                               std::vector<Part> parts,
                                               std::vector<int> also_checked) {
  return std::make_shared<StoredValues>(store, type, std::move(map), std::move(parts),
                                        std::move(also_checked));
}

}  // namespace dtensor::checkpoint
