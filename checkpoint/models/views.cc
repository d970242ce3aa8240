#include "dtensor/checkpoint/models/views.h"

#include <algorithm>
#include <cstring>

#include "dtensor/tensor/cpu/convert.h"
#include "dtensor/tensor/cpu/strided_loop.h"
#include "dtensor/tensor/status_util.h"

namespace dtensor::checkpoint {
namespace {

Values::Hints WithScratch(Values::Hints hints, int64_t bytes) {
  hints.scratch_bytes += bytes;
  return hints;
}

// Enough for any of the two.
Values::Hints Widest(const Values::Hints& a, const Values::Hints& b) {
  return {std::max(a.scratch_bytes, b.scratch_bytes), std::max(a.runs, b.runs),
          std::max(a.row_unit, b.row_unit)};
}

void Copy(const Box& box, const View& to, const View& from) {
  cpu::CopyStrided(to.dtype, box.sizes, to.data, to.strides, from.data, from.strides);
}

Box WithRange(Box box, int dim, Range range) {
  box.offsets[dim] = range.begin;
  box.sizes[dim] = range.size();
  return box;
}

class Cast final : public Values {
 public:
  Cast(SharedValues source, DType from, DType to)
      : source_(std::move(source)), from_(from), to_(to) {}

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const Workspace::Buffer stored(reading.workspace, box.volume() * SizeOf(from_));
    DT_RETURN_IF_ERROR(source_->Read(box, View::Packed(stored.data(), box, from_), reading));
    const bool is_packed = IsContiguous(box.sizes, to.strides.data());
    const Workspace::Buffer cast(reading.workspace, is_packed ? 0 : box.volume() * SizeOf(to_));
    cpu::Convert(box.volume(), to_, is_packed ? to.data : cast.data(), from_, stored.data());
    if (!is_packed) Copy(box, to, View::Packed(cast.data(), box, to_));
    return absl::OkStatus();
  }

  Hints hints() const override {
    return WithScratch(source_->hints(), SizeOf(from_) + SizeOf(to_));
  }

 private:
  const SharedValues source_;
  const DType from_;
  const DType to_;
};

class Joined final : public Values {
 public:
  Joined(std::vector<Stretch> stretches, int dim) : stretches_(std::move(stretches)), dim_(dim) {}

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
          int64_t zero = 0;
          Copy(part, view, {reinterpret_cast<std::byte*>(&zero), Dims(box.ndim(), 0), to.dtype});
        }
      }
      start += stretch.length;
    }
    return absl::OkStatus();
  }

  Hints hints() const override {
    Hints hints;
    for (const Stretch& stretch : stretches_) {
      if (stretch.source != nullptr) hints = Widest(hints, stretch.source->hints());
    }
    return hints;
  }

 private:
  const std::vector<Stretch> stretches_;
  const int dim_;
};

class Reordered final : public Values {
 public:
  Reordered(SharedValues source, int64_t head_dim, bool to_halves)
      : source_(std::move(source)), head_dim_(head_dim), groups_(to_halves ? 2 : head_dim / 2) {}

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

  Hints hints() const override {
    return Widest(WithScratch(source_->hints(), sizeof(int64_t)), {.row_unit = head_dim_});
  }

 private:
  int64_t group_size() const { return head_dim_ / groups_; }

  absl::Status ReadWholeHeads(const Box& box, View to, const Reading& reading) const {
    const Workspace::Buffer buffer(reading.workspace, box.volume() * SizeOf(to.dtype));
    View from = View::Packed(buffer.data(), box, to.dtype);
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
    Copy(Box::Whole(sizes), to, from);
    return absl::OkStatus();
  }

  const SharedValues source_;
  const int64_t head_dim_;
  // A head is transposed: row i of its group g comes from the source's row i * groups_ + g.
  const int64_t groups_;
};

class Agreed final : public Values {
 public:
  Agreed(std::vector<SharedValues> sources, DType dtype, std::string message)
      : sources_(std::move(sources)), dtype_(dtype), message_(std::move(message)) {}

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const int64_t bytes = box.volume() * SizeOf(dtype_);
    const Workspace::Buffer first(reading.workspace, bytes);
    const Workspace::Buffer other(reading.workspace, bytes);
    for (size_t i = 0; i < sources_.size(); ++i) {
      std::byte* data = i == 0 ? first.data() : other.data();
      DT_RETURN_IF_ERROR(sources_[i]->Read(box, View::Packed(data, box, dtype_), reading));
      if (std::memcmp(first.data(), data, bytes) != 0) return Invalid(message_);
    }
    Copy(box, to, View::Packed(first.data(), box, dtype_));
    return absl::OkStatus();
  }

  Hints hints() const override { return WithScratch(sources_[0]->hints(), 2 * SizeOf(dtype_)); }

 private:
  const std::vector<SharedValues> sources_;
  const DType dtype_;
  const std::string message_;
};

}  // namespace

SharedValues CastView(SharedValues source, DType from, DType to) {
  return std::make_shared<Cast>(std::move(source), from, to);
}

SharedValues JoinedView(std::vector<Stretch> stretches, int dim) {
  return std::make_shared<Joined>(std::move(stretches), dim);
}

SharedValues RopeView(SharedValues source, int64_t head_dim, bool to_halves) {
  return std::make_shared<Reordered>(std::move(source), head_dim, to_halves);
}

SharedValues AgreedView(std::vector<SharedValues> sources, DType dtype, std::string message) {
  return std::make_shared<Agreed>(std::move(sources), dtype, std::move(message));
}

}  // namespace dtensor::checkpoint
