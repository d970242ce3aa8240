#include "dtensor/sync/internal/describing.h"

#include <algorithm>
#include <map>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/models/internal/layout_chooser.h"

namespace dtensor::sync {
namespace {

// A tensor, as some ranks have it.
struct Holding {
  const std::vector<int>* ranks;
  const models::StoredType* type;
  std::optional<BoundLayout> layout = std::nullopt;
  // Without a layout.
  Shape local_shape = {};
  // The first name with the same memory. Empty if there are no elements to tell by.
  std::string holder = {};
};
using Holdings = std::map<std::string, std::vector<Holding>>;

std::string EncodeOwn(const SyncTensors& tensors) {
  Encoder to;
  LayoutEncoder layouts;
  std::multimap<const std::byte*, const SyncTensors::value_type*> by_address;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    by_address.emplace(tensor.local.bytes(), &entry);
    auto holder = by_address.lower_bound(tensor.local.bytes());
    const bool is_empty = tensor.local.num_elements() == 0;
    while (!is_empty && !AreOneView(holder->second->second.local, tensor.local)) ++holder;
    to.Text(name).Text(TypeOf(tensor).name).Text(is_empty ? "" : holder->second->first);
    to.Int(tensor.layout.has_value());
    tensor.layout ? layouts.Write(*tensor.layout, to)
                  : static_cast<void>(to.List(tensor.local.shape()));
  }
  return to.Take();
}

// Most ranks say the same, and only the first of them says it in full.
absl::StatusOr<Holdings> GatherHoldings(const Job& job, const SyncTensors& tensors,
                                        std::map<std::string, std::vector<int>>& ranks_by_digest) {
  const std::string own = EncodeOwn(tensors);
  DT_ASSIGN_OR_RETURN(const auto digests, job.Gather(Digest({own})));
  for (int rank = 0; rank < job.size(); ++rank) ranks_by_digest[digests[rank]].push_back(rank);
  const bool is_first = ranks_by_digest[digests[job.rank()]].front() == job.rank();
  DT_ASSIGN_OR_RETURN(const auto all, job.Gather(is_first ? own : ""));
  Holdings holdings;
  for (int rank = 0; rank < job.size(); ++rank) {
    LayoutDecoder layouts;
    for (Decoder from(all[rank]); !from.is_done();) {
      std::vector<Holding>& of_name = holdings[std::string(from.Text())];
      Holding& holding =
          of_name.emplace_back(&ranks_by_digest[digests[rank]], &TypeNamed(from.Text()));
      holding.holder = from.Text();
      if (from.Int() != 0) {
        holding.layout = layouts.Read(from);
      } else {
        holding.local_shape = from.List<Shape>();
      }
    }
  }
  return holdings;
}

absl::Status InferLayouts(const std::string& text, const models::ModelConfig* config,
                          Holdings& holdings) {
  DT_ASSIGN_OR_RETURN(const auto chooser, models::LayoutChooser::Load(text, "the layout"));
  std::vector<models::Item> items;
  std::vector<models::LocalShapes> locals;
  for (const auto& [name, all] : holdings) {
    if (std::ranges::any_of(all, [](const Holding& one) { return one.layout.has_value(); }))
      continue;
    items.push_back({.name = name, .type = all.front().type});
    models::LocalShapes& shapes = locals.emplace_back();
    for (const Holding& one : all) {
      for (const int rank : *one.ranks) shapes[rank] = one.local_shape;
    }
  }
  if (items.empty()) return absl::OkStatus();
  std::vector<std::string> warnings;
  DT_ASSIGN_OR_RETURN(const auto layouts, chooser.Infer(items, locals, config, warnings));
  for (size_t index = 0; index < items.size(); ++index) {
    DT_RETURN_IF_ERROR(items[index].problem);
    for (Holding& one : holdings[items[index].name]) one.layout = layouts[index];
  }
  return absl::OkStatus();
}

// The distinct layouts in which the job has all of it.
absl::StatusOr<std::vector<BoundLayout>> CopiesOf(const std::vector<Holding>& holdings) {
  std::vector<BoundLayout> copies;
  for (const Holding& one : holdings) {
    if (one.type != holdings.front().type) return Invalid("the ranks give it different dtypes");
    if (one.layout && std::ranges::count(copies, *one.layout) == 0) copies.push_back(*one.layout);
    for (size_t at = 0; !one.layout && at < one.ranks->size(); ++at) {
      DT_ASSIGN_OR_RETURN(const Layout whole, Layout::Replicated({(*one.ranks)[at]}));
      copies.push_back(OrThrow(BoundLayout::Create(whole, one.local_shape)));
    }
  }
  for (const BoundLayout& copy : copies) {
    const std::vector<int>& ranks = copy.layout().ranks();
    const std::vector<int>& first = copies.front().layout().ranks();
    bool is_alike = copy.shape() == copies.front().shape() && ranks.size() == first.size();
    for (size_t at = 0; is_alike && &copy != &copies.front() && at < ranks.size(); ++at)
      is_alike = copy.Pieces(ranks[at]) == copies.front().Pieces(first[at]);
    if (is_alike) continue;
    return Invalid(
        "the ranks give it different shapes or layouts; give a layout that says whose part each "
        "is, "
        "or give each its own name");
  }
  return copies;
}

// Empty unless every rank with elements of it has them in one other tensor too.
std::string TiedName(const std::string& name, const std::vector<Holding>& holdings) {
  std::string tied;
  for (const Holding& one : holdings) {
    if (one.holder.empty()) continue;
    if (one.holder == name || (!tied.empty() && tied != one.holder)) return "";
    tied = one.holder;
  }
  return tied;
}

absl::Status CheckCopiesAreEqual(const Job& job, const std::vector<Manifest::Entry>& entries,
                                 const std::vector<std::vector<BoundLayout>>& copies,
                                 const SyncTensors& tensors,
                                 absl::FunctionRef<uint32_t(const std::string&)> checksum_of) {
  Encoder own;
  DT_RETURN_IF_ERROR(job.Together([&] {
    for (size_t index = 0; index < entries.size(); ++index) {
      const std::string& name = entries[index].name;
      for (const BoundLayout& copy : copies[index]) {
        if (NumElements(copy.LocalShape(job.rank())) == 0) continue;
        if (!tensors.contains(name))
          return Invalid("tensor ", Quoted(name), " is missing, though its layout has this rank");
        if (copies[index].size() > 1)
          own.Int(index).Int(*copy.layout().mesh().IndexOf(job.rank())).Int(checksum_of(name));
      }
    }
    return absl::OkStatus();
  }));
  DT_ASSIGN_OR_RETURN(const auto all, job.Gather(own.Take()));
  std::map<std::pair<int64_t, int64_t>, int64_t> first;
  for (const std::string& bytes : all) {
    for (Decoder from(bytes); !from.is_done();) {
      const int64_t index = from.Int(), part = from.Int(), checksum = from.Int();
      if (first.try_emplace({index, part}, checksum).first->second == checksum) continue;
      return Invalid("the ranks have different values for ", Quoted(entries[index].name),
                     "; give a layout that says whose part each is, or give each its own name");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Manifest::Entry>> DescribeTensors(
    const Job& job, const SyncTensors& tensors, const std::optional<std::string>& layout,
    const models::ModelConfig* config,
    absl::FunctionRef<uint32_t(const std::string&)> checksum_of) {
  std::map<std::string, std::vector<int>> ranks_by_digest;
  DT_ASSIGN_OR_RETURN(Holdings holdings, GatherHoldings(job, tensors, ranks_by_digest));
  std::vector<Manifest::Entry> entries;
  std::vector<std::vector<BoundLayout>> copies;
  DT_RETURN_IF_ERROR(job.Together([&]() -> absl::Status {
    if (holdings.empty()) return Invalid("there are no tensors to publish");
    if (layout) OrThrow(InferLayouts(*layout, config, holdings));
    for (const auto& [name, all] : holdings) {
      DT_ASSIGN_OR_RETURN(copies.emplace_back(),
                          WithContext(CopiesOf(all), "tensor " + Quoted(name)));
      if (copies.back().front().layout().reduction())
        return Invalid("tensor ", Quoted(name), " is Partial; give one that is not");
      size_t holder = entries.size();
      if (const std::string tied = TiedName(name, all); !tied.empty()) {
        const auto other = std::ranges::lower_bound(entries, tied, {}, &Manifest::Entry::name);
        if (copies[other->holder] == copies.back() && other->type == all.front().type)
          holder = other->holder;
      }
      // The copies take turns, so that all ranks share the work.
      entries.push_back({name, all.front().type, copies.back()[holder % copies.back().size()],
                         static_cast<int>(holder)});
    }
    return absl::OkStatus();
  }));
  DT_RETURN_IF_ERROR(CheckCopiesAreEqual(job, entries, copies, tensors, checksum_of));
  return entries;
}

}  // namespace dtensor::sync
