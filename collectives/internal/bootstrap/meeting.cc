#include "dtensor/collectives/internal/bootstrap/meeting.h"

#include <cstring>
#include <map>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/bootstrap/store_values.h"

namespace dtensor {
namespace {

// Rank 0 knows more of a failure, so the others wait this much longer, and it for them to hear.
constexpr std::chrono::seconds kTimeForFailure(1);

// No value is trusted to be new unless its key has a token of this meeting. Each rank posts its own
// token, rank 0 answers under that with its token, and all later keys begin with rank 0's. A rank
// then claims its number, so rank 0 knows when it has answered a stale token, and looks again.
class StoreMeeting final : public Meeting {
 public:
  StoreMeeting(Store* store, int rank, int size, std::chrono::milliseconds timeout)
      : store_(size > 1 ? store : nullptr),
        rank_(rank),
        size_(size),
        timeout_(Deadline(timeout).left()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::Status Open() { return size_ == 1 ? absl::OkStatus() : rank_ == 0 ? Admit() : Apply(); }

  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own) override {
    if (size_ == 1) return std::vector{std::string(own)};
    DT_ASSIGN_OR_RETURN(const std::string all, rank_ == 0 ? Collect(own) : Contribute(own));
    ++step_;
    std::vector<std::string> parts;
    for (std::string_view rest = all; rest.size() >= sizeof(uint32_t);) {
      uint32_t length = 0;
      std::memcpy(&length, rest.data(), sizeof(length));
      rest.remove_prefix(sizeof(length));
      rest.remove_prefix(parts.emplace_back(rest.substr(0, length)).size());
    }
    if (std::ssize(parts) == size_) return parts;
    return absl::DataLossError("the store has changed a value");
  }

  void Finish() override { Leave(timeout_); }

  void Abandon(const absl::Status& cause) override {
    if (store_ == nullptr || prefix_.empty()) return;
    const absl::Status told = rank_ == 0 ? cause : WithContext(cause, absl::StrCat("rank ", rank_));
    store_->Set(Key(step_, rank_), EncodeResult(told), kTimeForFailure).IgnoreError();
    Leave(kTimeForFailure);
  }

 private:
  static std::string HelloKey(int rank) { return absl::StrCat("dtensor/hello/", rank); }
  static std::string AnswerKey(const std::string& token) { return "dtensor/answer/" + token; }
  template <typename Purpose>
  std::string Key(const Purpose& purpose, int rank) const {
    return absl::StrCat("dtensor/", prefix_, "/", purpose, "/", rank);
  }

  absl::Status Late(const absl::Status& status, std::string_view whom) const {
    if (!absl::IsDeadlineExceeded(status))
      return WithContext(status, absl::StrCat("waiting for ", whom));
    return absl::DeadlineExceededError(absl::StrCat(
        "rank ", rank_, " waited ", FormatSeconds(timeout_), " for ", whom,
        " to join; every rank must call JoinWorld, with the same size and store, and between hosts "
        "the same secret"));
  }

  // Empty if it has no value yet.
  absl::StatusOr<std::string> Peek(const std::string& key) {
    absl::StatusOr<std::string> value = store_->Get(key, {});
    return absl::IsDeadlineExceeded(value.status()) ? "" : value;
  }

  absl::Status Admit() {
    prefix_ = RandomToken();
    // The token that each missing rank was last answered under.
    std::map<int, std::string> missing;
    for (int other = 1; other < size_; ++other) missing.try_emplace(other);
    for (Deadline deadline(timeout_);;) {
      for (auto next = missing.begin(); next != missing.end();) {
        auto& [other, answered] = *next;
        DT_ASSIGN_OR_RETURN(const std::string token, Peek(HelloKey(other)));
        if (std::exchange(answered, token) != token)
          DT_RETURN_IF_ERROR(store_->Set(AnswerKey(token), absl::StrCat(prefix_, size_), timeout_));
        DT_ASSIGN_OR_RETURN(const std::string claims,
                            token.empty() ? "" : Peek(Key("claim", other)));
        if (!claims.empty()) admitted_.push_back(Key("left", other));
        next = claims.empty() ? std::next(next) : missing.erase(next);
      }
      if (missing.empty()) return absl::OkStatus();
      if (!deadline.Nap()) break;
    }
    std::string whom = absl::StrCat("rank ", missing.begin()->first);
    if (missing.size() > 1)
      absl::StrAppend(&whom, " and ", Counted(std::ssize(missing) - 1, "other"));
    return Late(absl::DeadlineExceededError(""), whom);
  }

  absl::Status Apply() {
    const std::string token = RandomToken();
    DT_RETURN_IF_ERROR(store_->Set(HelloKey(rank_), token, timeout_));
    const absl::StatusOr<std::string> answer = store_->Get(AnswerKey(token), timeout_);
    if (!answer.ok()) return Late(answer.status(), "rank 0");
    prefix_ = answer->substr(0, token.size());
    DT_ASSIGN_OR_RETURN(const int64_t claims, store_->Add(Key("claim", rank_), 1, timeout_));
    if (claims > 1) {
      prefix_.clear();
      return Invalid("two processes say that they are rank ", rank_, "; give each its own number");
    }
    if (*answer == absl::StrCat(prefix_, size_)) return absl::OkStatus();
    return Invalid("rank 0 and rank ", rank_, " disagree on the number of ranks");
  }

  absl::StatusOr<std::string> Collect(std::string_view own) {
    std::string all;
    const Deadline deadline(timeout_);
    for (int other = 0; other < size_; ++other) {
      const absl::StatusOr<std::string> posted =
          other == 0 ? EncodeResult({}, own) : store_->Get(Key(step_, other), deadline.left());
      if (!posted.ok()) return Late(posted.status(), absl::StrCat("rank ", other));
      DT_ASSIGN_OR_RETURN(const std::string part, DecodeResult(*posted));
      const auto length = static_cast<uint32_t>(part.size());
      all.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(part);
    }
    DT_RETURN_IF_ERROR(store_->Set(Key(step_, 0), EncodeResult({}, all), timeout_));
    return all;
  }

  absl::StatusOr<std::string> Contribute(std::string_view own) {
    const absl::Status posted = store_->Set(Key(step_, rank_), EncodeResult({}, own), timeout_);
    const absl::StatusOr<std::string> all =
        posted.ok() ? store_->Get(Key(step_, 0), timeout_ + kTimeForFailure) : posted;
    return all.ok() ? DecodeResult(*all) : Late(all.status(), "rank 0");
  }

  // The server may end as soon as it has the last of these keys, before it has answered.
  void Leave(std::chrono::milliseconds timeout) {
    if (Store* store = std::exchange(store_, nullptr))
      (rank_ == 0 ? store->Wait(admitted_, timeout) : store->Set(Key("left", rank_), "1", timeout))
          .IgnoreError();
  }

  Store* store_;
  const int rank_;
  const int size_;
  const std::chrono::milliseconds timeout_;
  std::string prefix_;
  int step_ = 0;
  // On rank 0: the keys that the admitted ranks set as they leave.
  std::vector<std::string> admitted_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Meeting>> MeetAtStore(Store* store, int rank, int size,
                                                     std::chrono::milliseconds timeout) {
  auto meeting = std::make_shared<StoreMeeting>(store, rank, size, timeout);
  absl::Status opened = meeting->Open();
  if (opened.ok()) return meeting;
  meeting->Abandon(opened);
  return opened;
}

}  // namespace dtensor
