#include "dtensor/checkpoint/storage/stored_values.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "dtensor/checkpoint/storage/strided_read.h"
#include "dtensor/tensor/cpu/strided_loop.h"
#include "dtensor/tensor/status_util.h"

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
  StoredValues(const Store& store, DType dtype, std::shared_ptr<const PartMap> map,
               std::vector<Part> parts, std::vector<int> also_checked)
      : store_(store),
        dtype_(dtype),
        map_(std::move(map)),
        parts_(std::move(parts)),
        also_checked_(std::move(also_checked)) {}

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    for (const int extent : also_checked_) {
      if (reading.tally != nullptr) reading.tally->Include(extent);
    }
    absl::Status status;
    std::optional<Box> last_read;
    int first_extent = -1;
    map_->ForEachSpot(box, [&](const PartMap::Spot& spot, const Box& overlap, int64_t start) {
      const Part& part = parts_[spot.part];
      if (part.extent < 0 || !status.ok()) return;
      Reading own = reading;
      own.counts &= part.counts;
      const StoredBox stored = Locate(part, spot, overlap, start);
      if (last_read != overlap) {
        status = ReadStrided(store_, stored, to.Part(overlap, box), own);
        last_read = overlap;
        first_extent = part.extent;
      } else if (reading.compares_replicas) {
        status = CompareReplica(stored, overlap, to.Part(overlap, box), first_extent, own);
      }
    });
    return status;
  }

  Hints hints() const override {
    const bool has_replicas = std::ssize(map_->spots) > map_->tiles.size();
    // A slab of a transposed part is many short runs, which only a large slab makes longer.
    const bool is_strided = std::ranges::any_of(parts_, [](auto& part) { return !!part.strides; });
    return {.scratch_bytes = has_replicas ? 2 * SizeOf(dtype_) : 0,
            .runs = is_strided ? std::numeric_limits<int>::max() : map_->columns};
  }

 private:
  absl::Status CompareReplica(const StoredBox& stored, const Box& box, const View& first,
                              int first_extent, const Reading& reading) const {
    const int64_t bytes = box.volume() * SizeOf(dtype_);
    const Workspace::Buffer replica(reading.workspace, bytes);
    const View packed = View::Packed(replica.data(), box, dtype_);
    DT_RETURN_IF_ERROR(ReadStrided(store_, stored, packed, reading));
    const bool is_packed = IsContiguous(box.sizes, first.strides.data());
    const Workspace::Buffer copy(reading.workspace, is_packed ? 0 : bytes);
    if (!is_packed) {
      cpu::CopyStrided(dtype_, box.sizes, copy.data(), packed.strides, first.data, first.strides);
    }
    if (std::memcmp(is_packed ? first.data : copy.data(), replica.data(), bytes) == 0) {
      return absl::OkStatus();
    }
    const bool has_checksums = store_.extent(first_extent).crc.has_value();
    return absl::DataLossError(
        absl::StrCat("the replicas of ", store_.TensorOf(first_extent), " differ in ",
                     box.ToString(), " between ", store_.FileOf(first_extent), " and ",
                     store_.FileOf(stored.extent), "; one file is damaged",
                     has_checksums ? " and fails its checksum" : "", ", or they are not replicas"));
  }

  const Store& store_;
  const DType dtype_;
  const std::shared_ptr<const PartMap> map_;
  const std::vector<Part> parts_;
  const std::vector<int> also_checked_;
};

}  // namespace

std::shared_ptr<const Values> MakeStoredValues(const Store& store, DType dtype,
                                               std::shared_ptr<const PartMap> map,
                                               std::vector<Part> parts,
                                               std::vector<int> also_checked) {
  return std::make_shared<StoredValues>(store, dtype, std::move(map), std::move(parts),
                                        std::move(also_checked));
}

}  // namespace dtensor::checkpoint
