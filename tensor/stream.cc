#include "dtensor/tensor/stream.h"

namespace dtensor {
namespace {

thread_local const StreamScope* innermost = nullptr;

}  // namespace

CudaStream CurrentStream(Device device) {
  for (const StreamScope* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->device_ == device) return scope->stream_;
  }
  return nullptr;
}

StreamScope::StreamScope(Device device, CudaStream stream)
    : device_(device), stream_(stream), outer_(innermost) {
  innermost = this;
}

StreamScope::~StreamScope() { innermost = outer_; }

}  // namespace dtensor
