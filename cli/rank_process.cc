#include "dtensor/cli/rank_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {
namespace {

// A longer line is broken, so that output with no newline takes no more memory than this.
constexpr size_t kLongestLine = 1 << 20;

class Pipe {
 public:
  Pipe() { is_open_ = pipe2(ends_, O_CLOEXEC) == 0; }
  ~Pipe() {
    for (const int end : ends_) {
      if (end >= 0) close(end);
    }
  }

  bool is_open() const { return is_open_; }
  int writer() const { return ends_[1]; }
  // Closes the writer, and gives the reader to the caller.
  int TakeReader() {
    close(std::exchange(ends_[1], -1));
    return std::exchange(ends_[0], -1);
  }

 private:
  int ends_[2] = {-1, -1};
  bool is_open_;
};

// In the child. Returns only if the program can't be started.
void Become(const RankProcess::Job& job, int rank, pid_t launcher, int out, int err) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) return;
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  if (rank != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  setenv("DTENSOR_JOB", job.id.c_str(), 1);
  setenv("DTENSOR_RANK", std::to_string(rank).c_str(), 1);
  setenv("DTENSOR_WORLD_SIZE", std::to_string(job.size).c_str(), 1);
  sigprocmask(SIG_SETMASK, &job.signal_mask, nullptr);
  execvp(job.program.front().c_str(), ArgumentVector(job.program).data());
}

}  // namespace

bool PrefixedOutput::Forward() {
  if (file_ < 0) return false;
  char chunk[1 << 16];
  const ssize_t size = read(file_, chunk, sizeof(chunk));
  if (size == 0) Close();
  if (size <= 0) return false;
  std::string lines;
  for (const char letter : std::string_view(chunk, size)) {
    // A progress bar's carriage return ends a line too, or the bar would never be seen.
    const bool follows_return = unfinished_.ends_with('\r') && letter != '\n';
    if (follows_return) absl::StrAppend(&lines, prefix_, std::exchange(unfinished_, {}));
    unfinished_ += letter;
    if (letter != '\n' && unfinished_.size() < kLongestLine) continue;
    absl::StrAppend(&lines, prefix_, std::exchange(unfinished_, {}), letter == '\n' ? "" : "\n");
  }
  // If our reader has gone, the rank finds out as it would without us.
  if (!(out_ << lines << std::flush)) Close();
  return true;
}

void PrefixedOutput::Close() {
  if (!unfinished_.empty()) out_ << prefix_ + std::exchange(unfinished_, {}) + "\n" << std::flush;
  if (file_ >= 0) close(std::exchange(file_, -1));
}

absl::StatusOr<std::unique_ptr<RankProcess>> RankProcess::Start(const Job& job, int rank) {
  Pipe out;
  Pipe err;
  Pipe failure;
  const pid_t launcher = getpid();
  const pid_t pid = out.is_open() && err.is_open() && failure.is_open() ? fork() : -1;
  if (pid < 0) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "can't start rank ", rank, ": ", std::strerror(errno), "; see ulimit -n and -u"));
  }
  if (pid == 0) {
    Become(job, rank, launcher, out.writer(), err.writer());
    const int cause = errno;
    _exit(write(failure.writer(), &cause, sizeof(cause)) > 0 ? 127 : 126);
  }
  std::unique_ptr<RankProcess> process(
      new RankProcess(job, rank, pid, out.TakeReader(), err.TakeReader()));
  // It ends unwritten when the program starts.
  const int reader = failure.TakeReader();
  int cause = 0;
  const bool has_failed = read(reader, &cause, sizeof(cause)) > 0;
  close(reader);
  if (!has_failed) return process;
  const std::string& name = job.program.front();
  const bool is_here = name.find('/') == std::string::npos && access(name.c_str(), X_OK) == 0;
  return Invalid("can't run ", Quoted(name), ": ", std::strerror(cause),
                 is_here ? "; put ./ before a program in this folder" : "");
}

RankProcess::RankProcess(const Job& job, int rank, pid_t pid, int out, int err)
    : rank_(rank),
      pid_(pid),
      out_(out, absl::StrCat("[", rank, "] "), job.out),
      err_(err, absl::StrCat("[", rank, "] "), job.err) {
  for (const int file : {out, err}) fcntl(file, F_SETFL, O_NONBLOCK);
}

// It is reaped only here, so until then its number can't go to another process.
RankProcess::~RankProcess() {
  Signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void RankProcess::Signal(int signal) const { kill(-pid_, signal); }

std::optional<int> RankProcess::exit_status() {
  if (end_.si_pid == 0) waitid(P_PID, pid_, &end_, WEXITED | WNOHANG | WNOWAIT);
  if (end_.si_pid == 0) return std::nullopt;
  return end_.si_status + (end_.si_code == CLD_EXITED ? 0 : 128);
}

std::string RankProcess::DescribeEnd() const {
  if (end_.si_code == CLD_EXITED) {
    return absl::StrCat("rank ", rank_, " exited with status ", end_.si_status);
  }
  return absl::StrCat("rank ", rank_, " died of signal ", end_.si_status, " (",
                      strsignal(end_.si_status), ")");
}

std::vector<char*> ArgumentVector(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return pointers;
}

}  // namespace dtensor::cli
