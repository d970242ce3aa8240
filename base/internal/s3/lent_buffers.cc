#include "dtensor/base/internal/s3/lent_buffers.h"

#include "dtensor/base/internal/s3/library.h"

namespace dtensor::s3 {
namespace {

struct Ticket {
  static aws_s3_buffer_ticket* For(absl::Span<char> into) {
    static aws_s3_buffer_ticket_vtable methods{.claim = [](aws_s3_buffer_ticket* ticket) {
      const absl::Span<char> own = static_cast<Ticket*>(ticket->impl)->into;
      return aws_byte_buf{.buffer = reinterpret_cast<uint8_t*>(own.data()), .capacity = own.size()};
    }};
    auto* made = new Ticket{{.vtable = &methods}, into};
    made->ticket.impl = made;
    DT_AWS(aws_ref_count_init)(&made->ticket.ref_count, made,
                               [](void* self) { delete static_cast<Ticket*>(self); });
    return &made->ticket;
  }

  aws_s3_buffer_ticket ticket;
  absl::Span<char> into;
};

}  // namespace

LentBuffers::LentBuffers() {
  static aws_s3_buffer_pool_vtable methods{
      .reserve =
          [](aws_s3_buffer_pool* pool, aws_s3_buffer_pool_reserve_meta wanted) {
            return static_cast<LentBuffers*>(pool->impl)->Reserve(wanted);
          },
      .trim = [](aws_s3_buffer_pool*) {},
      .acquire = [](aws_s3_buffer_pool* pool) { return pool; },
      .release = [](aws_s3_buffer_pool* pool) { return pool; }};
  pool_ = {.vtable = &methods, .impl = this};
}

aws_s3_meta_request* LentBuffers::Lend(absl::Span<char> into,
                                       absl::FunctionRef<aws_s3_meta_request*()> start) {
  // The client's thread may ask before `start` has returned.
  const std::scoped_lock lock(mutex_);
  aws_s3_meta_request* request = start();
  if (request != nullptr) unclaimed_[request] = into;
  return request;
}

void LentBuffers::Forget(aws_s3_meta_request* request) {
  const std::scoped_lock lock(mutex_);
  unclaimed_.erase(request);
}

aws_future_s3_buffer_ticket* LentBuffers::Reserve(const aws_s3_buffer_pool_reserve_meta& wanted) {
  aws_future_s3_buffer_ticket* future = DT_AWS(aws_future_s3_buffer_ticket_new)(Heap());
  const std::scoped_lock lock(mutex_);
  const auto lent = unclaimed_.extract(wanted.meta_request);
  if (lent && lent.mapped().size() == wanted.size) {
    aws_s3_buffer_ticket* ticket = Ticket::For(lent.mapped());
    DT_AWS(aws_future_s3_buffer_ticket_set_result_by_move)(future, &ticket);
  } else {
    DT_AWS(aws_future_s3_buffer_ticket_set_error)(future, AWS_ERROR_SHORT_BUFFER);
  }
  return future;
}

}  // namespace dtensor::s3
