#include "dtensor/sync/internal/versions.h"

#include <algorithm>

namespace dtensor::sync {

Versions::Use Versions::UseOf(int64_t slot, Time now) const {
  Use use = Use::kNone;
  if (sequences_[slot] == 0) return use;
  for (const auto& [peer, known] : subscribers_) {
    if (known.reading == sequences_[slot] && now < known.lease_end) return Use::kBeingRead;
    if (known.held == sequences_[slot] && known.wants_changes) use = Use::kBaseOfChanges;
  }
  return use;
}

int64_t Versions::ChooseSlot(Time now) {
  int64_t slot = 0;
  if (slots_ > 1) {
    const int64_t older = sequences_[0] <= sequences_[1] ? 0 : 1;
    const Use use = UseOf(older, now);
    slot = use == Use::kBeingRead || use > UseOf(1 - older, now) ? 1 - older : older;
  }
  sequences_[slot] = 0;
  if (latest_ && latest_->slot == slot) latest_.reset();
  return slot;
}

void Versions::Offer(const Grant& version) {
  sequences_[version.slot] = version.sequence;
  latest_ = version;
  takers_ = 0;
}

std::optional<Grant> Versions::Acquire(Peer subscriber, int64_t after, Time now) {
  Known& known = subscribers_[subscriber];
  known.reading = 0;
  if (!latest_ || latest_->sequence <= after) return std::nullopt;
  Grant grant = *latest_;
  grant.is_contested = slots_ == 1 || UseOf(1 - grant.slot, now) == Use::kBeingRead;
  known.reading = grant.sequence;
  known.lease_end = now + kLease;
  return grant;
}

void Versions::Renew(Peer subscriber, Time now) {
  subscribers_[subscriber].lease_end = now + kLease;
}

void Versions::Release(Peer subscriber, int64_t held, bool wants_changes) {
  if (latest_ && held == latest_->sequence && subscribers_[subscriber].held != held) ++takers_;
  subscribers_[subscriber] = {.held = held, .wants_changes = wants_changes};
}

bool Versions::IsAnyBehind() const {
  return latest_ && std::ranges::any_of(subscribers_, [&](const auto& entry) {
           return entry.second.held != latest_->sequence;
         });
}

}  // namespace dtensor::sync
