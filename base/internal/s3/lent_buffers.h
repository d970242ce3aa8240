#pragma once

#include <aws/s3/s3_buffer_pool.h>

#include <map>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"

namespace dtensor::s3 {

// In place of the client's pool of buffers: a range is received straight into its reader's memory,
// which saves a copy. The client asks for one buffer for each request of at most a part.
class LentBuffers {
 public:
  LentBuffers();
  LentBuffers(const LentBuffers&) = delete;
  LentBuffers& operator=(const LentBuffers&) = delete;

  aws_s3_buffer_pool* pool() { return &pool_; }

  // Returns what `start` does. That request may write to `into` until it has shut down.
  aws_s3_meta_request* Lend(absl::Span<char> into, absl::FunctionRef<aws_s3_meta_request*()> start);
  // Call before releasing it.
  void Forget(aws_s3_meta_request* request);

 private:
  aws_future_s3_buffer_ticket* Reserve(const aws_s3_buffer_pool_reserve_meta& wanted);

  aws_s3_buffer_pool pool_ = {};
  std::mutex mutex_;
  std::map<aws_s3_meta_request*, absl::Span<char>> unclaimed_;
};

}  // namespace dtensor::s3
