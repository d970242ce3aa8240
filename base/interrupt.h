#pragma once

#include <chrono>

#include "absl/status/status.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Lets a program stop a long call, as on Ctrl-C. While it lives, a call on this thread that waits
// for other ranks calls `check` about every 50 ms. A failure poisons the world that it waits in.
class InterruptScope {
 public:
  explicit InterruptScope(absl::Status (*check)());
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  // What this thread's innermost scope says. OK if there is none, or it was asked just now.
  static absl::Status Check();

 private:
  absl::Status (*const check_)();
  InterruptScope* const outer_;
  absl::Status status_;
  std::chrono::steady_clock::time_point next_check_;
};

}  // namespace dtensor

#pragma GCC visibility pop
