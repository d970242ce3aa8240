#include "dtensor/collectives/run_ranks.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <map>
#include <thread>

#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/bootstrap/backends.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/join.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {
namespace {

using Clock = std::chrono::steady_clock;

struct Job {
  std::shared_ptr<Segment> segment;
  const std::function<absl::Status(World&)>& body;
  const RunOptions& options;
  int cores;
  // Of its store, if it needs one.
  std::string name;
};

void BindToCores(int rank, int ranks, int cores) {
  if (cores < ranks) return;
  cpu_set_t allowed = CoreShare::Allowed();
  const Range own = EvenPart(cores, ranks, rank);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    if (seen < own.begin || seen >= own.end) CPU_CLR(cpu, &allowed);
    ++seen;
  }
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

absl::Status CallBody(const Job& job, World& world) {
  try {
    return job.body(world);
  } catch (const Error& error) {
    return error.status();
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  } catch (...) {
    return absl::UnknownError("an exception that is not a std::exception was thrown");
  }
}

absl::StatusOr<std::unique_ptr<World>> MakeWorld(const Job& job, int rank) {
  const int ranks = job.segment->size();
  WorldOptions options = job.options.world;
  if (job.options.backend == Backend::kUcx) {
    DT_ASSIGN_OR_RETURN(const auto store, OpenHostStore({rank == 0, job.name, options.timeout}));
    return JoinWorld(rank, ranks, *store,
                     {.backend = Backend::kUcx, .world = options, .announce = false});
  }
  DT_ASSIGN_OR_RETURN(auto transport,
                      Backends::Linked()[job.options.backend](
                          {{job.segment, rank, ranks, {job.cores, ranks}}}, options));
  return std::make_unique<World>(std::move(transport), options);
}

void RunRank(const Job& job, int rank) {
  if (job.options.bind_to_cores) BindToCores(rank, job.segment->size(), job.cores);
  const absl::StatusOr<std::unique_ptr<World>> world = MakeWorld(job, rank);
  if (!world.ok()) return job.segment->Poison(world.status());
  if (const absl::Status status = CallBody(job, **world); !status.ok())
    (*world)->Poison(status).IgnoreError();
  if (job.options.backend != Backend::kUcx) return;
  // Its hosts have segments of their own, so the job's only reports.
  if (const absl::Status status = (*world)->Synchronize(); !status.ok())
    job.segment->Poison(status);
  job.segment->Leave(rank);
}

void RunAsThreads(const Job& job) {
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < job.segment->size(); ++rank) {
    try {
      threads.emplace_back(RunRank, std::cref(job), rank);
    } catch (const std::system_error& error) {
      job.segment->Poison(absl::ResourceExhaustedError(
          absl::StrCat("can't start rank ", rank, ": ", error.what())));
      return;
    }
  }
}

void FlushOutput() {
  std::cout.flush();
  std::clog.flush();
  static_cast<void>(std::fflush(nullptr));
}

// Returns the rank of each process started.
std::map<pid_t, int> StartProcesses(const Job& job) {
  FlushOutput();  // Or each rank would print what is buffered again.
  const pid_t parent = getpid();
  std::map<pid_t, int> running;
  for (int rank = 0; rank < job.segment->size(); ++rank) {
    const pid_t pid = fork();
    if (pid < 0) {
      job.segment->Poison(absl::ResourceExhaustedError(
          absl::StrCat("can't start rank ", rank, ": ", std::strerror(errno))));
      break;
    }
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      // Never back into the caller's code, not even by an exception.
      [&]() noexcept {
        if (getppid() == parent) RunRank(job, rank);
      }();
      FlushOutput();
      _exit(0);
    }
    running[pid] = rank;
  }
  return running;
}

// Reaps the process if it has ended. If it ended badly, it poisons the world, or else adds to the
// `sequel` of an earlier failure.
bool HasEnded(Segment& segment, pid_t pid, int rank, std::string& sequel) {
  int how = 0;
  const pid_t reaped = waitpid(pid, &how, WNOHANG);
  if (reaped == 0 || (reaped < 0 && errno == EINTR)) return false;
  if (WIFSIGNALED(how)) {
    const std::string death = absl::StrCat("rank ", rank, " died");
    const std::string cause =
        absl::StrCat(death, " of signal ", WTERMSIG(how), " (", strsignal(WTERMSIG(how)), ")");
    segment.Poison(absl::UnavailableError(cause));
    if (sequel.empty() && !segment.status().message().starts_with(death))
      sequel = "; then " + cause;
  } else if (WEXITSTATUS(how) != 0 || !segment.HasLeft(rank)) {
    segment.Poison(absl::UnavailableError(absl::StrCat(
        "rank ", rank, " exited with status ", WEXITSTATUS(how), " before it had finished")));
  }
  return true;
}

absl::Status RunAsProcesses(const Job& job) {
  std::string sequel;
  std::map<pid_t, int> running = StartProcesses(job);
  Clock::time_point last_healthy = Clock::now();
  // Polling leaves the caller's signal handlers and other children alone.
  for (std::chrono::microseconds nap(200); !running.empty();
       nap = std::min<std::chrono::microseconds>(nap * 5 / 4, std::chrono::milliseconds(20))) {
    std::this_thread::sleep_for(nap);
    if (!job.segment->is_poisoned()) last_healthy = Clock::now();
    std::erase_if(running, [&](const auto& process) {
      return HasEnded(*job.segment, process.first, process.second, sequel);
    });
    if (job.segment->is_poisoned() && std::chrono::floor<std::chrono::milliseconds>(
                                          Clock::now() - last_healthy) > job.options.grace_period) {
      for (const auto& process : running) kill(process.first, SIGKILL);
    }
  }
  const absl::Status first = job.segment->status();
  return absl::Status(first.code(), absl::StrCat(first.message(), sequel));
}

}  // namespace

absl::Status RunRanks(int count, const std::function<absl::Status(World&)>& body,
                      const RunOptions& options) {
  DT_ASSIGN_OR_RETURN(auto segment, Segment::Create(count, options.world.arena_bytes));
  DT_RETURN_IF_ERROR(CheckOptions(options.world, count));
  if (options.backend == Backend::kMpi) {
    return Invalid("RunRanks can't start MPI; call JoinWorld in a program that mpirun starts");
  }
  DT_RETURN_IF_ERROR(CheckLinked(options.backend));
  if (options.world.share_gpus && options.mode == RunOptions::Mode::kThreads) {
    return Invalid("only processes can share a GPU, not threads");
  }
  if (options.backend == Backend::kNccl && options.mode == RunOptions::Mode::kProcesses &&
      Gpu::IsStarted()) {
    return Invalid(
        "this process has used a GPU, so ranks that it forks can't; call RunRanks first, "
        "run the ranks as threads, or use JoinWorld under a launcher");
  }
  const Job job{std::move(segment), body, options, AvailableCores(), RandomToken()};
  if (options.mode == RunOptions::Mode::kProcesses) return RunAsProcesses(job);
  RunAsThreads(job);
  return job.segment->status();
}

}  // namespace dtensor
