#include "dtensor/sync/internal/mailbox.h"

#include <sys/eventfd.h>

#include "dtensor/base/hash.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"

namespace dtensor::sync {

Peer NewPeer() { return Hasher().AddBytes(RandomToken()).value(); }

Mailbox::Mailbox() : alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

UcxChannels& Mailbox::network() {
  if (network_ == nullptr) all_.push_back((network_ = std::make_unique<UcxChannels>()).get());
  return *network_;
}

void Mailbox::Send(Peer peer, std::string message) {
  for (Channels* channels : all_) channels->Send(peer, message);
}

void Mailbox::Drop(Peer peer) {
  for (Channels* channels : all_) channels->Drop(peer);
}

std::vector<Backlog> Mailbox::Backlogs() const {
  std::vector<Backlog> backlogs;
  for (const Channels* channels : all_) channels->AddBacklogs(backlogs);
  return backlogs;
}

std::vector<Message> Mailbox::Receive(std::chrono::milliseconds timeout) {
  std::vector<Message> arrived;
  for (const Deadline deadline(timeout);;) {
    for (Channels* channels : all_) channels->Advance(arrived);
    if (!arrived.empty() || deadline.has_passed()) return arrived;
    std::vector<pollfd> files = {{alarm_.file(), POLLIN}};
    bool may_sleep = true;
    for (Channels* channels : all_) may_sleep &= channels->PrepareToSleep(files);
    poll(files.data(), files.size(), may_sleep ? deadline.poll_milliseconds() : 0);
    if (eventfd_t count = 0; files[0].revents != 0 && eventfd_read(alarm_.file(), &count) == 0)
      return arrived;
  }
}

void Mailbox::Wake() const { eventfd_write(alarm_.file(), 1); }

}  // namespace dtensor::sync
