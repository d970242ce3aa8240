#include "dtensor/collectives/launcher.h"

#include <cstdlib>
#include <limits>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

using Kind = Launcher::Kind;

// Slurm numbers its batch and interactive shells as steps from here on.
constexpr int64_t kFirstSpecialStep = 0xfffffff0;

class Reader {
 public:
  explicit Reader(Launcher::Environment variable) : variable_(variable) {}

  bool Has(const char* name) const { return variable_(name).has_value(); }
  std::string Text(const char* name) const { return std::string(variable_(name).value_or("")); }
  std::string Joined(std::initializer_list<const char*> names) const {
    std::string text;
    for (const char* name : names) absl::StrAppend(&text, Text(name), "/");
    return text;
  }

  absl::StatusOr<int> Number(const char* name, int64_t lowest, int64_t highest) const {
    if (!Has(name)) return Invalid(name, " is not set, though the launcher's other variables are");
    DT_ASSIGN_OR_RETURN(const int64_t value, ParseInteger(Text(name), name));
    if (value >= lowest && value <= highest) return static_cast<int>(value);
    return Invalid(name, " is ", value, ", outside ", lowest, " to ", highest);
  }

  absl::StatusOr<Launcher> Ranks(Kind kind, const char* rank, const char* size) const {
    Launcher launcher{kind};
    DT_ASSIGN_OR_RETURN(launcher.size, Number(size, 1, std::numeric_limits<int>::max()));
    DT_ASSIGN_OR_RETURN(launcher.rank, Number(rank, 0, launcher.size - 1));
    return launcher;
  }

 private:
  Launcher::Environment variable_;
};

absl::StatusOr<Launcher> FromDtensor(const Reader& read) {
  DT_ASSIGN_OR_RETURN(Launcher launcher,
                      read.Ranks(Kind::kDtensor, "DTENSOR_RANK", "DTENSOR_WORLD_SIZE"));
  launcher.local_rank = launcher.rank;
  launcher.local_size = launcher.size;
  launcher.job = read.Text("DTENSOR_JOB");
  return launcher;
}

// Each torchrun has a log folder of its own. That keeps two jobs on one host apart, even if both
// have the default port and id.
std::string AgentFolder(const Reader& read) {
  const std::string file = read.Text("TORCHELASTIC_ERROR_FILE");
  const size_t end = file.rfind("/attempt_");
  return end == std::string::npos ? "" : file.substr(0, end);
}

absl::StatusOr<Launcher> FromTorchrun(const Reader& read) {
  DT_ASSIGN_OR_RETURN(Launcher launcher, read.Ranks(Kind::kTorchrun, "RANK", "WORLD_SIZE"));
  DT_ASSIGN_OR_RETURN(launcher.local_size, read.Number("LOCAL_WORLD_SIZE", 1, launcher.size));
  DT_ASSIGN_OR_RETURN(launcher.local_rank, read.Number("LOCAL_RANK", 0, launcher.local_size - 1));
  if (!read.Has("MASTER_ADDR") || !read.Has("MASTER_PORT")) {
    return Invalid("MASTER_ADDR and MASTER_PORT must be set, to tell this job from others");
  }
  // Nodes may spell MASTER_ADDR differently, and each counts only the restarts that it caused.
  launcher.job = read.Joined({"MASTER_PORT", "TORCHELASTIC_RUN_ID"});
  launcher.host = absl::StrCat(launcher.rank - launcher.local_rank, AgentFolder(read));
  launcher.root_host = read.Text("MASTER_ADDR");
  return launcher;
}

// `counts` reads like "4(x2),3": four tasks on each of two nodes, and three on the next.
absl::StatusOr<int> TasksOnNode(std::string_view counts, int64_t node) {
  constexpr const char* kName = "SLURM_STEP_TASKS_PER_NODE";
  for (const std::string_view run : absl::StrSplit(counts, ',')) {
    auto [count, repeats] =
        std::pair<std::string_view, std::string_view>(absl::StrSplit(run, "(x"));
    DT_ASSIGN_OR_RETURN(const int64_t tasks, ParseInteger(count, kName));
    DT_ASSIGN_OR_RETURN(const int64_t nodes,
                        ParseInteger(absl::ConsumeSuffix(&repeats, ")") ? repeats : "1", kName));
    if (tasks < 0 || tasks > std::numeric_limits<int>::max() || nodes < 1) break;
    if (node < nodes) return static_cast<int>(tasks);
    node -= nodes;
  }
  return Invalid(kName, " is ", Quoted(counts), ", which has no count for this node");
}

// Of a list like "gpu[07-09,12]-a,login1", that is "gpu07-a".
std::string FirstHost(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool past_first = false;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      past_first = false;
    } else if (letter == ',' && !in_brackets) {
      break;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      past_first = true;
    } else if (!past_first) {
      host += letter;
    }
  }
  return host;
}

absl::StatusOr<Launcher> FromSlurm(const Reader& read) {
  DT_ASSIGN_OR_RETURN(Launcher launcher,
                      read.Ranks(Kind::kSlurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
  DT_ASSIGN_OR_RETURN(const int node, read.Number("SLURM_NODEID", 0, launcher.size - 1));
  DT_ASSIGN_OR_RETURN(launcher.local_size,
                      TasksOnNode(read.Text("SLURM_STEP_TASKS_PER_NODE"), node));
  DT_ASSIGN_OR_RETURN(launcher.local_rank,
                      read.Number("SLURM_LOCALID", 0, launcher.local_size - 1));
  launcher.job =
      read.Joined({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
  launcher.host = absl::StrCat(node);
  launcher.root_host = read.Has("MASTER_ADDR") ? read.Text("MASTER_ADDR")
                                               : FirstHost(read.Text("SLURM_STEP_NODELIST"));
  launcher.starts_mpi = read.Has("PMIX_RANK") || read.Has("PMI_RANK");
  return launcher;
}

absl::StatusOr<Launcher> FromMpirun(const Reader& read, const char* rank, const char* size) {
  DT_ASSIGN_OR_RETURN(Launcher launcher, read.Ranks(Kind::kMpirun, rank, size));
  launcher.starts_mpi = true;
  return launcher;
}

}  // namespace

absl::StatusOr<Launcher> Launcher::Detect(Environment variable) {
  const Reader read(variable);
  if (read.Has("DTENSOR_JOB")) return FromDtensor(read);
  // Cluster schedulers set RANK and WORLD_SIZE for whole nodes too, so those alone mean nothing.
  if (read.Has("TORCHELASTIC_RUN_ID") || (read.Has("RANK") && read.Has("LOCAL_WORLD_SIZE"))) {
    return FromTorchrun(read);
  }
  if (read.Has("OMPI_COMM_WORLD_RANK")) {
    return FromMpirun(read, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  }
  if (read.Has("MPI_LOCALRANKID") && read.Has("PMI_RANK")) {
    return FromMpirun(read, "PMI_RANK", "PMI_SIZE");
  }
  // A batch script has SLURM_PROCID too, but runs alone.
  if (read.Has("SLURM_STEP_NUM_TASKS") &&
      ParseInteger(read.Text("SLURM_STEP_ID"), "").value_or(0) < kFirstSpecialStep) {
    return FromSlurm(read);
  }
  if (read.Has("RANK") && read.Has("LOCAL_RANK") && read.Has("WORLD_SIZE"))
    return FromTorchrun(read);
  return Launcher();
}

std::string_view Launcher::name() const {
  constexpr std::string_view kNames[] = {"no launcher", "dtensor launch", "torchrun", "mpirun",
                                         "srun"};
  return kNames[static_cast<int>(kind)];
}

std::optional<std::string_view> EnvironmentVariable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace dtensor
