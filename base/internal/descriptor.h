#pragma once

#include <unistd.h>

#include <utility>

namespace dtensor {

// Owns a file descriptor. Empty if that is negative.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int file) : file_(file) {}
  Descriptor(Descriptor&& other) noexcept : file_(std::exchange(other.file_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(file_, other.file_);
    return *this;
  }
  ~Descriptor() {
    if (file_ >= 0) close(file_);
  }

  explicit operator bool() const { return file_ >= 0; }
  int file() const { return file_; }

 private:
  int file_ = -1;
};

}  // namespace dtensor
