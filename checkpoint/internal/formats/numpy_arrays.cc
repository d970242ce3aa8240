#include "dtensor/checkpoint/internal/formats/numpy_arrays.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/text.h"

namespace dtensor::checkpoint {
namespace {

constexpr std::pair<std::string_view, std::string_view> kNumpyTypes[] = {
    {"f8", "f64"}, {"f4", "f32"},  {"f2", "f16"}, {"i8", "i64"},  {"i4", "i32"},
    {"i2", "i16"}, {"i1", "i8"},   {"u8", "u64"}, {"u4", "u32"},  {"u2", "u16"},
    {"u1", "u8"},  {"b1", "bool"}, {"c8", "c64"}, {"c16", "c128"}};

// Protocol 5 passes these as arguments, and earlier ones as the state.
struct ArrayParts {
  explicit ArrayParts(const Pickle::Value& array)
      : is_call(array.name() == "_frombuffer"),
        fields(is_call ? array.arguments() : array.state()),
        shape(fields[is_call ? 2 : 1]),
        dtype(fields[is_call ? 1 : 2]),
        data(fields[is_call ? 0 : 4]) {}

  bool is_call;
  Pickle::Value fields;
  Pickle::Value shape;
  Pickle::Value dtype;
  Pickle::Value data;
};

// Before protocol 3, each byte is pickled as the character with its number.
std::string BytesOf(const Pickle::Value& data) {
  if (data.name() != "encode") return std::string(data.raw());
  const std::string_view text = data.arguments()[0].text();
  std::string bytes;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto lead = static_cast<uint8_t>(text[at]);
    bytes += static_cast<char>(
        lead < 0x80 || at + 1 == text.size() ? lead : lead << 6 | (text[++at] & 0x3f));
  }
  return bytes;
}

}  // namespace

bool IsNumpyArray(const Pickle::Value& value) {
  if (value.kind() != Pickle::Kind::kObject || !value.module().starts_with("numpy") ||
      (value.name() != "_reconstruct" && value.name() != "_frombuffer")) {
    return false;
  }
  const std::string_view code = ArrayParts(value).dtype.arguments()[0].text();
  return !code.empty() && absl::StrContains("fiubc", code[0]);
}

std::string DecodeNumpyArray(const Pickle::Value& array, Item& item) {
  const ArrayParts parts(array);
  const std::string_view code = parts.dtype.arguments()[0].text();
  const auto* known = std::ranges::find(kNumpyTypes, code, [](auto& one) { return one.first; });
  if (known == std::end(kNumpyTypes)) return "has the NumPy dtype " + Quoted(code);
  if (parts.dtype.state()[1].text() == ">") return "is a big-endian NumPy array";
  if (parts.fields[3].text() == "K") return "is a NumPy array with permuted axes";
  const StoredType* type = StoredType::Find(&StoredType::name, known->second);
  const std::optional<Shape> shape = parts.shape.dims();
  std::string bytes = BytesOf(parts.data);
  if (!shape || !type->CheckShape(*shape).ok() ||
      NumElements(*shape) * type->size() != std::ssize(bytes)) {
    return "is a NumPy array with a damaged description";
  }
  const bool is_fortran = parts.fields[3].text() == "F" || parts.fields[3].integer() == 1;
  Dims strides = ContiguousStrides(is_fortran ? Shape(shape->rbegin(), shape->rend()) : *shape);
  if (is_fortran) std::ranges::reverse(strides);
  item.type = type;
  item.shape = *shape;
  item.values = MakeMemoryValues(std::move(bytes), std::move(strides));
  return "";
}

}  // namespace dtensor::checkpoint
