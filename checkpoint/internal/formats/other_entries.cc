#include "dtensor/checkpoint/internal/formats/other_entries.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/pickle_writer.h"
#include "dtensor/checkpoint/internal/formats/zip.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"

namespace dtensor::checkpoint {
namespace {

class PlainValueMaker {
 public:
  PlainValueMaker(const Pickle& pickle, const std::map<std::string, uint32_t>& crcs)
      : crcs_(crcs), budget_(8 * static_cast<int64_t>(pickle.bytes_used()) + (1 << 16)) {}

  PlainValue Make(const Pickle::Value& value, int depth) {
    using Plain = PlainValue::Kind;
    // A pickle may contain itself, or be exponentially larger than its bytes.
    budget_ -= 1 + std::ssize(value.raw()) / 16;
    if (depth > kMostDepth || budget_ < 0) return AsObject(value);
    switch (value.kind()) {
      case Pickle::Kind::kNone:
        return {};
      case Pickle::Kind::kBool:
        return {Plain::kBool, value.bits()};
      case Pickle::Kind::kInteger:
        return {Plain::kInteger, value.bits()};
      case Pickle::Kind::kFloat:
        return {Plain::kFloat, value.bits()};
      case Pickle::Kind::kString:
        return {Plain::kString, 0, std::string(value.text())};
      case Pickle::Kind::kSequence:
      case Pickle::Kind::kDict:
        if (!IsSet(value)) break;
        [[fallthrough]];
      default: {
        PlainValue object = AsObject(value);
        if (value.name() == "Size") object.items = Make(value.arguments()[0], depth + 1).items;
        if (value.name().ends_with("Namespace"))
          object.items = Make(value.state(), depth + 1).items;
        return object;
      }
    }
    PlainValue container{value.kind() == Pickle::Kind::kDict   ? Plain::kDict
                         : value.maker() == opcode::kEmptyList ? Plain::kList
                                                               : Plain::kTuple};
    for (size_t i = 0; i < value.size(); ++i) container.items.push_back(Make(value[i], depth + 1));
    return container;
  }

 private:
  static constexpr int kMostDepth = 64;

  static bool IsSet(const Pickle::Value& value) {
    return value.kind() == Pickle::Kind::kSequence
               ? value.maker() == opcode::kEmptySet || value.maker() == opcode::kFrozenSet
               : value.kind() == Pickle::Kind::kObject &&
                     (value.name() == "set" || value.name() == "frozenset");
  }

  PlainValue AsObject(const Pickle::Value& value) {
    const std::string_view name = IsSet(value) ? "set" : value.name();
    return {PlainValue::Kind::kObject, static_cast<int64_t>(Hash(value, 0)),
            std::string(name.empty() ? "object" : name.substr(0, 100))};
  }

  uint64_t Hash(const Pickle::Value& value, int depth) {
    const auto [known, is_new] = hashes_.try_emplace(value.id(), 0);
    if (!is_new || depth > 8 * kMostDepth) return known->second;
    Hasher hasher;
    if (IsSet(value)) {
      // The order of a set differs from run to run.
      const Pickle::Value members =
          value.kind() == Pickle::Kind::kObject ? value.arguments()[0] : value;
      uint64_t sum = 0;
      for (size_t i = 0; i < members.size(); ++i) sum += Hash(members[i], depth + 1);
      hasher.Add(sum);
    } else if (value.kind() == Pickle::Kind::kPersistent) {
      const auto crc = crcs_.find(absl::StrCat("data/", value[0][2].text()));
      hasher.Add(crc != crcs_.end() ? crc->second : 0);
    } else {
      hasher.Add(value.kind()).AddBytes(value.raw());
      if (value.kind() < Pickle::Kind::kString) hasher.Add(value.bits());
      for (size_t i = 0; i < value.size(); ++i) hasher.Add(Hash(value[i], depth + 1));
    }
    return hashes_[value.id()] = hasher.value();
  }

  const std::map<std::string, uint32_t>& crcs_;
  int64_t budget_;
  std::unordered_map<uint32_t, uint64_t> hashes_;
};

absl::Status WritePlainValue(const PlainValue& value, PickleWriter& pickle) {
  using Plain = PlainValue::Kind;
  const auto write_items = [&](char closer) {
    pickle.Op(opcode::kMark);
    for (const PlainValue& item : value.items) DT_RETURN_IF_ERROR(WritePlainValue(item, pickle));
    pickle.Op(closer);
    return absl::OkStatus();
  };
  switch (value.kind) {
    case Plain::kNone:
      pickle.Op(opcode::kNone);
      break;
    case Plain::kBool:
      pickle.Op(value.bits != 0 ? opcode::kTrue : opcode::kFalse);
      break;
    case Plain::kInteger:
      pickle.Integer(value.bits);
      break;
    case Plain::kFloat:
      pickle.Float(std::bit_cast<double>(value.bits));
      break;
    case Plain::kString:
      pickle.String(value.text);
      break;
    case Plain::kTuple:
      return write_items(opcode::kTuple);
    case Plain::kList:
      pickle.Op(opcode::kEmptyList);
      return write_items(opcode::kAppends);
    case Plain::kDict:
      pickle.Op(opcode::kEmptyDict);
      return write_items(opcode::kSetItems);
    case Plain::kObject:
      return Invalid("it must be written anew, but holds a ", Quoted(value.text),
                     ", which dtensor can't write; drop it with --transform");
  }
  return absl::OkStatus();
}

}  // namespace

PlainValue ToPlainValue(const Pickle& pickle, const Pickle::Value& value,
                        const std::map<std::string, uint32_t>& crcs) {
  return PlainValueMaker(pickle, crcs).Make(value, 0);
}

absl::StatusOr<PlainValue> ReadOpaqueEntry(const File& file, Range bytes) {
  if (const auto archive = ZipArchive::Open(file, bytes);
      archive.ok() && archive->Has("data.pkl")) {
    DT_ASSIGN_OR_RETURN(const std::string text, archive->Read("data.pkl"));
    if (const auto pickle = Pickle::Parse(text); pickle.ok())
      return ToPlainValue(**pickle, (*pickle)->root(), archive->Crcs());
  }
  constexpr int64_t kBlockBytes = 1 << 20;
  Hasher hasher;
  for (int64_t at = bytes.begin; at < bytes.end; at += kBlockBytes) {
    DT_ASSIGN_OR_RETURN(const std::string block,
                        file.ReadText({at, std::min(at + kBlockBytes, bytes.end)}));
    hasher.AddBytes(block);
  }
  return PlainValue{PlainValue::Kind::kObject, static_cast<int64_t>(hasher.value()), "bytes"};
}

absl::Status EncodeOpaqueEntry(Item& item) {
  DT_ASSIGN_OR_RETURN(const PlainValue value, item.read_plain());
  PickleWriter pickle;
  DT_RETURN_IF_ERROR(WithContext(WritePlainValue(value, pickle), "entry " + Quoted(item.name)));
  const std::string text = pickle.Finish();
  const ZipFrame frame = FrameAsZip({{"byteorder", "little"}, {"version", "3\n"}}, "data.pkl",
                                    std::ssize(text), Crc32(text));
  std::string bytes = frame.before + text + frame.after;
  item.shape = {std::ssize(bytes)};
  item.values = MakeMemoryValues(std::move(bytes), {1});
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
