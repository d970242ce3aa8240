#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::checkpoint {

// A pickle, read as data. Nothing is imported or called: a call is kept as its callee's name and
// its arguments. Memory is in proportion to the input, and the values may form cycles.
class Pickle {
 public:
  enum class Kind : uint8_t {
    // What asking for something that isn't there gives, so that lookups can be chained.
    kMissing,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kBytes,
    // An integer beyond 64 bits.
    kOther,
    // A tuple, a list or a set.
    kSequence,
    // Its items are keys and values in turn. An OrderedDict or a defaultdict is one too.
    kDict,
    // Its items are the module and the name.
    kGlobal,
    // Its items are the callee, the arguments, the state, and then whatever was added to it.
    kObject,
    // Its one item is the id.
    kPersistent,
  };

  // Valid while the pickle is.
  class Value {
   public:
    Kind kind() const { return node().kind; }
    // Tells it from all others of its pickle, and is below node_count().
    uint32_t id() const { return id_; }

    // Of an integer or a bool.
    std::optional<int64_t> integer() const;
    // Empty unless it is a string.
    std::string_view text() const;
    // Of a string, of bytes, or of an integer beyond 64 bits, as the pickle has them.
    std::string_view raw() const;
    // Of a float, an integer or a bool.
    int64_t bits() const { return node().value; }
    // The opcode that made a sequence, which tells a list from a tuple or a set.
    char maker() const { return node().maker; }
    // Of a sequence of integers, or a torch.Size.
    std::optional<Dims> dims() const;

    size_t size() const;
    Value operator[](size_t index) const;
    // A dict's value, or an object's attribute, in a slot or not.
    Value operator[](std::string_view key) const;

    // Of a global, or of an object's callee.
    std::string_view module() const;
    std::string_view name() const;
    Value arguments() const { return kind() == Kind::kObject ? (*this)[1] : Value(pickle_, 0); }
    Value state() const { return kind() == Kind::kObject ? (*this)[2] : Value(pickle_, 0); }

   private:
    friend class Pickle;
    struct Node {
      Kind kind;
      char maker;
      // Of the items, or of the text.
      uint32_t size;
      // The integer, or where the items or the text start.
      int64_t value;
    };

    Value(const Pickle* pickle, uint32_t id) : pickle_(pickle), id_(id) {}
    const Node& node() const { return pickle_->nodes_[id_]; }

    const Pickle* pickle_;
    uint32_t id_;
  };

  // Reads up to the first STOP of `bytes`, which must outlive the result. OutOfRange if they end
  // before it.
  static absl::StatusOr<std::unique_ptr<const Pickle>> Parse(std::string_view bytes);

  Value root() const { return {this, root_}; }
  size_t bytes_used() const { return bytes_used_; }
  size_t node_count() const { return nodes_.size(); }

 private:
  class Parser;
  using Node = Value::Node;

  std::string_view bytes_;
  std::deque<Node> nodes_ = {{Kind::kMissing, 0, 0, 0}};
  std::deque<uint32_t> items_;
  uint32_t root_ = 0;
  size_t bytes_used_ = 0;
};

}  // namespace dtensor::checkpoint
