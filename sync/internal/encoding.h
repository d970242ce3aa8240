#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/shape.h"

// The bytes of messages. Every field starts at a multiple of 8, so elements can be used in place.
namespace dtensor::sync {

class Encoder {
 public:
  Encoder() { bytes_.reserve(64); }

  Encoder& Int(int64_t value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }
  Encoder& Text(std::string_view text) {
    Int(std::ssize(text));
    bytes_.append(text).append(-text.size() % 8, '\0');
    return *this;
  }
  template <typename Values>
  Encoder& List(const Values& values) {
    return Text({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0])});
  }
  // As Text, for bytes that the caller writes before the next field.
  std::byte* Space(int64_t bytes) {
    const size_t at = Int(bytes).bytes_.size();
    bytes_.resize(at + (bytes + 7) / 8 * 8);
    return reinterpret_cast<std::byte*>(&bytes_[at]);
  }

  void Reserve(int64_t bytes) { bytes_.reserve(bytes); }
  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Throws Error at the end of the bytes, which must outlive what it returns.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  bool is_done() const { return rest_.empty(); }
  int64_t Int() {
    int64_t value = 0;
    std::memcpy(&value, Next(sizeof(value)).data(), sizeof(value));
    return value;
  }
  // From 0 to `limit` - 1.
  int64_t Below(int64_t limit) {
    const int64_t value = Int();
    Expect(value >= 0 && value < limit);
    return value;
  }
  std::string_view Text() {
    const size_t size = Below(std::ssize(rest_));
    return Next(size + -size % 8).substr(0, size);
  }
  template <typename Values>
  Values List() {
    const std::string_view bytes = Text();
    Values values(bytes.size() / sizeof(typename Values::value_type));
    bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(values[0]));
    return values;
  }

  static void Expect(bool holds) {
    if (!holds) throw Error(absl::DataLossError("a message between the jobs is damaged"));
  }

 private:
  std::string_view Next(size_t size) {
    Expect(size <= rest_.size());
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  std::string_view rest_;
};

}  // namespace dtensor::sync
