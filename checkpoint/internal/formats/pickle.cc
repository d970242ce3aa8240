#include "dtensor/checkpoint/internal/formats/pickle.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "dtensor/checkpoint/internal/formats/little_endian.h"
#include "dtensor/checkpoint/internal/formats/pickle_opcodes.h"

namespace dtensor::checkpoint {

// The first fault is noted, and what follows it works on placeholders until the loop looks.
class Pickle::Parser {
 public:
  explicit Parser(Pickle& pickle) : pickle_(pickle) {}

  absl::Status Run() {
    while (status_.ok()) {
      const char code = code_ = static_cast<char>(TakeNumber(1));
      if (code == opcode::kStop) break;
      if (!ReadLeaf(code) && !ReadContainer(code) && !ReadCall(code) && !ReadControl(code)) {
        Fail(absl::StrFormat("0x%02x is not an opcode of protocols 1 to 5",
                             static_cast<uint8_t>(code)));
      }
    }
    pickle_.root_ = Pop();
    pickle_.bytes_used_ = at_;
    return status_;
  }

 private:
  void Fail(std::string_view why) {
    status_.Update(
        absl::DataLossError(absl::StrFormat("its pickle is damaged at byte %d: %s", at_, why)));
  }

  std::string_view Take(uint64_t bytes) {
    if (bytes > pickle_.bytes_.size() - at_) {
      status_.Update(absl::OutOfRangeError("its pickle is truncated; download or copy it again"));
      return {};
    }
    return pickle_.bytes_.substr(std::exchange(at_, at_ + bytes), bytes);
  }
  uint64_t TakeNumber(int bytes) { return FromLittleEndian(Take(bytes)); }

  Node& node(uint32_t id) { return pickle_.nodes_[id]; }
  void Push(Kind kind, int64_t value = 0, size_t size = 0) {
    stack_.push_back(pickle_.nodes_.size());
    pickle_.nodes_.push_back({kind, code_, static_cast<uint32_t>(size), value});
  }
  size_t Available() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }
  uint32_t Top() {
    if (Available() > 0) return stack_.back();
    Fail("a value is missing");
    return 0;
  }
  uint32_t Pop() {
    const uint32_t top = Top();
    if (Available() > 0) stack_.pop_back();
    return top;
  }
  // Returns how many values are above it.
  size_t PopMark() {
    if (marks_.empty()) {
      Fail("a mark is missing");
      return 0;
    }
    const size_t count = Available();
    marks_.pop_back();
    return count;
  }

  void PushText(uint64_t bytes, Kind kind = Kind::kString) {
    const size_t start = at_;
    Push(kind, static_cast<int64_t>(start), Take(bytes).size());
  }
  void PushLine() {
    PushText(pickle_.bytes_.substr(at_).find('\n'));
    Take(1);
  }
  // Protocol 1 spells out bools, as 00 and 01, and integers beyond 32 bits.
  void PushDecimal() {
    PushLine();
    const std::string_view digits = absl::StripSuffix(Value(&pickle_, Top()).text(), "L");
    Node& number = node(Top());
    number.kind = Kind::kOther;
    if (int64_t value = 0; absl::SimpleAtoi(digits, &value))
      number = {digits == "00" || digits == "01" ? Kind::kBool : Kind::kInteger, code_, 0, value};
  }
  void PushLong(uint64_t bytes) {
    if (bytes > 8) return PushText(bytes, Kind::kOther);
    const uint64_t unused = 64 - 8 * bytes;
    Push(Kind::kInteger,
         bytes == 0 ? 0 : static_cast<int64_t>(TakeNumber(bytes) << unused) >> unused);
  }

  // Moves the top `count` values into the items of `id`. Items have room for a power of two, and
  // move to the end when they outgrow it.
  void MoveInto(uint32_t id, size_t count) {
    Node& target = node(id);
    const size_t size = target.size + count;
    if (count > 0 && (target.size == 0 || size > std::bit_ceil(target.size))) {
      const size_t start = pickle_.items_.size();
      pickle_.items_.resize(start + std::bit_ceil(size));
      std::copy_n(pickle_.items_.begin() + target.value, target.size,
                  pickle_.items_.begin() + start);
      target.value = static_cast<int64_t>(start);
    }
    std::copy(stack_.end() - count, stack_.end(),
              pickle_.items_.begin() + target.value + target.size);
    target.size = size;
    stack_.resize(stack_.size() - count);
  }

  void Collect(Kind kind, size_t count) {
    if (count > Available()) return Fail("a value is missing");
    Push(kind);
    const uint32_t id = Pop();
    MoveInto(id, count);
    stack_.push_back(id);
  }

  void Extend(Kind kind, size_t count) {
    if (count >= Available()) return Fail("a value is missing");
    const uint32_t id = stack_[stack_.size() - count - 1];
    if ((node(id).kind != kind && node(id).kind != Kind::kObject) ||
        (kind == Kind::kDict && count % 2 != 0)) {
      return Fail("items are added to something that can't take them");
    }
    MoveInto(id, count);
  }

  void Call() {
    stack_.push_back(0);
    Collect(Kind::kObject, 3);
    const Value object(&pickle_, Top());
    // Protocol 1 makes every object through one function, which takes its class first.
    if (object.name() == "_reconstructor")
      pickle_.items_[node(object.id()).value] = object.arguments()[0].id();
    if (object.module() != "collections" ||
        (object.name() != "OrderedDict" && object.name() != "defaultdict")) {
      return;
    }
    // Python 2 passed the pairs as an argument.
    const Value pairs = object.arguments()[0];
    Pop();
    Push(Kind::kDict);
    const size_t count = pairs.kind() == Kind::kSequence ? pairs.size() : 0;
    if (pickle_.items_.size() + count > 8 * pickle_.bytes_.size())
      return Fail("it repeats itself too often");
    for (size_t i = 0; i < count; ++i)
      stack_.insert(stack_.end(), {pairs[i][0].id(), pairs[i][1].id()});
    Extend(Kind::kDict, 2 * count);
  }

  void Remember(uint64_t index) {
    if (index > pickle_.bytes_.size()) return Fail("a memo index is too large");
    memo_.resize(std::max<size_t>(memo_.size(), index + 1));
    memo_[index] = Top();
  }
  void Recall(uint64_t index) {
    if (index >= memo_.size() || memo_[index] == 0) return Fail("a memo index is unknown");
    stack_.push_back(memo_[index]);
  }

  // Each of these returns false for an opcode that is another's.
  // clang-format off
  bool ReadLeaf(char code) {
    using namespace opcode;
    switch (code) {
      case kNone: Push(Kind::kNone); break;
      case kTrue: case kFalse: Push(Kind::kBool, code == kTrue); break;
      case kInt1: Push(Kind::kInteger, static_cast<int64_t>(TakeNumber(1))); break;
      case kInt2: Push(Kind::kInteger, static_cast<int64_t>(TakeNumber(2))); break;
      case kInt4: PushLong(4); break;
      case kLong1: PushLong(TakeNumber(1)); break;
      case kLong4: PushLong(TakeNumber(4)); break;
      case kDecimalInt: case kDecimalLong: PushDecimal(); break;
      case kFloat: Push(Kind::kFloat, static_cast<int64_t>(__builtin_bswap64(TakeNumber(8)))); break;
      case kString1: case kOldString1: PushText(TakeNumber(1)); break;
      case kString4: case kOldString4: PushText(TakeNumber(4)); break;
      case kString8: PushText(TakeNumber(8)); break;
      case kBytes1: PushText(TakeNumber(1), Kind::kBytes); break;
      case kBytes4: PushText(TakeNumber(4), Kind::kBytes); break;
      case kBytes8: case kByteArray8: PushText(TakeNumber(8), Kind::kBytes); break;
      default: return false;
    }
    return true;
  }

  bool ReadContainer(char code) {
    using namespace opcode;
    switch (code) {
      case kEmptyTuple: case kEmptyList: case kEmptySet: Push(Kind::kSequence); break;
      case kEmptyDict: Push(Kind::kDict); break;
      case kTuple1: case kTuple2: case kTuple3: Collect(Kind::kSequence, code - kTuple1 + 1); break;
      case kTuple: case kFrozenSet: Collect(Kind::kSequence, PopMark()); break;
      case kAppend: Extend(Kind::kSequence, 1); break;
      case kAppends: case kAddItems: Extend(Kind::kSequence, PopMark()); break;
      case kSetItem: Extend(Kind::kDict, 2); break;
      case kSetItems: Extend(Kind::kDict, PopMark()); break;
      default: return false;
    }
    return true;
  }

  bool ReadCall(char code) {
    using namespace opcode;
    switch (code) {
      case kGlobal: PushLine(); PushLine(); Collect(Kind::kGlobal, 2); break;
      case kStackGlobal: Collect(Kind::kGlobal, 2); break;
      case kPersistentId: Collect(Kind::kPersistent, 1); break;
      case kReduce: case kNewObject: Call(); break;
      case kNewObjectWithKeywords: Pop(); Call(); break;
      case kBuild: SetState(Pop()); break;
      default: return false;
    }
    return true;
  }

  bool ReadControl(char code) {
    using namespace opcode;
    switch (code) {
      case kProtocol: Take(1); break;
      case kFrame: Take(8); break;
      case kMark: marks_.push_back(stack_.size()); break;
      case kPop: Pop(); break;
      case kPopMark: stack_.resize(stack_.size() - PopMark()); break;
      case kDup: stack_.push_back(Top()); break;
      case kPut1: Remember(TakeNumber(1)); break;
      case kPut4: Remember(TakeNumber(4)); break;
      case kMemoize: Remember(memo_.size()); break;
      case kGet1: Recall(TakeNumber(1)); break;
      case kGet4: Recall(TakeNumber(4)); break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  // A state dict's own attributes hold only module versions.
  void SetState(uint32_t state) {
    const Node& target = node(Top());
    if (target.kind == Kind::kObject) pickle_.items_[target.value + 2] = state;
  }

  Pickle& pickle_;
  size_t at_ = 0;
  char code_ = 0;
  absl::Status status_;
  std::vector<uint32_t> stack_;
  std::vector<size_t> marks_;
  std::vector<uint32_t> memo_;
};

absl::StatusOr<std::unique_ptr<const Pickle>> Pickle::Parse(std::string_view bytes) {
  auto pickle = std::make_unique<Pickle>();
  // So that every count fits in 32 bits.
  pickle->bytes_ = bytes.substr(0, size_t{1} << 30);
  if (absl::Status status = Parser(*pickle).Run(); !status.ok()) return status;
  return pickle;
}

std::optional<int64_t> Pickle::Value::integer() const {
  if (kind() != Kind::kInteger && kind() != Kind::kBool) return std::nullopt;
  return node().value;
}

std::string_view Pickle::Value::text() const { return kind() == Kind::kString ? raw() : ""; }

std::string_view Pickle::Value::raw() const {
  const bool has_bytes = kind() >= Kind::kString && kind() <= Kind::kOther;
  return has_bytes ? pickle_->bytes_.substr(node().value, node().size) : "";
}

std::optional<Dims> Pickle::Value::dims() const {
  const Value sequence = name() == "Size" ? arguments()[0] : *this;
  if (sequence.kind() != Kind::kSequence || sequence.size() > kMaxDims) return std::nullopt;
  Dims dims;
  for (size_t i = 0; i < sequence.size(); ++i) {
    if (!sequence[i].integer()) return std::nullopt;
    dims.push_back(*sequence[i].integer());
  }
  return dims;
}

size_t Pickle::Value::size() const { return kind() >= Kind::kSequence ? node().size : 0; }

Pickle::Value Pickle::Value::operator[](size_t index) const {
  return {pickle_, index < size() ? pickle_->items_[node().value + index] : 0};
}

Pickle::Value Pickle::Value::operator[](std::string_view key) const {
  // With slots, an object's state is a pair of dicts.
  for (const Value& dict : {kind() == Kind::kObject ? state() : *this,
                            state().kind() == Kind::kSequence ? state()[0] : Value(pickle_, 0),
                            state().kind() == Kind::kSequence ? state()[1] : Value(pickle_, 0)}) {
    for (size_t i = 0; dict.kind() == Kind::kDict && i < dict.size(); i += 2) {
      if (dict[i].text() == key) return dict[i + 1];
    }
  }
  return {pickle_, 0};
}

std::string_view Pickle::Value::module() const {
  const Value global = kind() == Kind::kObject ? (*this)[0] : *this;
  return global.kind() == Kind::kGlobal ? global[0].text() : "";
}

std::string_view Pickle::Value::name() const {
  const Value global = kind() == Kind::kObject ? (*this)[0] : *this;
  return global.kind() == Kind::kGlobal ? global[1].text() : "";
}

}  // namespace dtensor::checkpoint
