#include "dtensor/models/box_map.h"

#include <algorithm>
#include <numeric>
#include <variant>

namespace dtensor {
namespace {

using VisitPart = absl::FunctionRef<void(const BoxMap::Part&)>;

// The same box of the source.
BoxMap::Part InPlace(const Box& box, int source = 0) {
  BoxMap::Part part{box, source, box, Dims(box.ndim())};
  std::iota(part.dims.begin(), part.dims.end(), 0);
  return part;
}

struct IdentityStep {
  void Visit(const Box& box, VisitPart visit) const { visit(InPlace(box, source)); }

  int source;
};

struct CastStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part = InPlace(box);
    part.casts = {dtype};
    visit(part);
  }

  DType dtype;
};

struct JoinStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part = InPlace(box);
    for (size_t at = std::ranges::upper_bound(starts, box.offsets[dim]) - starts.begin() - 1;
         at < stretches.size() && starts[at] < box.end(dim); ++at) {
      const Range range{std::max(starts[at], box.offsets[dim]),
                        std::min(starts[at + 1], box.end(dim))};
      if (range.empty()) continue;
      part.source = stretches[at].source;
      part.box.offsets[dim] = range.begin;
      part.from.offsets[dim] = range.begin - starts[at] + stretches[at].first;
      part.box.sizes[dim] = part.from.sizes[dim] = range.size();
      visit(part);
    }
  }

  std::vector<BoxMap::Stretch> stretches;
  int dim;
  std::vector<int64_t> starts = {0};
};

struct StackStep {
  static void Visit(const Box& box, VisitPart visit) {
    BoxMap::Part part = InPlace(box);
    part.box.sizes[0] = 1;
    for (Dims* each : {&part.from.offsets, &part.from.sizes, &part.dims})
      each->erase(each->begin());
    for (; part.box.offsets[0] < box.end(0); ++part.box.offsets[0]) {
      part.source = static_cast<int>(part.box.offsets[0]);
      visit(part);
    }
  }
};

struct IndexStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part = InPlace(box);
    part.from.offsets.insert(part.from.offsets.begin(), index);
    part.from.sizes.insert(part.from.sizes.begin(), 1);
    part.dims.insert(part.dims.begin(), -1);
    visit(part);
  }

  int64_t index;
};

struct TransposeStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part = InPlace(box);
    for (Dims* each : {&part.from.offsets, &part.from.sizes, &part.dims})
      std::swap((*each)[dim_a], (*each)[dim_b]);
    visit(part);
  }

  int dim_a;
  int dim_b;
};

// A head is transposed: row i of its group g comes from the source's row i * groups + g.
struct RopeStep {
  void Visit(const Box& box, VisitPart visit) const {
    BoxMap::Part part = InPlace(box);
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
        part.box = last.BoxOf(part.box);
        for (int64_t& dim : part.dims) dim = dim < 0 ? dim : last.dims[dim];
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
  std::variant<IdentityStep, CastStep, JoinStep, StackStep, IndexStep, TransposeStep, RopeStep,
               ComposedStep>
      kind;
};

Box BoxMap::Part::BoxOf(const Box& inner) const {
  Box part = box;
  for (int dim = 0; dim < from.ndim(); ++dim) {
    if (dims[dim] < 0) continue;
    part.offsets[dims[dim]] += inner.offsets[dim] - from.offsets[dim];
    part.sizes[dims[dim]] = inner.sizes[dim];
  }
  return part;
}

Dims BoxMap::Part::StridesIn(DimsView result) const {
  Dims strides = dims;
  for (int64_t& each : strides) each = each < 0 ? 0 : result[each];
  return strides;
}

BoxMap::BoxMap(Step step) : step_(std::make_shared<const Step>(std::move(step))) {}

BoxMap BoxMap::Identity(int source) { return BoxMap({IdentityStep{source}}); }
BoxMap BoxMap::Stack() { return BoxMap({StackStep{}}); }
BoxMap BoxMap::Index(int64_t index) { return BoxMap({IndexStep{index}}); }
BoxMap BoxMap::Transpose(int dim_a, int dim_b) { return BoxMap({TransposeStep{dim_a, dim_b}}); }
BoxMap BoxMap::Cast(DType dtype) { return BoxMap({CastStep{dtype}}); }

BoxMap BoxMap::Join(std::vector<Stretch> stretches, int dim) {
  JoinStep step{std::move(stretches), dim};
  for (const Stretch& stretch : step.stretches)
    step.starts.push_back(step.starts.back() + stretch.length);
  return BoxMap({std::move(step)});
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
