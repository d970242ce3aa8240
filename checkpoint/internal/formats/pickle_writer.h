#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "dtensor/checkpoint/internal/formats/pickle_opcodes.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::checkpoint {

// Writes protocol 2, with only what PyTorch's weights-only reader knows. Like the format, it is
// postfix: the parts come first, and then the opcode that joins them.
class PickleWriter {
 public:
  PickleWriter& Op(char code);
  PickleWriter& Integer(int64_t value);
  PickleWriter& Float(double value);
  // Each string and global is spelled out once, and then referred to.
  PickleWriter& String(std::string_view text);
  PickleWriter& Global(std::string_view module, std::string_view name);
  PickleWriter& Tuple(DimsView values);

  // Follow it with names and values in turn.
  PickleWriter& BeginObject(std::string_view module, std::string_view name);
  PickleWriter& EndObject() { return EndDict().Op(opcode::kBuild); }
  PickleWriter& BeginDict() { return Op(opcode::kEmptyDict).Op(opcode::kMark); }
  PickleWriter& EndDict() { return Op(opcode::kSetItems); }

  std::string Finish();

 private:
  PickleWriter& Shared(std::string encoded);

  std::string bytes_ = {opcode::kProtocol, 2};
  std::map<std::string, uint64_t> memo_;
};

}  // namespace dtensor::checkpoint
