#include "dtensor/checkpoint/internal/storage/flat_values.h"

#include <algorithm>

#include "dtensor/checkpoint/internal/storage/strided_read.h"

namespace dtensor::checkpoint {
namespace {

class FlatValues final : public Values {
 public:
  FlatValues(const ExtentStore& store, Shape shape, std::vector<FlatRun> runs, bool counts)
      : store_(store), shape_(std::move(shape)), runs_(std::move(runs)), counts_(counts) {
    for (const FlatRun& run : runs_) firsts_.push_back(firsts_.back() + run.length);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& given) const override {
    Reading reading = given;
    reading.counts &= counts_;
    const Box whole = Box::Whole(shape_);
    const Dims strides = ContiguousStrides(shape_);
    const int64_t first = DistanceTo(box, whole, strides), end = first + SpanOf(box.sizes, strides);
    absl::Status status;
    for (size_t at = std::ranges::upper_bound(firsts_, first) - firsts_.begin() - 1;
         firsts_[at] < end && status.ok(); ++at) {
      const Range spanned{std::max(first, firsts_[at]), std::min(end, firsts_[at + 1])};
      ForEachBoxOfRange(whole, spanned, [&](const Box& held) {
        const Box part = Intersect(held, box);
        if (part.empty() || !status.ok()) return;
        const int64_t start = runs_[at].start + DistanceTo(part, whole, strides) - firsts_[at];
        status = ReadStrided(store_, {runs_[at].extent, start, part.sizes, strides},
                             to.Part(part, box), reading);
      });
    }
    return status;
  }

  Hints hints() const override { return {}; }

 private:
  const ExtentStore& store_;
  const Shape shape_;
  const std::vector<FlatRun> runs_;
  const bool counts_;
  // The first element of each run, and then their count.
  std::vector<int64_t> firsts_ = {0};
};

}  // namespace

SharedValues MakeFlatValues(const ExtentStore& store, Shape shape, std::vector<FlatRun> runs,
                            bool counts) {
  return std::make_shared<FlatValues>(store, std::move(shape), std::move(runs), counts);
}

}  // namespace dtensor::checkpoint
