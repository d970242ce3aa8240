#include "dtensor/sync/internal/meeting_place.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/launcher.h"

namespace dtensor::sync {
namespace {

// A publisher that was just killed holds its socket until it has given back its memory.
constexpr std::chrono::seconds kLongestHandOver(3);

}  // namespace

absl::StatusOr<MeetingPlace> MeetingPlace::Create(const std::string& name,
                                                  const std::string& meet) {
  if (name.empty()) return Invalid("the name is empty; give one, like 'policy'");
  MeetingPlace place;
  place.name_ = name;
  place.meet_ = meet;
  std::string_view address = meet;
  const bool is_tcp = absl::ConsumePrefix(&address, "tcp://");
  const size_t colon = address.rfind(':');
  const bool has_port =
      colon != std::string_view::npos && absl::SimpleAtoi(address.substr(colon + 1), &place.port_);
  if (!is_tcp && !absl::StrContains(meet, "://") && (!has_port || absl::StrContains(meet, '/'))) {
    place.port_ = 0;
    // The program may change its folder later.
    if (!meet.empty()) place.meet_ = std::filesystem::absolute(meet);
    return place;
  }
  if (!is_tcp || !has_port || colon == 0 || place.port_ < 1 || place.port_ > 65535)
    return Invalid("meet is ", Quoted(meet), "; give a folder, or tcp://HOST:PORT");
  place.host_ = absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]");
  return place;
}

std::string MeetingPlace::ToString() const {
  return Quoted(name_) + (is_on_this_host() ? " on this host" : " at " + Quoted(meet_));
}

absl::StatusOr<std::unique_ptr<Store>> MeetingPlace::Open(bool is_server) const {
  ServedStoreOptions options{.is_server = is_server, .name = "sync", .timeout = {}};
  if (is_on_this_host()) {
    options.name += " " + name_;
    return OpenHostStore(options);
  }
  if (port_ == 0) return OpenFolderStore(meet_);
  const bool is_loopback = host_.starts_with("127.") || host_ == "localhost" || host_ == "::1";
  options.listen_address = is_loopback ? host_ : EnvironmentVariable("DTENSOR_LISTEN").value_or("");
  return OpenTcpStore(host_, port_, options);
}

absl::StatusOr<std::unique_ptr<Store>> MeetingPlace::Announce(const Manifest& manifest) const {
  absl::StatusOr<std::unique_ptr<Store>> store = Open(/*is_server=*/true);
  const auto is_taken = [&] {
    return absl::IsAlreadyExists(store.status()) ||
           (port_ != 0 && absl::IsUnavailable(store.status()));
  };
  for (Deadline deadline(kLongestHandOver); is_taken() && deadline.Nap();)
    store = Open(/*is_server=*/true);
  if (absl::IsAlreadyExists(store.status())) {
    return absl::AlreadyExistsError("another job publishes " + ToString() +
                                    "; end it, or use another name");
  }
  DT_RETURN_IF_ERROR(WithContext(store.status(), "publishing " + ToString()));
  DT_RETURN_IF_ERROR((*store)->Set("sync " + name_, manifest.Encode(), std::chrono::minutes(1)));
  DT_RETURN_IF_ERROR((*store)->Set("sync-id " + name_, manifest.id, std::chrono::minutes(1)));
  return store;
}

absl::StatusOr<std::string> MeetingPlace::Get(const std::string& key) const {
  const absl::StatusOr<std::unique_ptr<Store>> store = Open(/*is_server=*/false);
  absl::StatusOr<std::string> value = store.ok() ? (*store)->Get(key, {}) : store.status();
  if (absl::IsDeadlineExceeded(value.status()))
    return absl::UnavailableError("nobody publishes it");
  return value;
}

absl::StatusOr<std::string> MeetingPlace::Look() const { return Get("sync " + name_); }

bool MeetingPlace::HasOtherThan(const std::string& id) const {
  return !is_on_this_host() && port_ == 0 && Get("sync-id " + name_).value_or(id) != id;
}

}  // namespace dtensor::sync
