#include "dtensor/models/box_map.h"

#include <algorithm>
#include <variant>

namespace dtensor {
namespace {

using VisitPart = absl::FunctionRef<void(const BoxMap::Part&)>;

struct IdentityStep {
  void Visit(const Box& box, VisitPart visit) const { visit({box, source, box}); }

  int source;
};

struct CastStep {
  void Visit(const Box& box, VisitPart visit) const { visit({box, 0, box, {dtype}}); }

  DType dtype;
};

struct JoinStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part{box, 0, box};
    int64_t start = 0;
    for (const BoxMap::Stretch& stretch : stretches) {
      const Range range{std::max(start, box.offsets[dim]),
                        std::min(start + stretch.length, box.end(dim))};
      if (!range.empty()) {
        part.source = stretch.source;
        part.box.offsets[dim] = range.begin;
        part.from.offsets[dim] = range.begin - start + stretch.first;
        part.box.sizes[dim] = part.from.sizes[dim] = range.size();
        visit(part);
      }
      start += stretch.length;
    }
  }

  std::vector<BoxMap::Stretch> stretches;
  int dim;
};

struct StackStep {
  static void Visit(const Box& box, VisitPart visit) {
    BoxMap::Part part{box, 0, box};
    part.box.sizes[0] = 1;
    part.from.offsets.erase(part.from.offsets.begin());
    part.from.sizes.erase(part.from.sizes.begin());
    for (; part.box.offsets[0] < box.end(0); ++part.box.offsets[0]) {
      part.source = static_cast<int>(part.box.offsets[0]);
      visit(part);
    }
  }
};

// A head is transposed: row i of its group g comes from the source's row i * groups + g.
struct RopeStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part{box, 0, box};
    part.box.sizes[0] = part.from.sizes[0] = 1;
    const int64_t group_size = head_dim / groups;
    for (int64_t row = box.offsets[0]; row < box.end(0); ++row) {
      const int64_t within = row % head_dim;
      part.box.offsets[0] = row;
      part.from.offsets[0] = row - within + within % group_size * groups + within / group_size;
      visit(part);
    }
  }

  int64_t head_dim;
  int64_t groups;
};

struct ComposedStep {
  void Visit(const Box& box, VisitPart visit) const {
    outer.ForEachPart(box, [&](const BoxMap::Part& last) {
      if (last.source == BoxMap::kZeros) return visit(last);
      sources.at(last.source).ForEachPart(last.from, [&](BoxMap::Part part) {
        const int stacked = box.ndim() - last.from.ndim();
        for (int dim = 0; dim < last.from.ndim(); ++dim)
          part.box.offsets[dim] += last.box.offsets[stacked + dim] - last.from.offsets[dim];
        part.box.offsets.insert(part.box.offsets.begin(), last.box.offsets.begin(),
                                last.box.offsets.begin() + stacked);
        part.box.sizes.insert(part.box.sizes.begin(), stacked, 1);
        part.casts.insert(part.casts.end(), last.casts.begin(), last.casts.end());
        visit(part);
      });
    });
  }

  BoxMap outer;
  std::vector<BoxMap> sources;
};

}  // namespace

struct BoxMap::Step {
  std::variant<IdentityStep, CastStep, JoinStep, StackStep, RopeStep, ComposedStep> kind;
};

BoxMap::BoxMap(Step step) : step_(std::make_shared<const Step>(std::move(step))) {}

BoxMap BoxMap::Identity(int source) { return BoxMap({IdentityStep{source}}); }
BoxMap BoxMap::Stack() { return BoxMap({StackStep{}}); }
BoxMap BoxMap::Cast(DType dtype) { return BoxMap({CastStep{dtype}}); }

BoxMap BoxMap::Join(std::vector<Stretch> stretches, int dim) {
  return BoxMap({JoinStep{std::move(stretches), dim}});
}

BoxMap BoxMap::Rope(int64_t head_dim, bool to_halves) {
  return BoxMap({RopeStep{head_dim, to_halves ? 2 : head_dim / 2}});
}

BoxMap BoxMap::Of(std::vector<BoxMap> sources) const {
  return BoxMap({ComposedStep{*this, std::move(sources)}});
}

void BoxMap::ForEachPart(const Box& box, absl::FunctionRef<void(const Part&)> visit) const {
  if (!box.empty()) std::visit([&](const auto& step) { step.Visit(box, visit); }, step_->kind);
}

}  // namespace dtensor
