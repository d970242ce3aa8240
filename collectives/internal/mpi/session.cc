#include "dtensor/collectives/internal/mpi/session.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/network/network.h"

namespace dtensor::mpi {
namespace {

// Sessions that are open, or were abandoned.
std::atomic<int> unfinished_sessions = 0;

// MPI_Finalize waits for every rank. A process that has failed skips it, and so makes mpirun end
// the job.
void FinalizeIfWell(int exit_status, void* initialiser) {
  if (exit_status == 0 && !IsFinalised() && unfinished_sessions == 0 &&
      getpid() == *static_cast<pid_t*>(initialiser)) {
    MPI_Finalize();
  }
}

void EnsureInitialised(bool may_initialise) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (IsFinalised()) ThrowInvalid("MPI has been finalised, and can't be started again");
  int flag = 0;
  MPI_Initialized(&flag);
  if (flag != 0) return;
  if (!may_initialise) ThrowInvalid("a communicator was given, but MPI is not initialised");
  Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &flag), "starting");
  static pid_t initialiser = getpid();
  on_exit(FinalizeIfWell, &initialiser);
}

}  // namespace

absl::Status StatusOf(int code, std::string_view what) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, text, &length);
  return absl::UnavailableError(absl::StrCat("MPI failed in ", what, ": ", Escaped(text)));
}

bool IsFinalised() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

absl::StatusOr<std::shared_ptr<Meeting>> Session::Open(std::optional<int> handle,
                                                       std::chrono::milliseconds timeout) {
  DT_RETURN_IF_ERROR(LoadLibrary());
  std::shared_ptr<Session> session(new Session(timeout));
  try {
    EnsureInitialised(/*may_initialise=*/!handle);
    session->Duplicate(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD);
    return session;
  } catch (const Error& error) {
    if (!absl::IsInvalidArgument(error.status())) {
      session->Abandon(error.status());
      network::KeepForever(std::move(session));  // MPI may still write the duplicate's handle.
    }
    return error.status();
  }
}

Session::Session(std::chrono::milliseconds timeout) : timeout_(timeout) { ++unfinished_sessions; }

Session::~Session() {
  if (is_abandoned_) return;
  if (communicator_ != MPI_COMM_NULL && !IsFinalised()) MPI_Comm_free(&communicator_);
  --unfinished_sessions;
}

void Session::Duplicate(MPI_Comm original) {
  if (original == MPI_COMM_NULL || original == MPI_Comm{})
    ThrowInvalid("the MPI communicator is null; only its members join");
  int flag = 0;
  Check(MPI_Comm_test_inter(original, &flag), "joining");
  if (flag != 0) ThrowInvalid("an intercommunicator can't be a world; merge it first");
  MPI_Query_thread(&flag);
  allows_any_thread_ = flag == MPI_THREAD_MULTIPLE;
  MPI_Comm_rank(original, &rank_);
  MPI_Comm_size(original, &size_);
  MPI_Request request = MPI_REQUEST_NULL;
  Check(MPI_Comm_idup(original, &communicator_, &request), "joining");
  Await(request);
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
}

absl::StatusOr<std::vector<std::string>> Session::AllGather(std::string_view own) try {
  std::vector<size_t> sizes(size_, own.size());
  GatherPadded({reinterpret_cast<const char*>(sizes.data()), sizeof(size_t)}, sizeof(size_t))
      .copy(reinterpret_cast<char*>(sizes.data()), size_ * sizeof(size_t));
  const size_t longest = std::ranges::max(sizes);
  const std::string all = GatherPadded(own, longest);
  std::vector<std::string> parts(size_);
  for (int rank = 0; rank < size_; ++rank) parts[rank] = all.substr(rank * longest, sizes[rank]);
  return parts;
} catch (const Error& error) {
  return error.status();
}

std::string Session::GatherPadded(std::string_view own, size_t bytes) const {
  const auto all = std::make_shared<std::string>(bytes * size_, '\0');
  own.copy(all->data() + rank_ * bytes, bytes);
  try {
    MPI_Request request = MPI_REQUEST_NULL;
    Check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all->data(), static_cast<int>(bytes), MPI_BYTE,
                         communicator_, &request),
          "joining");
    Await(request);
    return std::move(*all);
  } catch (const Error&) {
    network::KeepForever(all);
    throw;
  }
}

void Session::Await(MPI_Request& request) const {
  Deadline deadline(timeout_);
  do {
    int is_done = 0;
    Check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "joining");
    if (is_done != 0) return;
  } while (deadline.Nap(std::chrono::milliseconds(1)));
  throw Error(absl::DeadlineExceededError(
      absl::StrCat("rank ", rank_, " waited ", FormatSeconds(timeout_),
                   " for the others to join; every rank must call JoinWorld")));
}

}  // namespace dtensor::mpi
