#include "dtensor/sync/internal/manifest.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/sync/internal/protocol.h"

namespace dtensor::sync {
namespace {

std::string_view ReadId(Decoder& from) {
  if (from.Int() == kProtocolVersion) return from.Text();
  throw Error(absl::FailedPreconditionError(
      "the publisher has another version of dtensor; install the same in both jobs"));
}

}  // namespace

void LayoutEncoder::Write(const BoundLayout& layout, Encoder& to) {
  for (auto [known, end] = written_.equal_range(layout.hash()); known != end; ++known) {
    if (known->second.first == layout) return static_cast<void>(to.Int(known->second.second));
  }
  to.Int(std::ssize(written_)).Text(layout.layout().ToJson()).List(layout.shape());
  written_.emplace(layout.hash(), std::pair(layout, std::ssize(written_)));
}

BoundLayout LayoutDecoder::Read(Decoder& from) {
  const int64_t number = from.Below(std::ssize(read_) + 1);
  if (number == std::ssize(read_)) {
    const Layout layout = OrThrow(Layout::Parse(from.Text()));
    read_.push_back(OrThrow(BoundLayout::Create(layout, from.List<Shape>())));
  }
  return read_[number];
}

const models::StoredType& TypeNamed(std::string_view name) {
  const auto* type = models::StoredType::Find(&models::StoredType::name, name);
  if (type == nullptr || type->lanes != 1)
    throw Error(Invalid("tensors of ", Quoted(name), " can't be published"));
  return *type;
}

std::string Manifest::Encode() const {
  Encoder to;
  to.Int(kProtocolVersion).Text(id).Int(has_snapshots).Text(config).Int(std::ssize(ranks));
  for (const Rank& rank : ranks)
    to.Int(static_cast<int64_t>(rank.host)).Text(rank.address).Text(rank.gpu);
  LayoutEncoder layouts;
  for (const Entry& entry : tensors)
    layouts.Write(entry.layout, to.Text(entry.name).Text(entry.type->name).Int(entry.holder));
  return to.Take();
}

std::string_view Manifest::IdIn(std::string_view bytes) {
  Decoder from(bytes);
  return ReadId(from);
}

Manifest Manifest::Decode(std::string_view bytes) {
  Decoder from(bytes);
  Manifest manifest{std::string(ReadId(from)), from.Int() != 0, std::string(from.Text())};
  for (int64_t left = from.Int(); left > 0; --left)
    manifest.ranks.push_back(
        {static_cast<uint64_t>(from.Int()), std::string(from.Text()), std::string(from.Text())});
  for (LayoutDecoder layouts; !from.is_done();) {
    const std::string_view name = from.Text();
    const models::StoredType& type = TypeNamed(from.Text());
    const auto holder = static_cast<int>(from.Below(std::ssize(manifest.tensors) + 1));
    manifest.tensors.push_back({std::string(name), &type, layouts.Read(from), holder});
  }
  return manifest;
}

std::string Manifest::SocketOf(int rank) const {
  return absl::StrCat("dtensor-sync-", id, "-", rank);
}

}  // namespace dtensor::sync
