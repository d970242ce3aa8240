#include "dtensor/sync/internal/catalog.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/models/internal/transforms.h"

namespace dtensor::sync {
namespace {

class PublishedValues final : public models::Values {
 public:
  PublishedValues(const Catalog& catalog, int source)
      : catalog_(catalog), source_(source), map_(BoxMap::Identity(source)) {}

  absl::Status Read(const Box& box, const View& to,
                    const models::Reading& /*reading*/) const override {
    return catalog_.read_source(source_, box, to);
  }
  Hints hints() const override { return {}; }
  const BoxMap* map() const override { return &map_; }

 private:
  const Catalog& catalog_;
  const int source_;
  const BoxMap map_;
};

// Where the elements of items come from, if that is a tied source.
class TiedOrigins {
 public:
  void Tie(int source, int holder) { holders_[source] = holders_[holder] = holder; }
  bool empty() const { return holders_.empty(); }

  // Equal for items that have the same elements. Empty if its first is not from a tied source.
  std::string Of(const models::Item& item) const {
    const BoxMap* map = item.values->map();
    if (map == nullptr || item.bytes() == 0) return "";
    bool is_tied = false;
    map->ForEachPart({Dims(item.shape.size(), 0), Dims(item.shape.size(), 1)},
                     [&](const BoxMap::Part& part) { is_tied = holders_.contains(part.source); });
    if (!is_tied) return "";
    Encoder origin;
    origin.List(item.shape).Text(item.type->name);
    map->ForEachPart(Box::Whole(item.shape), [&](const BoxMap::Part& part) {
      origin.Int(holders_.contains(part.source) ? holders_.at(part.source) : part.source);
      origin.List(part.box.offsets).List(part.box.sizes).List(part.from.offsets);
      origin.List(part.dims).List(part.casts);
    });
    return origin.Take();
  }

 private:
  std::map<int, int> holders_;
};

}  // namespace

Catalog::Catalog(Manifest manifest, const std::optional<std::string>& config)
    : manifest_(std::move(manifest)) {
  if (config && *config != "none") {
    model_.config = OrThrow(WithContext(models::ModelConfig::Load(*config), "the config"));
  } else if (!config && !manifest_.config.empty()) {
    model_.config = OrThrow(models::ModelConfig::Parse(manifest_.config, "the publisher's config"));
  }
  if (model_.config) {
    model_.config_name = model_.config->is_params() ? "params.json" : "config.json";
    model_.made_files[model_.config_name] = model_.config->text();
  }
  model_.open_adapter = checkpoint::OpenAdapter;
  models::PartMaps maps;
  model_.sources = static_cast<int>(manifest_.tensors.size());
  model_.items.reserve(model_.sources);
  for (const Manifest::Entry& entry : manifest_.tensors) {
    maps_.push_back(maps.ForLayout(entry.layout));
    model_.items.push_back({.name = entry.name,
                            .type = entry.type,
                            .shape = entry.layout.shape(),
                            .values = std::make_shared<PublishedValues>(*this, entry.holder)});
  }
}

absl::Status Catalog::Transform(const std::vector<std::string>& transforms) {
  DT_RETURN_IF_ERROR(ApplyTransforms(transforms, model_));
  for (const models::Item& item : model_.items) DT_RETURN_IF_ERROR(item.problem);
  FindTwins();
  return absl::OkStatus();
}

void Catalog::FindTwins() {
  twins_.resize(model_.items.size());
  std::iota(twins_.begin(), twins_.end(), 0);
  TiedOrigins origins;
  for (int source = 0; source < model_.sources; ++source) {
    if (manifest_.tensors[source].holder != source)
      origins.Tie(source, manifest_.tensors[source].holder);
  }
  if (origins.empty()) return;
  std::map<std::tuple<std::string, DType, Dims>, int> first_quantised;
  for (int source = model_.sources; const auto& [weight, to, blocks] : model_.quantised) {
    if (std::string origin = origins.Of(weight); !origin.empty()) {
      const int first =
          first_quantised.try_emplace({std::move(origin), to, blocks}, source).first->second;
      origins.Tie(source, first);
      origins.Tie(source + 1, first + 1);
    }
    source += 2;
  }
  std::map<std::string, int> first_item;
  for (int index = 0; index < std::ssize(twins_); ++index) {
    if (std::string origin = origins.Of(model_.items[index]); !origin.empty())
      twins_[index] = first_item.try_emplace(std::move(origin), index).first->second;
  }
}

void Catalog::ForEachRead(int source, const Box& box, const std::vector<bool>& is_near, int turn,
                          absl::FunctionRef<void(int rank, const Box&, Read)> visit) const {
  const Manifest::Entry& entry = manifest_.tensors[source];
  const models::PartMap& map = *maps_[source];
  const auto rank_of = [&](int spot) {
    return entry.layout.layout().ranks()[map.spots[spot].part];
  };
  map.tiles.ForEachOverlap(box, [&](int tile, int64_t /*volume*/) {
    const absl::Span<const int> replicas = map.tiles.replicas(tile);
    const size_t first = (turn + source + map.tiles.turn(tile)) % replicas.size();
    int chosen = replicas[first];
    for (size_t next = 1; next < replicas.size() && !is_near[rank_of(chosen)]; ++next) {
      const int other = replicas[(first + next) % replicas.size()];
      if (is_near[rank_of(other)]) chosen = other;
    }
    const models::PartMap::Spot& spot = map.spots[chosen];
    const Box held = map.tiles.box(tile), overlap = Intersect(held, box);
    visit(rank_of(chosen), overlap,
          {source, entry.type->dtype, spot.start + models::DistanceTo(overlap, held, spot.strides),
           overlap.sizes, spot.strides});
  });
}

}  // namespace dtensor::sync
