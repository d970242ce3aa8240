#include "dtensor/models/internal/views.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "dtensor/base/status_util.h"

namespace dtensor::models {
namespace {

// Enough for any of the two.
Values::Hints Widest(const Values::Hints& a, const Values::Hints& b) {
  return {std::max(a.scratch_bytes, b.scratch_bytes), std::max(a.runs, b.runs),
          std::max(a.row_unit, b.row_unit), std::max(a.depth, b.depth)};
}

// Reads through one step's map.
class Mapped final : public DerivedValues {
 public:
  struct Options {
    // The step only reorders the rows of source 0, within runs of this many.
    int64_t row_unit = 0;
    // Its parts are too thin to be read one by one.
    bool is_interleaved = false;
    // See Hints.
    int64_t runs = 1;
  };

  Mapped(BoxMap step, std::vector<SharedValues> sources, const Options& options)
      : step_(std::move(step)),
        sources_(std::move(sources)),
        row_unit_(options.row_unit),
        is_interleaved_(options.is_interleaved) {
    AddSource(nullptr, 0);
    const int64_t buffers = is_interleaved_ ? kMostExcess : row_unit_ > 0 ? 1 : 0;
    for (const SharedValues& source : sources_)
      AddSource(source, buffers * int64_t{sizeof(int64_t)}, row_unit_);
    AskForLargeSlabs(options.runs);
    SetMap(step_, sources_);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    if (is_interleaved_) return ReadInterleaved(box, to, reading);
    if (row_unit_ == 0) return ReadParts(box, to, reading);
    const int64_t first =
        std::min(box.end(0), (box.offsets[0] + row_unit_ - 1) / row_unit_ * row_unit_);
    const int64_t last = std::max(first, box.end(0) / row_unit_ * row_unit_);
    for (const Range rows :
         {Range{box.offsets[0], first}, Range{first, last}, Range{last, box.end(0)}}) {
      if (rows.empty()) continue;
      Box part = box;
      part.offsets[0] = rows.begin;
      part.sizes[0] = rows.size();
      DT_RETURN_IF_ERROR(rows == Range{first, last}
                             ? ReadWholeUnits(part, to.Part(part, box), reading)
                             : ReadParts(part, to.Part(part, box), reading));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kMostExcess = 4;

  // Reads each source once, with whatever lies between its parts.
  absl::Status ReadInterleaved(const Box& box, const View& to, Reading reading) const {
    std::map<int, Box> around;
    step_.ForEachPart(box, [&](const BoxMap::Part& part) {
      Box& all = around.try_emplace(part.source, part.from).first->second;
      for (int dim = 0; dim < all.ndim(); ++dim) {
        const int64_t end = std::max(all.end(dim), part.from.end(dim));
        all.offsets[dim] = std::min(all.offsets[dim], part.from.offsets[dim]);
        all.sizes[dim] = end - all.offsets[dim];
      }
    });
    for (const auto& [source, all] : around) {
      if (source == BoxMap::kZeros || all.volume() > kMostExcess * box.volume())
        return ReadParts(box, to, reading);
    }
    reading.counts = false;
    for (const auto& [source, all] : around) {
      const Workspace::Buffer buffer(reading.workspace, all.volume() * to.element_bytes);
      const View from = View::Packed(buffer.data(), all, to.element_bytes);
      DT_RETURN_IF_ERROR(sources_[source]->Read(all, from, reading));
      step_.ForEachPart(box, [&](const BoxMap::Part& part) {
        if (part.source == source)
          to.Part(part.box, box).CopyFrom(from.Part(part.from, all), part.box.sizes);
      });
    }
    return absl::OkStatus();
  }

  absl::Status ReadParts(const Box& box, const View& to, const Reading& reading) const {
    absl::Status status;
    step_.ForEachPart(box, [&](const BoxMap::Part& part) {
      View view = to.Part(part.box, box);
      if (part.source == BoxMap::kZeros) {
        int64_t zero[2] = {};
        view.CopyFrom({reinterpret_cast<std::byte*>(zero), Dims(box.ndim(), 0), to.element_bytes},
                      part.box.sizes);
      } else if (status.ok()) {
        view.strides = part.StridesIn(view.strides);
        status = sources_[part.source]->Read(part.from, view, reading);
      }
    });
    return status;
  }

  // They come from the same box of the source, so one read gets them all.
  absl::Status ReadWholeUnits(const Box& box, const View& to, const Reading& reading) const {
    const Workspace::Buffer buffer(reading.workspace, box.volume() * to.element_bytes);
    const View from = View::Packed(buffer.data(), box, to.element_bytes);
    DT_RETURN_IF_ERROR(sources_[0]->Read(box, from, reading));
    step_.ForEachPart(box, [&](const BoxMap::Part& part) {
      to.Part(part.box, box).CopyFrom(from.Part(part.from, box), part.box.sizes);
    });
    return absl::OkStatus();
  }

  const BoxMap step_;
  const std::vector<SharedValues> sources_;
  const int64_t row_unit_;
  const bool is_interleaved_;
};

class Agreed final : public DerivedValues {
 public:
  Agreed(std::vector<SharedValues> sources, DimsView shape, std::string message)
      : sources_(std::move(sources)), whole_(Box::Whole(shape)), message_(std::move(message)) {
    for (const SharedValues& source : sources_) AddSource(source, 0);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const std::scoped_lock lock(mutex_);
    DT_RETURN_IF_ERROR(ReadSources(to.element_bytes, reading));
    const View all = View::Packed(agreed_.data(), whole_, to.element_bytes);
    to.CopyFrom(all.Part(box, whole_), box.sizes);
    return absl::OkStatus();
  }

 private:
  // Only once, since the sources may all lead back to one like this, and so on.
  absl::Status ReadSources(int64_t element_bytes, const Reading& reading) const {
    if (!agreed_.empty() && version_ == reading.version) return absl::OkStatus();
    std::vector<std::byte> first;
    for (const SharedValues& source : sources_) {
      std::vector<std::byte> bytes(whole_.volume() * element_bytes);
      DT_RETURN_IF_ERROR(
          source->Read(whole_, View::Packed(bytes.data(), whole_, element_bytes), reading));
      if (!first.empty() && bytes != first) return Invalid(message_);
      first = std::move(bytes);
    }
    agreed_ = std::move(first);
    version_ = reading.version;
    return absl::OkStatus();
  }

  const std::vector<SharedValues> sources_;
  const Box whole_;
  const std::string message_;
  mutable std::mutex mutex_;
  mutable std::vector<std::byte> agreed_;
  mutable int64_t version_ = 0;
};

}  // namespace

void DerivedValues::AddSource(const SharedValues& source, int64_t scratch_bytes, int64_t row_unit) {
  Hints own = source != nullptr ? source->hints() : Hints();
  own.scratch_bytes += scratch_bytes;
  own.row_unit = std::max(own.row_unit, row_unit);
  ++own.depth;
  hints_ = Widest(hints_, own);
}

void DerivedValues::SetMap(const BoxMap& step, absl::Span<const SharedValues> sources) {
  std::vector<BoxMap> maps;
  for (const SharedValues& source : sources) {
    if (source == nullptr || source->map() == nullptr) return;
    maps.push_back(*source->map());
  }
  map_ = step.Of(std::move(maps));
}

SharedValues JoinedView(const std::vector<Stretch>& stretches, int dim) {
  constexpr int64_t kThin = 16;
  std::vector<BoxMap::Stretch> numbered;
  std::vector<SharedValues> sources;
  bool is_interleaved = dim > 0 && stretches.size() > kThin;
  for (const auto& [source, first, length] : stretches) {
    const auto number = static_cast<int>(std::ranges::find(sources, source) - sources.begin());
    numbered.push_back({source != nullptr ? number : BoxMap::kZeros, first, length});
    if (source != nullptr && number == std::ssize(sources)) sources.push_back(source);
    is_interleaved = is_interleaved && length < kThin;
  }
  return std::make_shared<Mapped>(
      BoxMap::Join(std::move(numbered), dim), std::move(sources),
      Mapped::Options{.is_interleaved = is_interleaved, .runs = is_interleaved ? kThin : 1});
}

SharedValues StackedView(std::vector<SharedValues> sources) {
  return std::make_shared<Mapped>(BoxMap::Stack(), std::move(sources), Mapped::Options());
}

SharedValues IndexedView(SharedValues source, int64_t index) {
  return std::make_shared<Mapped>(BoxMap::Index(index), std::vector{std::move(source)},
                                  Mapped::Options());
}

SharedValues TransposedView(SharedValues source, int dim_a, int dim_b) {
  // A slab is many short runs of the source, which only a large slab makes longer.
  return std::make_shared<Mapped>(BoxMap::Transpose(dim_a, dim_b), std::vector{std::move(source)},
                                  Mapped::Options{.runs = std::numeric_limits<int>::max()});
}

SharedValues RopeView(SharedValues source, int64_t head_dim, bool to_halves) {
  return std::make_shared<Mapped>(BoxMap::Rope(head_dim, to_halves), std::vector{std::move(source)},
                                  Mapped::Options{.row_unit = head_dim});
}

SharedValues AgreedView(std::vector<SharedValues> sources, DimsView shape, std::string message) {
  return std::make_shared<Agreed>(std::move(sources), shape, std::move(message));
}

}  // namespace dtensor::models
