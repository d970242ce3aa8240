#pragma once

#include <utility>

namespace dtensor {

// While it lives, a forked child gets /dev/null in place of a file. A data loader's workers would
// otherwise keep a socket's name taken, and its peers from seeing that this process has ended.
// Declare it after what owns the file.
class NotInherited {
 public:
  explicit NotInherited(int file = -1);
  NotInherited(NotInherited&& other) noexcept : file_(std::exchange(other.file_, -1)) {}
  NotInherited& operator=(NotInherited&& other) noexcept {
    std::swap(file_, other.file_);
    return *this;
  }
  ~NotInherited();

 private:
  int file_;
};

}  // namespace dtensor
