#include "dtensor/collectives/internal/bootstrap/secure_channel.h"

#include <sodium.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "dtensor/collectives/internal/bootstrap/secret.h"

namespace dtensor {
namespace {

static_assert(kSecretBytes == crypto_secretbox_KEYBYTES);

const unsigned char* Bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
unsigned char* Bytes(char* text) { return reinterpret_cast<unsigned char*>(text); }

std::array<unsigned char, crypto_secretbox_NONCEBYTES> NonceOf(uint64_t number) {
  std::array<unsigned char, crypto_secretbox_NONCEBYTES> nonce = {};
  std::memcpy(nonce.data(), &number, sizeof(number));
  return nonce;
}

}  // namespace

SecureChannel::SecureChannel(Descriptor socket, std::string key, bool is_server)
    : socket_(std::move(socket)),
      key_(std::move(key)),
      is_server_(is_server),
      own_token_(RandomToken()),
      outgoing_(own_token_) {}

void SecureChannel::Advance() {
  Flush();
  while (is_open()) {
    char buffer[64 << 10];
    // A stranger can't make it hold more than a greeting.
    const size_t most = was_trusted_ ? sizeof(buffer) : kSecretBytes - incoming_.size();
    const ssize_t size = recv(socket_.file(), buffer, most, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (size <= 0) {
      state_ = State::kClosed;
      return;
    }
    incoming_.append(buffer, size);
    if (!was_trusted_ && incoming_.size() == kSecretBytes) Greet();
  }
}

void SecureChannel::Greet() {
  const std::string word = std::exchange(incoming_, {});
  if (state_ == State::kNew) {
    peer_token_ = word;
    state_ = State::kProving;
    if (!is_server_) outgoing_ += Derive("proof", is_server_);
  } else {
    was_trusted_ =
        sodium_memcmp(word.data(), Derive("proof", !is_server_).data(), kSecretBytes) == 0;
    state_ = was_trusted_ ? State::kTrusted : State::kRefused;
    if (is_server_)
      outgoing_ += was_trusted_ ? Derive("proof", is_server_) : std::string(kSecretBytes, '\0');
  }
  Flush();
}

// A peer that has gone shows in the next read.
void SecureChannel::Flush() {
  while (has_unsent()) {
    const ssize_t size = send(socket_.file(), outgoing_.data() + sent_, outgoing_.size() - sent_,
                              MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    sent_ = size < 0 ? outgoing_.size() : sent_ + size;
  }
  outgoing_ = {};
  sent_ = 0;
}

void SecureChannel::Send(std::string_view message) {
  const auto size = static_cast<uint32_t>(message.size() + crypto_secretbox_MACBYTES);
  outgoing_.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(size, '\0');
  const std::string key = Derive("messages", is_server_);
  crypto_secretbox_easy(Bytes(&outgoing_[outgoing_.size() - size]), Bytes(message), message.size(),
                        NonceOf(messages_sent_++).data(), Bytes(key));
  Flush();
}

std::optional<std::string> SecureChannel::Take() {
  uint32_t size = 0;
  if (!was_trusted_ || incoming_.size() < sizeof(size)) return std::nullopt;
  std::memcpy(&size, incoming_.data(), sizeof(size));
  if (incoming_.size() - sizeof(size) < size) return std::nullopt;
  std::string message(size, '\0');
  const std::string key = Derive("messages", !is_server_);
  if (crypto_secretbox_open_easy(Bytes(message.data()), Bytes(&incoming_[sizeof(size)]), size,
                                 NonceOf(messages_taken_++).data(), Bytes(key)) != 0) {
    state_ = State::kClosed;
    was_trusted_ = false;
    return std::nullopt;
  }
  incoming_.erase(0, sizeof(size) + size);
  message.resize(size - crypto_secretbox_MACBYTES);
  return message;
}

std::string SecureChannel::Derive(std::string_view purpose, bool of_server) const {
  return Digest({key_, purpose, of_server ? "server" : "client",
                 is_server_ ? own_token_ : peer_token_, is_server_ ? peer_token_ : own_token_});
}

}  // namespace dtensor
