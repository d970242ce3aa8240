#include "dtensor/checkpoint/internal/formats/pickle_writer.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "dtensor/checkpoint/internal/formats/little_endian.h"

namespace dtensor::checkpoint {

PickleWriter& PickleWriter::Op(char code) {
  bytes_ += code;
  return *this;
}

PickleWriter& PickleWriter::Integer(int64_t value) {
  const int bytes = value >= 0 && value < 256 ? 1 : value == static_cast<int32_t>(value) ? 4 : 8;
  bytes == 8 ? Op(opcode::kLong1).Op(8) : Op(bytes == 1 ? opcode::kInt1 : opcode::kInt4);
  AppendLittleEndian(bytes_, bytes, value);
  return *this;
}

PickleWriter& PickleWriter::Float(double value) {
  AppendLittleEndian(Op(opcode::kFloat).bytes_, 8,
                     __builtin_bswap64(std::bit_cast<uint64_t>(value)));
  return *this;
}

PickleWriter& PickleWriter::String(std::string_view text) {
  std::string encoded(1, opcode::kString4);
  AppendLittleEndian(encoded, 4, text.size());
  encoded += text;
  return Shared(std::move(encoded));
}

PickleWriter& PickleWriter::Global(std::string_view module, std::string_view name) {
  return Shared(absl::StrCat(std::string(1, opcode::kGlobal), module, "\n", name, "\n"));
}

PickleWriter& PickleWriter::Tuple(DimsView values) {
  Op(opcode::kMark);
  for (const int64_t value : values) Integer(value);
  return Op(opcode::kTuple);
}

PickleWriter& PickleWriter::BeginObject(std::string_view module, std::string_view name) {
  return Global(module, name).Op(opcode::kEmptyTuple).Op(opcode::kNewObject).BeginDict();
}

std::string PickleWriter::Finish() { return std::move(Op(opcode::kStop).bytes_); }

PickleWriter& PickleWriter::Shared(std::string encoded) {
  const auto [known, is_new] = memo_.try_emplace(std::move(encoded), memo_.size());
  const bool is_short = known->second < 256;
  if (is_new) bytes_ += known->first;
  Op(is_new     ? (is_short ? opcode::kPut1 : opcode::kPut4)
     : is_short ? opcode::kGet1
                : opcode::kGet4);
  AppendLittleEndian(bytes_, is_short ? 1 : 4, known->second);
  return *this;
}

}  // namespace dtensor::checkpoint
