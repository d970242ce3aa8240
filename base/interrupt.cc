#include "dtensor/base/interrupt.h"

#include <utility>

namespace dtensor {
namespace {

thread_local InterruptScope* innermost_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(absl::Status (*check)())
    : check_(check), outer_(std::exchange(innermost_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

absl::Status InterruptScope::Check() {
  InterruptScope* scope = innermost_scope;
  if (scope == nullptr) return absl::OkStatus();
  const auto now = std::chrono::steady_clock::now();
  if (scope->status_.ok() && now >= scope->next_check_) {
    scope->next_check_ = now + std::chrono::milliseconds(40);
    scope->status_ = scope->check_();
  }
  return scope->status_;
}

}  // namespace dtensor
