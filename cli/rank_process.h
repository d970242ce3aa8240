#pragma once

#include <sys/types.h>

#include <csignal>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::cli {

// Copies a pipe to a stream in whole lines, each with a prefix.
class PrefixedOutput {
 public:
  PrefixedOutput(int file, std::string prefix, std::ostream& out)
      : file_(file), prefix_(std::move(prefix)), out_(out) {}
  PrefixedOutput(const PrefixedOutput&) = delete;
  PrefixedOutput& operator=(const PrefixedOutput&) = delete;
  ~PrefixedOutput() { Close(); }

  // -1 once it has ended.
  int file() const { return file_; }
  // Copies some of what is there, and returns whether there was any.
  bool Forward();
  // Also writes an unfinished last line.
  void Close();

 private:
  int file_;
  const std::string prefix_;
  std::ostream& out_;
  std::string unfinished_;
};

// One rank of `dtensor launch`. It has a session of its own, so that a terminal's signals reach it
// only once, and ours reach its children too.
class RankProcess {
 public:
  struct Job {
    std::vector<std::string> program;
    std::string id;
    int size;
    // What the program starts with.
    sigset_t signal_mask;
    std::ostream& out;
    std::ostream& err;
  };

  static absl::StatusOr<std::unique_ptr<RankProcess>> Start(const Job& job, int rank);
  // Kills it, and whatever it has started.
  ~RankProcess();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // Its status as a shell gives it, once it has ended.
  std::optional<int> exit_status();
  std::string DescribeEnd() const;

  PrefixedOutput& out() { return out_; }
  PrefixedOutput& err() { return err_; }

 private:
  RankProcess(const Job& job, int rank, pid_t pid, int out, int err);

  const int rank_;
  const pid_t pid_;
  PrefixedOutput out_;
  PrefixedOutput err_;
  siginfo_t end_ = {};
};

// For exec. It points into `words`.
std::vector<char*> ArgumentVector(const std::vector<std::string>& words);

}  // namespace dtensor::cli
