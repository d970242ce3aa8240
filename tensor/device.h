#pragma once

#include <cstdint>
#include <string>

#pragma GCC visibility push(default)

namespace dtensor {

// Where a tensor's memory is.
struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };

  static constexpr Device Cpu() { return {}; }
  static constexpr Device Cuda(int index) { return {Kind::kCuda, index}; }

  bool is_cpu() const { return kind == Kind::kCpu; }
  std::string ToString() const { return is_cpu() ? "cpu" : "cuda:" + std::to_string(index); }
  friend bool operator==(const Device&, const Device&) = default;

  Kind kind = Kind::kCpu;
  int index = 0;
};

}  // namespace dtensor

#pragma GCC visibility pop
