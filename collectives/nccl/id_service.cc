#include "dtensor/collectives/nccl/id_service.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::nccl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kPollMilliseconds = 50;
// For a peer that has connected. Rank 0 serves one at a time.
constexpr timeval kLongestRequest = {.tv_sec = 2};
constexpr timeval kLongestAnswer = {.tv_sec = 20};

struct Request {
  uint64_t job;
  int32_t first_rank;
  int32_t ranks;
};

class Socket {
 public:
  Socket(int file, timeval patience) : file_(file) {
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) Set(SOL_SOCKET, option, patience);
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() {
    if (file_ >= 0) close(file_);
  }

  int file() const { return file_; }
  template <typename T>
  void Set(int level, int option, T value) const {
    setsockopt(file_, level, option, &value, sizeof(value));
  }
  bool Send(const void* data, size_t bytes) const {
    return send(file_, data, bytes, MSG_NOSIGNAL) == static_cast<ssize_t>(bytes);
  }
  bool Receive(void* data, size_t bytes) const {
    return recv(file_, data, bytes, MSG_WAITALL) == static_cast<ssize_t>(bytes);
  }

 private:
  const int file_;
};

// Calls `use` for each address of `host`, or of every interface if it is null, until one works.
template <typename Use>
bool TryAddresses(const char* host, int port, int family, Use use) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host, absl::StrCat(port).c_str(), &hints, &first) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  for (const addrinfo* address = first; address != nullptr; address = address->ai_next) {
    if (use(*address)) return true;
  }
  return false;
}

bool IsLate(Clock::time_point began, std::chrono::milliseconds timeout) {
  return std::chrono::floor<std::chrono::milliseconds>(Clock::now() - began) >= timeout;
}

}  // namespace

absl::Status IdService::Serve(std::string_view id, const std::string& address) const {
  std::optional<Socket> listener;
  int cause = EADDRNOTAVAIL;
  const auto listen_at = [&](const addrinfo& own) {
    listener.emplace(socket(own.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), kLongestRequest);
    listener->Set(SOL_SOCKET, SO_REUSEADDR, 1);
    if (own.ai_family == AF_INET6) listener->Set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
    const bool listens = bind(listener->file(), own.ai_addr, own.ai_addrlen) == 0 &&
                         listen(listener->file(), SOMAXCONN) == 0;
    cause = errno;
    return listens;
  };
  // `host` doesn't say where the others will come: rank 0's node may well call itself localhost.
  if (!(address.empty() ? TryAddresses(nullptr, port, AF_INET6, listen_at) ||
                              TryAddresses(nullptr, port, AF_INET, listen_at)
                        : TryAddresses(address.c_str(), port, AF_UNSPEC, listen_at))) {
    return absl::UnavailableError(absl::StrCat(
        "rank 0 can't listen on port ", port, ": ", std::strerror(cause),
        address.empty() ? "; set DTENSOR_PORT" : "; check DTENSOR_LISTEN, or set DTENSOR_PORT"));
  }
  const Clock::time_point began = Clock::now();
  std::set<int> served;
  for (int missing = seat.world_size - seat.segment->size(); missing > 0;) {
    DT_RETURN_IF_ERROR(seat.segment->status());
    if (IsLate(began, timeout)) {
      return absl::DeadlineExceededError(
          absl::StrCat(Counted(missing, "rank"), " on other hosts did not join at ", host, ":",
                       port, " in time; every rank must call JoinWorld, with the same options"));
    }
    if (pollfd wanted{listener->file(), POLLIN}; poll(&wanted, 1, kPollMilliseconds) <= 0) continue;
    const Socket guest(accept4(listener->file(), nullptr, nullptr, SOCK_CLOEXEC), kLongestRequest);
    Request request{};
    if (guest.Receive(&request, sizeof(request)) && request.job == job &&
        guest.Send(id.data(), id.size()) && served.insert(request.first_rank).second) {
      missing -= request.ranks;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> IdService::Fetch(size_t id_bytes) const {
  const Request request{job, seat.world_rank(), seat.segment->size()};
  std::string id(id_bytes, '\0');
  bool was_refused = false;
  const auto ask = [&](const addrinfo& address) {
    const Socket root(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), kLongestAnswer);
    if (connect(root.file(), address.ai_addr, address.ai_addrlen) != 0) return false;
    was_refused = !root.Send(&request, sizeof(request)) || !root.Receive(id.data(), id.size());
    return !was_refused;
  };
  for (const Clock::time_point began = Clock::now();
       !TryAddresses(host.c_str(), port, AF_UNSPEC, ask);) {
    DT_RETURN_IF_ERROR(seat.segment->status());
    if (IsLate(began, timeout)) {
      return absl::DeadlineExceededError(absl::StrCat(
          "rank ", seat.world_rank(), " could not join rank 0 at ", Quoted(host), ", port ", port,
          was_refused ? ": what listens there is another job, or has other options"
                      : "; check MASTER_ADDR and the firewall, or set DTENSOR_PORT"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(kPollMilliseconds));
  }
  return id;
}

}  // namespace dtensor::nccl
