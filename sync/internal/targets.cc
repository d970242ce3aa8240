#include "dtensor/sync/internal/targets.h"

#include <algorithm>
#include <map>
#include <set>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/layout_chooser.h"

namespace dtensor::sync {
namespace {

// Matches one rank's tensors.
class Matcher {
 public:
  Matcher(const Job& job, const Catalog& catalog, const SyncTensors& tensors)
      : job_(job), catalog_(catalog), items_(catalog.model().items), tensors_(tensors) {}

  absl::Status Run(const std::optional<std::string>& layout) {
    if (layout && std::ranges::any_of(tensors_, [](auto& one) { return !one.second.layout; }))
      DT_RETURN_IF_ERROR(ChooseLayouts(*layout));
    for (const auto& [name, tensor] : tensors_) {
      if (const models::Item* item = FindItem(items_, name))
        DT_RETURN_IF_ERROR(WithContext(Add(*item, tensor), "tensor " + Quoted(name)));
    }
    std::vector<std::string> missing;
    for (const auto& [name, tensor] : tensors_) {
      // A checkpoint has one name for tied weights.
      if (FindItem(items_, name) == nullptr && SharerOf(tensor.local) == nullptr)
        missing.push_back(name);
    }
    if (!missing.empty()) {
      return Invalid("the publisher has no tensor ", models::ListNames(missing),
                     "; leave it out, or give a transform that makes it");
    }
    return absl::OkStatus();
  }

  // The layout gives this rank a part of these, which it has no tensor for.
  std::vector<std::string> Lacking() const {
    std::vector<std::string> names;
    for (int index = 0; index < std::ssize(layouts_); ++index) {
      if (!taken.contains(catalog_.TwinOf(index)) &&
          NumElements(layouts_[index]->LocalShape(job_.rank())) > 0)
        names.push_back(items_[index].name);
    }
    return names;
  }

  std::vector<Target> targets;
  // Twins.
  std::set<int> taken;

 private:
  absl::Status ChooseLayouts(const std::string& text) {
    DT_ASSIGN_OR_RETURN(const auto chooser, models::LayoutChooser::Load(text, "the layout"));
    if (const int highest = chooser.Ranks().back(); highest >= job_.size())
      return Invalid("the layout has rank ", highest, ", and the job has ",
                     Counted(job_.size(), "rank"));
    std::vector<std::string> warnings;
    DT_ASSIGN_OR_RETURN(layouts_,
                        chooser.Choose(items_, catalog_.model().usable_config(), warnings));
    return absl::OkStatus();
  }

  absl::StatusOr<BoundLayout> LayoutOf(const models::Item& item, const SyncTensor& tensor) const {
    if (tensor.layout) return *tensor.layout;
    if (!layouts_.empty()) return *layouts_[&item - items_.data()];
    DT_ASSIGN_OR_RETURN(const Layout whole, Layout::Replicated({job_.rank()}));
    return BoundLayout::Create(whole, tensor.local.shape());
  }

  absl::Status Add(const models::Item& item, const SyncTensor& tensor) {
    DT_ASSIGN_OR_RETURN(const BoundLayout layout, LayoutOf(item, tensor));
    const Tensor& local = tensor.local;
    const models::Item own{.type = &TypeOf(tensor), .shape = layout.shape()};
    // Float8 is left out, since its values mean nothing without their scales.
    const bool converts = std::max(item.type->dtype, local.dtype()) <= DType::kBF16;
    if (own.shape != item.shape || (own.type != item.type && !converts)) {
      return Invalid("the publisher has ", item.Describe(), ", and this is ", own.Describe(),
                     "; make them equal, or give a ", own.shape != item.shape ? "layout or a " : "",
                     "transform");
    }
    if (layout.layout().reduction()) return Invalid("it would be Partial; use R or S(dim)");
    const Shape share = layout.LocalShape(job_.rank());
    if (share != local.shape() && NumElements(share) + local.num_elements() > 0) {
      return Invalid("it is ", ShapeToString(local.shape()),
                     " here, but the layout gives this rank ", ShapeToString(share),
                     " of the publisher's ", ShapeToString(item.shape));
    }
    const int twin = catalog_.TwinOf(static_cast<int>(&item - items_.data()));
    taken.insert(twin);
    if (local.num_elements() == 0) return absl::OkStatus();
    Target target{item, twin, layout.Pieces(job_.rank()), local.shape(), local.strides(), local};
    if (own.type != item.type) {
      DT_ASSIGN_OR_RETURN(target.item, Cast(item, local.dtype()));
    }
    return AddUnlessTied(std::move(target));
  }

  const Target* SharerOf(const Tensor& local) const {
    const auto found = by_address_.find(local.bytes());
    return found != by_address_.end() && local.num_elements() > 0 ? &targets[found->second]
                                                                  : nullptr;
  }

  absl::Status AddUnlessTied(Target target) {
    const uint64_t fingerprint = target.Fingerprint();
    if (const Target* sharer = SharerOf(target.local)) {
      if (sharer->Fingerprint() == fingerprint) return absl::OkStatus();
      return Invalid("it shares its memory with ", Quoted(sharer->item.name),
                     ", but the publisher's are not tied; drop one with a transform");
    }
    const auto [first, is_new] = by_fingerprint_.try_emplace(fingerprint, targets.size());
    by_address_[target.local.bytes()] = first->second;
    is_new ? targets.push_back(std::move(target))
           : targets[first->second].tied.push_back(target.local);
    return absl::OkStatus();
  }

  const Job& job_;
  const Catalog& catalog_;
  const std::vector<models::Item>& items_;
  const SyncTensors& tensors_;
  models::ItemLayouts layouts_;
  std::map<const std::byte*, size_t> by_address_;
  std::map<uint64_t, size_t> by_fingerprint_;
};

absl::Status NoPlaceFor(const std::vector<std::string>& names) {
  if (names.empty()) return absl::OkStatus();
  return Invalid("the publisher has ", models::ListNames(names),
                 ", which the subscriber lacks; add it, or drop it with a transform");
}

}  // namespace

uint64_t Target::Fingerprint() const {
  Hasher hasher = Hasher().Add(twin).Add(item.type->dtype).Add(shape);
  for (const Piece& piece : pieces)
    hasher.Add(piece.box.offsets).Add(piece.box.sizes).Add(piece.local_offsets);
  return hasher.value();
}

bool Target::IsSharedOutByRows() const {
  constexpr int64_t kSmallestShare = 256 << 10;
  return shape.size() == item.shape.size() && !shape.empty() && replicas.size() > 1 &&
         NumElements(shape) * item.type->size() >= kSmallestShare * std::ssize(replicas);
}

Range Target::ShareOf(size_t position) const {
  const int64_t count = std::ssize(replicas);
  return EvenPart(IsSharedOutByRows() ? shape[0] : 1, count,
                  (static_cast<int64_t>(position) + twin) % count);
}

absl::StatusOr<std::vector<Target>> MatchTargets(const Job& job, const Catalog& catalog,
                                                 const SyncTensors& tensors,
                                                 const std::optional<std::string>& layout,
                                                 bool relays) {
  Matcher matcher(job, catalog, tensors);
  DT_RETURN_IF_ERROR(job.Together([&] {
    OrThrow(matcher.Run(layout));
    return NoPlaceFor(matcher.Lacking());
  }));
  std::vector<uint64_t> fingerprints;
  std::map<uint64_t, Target*> by_fingerprint;
  for (Target& target : matcher.targets) {
    if (relays) by_fingerprint[fingerprints.emplace_back(target.Fingerprint())] = &target;
  }
  const std::vector<int> own(matcher.taken.begin(), matcher.taken.end());
  DT_ASSIGN_OR_RETURN(const auto all, job.Gather(Encoder().List(own).List(fingerprints).Take()));

  const std::vector<models::Item>& items = catalog.model().items;
  std::vector<bool> is_taken(items.size());
  for (int rank = 0; rank < job.size(); ++rank) {
    Decoder from(all[rank]);
    for (const int twin : from.List<std::vector<int>>()) is_taken[twin] = true;
    for (const uint64_t fingerprint : from.List<std::vector<uint64_t>>()) {
      if (const auto found = by_fingerprint.find(fingerprint); found != by_fingerprint.end())
        found->second->replicas.push_back(rank);
    }
  }
  std::vector<std::string> extra;
  for (int index = 0; index < std::ssize(items); ++index) {
    if (!is_taken[catalog.TwinOf(index)]) extra.push_back(items[index].name);
  }
  DT_RETURN_IF_ERROR(NoPlaceFor(extra));
  return std::move(matcher.targets);
}

absl::Status CheckWritable(const SyncTensors& tensors) {
  std::multimap<int64_t, const SyncTensors::value_type*> by_address;
  for (const auto& entry : tensors) {
    const Tensor& local = entry.second.local;
    if (local.num_elements() == 0) continue;
    if (MayOverlapItself(local))
      return Invalid("tensor ", Quoted(entry.first), " is expanded, and can't be written to");
    by_address.emplace(AddressRange(local).begin, &entry);
  }
  const SyncTensors::value_type* before = nullptr;
  for (const auto& [address, entry] : by_address) {
    if (before != nullptr && MayOverlap(before->second.local, entry->second.local) &&
        !AreOneView(before->second.local, entry->second.local)) {
      return Invalid(
          "tensors ", Quoted(before->first), " and ", Quoted(entry->first),
          " overlap in memory, or are interleaved; give the tensor that they are views of");
    }
    before = entry;
  }
  return absl::OkStatus();
}

}  // namespace dtensor::sync
