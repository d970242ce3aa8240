#include "dtensor/placement/internal/cut.h"

#include <algorithm>
#include <utility>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

// One section of a shard, with the options that apply to it.
struct Section {
  Section(const Shard& shard, size_t index, int64_t total)
      : length(shard.sections.empty() ? total : shard.sections[index]),
        unit(shard.unit.empty() ? 1 : shard.unit[shard.unit.size() > 1 ? index : 0]),
        units(unit == 1 ? length : length / unit + (length % unit != 0 ? 1 : 0)),
        may_repeat(!shard.repeat.empty() && shard.repeat[shard.repeat.size() > 1 ? index : 0]) {}

  bool RepeatsOver(int64_t parts) const {
    return may_repeat && units > 0 && units < parts && parts % units == 0;
  }

  Range Part(SplitRule split, int64_t parts, int64_t index) const {
    Range part;
    if (RepeatsOver(parts)) {
      part.begin = index / (parts / units);
      part.end = part.begin + 1;
    } else if (split == SplitRule::kEven || split == SplitRule::kZigzag) {
      part = EvenPart(units, parts, index);
    } else if (split == SplitRule::kNonEmpty && ChunkPart(units, parts, parts - 1).empty()) {
      part = {index * (units / parts), index + 1 == parts ? units : (index + 1) * (units / parts)};
    } else {
      part = ChunkPart(units, parts, index);
    }
    const auto in_elements = [&](int64_t count) { return count == units ? length : count * unit; };
    return {in_elements(part.begin), in_elements(part.end)};
  }

  int64_t length;
  int64_t unit;
  int64_t units;
  bool may_repeat;
};

size_t SectionCount(const Shard& shard) { return std::max<size_t>(shard.sections.size(), 1); }

absl::Status CheckSum(const std::vector<int64_t>& values, std::string_view name, int64_t length) {
  int64_t sum = 0;
  for (const int64_t value : values) {
    if (__builtin_add_overflow(sum, value, &sum)) {
      return Invalid("the sum of ", name, " overflows; use smaller ones");
    }
  }
  if (values.empty() || sum == length) return absl::OkStatus();
  return Invalid("the ", name, " add up to ", sum, ", but the length being cut is ", length,
                 "; make them add up to ", length);
}

// Gives the global indices at local positions of `held`, which are asked for in rising order.
class SegmentWalk {
 public:
  explicit SegmentWalk(const Segments& held) : next_(held.begin()), end_(held.end()) {}

  void Append(Range local, Segments& kept) {
    for (; next_ != end_ && start_ < local.end; start_ += next_++->size()) {
      const Range part{next_->begin + std::clamp<int64_t>(local.begin - start_, 0, next_->size()),
                       next_->begin + std::min(local.end - start_, next_->size())};
      if (!part.empty() && !kept.empty() && kept.back().end == part.begin) {
        kept.back().end = part.end;
      } else if (!part.empty()) {
        kept.push_back(part);
      }
      if (part.end < next_->end) return;
    }
  }

 private:
  const Range* next_;
  const Range* const end_;
  // The local position of `next_`.
  int64_t start_ = 0;
};

}  // namespace

int64_t TotalLength(const Segments& segments) {
  int64_t length = 0;
  for (const Range& segment : segments) length += segment.size();
  return length;
}

Cut::Cut(int axis, int64_t parts, const Shard& shard) : axis(axis), parts(parts), shard(&shard) {
  uint64_t start = 0;  // Unsigned, because the sizes are not checked yet.
  for (const int64_t size : shard.sizes) {
    starts.push_back(static_cast<int64_t>(std::exchange(start, start + size)));
  }
}

absl::Status Cut::CheckOptions() const {
  const auto below = [](const std::vector<int64_t>& values, int64_t least) {
    return !values.empty() && std::ranges::min(values) < least;
  };
  if (below(shard->sizes, 0) || below(shard->sections, 0)) {
    return Invalid("a size or section is negative; use 0 or more");
  }
  if (below(shard->unit, 1)) return Invalid("a unit is less than 1; use 1 or more");
  if (shard->split == SplitRule::kZigzag && !shard->repeat.empty())
    return Invalid("split zigzag can't be combined with repeat; keep one or the other");
  if (!shard->sizes.empty()) {
    if (*shard != Shard{.dim = shard->dim, .sizes = shard->sizes}) {
      return Invalid(
          "sizes can't be combined with split, sections, unit or repeat; keep one or the other");
    }
    if (std::ssize(shard->sizes) != parts) {
      return Invalid(Counted(parts, "rank"), " can't take ",
                     Counted(std::ssize(shard->sizes), "size"), "; give one size per rank");
    }
  }
  for (const auto& [name, count] :
       {std::pair{"unit", shard->unit.size()}, {"repeat", shard->repeat.size()}}) {
    if (count > 1 && count != shard->sections.size()) {
      return Invalid(name, " has ", count, " values for ",
                     Counted(std::ssize(shard->sections), "section"),
                     "; give one, or one per section");
    }
  }
  return absl::OkStatus();
}

bool Cut::is_picky() const {
  return !shard->sizes.empty() || !shard->sections.empty() || shard->split == SplitRule::kNonEmpty;
}

absl::Status Cut::CheckLength(int64_t length) const {
  DT_RETURN_IF_ERROR(CheckSum(shard->sizes, "sizes", length));
  DT_RETURN_IF_ERROR(CheckSum(shard->sections, "sections", length));
  for (size_t index = 0; shard->split == SplitRule::kNonEmpty && index < SectionCount(*shard);
       ++index) {
    const Section section(*shard, index, length);
    if (section.units < parts && !section.RepeatsOver(parts)) {
      return Invalid("split nonempty can't share ",
                     Counted(section.units, section.unit == 1 ? "element" : "unit"), " among ",
                     parts, " ranks; use fewer ranks, or split chunk or even");
    }
  }
  return absl::OkStatus();
}

Segments Cut::Apply(const Segments& held, int64_t index) const {
  Segments kept;
  SegmentWalk walk(held);
  if (!shard->sizes.empty()) {
    walk.Append({starts[index], starts[index] + shard->sizes[index]}, kept);
    return kept;
  }
  const int64_t length = TotalLength(held);
  int64_t start = 0;
  for (size_t number = 0; number < SectionCount(*shard); ++number) {
    const Section section(*shard, number, length);
    const auto keep = [&](int64_t count, int64_t which) {
      const Range part = section.Part(shard->split, count, which);
      walk.Append({start + part.begin, start + part.end}, kept);
    };
    if (shard->split == SplitRule::kZigzag) {
      keep(2 * parts, index);
      keep(2 * parts, 2 * parts - 1 - index);
    } else {
      keep(parts, index);
    }
    start += section.length;
  }
  return kept;
}

}  // namespace dtensor
