// The mpi backend: MPI's point-to-point calls, as a Network.

#include <cstring>

#include "absl/container/inlined_vector.h"
#include "dtensor/collectives/internal/mpi/session.h"
#include "dtensor/collectives/internal/network/network.h"

namespace dtensor::mpi {
namespace {

using network::Network, network::Tag;

// An MPI_Request is a pointer in some MPIs, and an int in others. Neither is ever 0.
Network::Request FromMpi(MPI_Request request) {
  auto result = Network::Request::kNone;
  if (request != MPI_REQUEST_NULL)
    std::memcpy(&result, static_cast<void*>(&request), sizeof(MPI_Request));
  return result;
}

MPI_Request ToMpi(Network::Request request) {
  MPI_Request result = MPI_REQUEST_NULL;
  if (request != Network::Request::kNone)
    std::memcpy(static_cast<void*>(&result), &request, sizeof(MPI_Request));
  return result;
}

class MpiNetwork final : public Network {
 public:
  explicit MpiNetwork(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  Backend backend() const override { return Backend::kMpi; }
  bool allows_any_thread() const override { return session_->allows_any_thread(); }
  bool is_usable() const override { return !IsFinalised(); }

  Request Send(int peer, Tag tag, const void* data, int bytes, bool is_paced) override {
    MPI_Request request = MPI_REQUEST_NULL;
    const auto send = is_paced ? MPI_Issend : MPI_Isend;
    Check(send(data, bytes, MPI_BYTE, peer, tag, session_->communicator(), &request), "a send");
    return FromMpi(request);
  }

  Request Receive(int peer, Tag tag, void* data, int bytes) override {
    MPI_Request request = MPI_REQUEST_NULL;
    Check(MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, session_->communicator(), &request),
          "a receive");
    return FromMpi(request);
  }

  void Poll(absl::Span<Request> requests, std::vector<Ended>& ended) override {
    absl::InlinedVector<MPI_Request, 32> own;
    for (const Request request : requests) own.push_back(ToMpi(request));
    absl::InlinedVector<int, 32> indices(own.size());
    absl::InlinedVector<MPI_Status, 32> statuses(own.size());
    int count = 0, code = MPI_SUCCESS;
    // Open MPI looks first and moves data after, so what that ends shows only in the next call.
    for (int call = 0; call < 2 && count == 0 && code == MPI_SUCCESS; ++call) {
      code = MPI_Testsome(static_cast<int>(own.size()), own.data(), &count, indices.data(),
                          statuses.data());
    }
    if (code != MPI_ERR_IN_STATUS) Check(code, "a transfer");
    for (int i = 0; i < count; ++i) {
      requests[indices[i]] = Request::kNone;
      ended.push_back({indices[i], code == MPI_SUCCESS ? absl::OkStatus()
                                                       : StatusOf(statuses[i].MPI_ERROR, "it")});
    }
  }

  std::optional<Unexpected> Take(Tag tag) override {
    int has_come = 0;
    MPI_Status status;
    Check(MPI_Iprobe(MPI_ANY_SOURCE, tag, session_->communicator(), &has_come, &status), "a probe");
    if (has_come == 0) return std::nullopt;
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Unexpected message{status.MPI_SOURCE, std::string(size, '\0')};
    // It is short enough to have come whole, so this doesn't wait.
    Check(MPI_Recv(message.text.data(), size, MPI_BYTE, message.sender, tag,
                   session_->communicator(), MPI_STATUS_IGNORE),
          "a receive");
    return message;
  }

  void Cancel(Request receive) override {
    MPI_Request own = ToMpi(receive);
    MPI_Cancel(&own);
  }

  bool Drop(Request request, int /*peer*/) override {
    MPI_Request own = ToMpi(request);
    MPI_Request_free(&own);
    return false;
  }

  void Abandon() override { session_->Abandon(absl::AbortedError("the world has failed")); }

 private:
  const std::shared_ptr<Session> session_;
};

[[maybe_unused]] const bool is_installed = [] {
  Backends::Linked().open_mpi = Session::Open;
  Backends::Linked()[Backend::kMpi] =
      [](JoiningRank rank, WorldOptions& options) -> absl::StatusOr<std::unique_ptr<Transport>> {
    return network::MakeTransport(
        std::make_unique<MpiNetwork>(std::static_pointer_cast<Session>(std::move(rank.meeting))),
        rank.membership, options);
  };
  return true;
}();

}  // namespace
}  // namespace dtensor::mpi
