#include "dtensor/sync/internal/gpu_sender.h"

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/gpu_reads.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::sync {

void GpuSender::Serve(const Deadline& turn) {
  while (!joining_ && !turn.has_passed()) {
    std::optional<Server::Asked> asked = server_.TakeGpuRequest(turn.left());
    if (!asked) return;
    if (asked->request == Request::kJoinGpus && job_.rank() == 0) {
      joining_ = std::move(asked);
    } else {
      Send(*asked);
    }
  }
}

void GpuSender::Send(const Server::Asked& asked) {
  Link* link = nullptr;
  int peer = 0;
  Tensor message;
  const absl::Status packed = Caught([&] {
    Decoder from(asked.body);
    from.Int();
    const auto found = links_.find(from.Int());
    if (found == links_.end() || found->second.nccl == nullptr)
      return absl::UnavailableError("the publisher has ended its link through NCCL");
    link = &found->second;
    peer = job_.size() + static_cast<int>(from.Below(INT32_MAX / 2));
    message = Pack(from);
    return absl::OkStatus();
  });
  server_.Reply(asked, packed);
  if (!packed.ok() || message.num_elements() == 0) return;
  const auto send = [&] {
    link->nccl->Send(message, peer, kLongestGpuMessage);
    return absl::OkStatus();
  };
  if (!Caught(send).ok()) link->nccl.reset();
}

Tensor GpuSender::Pack(Decoder& reads) const {
  const Tensor message =
      Tensor::Empty({reads.Below(2 * kLargestGpuMessage)}, DType::kU8, Gpu::Of(gpu_).allocator());
  for (int64_t offset = 0; !reads.is_done();) {
    const Read read = Read::Decode(reads, kLargestGpuMessage);
    Decoder::Expect(!read.quantising && offset + PackedBytes(read) <= message.num_bytes());
    const Server::Served& tensor = server_.SourceOf(read);
    CastOnGpu(ElementsIn(tensor.live, read.dtype, read.start, read.sizes, read.strides), read.casts,
              tensor.name, ResultIn(message, offset, read));
    offset += PackedBytes(read);
  }
  return message;
}

absl::Status GpuSender::UpdateLinks(const Deadline& deadline) {
  const std::optional<Server::Asked> asked = std::exchange(joining_, {});
  int64_t subscribers = 0, ended = 0;
  std::string id;
  if (asked) {
    const absl::Status status = Caught([&] {
      Decoder from(asked->body);
      from.Int();
      const int64_t size = from.Below(INT32_MAX / 2);
      id = GpuLink::driver.make_id();
      subscribers = size;
      return absl::OkStatus();
    });
    server_.Reply(*asked, status.ok() ? status : absl::UnavailableError(status.message()),
                  Encoder().Int(links_made_ + 1).Text(id).Take());
  }
  if (job_.rank() == 0) {
    server_.WithVersions([&](const Versions& versions) {
      for (const auto& [number, link] : links_) {
        if (!versions.Knows(link.subscriber)) ended = number;
      }
    });
  }
  DT_RETURN_IF_ERROR(job_.Vote({&subscribers, &ended}));
  links_.erase(ended);
  if (subscribers == 0) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const auto ids, job_.Gather(id));
  Link& link = links_[++links_made_] = {asked ? asked->peer : 0};
  // The subscriber learns of a failure when it asks for a message.
  Caught([&] {
    link.nccl = GpuLink::driver.open(
        gpu_, ids.front(), job_.rank(), job_.size() + static_cast<int>(subscribers),
        std::min<std::chrono::milliseconds>(kLongestGpuJoin, deadline.left() + kLease));
    return absl::OkStatus();
  }).IgnoreError();
  return absl::OkStatus();
}

}  // namespace dtensor::sync
