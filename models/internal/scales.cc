#include "dtensor/models/internal/scales.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"

namespace dtensor::models {
namespace {

constexpr int64_t kUsualBlock = 128;

// Only the last two dims have blocks. Any before them number experts.
Dims LikelyBlocksOfDim(DimsView weight, int dim, const ModelConfig* config) {
  const int from_end = static_cast<int>(weight.size()) - 1 - dim;
  const int64_t whole = std::max<int64_t>(weight[dim], 1);
  if (from_end >= 2) return {1, whole};
  const auto given = config != nullptr ? config->ScaleBlock(from_end) : std::nullopt;
  return {given.value_or(kUsualBlock), 1, whole};
}

Shard InBlocks(Shard shard, int64_t block) {
  for (std::vector<int64_t>* lengths : {&shard.sizes, &shard.sections, &shard.unit}) {
    for (int64_t& length : *lengths) length = BlockCount(length, block);
  }
  return shard;
}

// The scales that a box of the weight needs.
Box InBlocks(const Box& box, const Blocks& blocks, size_t ndim) {
  Box scaled;
  for (int dim = 0; dim < static_cast<int>(ndim); ++dim) {
    scaled.offsets.push_back(box.offsets[dim] / blocks[dim]);
    scaled.sizes.push_back(
        box.sizes[dim] == 0 ? 0 : BlockCount(box.end(dim), blocks[dim]) - scaled.offsets.back());
  }
  return scaled;
}

absl::StatusOr<Layout> InBlocks(const Layout& layout, const Blocks& blocks, DimsView scales) {
  const auto is_cut = [&](size_t dim) {
    return dim < scales.size() && (scales[dim] != 1 || blocks[dim] == 1);
  };
  Layout::Spec spec = layout.spec();
  if (auto* mesh = std::get_if<MeshSpec>(&spec)) {
    for (Placement& placement : mesh->placements) {
      const auto* shard = std::get_if<Shard>(&placement);
      if (shard == nullptr) continue;
      placement =
          is_cut(shard->dim) ? Placement(InBlocks(*shard, blocks[shard->dim])) : Replicate{};
    }
  } else if (auto* listed = std::get_if<EnumerableSpec>(&spec)) {
    for (EnumerableSpec::Entry& entry : listed->shards) {
      entry.box = InBlocks(entry.box, blocks, scales.size());
    }
  } else if (const auto* chunks = std::get_if<ChunkSpec>(&spec);
             chunks != nullptr ? !is_cut(chunks->dim) : NumElements(scales) == 1) {
    return Layout::Replicated(layout.ranks());
  }
  return Layout::Create(std::move(spec));
}

// The indices of one dim that a rank holds, in order, as runs that don't touch.
std::vector<Range> HeldRuns(const std::vector<Piece>& pieces, int dim) {
  std::vector<Range> runs;
  int64_t length = 0;
  for (const Piece& piece : pieces) {
    if (piece.local_offsets[dim] != length) continue;
    length += piece.box.sizes[dim];
    if (!runs.empty() && runs.back().end == piece.box.offsets[dim]) {
      runs.back().end = piece.box.end(dim);
    } else {
      runs.push_back({piece.box.offsets[dim], piece.box.end(dim)});
    }
  }
  return runs;
}

absl::Status CheckCutsAreBetweenBlocks(const BoundLayout& weight, const Blocks& blocks) {
  for (const int rank : weight.layout().ranks()) {
    for (const Piece& piece : weight.Pieces(rank)) {
      for (int dim = 0; dim < piece.box.ndim(); ++dim) {
        const int64_t start = piece.box.offsets[dim];
        if (blocks[dim] >= weight.shape()[dim] || start % blocks[dim] == 0) continue;
        return Invalid(
            "it is cut at ", start, " on dim ", dim, ", inside a scale block of ", blocks[dim],
            "; use fewer ranks, or a JSON layout whose shard has \"unit\": ", blocks[dim]);
      }
    }
  }
  return absl::OkStatus();
}

bool HoldsMatchingBlocks(const BoundLayout& weight, const Blocks& blocks,
                         const BoundLayout& scales) {
  for (const int rank : weight.layout().ranks()) {
    const std::vector<Piece> pieces = weight.Pieces(rank);
    if (pieces.empty()) continue;
    const std::vector<Piece> scale_pieces = scales.Pieces(rank);
    for (int dim = 0; dim < std::ssize(scales.shape()); ++dim) {
      std::vector<Range> needed = {{0, 1}};
      if (scales.shape()[dim] != 1) {
        needed = HeldRuns(pieces, dim);
        for (Range& run : needed) run = {run.begin / blocks[dim], BlockCount(run.end, blocks[dim])};
      }
      if (HeldRuns(scale_pieces, dim) != needed) return false;
    }
  }
  return true;
}

}  // namespace

std::optional<std::string_view> ScaledWeightName(std::string_view name) {
  for (const std::string_view suffix : kScaleSuffixes) {
    if (absl::ConsumeSuffix(&name, suffix)) return name;
  }
  return std::nullopt;
}

Box BlocksOf(const Box& box, const Blocks& blocks) { return InBlocks(box, blocks, box.ndim()); }

Box ElementsOf(const Box& scales, const Blocks& blocks, DimsView weight) {
  Box box = scales;
  for (int dim = 0; dim < box.ndim(); ++dim) {
    box.offsets[dim] *= blocks[dim];
    box.sizes[dim] = std::min(scales.end(dim) * blocks[dim], weight[dim]) - box.offsets[dim];
  }
  return box;
}

void ForEachRunInBlock(const Box& box, const Blocks& blocks,
                       absl::FunctionRef<void(Range run, int64_t block)> visit) {
  if (box.ndim() == 0) return visit({0, 1}, 0);
  const Box met = BlocksOf(box, blocks);
  const Dims strides = ContiguousStrides(met.sizes);
  const int last = box.ndim() - 1;
  const int64_t width = box.sizes[last];
  for (int64_t row = 0; row < box.volume(); row += width) {
    const Dims index = box.IndexAt(row);
    int64_t block = 0;
    for (int dim = 0; dim < last; ++dim)
      block += (index[dim] / blocks[dim] - met.offsets[dim]) * strides[dim];
    int64_t end = blocks[last] - index[last] % blocks[last];
    for (int64_t at = 0; at < width; at = std::exchange(end, end + blocks[last]))
      visit({row + at, row + std::min(end, width)}, block++);
  }
}

std::vector<Blocks> LikelyBlocks(DimsView weight, const ModelConfig* config) {
  constexpr size_t kMostChoices = 256;
  std::vector<Blocks> choices = {{}};
  for (int dim = 0; dim < std::ssize(weight); ++dim) {
    std::vector<Blocks> longer;
    for (const Blocks& choice : choices) {
      for (const int64_t block : LikelyBlocksOfDim(weight, dim, config)) {
        if (longer.size() < kMostChoices) longer.emplace_back(choice).push_back(block);
      }
    }
    choices = std::move(longer);
  }
  return choices;
}

std::optional<Shape> ShapeOfScales(DimsView weight, const Blocks& blocks, size_t ndim) {
  Shape shape;
  for (size_t dim = 0; dim < weight.size(); ++dim) {
    shape.push_back(BlockCount(weight[dim], blocks[dim]));
  }
  while (shape.size() > ndim && shape.back() == 1) shape.pop_back();
  return shape.size() == ndim ? std::optional(shape) : std::nullopt;
}

std::optional<Blocks> FindBlocks(DimsView weight, const Item& scales, const ModelConfig* config) {
  const Shape& counts = scales.shape;
  if (counts.size() > weight.size()) return std::nullopt;
  if (scales.blocks.size() == weight.size() &&
      ShapeOfScales(weight, scales.blocks, counts.size()) == counts)
    return scales.blocks;
  Blocks blocks;
  for (int dim = 0; dim < std::ssize(weight); ++dim) {
    const int64_t count = dim < std::ssize(counts) ? counts[dim] : 1;
    Dims likely = LikelyBlocksOfDim(weight, dim, config);
    if (count > 0 && weight[dim] > 0 && weight[dim] % count == 0) {
      likely.push_back(weight[dim] / count);
    }
    const auto* found = std::ranges::find(
        likely, count, [&](int64_t block) { return BlockCount(weight[dim], block); });
    if (found == likely.end()) return std::nullopt;
    blocks.push_back(*found);
  }
  return blocks;
}

absl::StatusOr<BoundLayout> LayoutOfScales(const BoundLayout& weight, const Blocks& blocks,
                                           DimsView scales) {
  if (weight.shape() == scales) return weight;
  const bool is_one_scale = NumElements(scales) == 1;
  if (std::holds_alternative<FlatSpec>(weight.layout().spec()) && !is_one_scale) {
    return Invalid("a flat layout cuts through its scale blocks; use a mesh with placements");
  }
  DT_RETURN_IF_ERROR(CheckCutsAreBetweenBlocks(weight, blocks));
  if (const auto layout = InBlocks(weight.layout(), blocks, scales); layout.ok()) {
    absl::StatusOr<BoundLayout> bound = BoundLayout::Create(*layout, scales);
    if (bound.ok() && (is_one_scale || HoldsMatchingBlocks(weight, blocks, *bound))) return bound;
  }
  return Invalid("its scale blocks of ", ShapeToString(blocks),
                 " can't be cut as it is; give its shards a \"unit\" of whole blocks");
}

}  // namespace dtensor::models
