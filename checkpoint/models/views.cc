#include "dtensor/checkpoint/models/views.h"

#include <algorithm>
#include <mutex>

#include "dtensor/base/status_util.h"

namespace dtensor::checkpoint {
namespace {

// Enough for any of the two.
Values::Hints Widest(const Values::Hints& a, const Values::Hints& b) {
  return {std::max(a.scratch_bytes, b.scratch_bytes), std::max(a.runs, b.runs),
          std::max(a.row_unit, b.row_unit), std::max(a.depth, b.depth)};
}

Box WithRange(Box box, int dim, Range range) {
  box.offsets[dim] = range.begin;
  box.sizes[dim] = range.size();
  return box;
}

class Joined final : public DerivedValues {
 public:
  Joined(std::vector<Stretch> stretches, int dim) : stretches_(std::move(stretches)), dim_(dim) {
    for (const Stretch& stretch : stretches_) {
      AddSource(stretch.source, 0);
    }
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    int64_t start = 0;
    for (const Stretch& stretch : stretches_) {
      const Range range{std::max(start, box.offsets[dim_]),
                        std::min(start + stretch.length, box.end(dim_))};
      if (!range.empty()) {
        Box part = WithRange(box, dim_, range);
        const View view = to.Part(part, box);
        part.offsets[dim_] += stretch.first - start;
        if (stretch.source != nullptr) {
          DT_RETURN_IF_ERROR(stretch.source->Read(part, view, reading));
        } else {
          int64_t zero[2] = {};
          view.CopyFrom({reinterpret_cast<std::byte*>(zero), Dims(box.ndim(), 0), to.element_bytes},
                        part.sizes);
        }
      }
      start += stretch.length;
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<Stretch> stretches_;
  const int dim_;
};

class Reordered final : public DerivedValues {
 public:
  Reordered(SharedValues source, int64_t head_dim, bool to_halves)
      : source_(std::move(source)), head_dim_(head_dim), groups_(to_halves ? 2 : head_dim / 2) {
    AddSource(source_, sizeof(int64_t), head_dim);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    for (int64_t row = box.offsets[0]; row < box.end(0);) {
      const int64_t heads = row % head_dim_ == 0 ? (box.end(0) - row) / head_dim_ : 0;
      Box part = WithRange(box, 0, {row, row + std::max<int64_t>(heads * head_dim_, 1)});
      const View view = to.Part(part, box);
      if (heads > 0) {
        DT_RETURN_IF_ERROR(ReadWholeHeads(part, view, reading));
      } else {
        const int64_t within = row % head_dim_;
        part.offsets[0] += within % group_size() * groups_ + within / group_size() - within;
        DT_RETURN_IF_ERROR(source_->Read(part, view, reading));
      }
      row += part.sizes[0];
    }
    return absl::OkStatus();
  }

 private:
  int64_t group_size() const { return head_dim_ / groups_; }

  absl::Status ReadWholeHeads(const Box& box, View to, const Reading& reading) const {
    const Workspace::Buffer buffer(reading.workspace, box.volume() * to.element_bytes);
    View from = View::Packed(buffer.data(), box, to.element_bytes);
    DT_RETURN_IF_ERROR(source_->Read(box, from, reading));
    const auto split_rows = [](Dims& dims, int64_t head, int64_t group, int64_t row) {
      dims[0] = row;
      dims.insert(dims.begin(), {head, group});
    };
    Dims sizes = box.sizes;
    split_rows(sizes, sizes[0] / head_dim_, groups_, group_size());
    const int64_t to_row = to.strides[0];
    const int64_t from_row = from.strides[0];
    split_rows(to.strides, head_dim_ * to_row, group_size() * to_row, to_row);
    split_rows(from.strides, head_dim_ * from_row, from_row, groups_ * from_row);
    to.CopyFrom(from, sizes);
    return absl::OkStatus();
  }

  const SharedValues source_;
  const int64_t head_dim_;
  // A head is transposed: row i of its group g comes from the source's row i * groups_ + g.
  const int64_t groups_;
};

class Agreed final : public DerivedValues {
 public:
  Agreed(std::vector<SharedValues> sources, DimsView shape, std::string message)
      : sources_(std::move(sources)), whole_(Box::Whole(shape)), message_(std::move(message)) {
    for (const SharedValues& source : sources_) AddSource(source, 0);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    DT_RETURN_IF_ERROR(ReadSources(to.element_bytes, reading));
    const View all = View::Packed(agreed_.data(), whole_, to.element_bytes);
    to.CopyFrom(all.Part(box, whole_), box.sizes);
    return absl::OkStatus();
  }

 private:
  // Only once, since the sources may all lead back to one like this, and so on.
  absl::Status ReadSources(int64_t element_bytes, const Reading& reading) const {
    const std::scoped_lock lock(mutex_);
    if (!agreed_.empty()) return absl::OkStatus();
    std::vector<std::byte> first;
    for (const SharedValues& source : sources_) {
      std::vector<std::byte> bytes(whole_.volume() * element_bytes);
      DT_RETURN_IF_ERROR(
          source->Read(whole_, View::Packed(bytes.data(), whole_, element_bytes), reading));
      if (!first.empty() && bytes != first) return Invalid(message_);
      first = std::move(bytes);
    }
    agreed_ = std::move(first);
    return absl::OkStatus();
  }

  const std::vector<SharedValues> sources_;
  const Box whole_;
  const std::string message_;
  mutable std::mutex mutex_;
  mutable std::vector<std::byte> agreed_;
};

}  // namespace

void DerivedValues::AddSource(const SharedValues& source, int64_t scratch_bytes, int64_t row_unit) {
  Hints own = source != nullptr ? source->hints() : Hints();
  own.scratch_bytes += scratch_bytes;
  own.row_unit = std::max(own.row_unit, row_unit);
  ++own.depth;
  hints_ = Widest(hints_, own);
}

SharedValues JoinedView(std::vector<Stretch> stretches, int dim) {
  return std::make_shared<Joined>(std::move(stretches), dim);
}

SharedValues RopeView(SharedValues source, int64_t head_dim, bool to_halves) {
  return std::make_shared<Reordered>(std::move(source), head_dim, to_halves);
}

SharedValues AgreedView(std::vector<SharedValues> sources, DimsView shape, std::string message) {
  return std::make_shared<Agreed>(std::move(sources), shape, std::move(message));
}

}  // namespace dtensor::checkpoint
