#include "dtensor/models/internal/reshaping.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/scales.h"
#include "dtensor/models/internal/views.h"

namespace dtensor::models {
namespace {

constexpr int64_t kShared = 0;

std::string SuffixOf(const Family& family, size_t member) {
  return family[member].name.substr(family.front().name.size());
}

// How many of the weight's indices along `dim` share one element of a member: 1 for the weight
// itself, and kShared for a scale that is for all of them, however many there are.
absl::StatusOr<int64_t> BlockAlong(const Family& family, size_t member, int dim,
                                   const ModelConfig* config) {
  DT_RETURN_IF_ERROR(family[member].problem);
  const Shape& weight = family.front().shape;
  const Shape& scales = family[member].shape;
  if (dim >= std::ssize(scales)) return kShared;
  // Such as input_scale, or an optimiser's step.
  const std::string& name = family.front().name;
  if (member == 0)
    return NumElements(weight) == 1 && (name.ends_with("_scale") || name.ends_with(".step"))
               ? kShared
               : 1;
  const std::optional<Blocks> blocks = FindBlocks(weight, family[member], config);
  if (!blocks) {
    return Invalid("the scales ", Quoted(family[member].name), " of ", ShapeToString(scales),
                   " fit no blocks of its ", ShapeToString(weight));
  }
  if (scales[dim] != 1 || weight[dim] == 1 || !family[member].blocks.empty()) return (*blocks)[dim];
  const bool is_one_usual_block = SuffixOf(family, member) == kScaleSuffixes[0] &&
                                  (*blocks)[dim] == LikelyBlocks(weight, config).front()[dim];
  return is_one_usual_block ? (*blocks)[dim] : kShared;
}

absl::StatusOr<int> DimOf(const Family& family, int dim) {
  const Item& item = family.front();
  if (item.shape.empty()) return 0;
  DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, item.shape));
  // Sizes would count the packs, where they are meant to count values.
  if (item.type->packed == 1 || dim + 1 < std::ssize(item.shape)) return dim;
  return Invalid("its last dim is packed, as ", item.type->name, ", and can only be carried");
}

absl::Status CheckBetweenBlocks(const Item& scales, int64_t position, int64_t block) {
  if (position % block == 0) return absl::OkStatus();
  return Invalid("the parts meet at ", position, ", inside a block of ", block, " of the scales ",
                 Quoted(scales.name));
}

absl::StatusOr<int64_t> GroupLength(int64_t length, int64_t groups) {
  if (length % groups == 0) return length / groups;
  return Invalid("a part of ", length, " doesn't make ", groups, " equal groups");
}

absl::StatusOr<Item> Join(Item like, std::string name, const std::vector<Stretch>& stretches,
                          int dim) {
  like.shape[dim] = 0;
  for (const Stretch& stretch : stretches) {
    if (__builtin_add_overflow(like.shape[dim], stretch.length, &like.shape[dim])) {
      return Invalid("its size would overflow");
    }
  }
  DT_RETURN_IF_ERROR(like.type->CheckShape(like.shape));
  like.values = JoinedView(stretches, dim);
  // A layout suits the same tensor at another length, but not one that is fused or split.
  if (like.layout && (name != like.name || !BoundLayout::Create(*like.layout, like.shape).ok()))
    like.layout.reset();
  like.Rename(std::move(name));
  return like;
}

absl::StatusOr<Item> FuseMember(const std::vector<Family>& parts, size_t member, std::string name,
                                int dim, int64_t groups, const ModelConfig* config) {
  Item first = parts.front()[member];
  DT_ASSIGN_OR_RETURN(const int64_t block, BlockAlong(parts.front(), member, dim, config));
  std::vector<SharedValues> copies;
  for (const Family& part : parts) {
    const Item& item = part[member];
    Shape comparable = item.shape;
    if (block != kShared && comparable.size() == first.shape.size()) {
      comparable[dim] = first.shape[dim];
    }
    if (item.type != first.type || comparable != first.shape) {
      return Invalid(Quoted(item.name), " is ", item.Describe(), ", which doesn't go with the ",
                     first.Describe(), " of ", Quoted(first.name));
    }
    DT_ASSIGN_OR_RETURN(const int64_t own_block, BlockAlong(part, member, dim, config));
    if (own_block != block) {
      return Invalid(Quoted(item.name), " and ", Quoted(first.name), " have different blocks");
    }
    copies.push_back(item.values);
  }
  if (block != kShared) {
    std::vector<Stretch> stretches;
    for (int64_t group = 0, position = 0; group < groups; ++group) {
      for (const Family& part : parts) {
        DT_ASSIGN_OR_RETURN(const int64_t length, GroupLength(part.front().shape[dim], groups));
        DT_RETURN_IF_ERROR(CheckBetweenBlocks(part[member], position, block));
        stretches.push_back(
            {part[member].values, group * length / block, BlockCount(length, block)});
        position += length;
      }
    }
    return Join(std::move(first), std::move(name), stretches, dim);
  }
  first.values = AgreedView(
      std::move(copies), first.shape,
      absl::StrCat("fuse: ", Quoted(first.name), " differs from its like in another part, and ",
                   Quoted(name), " can hold only one; leave them unfused"));
  first.Rename(std::move(name));
  return first;
}

absl::Status CheckScalesAreAlike(const std::vector<Family>& parts) {
  const Family& first = parts.front();
  for (const Family& part : parts) {
    for (size_t member = 0; member < first.size(); ++member) {
      if (part.size() == first.size() && SuffixOf(part, member) == SuffixOf(first, member))
        continue;
      return Invalid("it and ", Quoted(part.front().name), " don't have the same kind of scales");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Item> StackMember(const std::vector<Family>& parts, size_t member,
                                 std::string name) {
  Item stacked = parts.front()[member];
  std::vector<SharedValues> layers;
  for (const Family& part : parts) {
    const Item& item = part[member];
    DT_RETURN_IF_ERROR(item.problem);
    if (item.type != stacked.type || item.shape != stacked.shape || item.blocks != stacked.blocks) {
      return Invalid(Quoted(item.name), " is ", item.Describe(), ", which doesn't go with the ",
                     stacked.Describe(), " of ", Quoted(stacked.name));
    }
    layers.push_back(item.values);
  }
  // An optimiser has one count of steps for a parameter.
  if (stacked.name.ends_with(".step") && NumElements(stacked.shape) == 1) {
    stacked.values = AgreedView(
        std::move(layers), stacked.shape,
        absl::StrCat("stack: ", Quoted(stacked.name), " differs from its like in another part"));
  } else {
    stacked.shape.insert(stacked.shape.begin(), std::ssize(parts));
    DT_RETURN_IF_ERROR(stacked.type->CheckShape(stacked.shape));
    if (!stacked.blocks.empty()) stacked.blocks.insert(stacked.blocks.begin(), 1);
    if (stacked.resized) ++stacked.resized->first;
    stacked.values = StackedView(std::move(layers));
    stacked.layout.reset();
  }
  stacked.Rename(std::move(name));
  return stacked;
}

// Cuts the family short along `dim`, or lengthens it with zeros.
absl::StatusOr<Family> Resize(const Family& family, int dim, int64_t length,
                              const ModelConfig* config) {
  if (length == family.front().shape[dim]) return family;
  Family resized = family;
  for (size_t member = 0; member < family.size(); ++member) {
    const Item& item = family[member];
    DT_ASSIGN_OR_RETURN(const int64_t block, BlockAlong(family, member, dim, config));
    if (block == kShared) continue;
    const int64_t count = BlockCount(length, block);
    const int64_t kept = std::min(count, item.shape[dim]);
    DT_ASSIGN_OR_RETURN(
        resized[member],
        Join(item, item.name, {{item.values, 0, kept}, {nullptr, 0, count - kept}}, dim));
  }
  const auto& earlier = family.front().resized;
  if (!earlier || earlier->first != dim) resized.front().resized = {dim, family.front().shape[dim]};
  return resized;
}

}  // namespace

const Item* WeightOf(const Item& item, const std::vector<Item>& items) {
  const std::optional<std::string_view> name = ScaledWeightName(item.name);
  const Item* weight = name && item.is_tensor() ? FindItem(items, *name) : nullptr;
  const bool is_scaled = weight != nullptr && weight->is_tensor() &&
                         (weight->type->size() == 1 || name->ends_with("weight"));
  return is_scaled ? weight : nullptr;
}

std::vector<const Item*> PossibleScalesOf(const Item& weight, const std::vector<Item>& items) {
  const std::string_view module =
      std::string_view(weight.name).substr(0, weight.name.rfind('.') + 1);
  const std::string_view leaf = std::string_view(weight.name).substr(module.size());
  std::vector<const Item*> scales;
  if (!leaf.ends_with("weight")) return scales;
  for (auto item = std::ranges::lower_bound(items, module, {}, &Item::name);
       item != items.end() && item->name.starts_with(module); ++item) {
    const std::string_view rest = std::string_view(item->name).substr(module.size());
    const bool is_of_weight = rest.starts_with(leaf) || rest.ends_with("scale_weight");
    if (&*item != &weight && item->is_tensor() &&
        (rest == "scale" || rest == "scales" || (is_of_weight && absl::StrContains(rest, "scale"))))
      scales.push_back(&*item);
  }
  return scales;
}

Family FamilyOf(const Item& weight, const std::vector<Item>& items) {
  Family family = {weight};
  for (const std::string_view suffix : kScaleSuffixes) {
    const Item* scales = FindItem(items, absl::StrCat(weight.name, suffix));
    if (scales != nullptr && WeightOf(*scales, items) != nullptr) family.push_back(*scales);
  }
  return family;
}

absl::StatusOr<Family> Fuse(const std::vector<Family>& parts, const std::string& name, int dim,
                            int64_t groups, const ModelConfig* config) {
  const Family& first = parts.front();
  DT_ASSIGN_OR_RETURN(dim, DimOf(first, dim));
  DT_RETURN_IF_ERROR(CheckScalesAreAlike(parts));
  Family fused;
  for (size_t member = 0; member < first.size(); ++member) {
    DT_ASSIGN_OR_RETURN(
        fused.emplace_back(),
        FuseMember(parts, member, name + SuffixOf(first, member), dim, groups, config));
  }
  return fused;
}

absl::StatusOr<Family> Stack(const std::vector<Family>& parts, const std::string& name) {
  DT_RETURN_IF_ERROR(CheckScalesAreAlike(parts));
  Family stacked;
  for (size_t member = 0; member < parts.front().size(); ++member) {
    DT_ASSIGN_OR_RETURN(stacked.emplace_back(),
                        StackMember(parts, member, name + SuffixOf(parts.front(), member)));
  }
  return stacked;
}

absl::StatusOr<std::vector<Family>> Unstack(const Family& whole,
                                            const std::vector<std::string>& names) {
  std::vector<Family> parts(names.size());
  for (size_t member = 0; member < whole.size(); ++member) {
    const Item& item = whole[member];
    DT_RETURN_IF_ERROR(item.problem);
    // Such as one scale for all, or an optimiser's count of steps.
    const bool is_shared =
        item.shape.empty() || (item.name.ends_with(".step") && item.shape == Shape{1});
    if (!is_shared && item.shape[0] != 1 && item.shape[0] != std::ssize(names)) {
      return Invalid(Quoted(item.name), " is ", item.Describe(), ", which doesn't make ",
                     names.size(), " parts");
    }
    if (item.shape.size() == 1) DT_RETURN_IF_ERROR(DimOf({item}, 0).status());
    for (int64_t index = 0; index < std::ssize(names); ++index) {
      Item& part = parts[index].emplace_back(item);
      part.Rename(names[index] + SuffixOf(whole, member));
      if (is_shared) continue;
      part.shape.erase(part.shape.begin());
      if (!part.blocks.empty()) part.blocks.erase(part.blocks.begin());
      if (part.resized && part.resized->first-- == 0) part.resized.reset();
      part.values = IndexedView(item.values, item.shape[0] == 1 ? 0 : index);
      part.layout.reset();
      part.stored_as = nullptr;
    }
  }
  return parts;
}

absl::StatusOr<Family> Transpose(Family family, int dim_a, int dim_b, const ModelConfig* config) {
  const Shape before = family.front().shape;
  if (before.empty()) return family;
  DT_ASSIGN_OR_RETURN(dim_a, DimOf(family, dim_a));
  DT_ASSIGN_OR_RETURN(dim_b, DimOf(family, dim_b));
  for (Item& item : family) {
    DT_RETURN_IF_ERROR(item.problem);
    const bool is_scales = &item != &family.front();
    std::optional<Blocks> blocks = FindBlocks(before, item, config);
    if (!item.blocks.empty()) std::swap(item.blocks[dim_a], item.blocks[dim_b]);
    if (is_scales && NumElements(item.shape) == 1) continue;
    if (std::max(dim_a, dim_b) < std::ssize(item.shape)) {
      std::swap(item.shape[dim_a], item.shape[dim_b]);
      item.values = TransposedView(item.values, dim_a, dim_b);
      item.layout.reset();
      if (auto& resized = item.resized;
          resized && (resized->first == dim_a || resized->first == dim_b))
        resized->first = dim_a + dim_b - resized->first;
      if (!is_scales) continue;
      if (blocks) std::swap((*blocks)[dim_a], (*blocks)[dim_b]);
      if (blocks && blocks == FindBlocks(family.front().shape, item, config)) continue;
    }
    return Invalid("the scales ", Quoted(item.name),
                   " would be misread afterwards; apply them with a cast in an earlier step");
  }
  return family;
}

absl::StatusOr<std::vector<Family>> Unfuse(const Family& whole,
                                           const std::vector<std::string>& names, int dim,
                                           std::vector<int64_t> sizes, int64_t groups,
                                           const ModelConfig* config) {
  DT_ASSIGN_OR_RETURN(dim, DimOf(whole, dim));
  DT_ASSIGN_OR_RETURN(const int64_t own_block, BlockAlong(whole, 0, dim, config));
  if (own_block != kShared) {
    const int64_t length = whole.front().shape[dim];
    if (sizes.empty()) sizes.assign(names.size(), length / std::ssize(names));
    int64_t left = length;
    for (const int64_t size : sizes) left = left < size ? -1 : left - size;
    if (left != 0) {
      return Invalid("parts of ", ShapeToString(sizes), " don't add up to the ", length,
                     " of its dim ", dim, "; give sizes that do");
    }
  }
  std::vector<Family> parts(names.size());
  for (size_t member = 0; member < whole.size(); ++member) {
    const Item& item = whole[member];
    DT_ASSIGN_OR_RETURN(const int64_t block, BlockAlong(whole, member, dim, config));
    std::vector<std::vector<Stretch>> stretches(names.size());
    for (int64_t group = 0, position = 0; group < groups && block != kShared; ++group) {
      for (size_t part = 0; part < names.size(); ++part) {
        DT_ASSIGN_OR_RETURN(const int64_t length, GroupLength(sizes[part], groups));
        DT_RETURN_IF_ERROR(CheckBetweenBlocks(item, position, block));
        stretches[part].push_back({item.values, position / block, BlockCount(length, block)});
        position += length;
      }
    }
    for (size_t part = 0; part < names.size(); ++part) {
      std::string name = names[part] + SuffixOf(whole, member);
      if (block == kShared) {
        parts[part].emplace_back(item).Rename(std::move(name));
        continue;
      }
      DT_ASSIGN_OR_RETURN(parts[part].emplace_back(),
                          Join(item, std::move(name), stretches[part], dim));
    }
  }
  return parts;
}

absl::StatusOr<Family> Pad(Family family, int dim, int64_t multiple, const ModelConfig* config) {
  if (multiple < 1) return Invalid("the multiple is 0; use 1 or more");
  if (family.front().shape.empty()) return family;
  DT_ASSIGN_OR_RETURN(dim, DimOf(family, dim));
  int64_t length = 0;
  if (__builtin_mul_overflow(BlockCount(family.front().shape[dim], multiple), multiple, &length)) {
    return Invalid("its size would overflow");
  }
  return Resize(family, dim, length, config);
}

absl::StatusOr<Family> Trim(Family family, int dim, int64_t size, const ModelConfig* config) {
  if (family.front().shape.empty()) return family;
  DT_ASSIGN_OR_RETURN(dim, DimOf(family, dim));
  if (size > family.front().shape[dim]) {
    return Invalid("its dim ", dim, " has only ", family.front().shape[dim], ", fewer than ", size);
  }
  return Resize(family, dim, size, config);
}

absl::StatusOr<Family> Rope(Family family, int64_t head_dim, bool to_halves,
                            const ModelConfig* config) {
  if (head_dim < 2 || head_dim % 2 != 0) {
    return Invalid("head_dim is ", head_dim, "; rotary heads have an even size");
  }
  if (NumElements(family.front().shape) == 1) return family;
  if (family.front().shape[0] % head_dim != 0) {
    return Invalid("its ", family.front().shape[0], " rows are not whole heads of ", head_dim);
  }
  for (size_t member = 0; member < family.size(); ++member) {
    Item& item = family[member];
    DT_ASSIGN_OR_RETURN(const int64_t block, BlockAlong(family, member, 0, config));
    if (block == 1) {
      item.values = RopeView(item.values, head_dim, to_halves);
    } else if (block % head_dim != 0 && item.shape[0] != 1) {
      return Invalid("heads of ", head_dim, " rows would move between the blocks of ", block,
                     " of the scales ", Quoted(item.name));
    }
  }
  return family;
}

}  // namespace dtensor::models
