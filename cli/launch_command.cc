#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ostream>
#include <random>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/rank_process.h"
#include "dtensor/collectives/world.h"

namespace dtensor::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kPassedOn[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};
// A rank's pipe holds at most this many reads' worth. Any more is from a child that it has left.
constexpr int kMostReadsAfterEnd = 32;

// While it lives, signals are read from a file, and not delivered.
class SignalReader {
 public:
  SignalReader() {
    sigset_t taken;
    sigemptyset(&taken);
    for (const int signal : kPassedOn) sigaddset(&taken, signal);
    sigaddset(&taken, SIGCHLD);
    sigaddset(&taken, SIGPIPE);
    // Ignored, as a parent may leave it, it would take the ranks' exit statuses with it.
    static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
    sigprocmask(SIG_BLOCK, &taken, &original_mask_);
    file_ = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK);
  }
  ~SignalReader() {
    while (Next()) {
    }
    close(file_);
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
  }

  int file() const { return file_; }
  const sigset_t& original_mask() const { return original_mask_; }
  std::optional<signalfd_siginfo> Next() const {
    signalfd_siginfo signal{};
    if (read(file_, &signal, sizeof(signal)) != sizeof(signal)) return std::nullopt;
    return signal;
  }

 private:
  sigset_t original_mask_{};
  int file_;
};

class Supervisor {
 public:
  Supervisor(Clock::duration grace, std::ostream& err) : grace_(grace), err_(err) {}

  absl::StatusOr<int> Run(RankProcess::Job job) {
    job.signal_mask = signals_.original_mask();
    for (int rank = 0; rank < job.size; ++rank) {
      DT_ASSIGN_OR_RETURN(auto process, RankProcess::Start(job, rank));
      ranks_.push_back(std::move(process));
    }
    while (
        !std::ranges::all_of(ranks_, [](auto& rank) { return rank->exit_status().has_value(); })) {
      AwaitEvents();
      if (failure_ != 0 && Clock::now() >= next_escalation_) Escalate();
    }
    for (const auto& rank : ranks_) {
      Drain(*rank);
      NoteEnd(*rank);
    }
    return failure_;
  }

 private:
  void AwaitEvents() {
    std::vector<pollfd> watched = {{signals_.file(), POLLIN}};
    for (const auto& rank : ranks_) {
      watched.push_back({rank->out().file(), POLLIN});
      watched.push_back({rank->err().file(), POLLIN});
    }
    poll(watched.data(), watched.size(), failure_ != 0 ? 20 : -1);
    while (const std::optional<signalfd_siginfo> signal = signals_.Next()) React(*signal);
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (watched[2 * rank + 1].revents != 0) ranks_[rank]->out().Forward();
      if (watched[2 * rank + 2].revents != 0) ranks_[rank]->err().Forward();
    }
  }

  void React(const signalfd_siginfo& received) {
    const auto signal = static_cast<int>(received.ssi_signo);
    if (signal == SIGCHLD) {
      // Of the ends that have come meanwhile, the signal is that of the first.
      for (const auto& rank : ranks_) {
        if (rank->pid() == static_cast<pid_t>(received.ssi_pid)) NoteEnd(*rank);
      }
      for (const auto& rank : ranks_) NoteEnd(*rank);
    } else if (signal == SIGTSTP) {
      SignalAll(SIGSTOP);  // A session with no terminal ignores SIGTSTP.
      static_cast<void>(raise(SIGSTOP));
    } else if (signal == SIGINT && std::exchange(is_interrupted_, true)) {
      SignalAll(SIGKILL);
    } else if (signal != SIGPIPE) {
      SignalAll(signal);
      // A stopped rank acts on it only once it runs.
      if (signal == SIGINT || signal == SIGTERM) SignalAll(SIGCONT);
    }
  }

  void NoteEnd(RankProcess& rank) {
    if (failure_ != 0 || rank.exit_status().value_or(0) == 0) return;
    failure_ = *rank.exit_status();
    next_escalation_ = Clock::now() + grace_;
    Drain(rank);
    err_ << "dtensor: " + rank.DescribeEnd() + "\n";
  }

  void Escalate() {
    SignalAll(std::exchange(has_asked_to_end_, true) ? SIGKILL : SIGTERM);
    SignalAll(SIGCONT);
    next_escalation_ = Clock::now() + grace_;
  }

  void SignalAll(int signal) const {
    for (const auto& rank : ranks_) rank->Signal(signal);
  }

  static void Drain(RankProcess& rank) {
    for (PrefixedOutput* output : {&rank.out(), &rank.err()}) {
      for (int reads = 0; reads < kMostReadsAfterEnd && output->Forward(); ++reads) {
      }
      output->Close();
    }
  }

  const Clock::duration grace_;
  std::ostream& err_;
  SignalReader signals_;
  std::vector<std::unique_ptr<RankProcess>> ranks_;
  int failure_ = 0;
  Clock::time_point next_escalation_;
  bool has_asked_to_end_ = false;
  bool is_interrupted_ = false;
};

}  // namespace

absl::StatusOr<int> LaunchCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(const int size, ParseInRange("-n", arguments.ranks, 1, kMaxLocalRanks));
  DT_ASSIGN_OR_RETURN(const double grace, WithContext(ParseSeconds(arguments.grace), "--grace"));
  if (arguments.program.empty()) {
    return Invalid("no program given; write dtensor launch -n ", size, " -- PROGRAM ARGS");
  }
  std::random_device random;
  const std::string id = absl::StrCat(absl::Hex(uint64_t{random()} << 32 | random()));
  return Supervisor(
             std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(grace)),
             streams.err)
      .Run({arguments.program, id, size, {}, streams.out, streams.err});
}

}  // namespace dtensor::cli
