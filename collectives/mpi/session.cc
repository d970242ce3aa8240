#include "dtensor/collectives/mpi/session.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::mpi {
namespace {

// Sessions that are open, or were abandoned.
std::atomic<int> unfinished_sessions = 0;

// MPI_Finalize waits for every rank. A process that has failed skips it, and so makes mpirun end
// the job.
void FinalizeIfWell(int exit_status, void* initialiser) {
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  if (exit_status == 0 && is_finalized == 0 && unfinished_sessions == 0 &&
      getpid() == *static_cast<pid_t*>(initialiser)) {
    MPI_Finalize();
  }
}

void EnsureInitialised(bool may_initialise) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  int flag = 0;
  MPI_Finalized(&flag);
  if (flag != 0) throw Error(Invalid("MPI has been finalised, and can't be started again"));
  MPI_Initialized(&flag);
  if (flag != 0) return;
  if (!may_initialise) throw Error(Invalid("a communicator was given, but MPI is not initialised"));
  Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &flag), "starting");
  static pid_t initialiser = getpid();
  on_exit(FinalizeIfWell, &initialiser);
}

}  // namespace

void Check(int code, std::string_view what) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, text, &length);
  throw Error(absl::UnavailableError(absl::StrCat("MPI failed in ", what, ": ", Escaped(text))));
}

void KeepForever(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(memory));
}

absl::StatusOr<std::unique_ptr<MpiSession>> Session::Open(std::optional<int> handle,
                                                          std::chrono::milliseconds timeout) {
  DT_RETURN_IF_ERROR(LoadLibrary());
  std::unique_ptr<Session> session(new Session(timeout));
  try {
    EnsureInitialised(/*may_initialise=*/!handle);
    session->Duplicate(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD);
    return session;
  } catch (const Error& error) {
    if (!absl::IsInvalidArgument(error.status())) {
      session->Abandon();
      KeepForever(std::move(session));  // MPI may still write the duplicate's handle.
    }
    return error.status();
  }
}

Session::Session(std::chrono::milliseconds timeout) : timeout_(timeout) { ++unfinished_sessions; }

Session::~Session() {
  if (is_abandoned_) return;
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  if (communicator_ != MPI_COMM_NULL && is_finalized == 0) MPI_Comm_free(&communicator_);
  --unfinished_sessions;
}

void Session::Duplicate(MPI_Comm original) {
  if (original == MPI_COMM_NULL || original == MPI_Comm{}) {
    throw Error(Invalid("the MPI communicator is null; only its members join"));
  }
  int flag = 0;
  Check(MPI_Comm_test_inter(original, &flag), "joining");
  if (flag != 0) throw Error(Invalid("an intercommunicator can't be a world; merge it first"));
  MPI_Query_thread(&flag);
  allows_any_thread_ = flag == MPI_THREAD_MULTIPLE;
  MPI_Comm_rank(original, &rank_);
  MPI_Comm_size(original, &size_);
  MPI_Request request = MPI_REQUEST_NULL;
  Check(MPI_Comm_idup(original, &communicator_, &request), "joining");
  Await(request);
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
}

absl::StatusOr<std::string> Session::AllGather(std::string_view own) {
  const auto all = std::make_shared<std::string>(own.size() * size_, '\0');
  own.copy(all->data() + rank_ * own.size(), own.size());
  try {
    MPI_Request request = MPI_REQUEST_NULL;
    Check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all->data(), static_cast<int>(own.size()),
                         MPI_BYTE, communicator_, &request),
          "joining");
    Await(request);
    return std::move(*all);
  } catch (const Error& error) {
    KeepForever(all);
    return error.status();
  }
}

void Session::Abandon() { is_abandoned_ = true; }

void Session::Await(MPI_Request& request) const {
  const auto began = std::chrono::steady_clock::now();
  for (int polls = 0;; ++polls) {
    int is_done = 0;
    Check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "joining");
    if (is_done != 0) return;
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    if (waited >= timeout_) {
      throw Error(absl::DeadlineExceededError(
          absl::StrCat("rank ", rank_, " waited ", FormatSeconds(waited.count()),
                       " for the others to join; every rank must call JoinWorld")));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(polls / 4, 1000)));
  }
}

}  // namespace dtensor::mpi
