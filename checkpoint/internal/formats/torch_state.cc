#include "dtensor/checkpoint/internal/formats/torch_state.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/numpy_arrays.h"

namespace dtensor::checkpoint {
namespace {

using Kind = Pickle::Kind;
using Value = Pickle::Value;

constexpr int kDeepest = 64;

// The call that rebuilds the plain tensor inside a Parameter, a subclass with attributes or a
// DTensor.
Value Unwrap(Value value, std::shared_ptr<const SavedShard>& shard) {
  for (int depth = 0; depth < 4; ++depth) {
    const Value arguments = value.arguments();
    if (value.name().starts_with("_rebuild_parameter")) {
      value = arguments[0];
    } else if (value.name() == "_rebuild_from_type_v2" && arguments[1].name() == "DTensor") {
      // With slots, the state is a pair of dicts.
      const Value state = arguments[3].kind() == Kind::kDict ? arguments[3] : arguments[3][1];
      if (state["_local_tensor"].kind() != Kind::kObject) break;
      value = state["_local_tensor"];
      shard = std::make_shared<SavedShard>(
          SavedShard::OfDTensor(arguments[2][2].dims().value_or(Shape{-1}), state["_spec"]));
    } else {
      break;
    }
  }
  return value;
}

// Why the tensor can't be read, or nothing. Reading stops at the first reason.
std::string Decode(const Value& value, SavedEntry& entry) {
  if (IsNumpyArray(value)) return DecodeNumpyArray(value, entry.item);
  const Value call = Unwrap(value, entry.shard);
  if (entry.shard != nullptr && entry.shard->is_partial) return "is a Partial DTensor";
  if (entry.shard != nullptr && !CheckShape(entry.shard->global_shape).ok())
    return "has a damaged description";
  const bool is_typed = call.name() == "_rebuild_from_type_v2";
  const Value rebuild = is_typed ? call.arguments()[0] : call;
  const Value arguments = is_typed ? call.arguments()[2] : call.arguments();
  const bool has_dtype = rebuild.name() == "_rebuild_tensor_v3";
  if (rebuild.module() != "torch._utils" || (!has_dtype && rebuild.name() != "_rebuild_tensor_v2" &&
                                             rebuild.name() != "_rebuild_tensor")) {
    const Value type = is_typed ? call.arguments()[1] : call;
    return absl::StrCat("is made by ", Quoted(absl::StrCat(type.module(), ".", type.name())));
  }
  const Value id = arguments[0][0];
  const Value type = has_dtype ? arguments[6] : id[1];
  const auto shape = arguments[2].dims();
  const auto strides = arguments[3].dims();
  const StoredType* known = TypeOfTorchGlobal(type);
  if (known == nullptr) return "has dtype " + Quoted(type.name());
  if (arguments[0].kind() != Kind::kPersistent || id[0].text() != "storage" || !shape || !strides ||
      arguments[1].integer().value_or(-1) < 0 || shape->size() != strides->size() ||
      std::ranges::any_of(*strides, [](int64_t stride) { return stride < 0; }) ||
      !known->CheckShape(*shape).ok()) {
    return "has a damaged description";
  }
  if (id[5].kind() == Kind::kSequence) return "is on a view of a storage";
  const Value flags = arguments[has_dtype ? 7 : 6];
  if (flags["conj"].integer().value_or(0) != 0 || flags["neg"].integer().value_or(0) != 0) {
    return "is a conjugated or negated view";
  }
  entry.item.type = known;
  entry.item.shape = *shape;
  entry.storage = id[2].text();
  entry.offset = *arguments[1].integer();
  entry.strides = *strides;
  return "";
}

int64_t ModelParallelSize(const std::string& name, const Value& value) {
  const auto count = [](const Value& one) {
    return std::clamp<int64_t>(one.integer().value_or(1), 1, kMaxRanks);
  };
  if (name == "mp_world_size") return count(value);
  if (name != "args") return 1;
  return count(value["tensor_model_parallel_size"]) * count(value["pipeline_model_parallel_size"]);
}

class Flattener {
 public:
  Flattener(const Pickle& pickle, std::string root_name)
      : root_name_(std::move(root_name)),
        holdings_(pickle.node_count(), Holding::kUnknown),
        // A pickle can refer to one dict from many, and so be exponentially larger than its bytes.
        name_bytes_left_(64 * static_cast<int64_t>(pickle.bytes_used()) + (1 << 20)) {}

  absl::Status Visit(const Value& value, const std::string& name) {
    name_bytes_left_ -= std::ssize(name) + 16 * std::ssize(path_) + 64;
    DT_RETURN_IF_ERROR(CheckSize());
    // An object with items of its own is a subclass of dict.
    const size_t first = value.kind() == Kind::kObject ? 3 : 0;
    const bool is_dict = value.kind() == Kind::kDict || (first > 0 && value.size() > first &&
                                                         value[first].kind() == Kind::kString);
    if (!(is_dict || value.kind() == Kind::kSequence) ||
        (HoldingOf(value, 0) == Holding::kNothing && !path_.empty())) {
      AddEntries(value, name);
      return absl::OkStatus();
    }
    for (size_t i = first; i < value.size(); i += is_dict ? 2 : 1) {
      const bool has_odd_key = is_dict && !value[i].integer() && value[i].kind() != Kind::kString;
      const std::string key = !is_dict             ? absl::StrCat(i)
                              : has_odd_key        ? absl::StrCat("#", (i - first) / 2)
                              : value[i].integer() ? absl::StrCat(*value[i].integer())
                                                   : std::string(value[i].text());
      if (has_odd_key && HoldingOf(value[i + 1], 0) == Holding::kStorage) {
        return Invalid("a key in ", Quoted(name), " is neither text nor a number; use those only");
      }
      const std::string inner = path_.empty() ? key : absl::StrCat(name, ".", key);
      is_dict ? path_.emplace_back(key) : path_.emplace_back(static_cast<int64_t>(i));
      DT_RETURN_IF_ERROR(Visit(value[is_dict ? i + 1 : i], inner));
      path_.pop_back();
    }
    return absl::OkStatus();
  }

  absl::Status CheckSize() const {
    if (name_bytes_left_ >= 0 && path_.size() <= kDeepest) return absl::OkStatus();
    return Invalid("its state dict contains itself, or is nested or repeated beyond all use");
  }

  std::vector<SavedEntry> TakeEntries() { return std::move(entries_); }

 private:
  enum class Holding : uint8_t { kUnknown, kNothing, kNumpyArray, kStorage };

  // What is too deep to tell counts as holding a storage, so that it isn't left out unseen.
  Holding HoldingOf(const Value& value, int depth) {
    if (value.kind() == Kind::kPersistent || depth > 4 * kDeepest) return Holding::kStorage;
    Holding& holding = holdings_[value.id()];
    if (holding != Holding::kUnknown) return holding;
    if (IsNumpyArray(value)) return holding = Holding::kNumpyArray;
    holding = Holding::kNothing;
    // The state of NumPy's random generator is no tensor of the model's.
    if (value[0].text() == "MT19937" || value["bit_generator"].kind() == Kind::kString)
      return holding;
    for (size_t i = 0; i < value.size() && holding != Holding::kStorage; ++i)
      holding = std::max(holding, HoldingOf(value[i], depth + 1));
    return holding;
  }

  bool IsMeantAsTensor(const Value& value) {
    if (value.name().starts_with("_rebuild_") || IsNumpyArray(value)) return true;
    // Lightning saves the modules that a model was made from. Its state dict has their weights.
    const std::string* top = path_.empty() ? nullptr : std::get_if<std::string>(&path_.front());
    if (top != nullptr && (top->ends_with("hyper_parameters") || *top == "hparams")) return false;
    return HoldingOf(value, 0) == Holding::kStorage;
  }

  SavedEntry& NewEntry(const std::string& name) {
    SavedEntry& entry = entries_.emplace_back(Item{.name = path_.empty() ? root_name_ : name});
    if (path_.size() > 1) entry.item.path = path_;
    return entry;
  }

  void AddEntries(const Value& value, const std::string& name) {
    if (!IsMeantAsTensor(value)) {
      SavedEntry& entry = NewEntry(name);
      entry.item.kind = Item::Kind::kLeftOut;
      entry.other = value;
      entry.model_parallel_size = ModelParallelSize(name, value);
    } else if (value.arguments()[1].name() == "ShardedTensor") {
      AddShards(value, name);
    } else {
      AddTensor(value, NewEntry(name));
    }
  }

  void AddShards(const Value& value, const std::string& name) {
    const Value shards = value.arguments()[3][0];
    const Value about = value.arguments()[2];
    const SavedShard whole{.global_shape = about[2].dims().value_or(Shape{-1}),
                           .is_sharded_tensor = true};
    if (shards.size() == 0) {
      SavedEntry& none = NewEntry(name);
      if (const StoredType* type = TypeOfTorchGlobal(about[1])) none.item.type = type;
      none.shard = std::make_shared<SavedShard>(whole);
    }
    for (size_t i = 0; i < shards.size() && name_bytes_left_ >= 0; ++i) {
      SavedShard shard = whole;
      shard.offsets = shards[i]["metadata"]["shard_offsets"].dims().value_or(Dims{-1});
      SavedEntry& entry = NewEntry(name);
      AddTensor(shards[i]["tensor"], entry);
      entry.shard = std::make_shared<SavedShard>(std::move(shard));
      name_bytes_left_ -= std::ssize(name) + 64;
    }
  }

  void AddTensor(const Value& value, SavedEntry& entry) {
    const std::string reason = Decode(value, entry);
    if (entry.item.values != nullptr) name_bytes_left_ -= entry.item.bytes();
    if (reason.empty()) return;
    entry.item.problem =
        Invalid("tensor ", Quoted(entry.item.name), " ", reason, ", which dtensor can't read; ",
                path_.empty() ? "save a state dict of plain tensors"
                              : "save plain tensors, or drop it with --transform");
  }

  const std::string root_name_;
  std::vector<Holding> holdings_;
  int64_t name_bytes_left_;
  KeyPath path_;
  std::vector<SavedEntry> entries_;
};

}  // namespace

absl::StatusOr<std::vector<SavedEntry>> FlattenSavedState(const Pickle& pickle,
                                                          const std::string& root_name) {
  Flattener flattener(pickle, root_name);
  DT_RETURN_IF_ERROR(flattener.Visit(pickle.root(), ""));
  DT_RETURN_IF_ERROR(flattener.CheckSize());
  return flattener.TakeEntries();
}

const StoredType* TypeOfTorchGlobal(const Pickle::Value& global) {
  if (global.name() == "UntypedStorage") return &StoredType::Of(DType::kU8);
  const StoredType* type = StoredType::Find(&StoredType::torch, global.name());
  return type != nullptr ? type : StoredType::Find(&StoredType::torch_storage, global.name());
}

}  // namespace dtensor::checkpoint
