// The stores that one process serves to the others: over a Unix socket, and over TCP.

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/strings/escaping.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/bootstrap/store_server.h"
#include "dtensor/collectives/internal/bootstrap/store_values.h"
#include "dtensor/collectives/internal/host/unix_socket.h"
#include "dtensor/collectives/store.h"

namespace dtensor {
namespace {

using std::chrono::seconds;

// What a server may take beyond a call's timeout, since the call may only look.
constexpr seconds kLongestAnswer(10);
// A refusal may come from the server of an earlier job, which is about to end.
constexpr seconds kLongestRefusal(3);

void AwaitChannel(SecureChannel& channel, const Deadline& deadline) {
  pollfd wanted = channel.wanted();
  poll(&wanted, 1, deadline.poll_milliseconds());
  channel.Advance();
}

SecureChannel GreetServer(Descriptor socket, const std::string& key, const Deadline& deadline) {
  SecureChannel channel(std::move(socket), key, /*is_server=*/false);
  while (channel.state() < SecureChannel::State::kTrusted && !deadline.has_passed())
    AwaitChannel(channel, deadline);
  return channel;
}

class ServedStore final : public Store {
 public:
  ServedStore(std::unique_ptr<StoreServer> server, SecureChannel channel)
      : server_(std::move(server)), channel_(std::move(channel)) {}
  // A forked child may hold the socket too, so closing it might not end the server.
  ~ServedStore() override { shutdown(channel_.wanted().fd, SHUT_RDWR); }

  absl::Status Set(std::string_view key, std::string_view value, Timeout timeout) override {
    return Call(StoreRequest::kSet, key, 0, value, timeout).status();
  }
  absl::StatusOr<std::string> Get(std::string_view key, Timeout timeout) override {
    return Call(StoreRequest::kGet, key, timeout.count(), {}, timeout);
  }
  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount, Timeout timeout) override {
    DT_ASSIGN_OR_RETURN(const std::string sum, Call(StoreRequest::kAdd, key, amount, {}, timeout));
    return AddToValue(sum, 0);
  }

 private:
  absl::StatusOr<std::string> Call(StoreRequest::Kind kind, std::string_view key, int64_t number,
                                   std::string_view value, Timeout timeout) {
    DT_RETURN_IF_ERROR(broken_);
    if (key.size() + value.size() > SecureChannel::kLongestMessage)
      return Invalid("a key and its value may have ", FormatBytes(SecureChannel::kLongestMessage),
                     " at most");
    const StoreRequest request{kind, static_cast<uint32_t>(key.size()), number};
    channel_.Send(absl::StrCat(
        std::string_view(reinterpret_cast<const char*>(&request), sizeof(request)), key, value));
    for (const Deadline deadline(Deadline(timeout).left() + kLongestAnswer);;) {
      if (const std::optional<std::string> answer = channel_.Take()) return DecodeResult(*answer);
      // A late answer would be taken for that of the next call.
      if (!channel_.is_open())
        return broken_ = absl::UnavailableError("the store's server has gone");
      if (deadline.has_passed()) {
        broken_ = absl::UnavailableError("the store's server has stalled");
        return absl::DeadlineExceededError(broken_.message());
      }
      AwaitChannel(channel_, deadline);
    }
  }

  const std::unique_ptr<StoreServer> server_;
  SecureChannel channel_;
  absl::Status broken_;
};

absl::StatusOr<std::unique_ptr<Store>> StartServing(Descriptor listener, const std::string& key,
                                                    bool is_unix) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    return absl::ResourceExhaustedError(
        absl::StrCat("can't make a socket: ", std::strerror(errno)));
  auto server =
      std::make_unique<StoreServer>(std::move(listener), Descriptor(ends[0]), key, is_unix);
  return std::make_unique<ServedStore>(
      std::move(server), GreetServer(Descriptor(ends[1]), key, Deadline(std::chrono::hours(1))));
}

// `connect` gives an empty socket while nobody listens.
absl::StatusOr<std::unique_ptr<Store>> ReachServer(
    absl::FunctionRef<absl::StatusOr<Descriptor>(const Deadline&)> connect, const std::string& key,
    const std::string& place, Store::Timeout timeout) {
  Deadline deadline(timeout);
  bool was_refused = false;
  std::optional<Deadline> refusals;
  do {
    const Deadline attempt(std::clamp<Store::Timeout>(deadline.left(), seconds(1), kLongestAnswer));
    DT_ASSIGN_OR_RETURN(Descriptor socket, connect(attempt));
    if (!socket) {
      refusals.reset();
      continue;
    }
    SecureChannel channel = GreetServer(std::move(socket), key, attempt);
    if (channel.state() == SecureChannel::State::kTrusted)
      return std::make_unique<ServedStore>(nullptr, std::move(channel));
    if (channel.state() == SecureChannel::State::kRefused && !refusals)
      refusals.emplace(kLongestRefusal);
    was_refused |= refusals.has_value();
  } while (!(refusals && refusals->has_passed()) && deadline.Nap());
  if (!was_refused)
    return absl::DeadlineExceededError("no store answered at " + place + " in time");
  return absl::PermissionDeniedError(absl::StrCat(
      "what listens at ", place,
      " is another job, or has another secret; unless the hosts share their home folder, set "
      "DTENSOR_SECRET alike on all"));
}

// The socket of the first address of `host`, or of every interface if it is null, that `use` takes.
Descriptor TryAddresses(const char* host, int port, int family,
                        absl::FunctionRef<bool(int, const addrinfo&)> use) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host, absl::StrCat(port).c_str(), &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  for (const addrinfo* address = first; address != nullptr; address = address->ai_next) {
    Descriptor tried(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    setsockopt(tried.file(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    if (use(tried.file(), *address)) return tried;
  }
  return {};
}

absl::StatusOr<Descriptor> ListenOnTcp(const std::string& address, int port) {
  int cause = EADDRNOTAVAIL;
  const auto listen_at = [&](int file, const addrinfo& own) {
    const int on = 1;
    const int off = 0;
    setsockopt(file, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (own.ai_family == AF_INET6) setsockopt(file, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    const bool listens =
        bind(file, own.ai_addr, own.ai_addrlen) == 0 && listen(file, SOMAXCONN) == 0;
    cause = errno;
    return listens;
  };
  // The host's name doesn't say where the others will come: it may well be localhost here.
  Descriptor listener = address.empty() ? TryAddresses(nullptr, port, AF_INET6, listen_at)
                                        : TryAddresses(address.c_str(), port, AF_UNSPEC, listen_at);
  if (!listener && address.empty()) listener = TryAddresses(nullptr, port, AF_INET, listen_at);
  if (listener) return listener;
  return absl::UnavailableError(
      absl::StrCat("can't listen on port ", port, ": ", std::strerror(cause)));
}

bool ConnectOnTcp(int file, const addrinfo& address, const Deadline& deadline) {
  if (connect(file, address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS) return false;
  pollfd wanted{file, POLLOUT};
  return poll(&wanted, 1, deadline.poll_milliseconds()) == 1 && wanted.revents == POLLOUT;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenHostStore(const ServedStoreOptions& options) {
  const std::string key = Digest({options.name});
  const std::string name =
      absl::StrCat("dtensor-store-", geteuid(), "-", absl::BytesToHexString(key));
  if (options.is_server) {
    DT_ASSIGN_OR_RETURN(UnixSocket listener, WithContext(UnixSocket::Listen(name, SOCK_STREAM),
                                                         "the store " + Quoted(options.name)));
    return StartServing(std::move(listener), key, /*is_unix=*/true);
  }
  const auto connect = [&](const Deadline&) -> absl::StatusOr<Descriptor> {
    DT_ASSIGN_OR_RETURN(UnixSocket server, UnixSocket::Connect(name, SOCK_STREAM));
    if (!server || PeerIsSameUser(server)) return Descriptor(std::move(server));
    return absl::PermissionDeniedError("another user's process holds this store's socket");
  };
  return ReachServer(connect, key, Quoted(options.name) + " on this host", options.timeout);
}

absl::StatusOr<std::unique_ptr<Store>> OpenTcpStore(const std::string& host, int port,
                                                    const ServedStoreOptions& options) {
  if (port < 1 || port > 65535) return Invalid("the port is ", port, ", outside 1 to 65535");
  DT_ASSIGN_OR_RETURN(const std::string secret, FindSecret(options.secret));
  const std::string key = Digest({secret, options.name});
  if (options.is_server) {
    DT_ASSIGN_OR_RETURN(Descriptor listener, ListenOnTcp(options.listen_address, port));
    return StartServing(std::move(listener), key, /*is_unix=*/false);
  }
  const auto connect = [&](const Deadline& deadline) {
    return TryAddresses(host.c_str(), port, AF_UNSPEC, [&](int file, const addrinfo& address) {
      return ConnectOnTcp(file, address, deadline);
    });
  };
  return ReachServer(connect, key, absl::StrCat(Quoted(host), ", port ", port), options.timeout);
}

}  // namespace dtensor
