#include "dtensor/collectives/internal/bootstrap/store_server.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <cstring>
#include <vector>

#include "dtensor/collectives/internal/bootstrap/store_values.h"
#include "dtensor/collectives/internal/host/unix_socket.h"

namespace dtensor {
namespace {

// Of connections that have not proved the key. A rank that is pushed out connects again.
constexpr int kMostStrangers = 256;
// So that ranks get several turns to prove it before a flood can push them out.
constexpr int kMostAcceptedAtOnce = 16;

// A large job has more ranks than the usual soft limit has files.
bool AllowMoreFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max) return false;
  limit.rlim_cur = limit.rlim_max;
  return setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

}  // namespace

StoreServer::StoreServer(Descriptor listener, Descriptor owner, std::string key, bool is_unix)
    : listener_(std::move(listener)), key_(std::move(key)), is_unix_(is_unix) {
  clients_.push_back({SecureChannel(std::move(owner), key_, /*is_server=*/true)});
  thread_ = std::jthread([this] { Serve(); });
}

void StoreServer::Serve() {
  while (clients_.front().channel.is_open()) {
    clients_.remove_if([](const Client& client) { return !client.channel.is_open(); });
    Poll();
    for (Client& client : clients_) {
      while (const std::optional<std::string> message = client.channel.Take())
        Answer(client, *message);
    }
    for (Client& client : clients_) {
      if (!client.awaited) continue;
      const auto& [key, deadline] = *client.awaited;
      const auto found = values_.find(key);
      if (found == values_.end() && !deadline.has_passed()) continue;
      client.channel.Send(found != values_.end() ? EncodeResult({}, found->second)
                                                 : EncodeResult(KeyIsAbsentError(key)));
      client.awaited.reset();
    }
  }
}

void StoreServer::Poll() {
  std::vector<pollfd> watched = {{listener_.file(), POLLIN}};
  int longest = -1;
  for (const Client& client : clients_) {
    watched.push_back(client.channel.wanted());
    if (!client.awaited) continue;
    const int left = client.awaited->second.poll_milliseconds();
    longest = longest < 0 ? left : std::min(longest, left);
  }
  poll(watched.data(), watched.size(), longest);
  auto ready = watched.begin();
  for (Client& client : clients_) {
    if ((++ready)->revents != 0) client.channel.Advance();
  }
  if (watched.front().revents != 0) Accept();
}

void StoreServer::Accept() {
  for (int count = 0; count < kMostAcceptedAtOnce; ++count) {
    Descriptor socket(accept4(listener_.file(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) {
      if ((errno == EMFILE || errno == ENFILE) && !DropOldestStranger(kMostAcceptedAtOnce) &&
          !AllowMoreFiles())
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return;
    }
    if (is_unix_ && !PeerIsSameUser(socket)) continue;
    clients_.push_back({SecureChannel(std::move(socket), key_, /*is_server=*/true)});
    DropOldestStranger(kMostStrangers);
  }
}

// If there are more than `kept`.
bool StoreServer::DropOldestStranger(int kept) {
  const auto is_stranger = [](const Client& client) {
    return client.channel.state() != SecureChannel::State::kTrusted;
  };
  const auto first = std::next(clients_.begin());
  if (std::count_if(first, clients_.end(), is_stranger) <= kept) return false;
  clients_.erase(std::find_if(first, clients_.end(), is_stranger));
  return true;
}

void StoreServer::Answer(Client& client, const std::string& message) {
  StoreRequest request{};
  if (message.size() < sizeof(request)) return;
  std::memcpy(&request, message.data(), sizeof(request));
  const std::string key = message.substr(sizeof(request), request.key_bytes);
  if (request.kind == StoreRequest::kGet) {
    client.awaited.emplace(key, Deadline(std::chrono::milliseconds(request.number)));
  } else if (request.kind == StoreRequest::kSet) {
    values_[key] = message.substr(sizeof(request) + key.size());
    client.channel.Send(EncodeResult({}));
  } else {
    const absl::StatusOr<int64_t> sum = AddToValue(values_[key], request.number);
    if (sum.ok()) values_[key] = absl::StrCat(*sum);
    client.channel.Send(EncodeResult(sum.status(), values_[key]));
  }
}

}  // namespace dtensor
