#include "dtensor/collectives/launcher.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

const std::string kBatchScript = " SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=11 SLURM_LOCALID=0";
const std::string kSrun =
    " SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_NODEID=2 "
    "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=r[1,3]n[07-08],login";
const std::string kMpirun = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";
const std::string kTorchrun =
    " RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 "
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const std::string kLaunch = " DTENSOR_JOB=ab DTENSOR_RANK=1 DTENSOR_WORLD_SIZE=2";

// Of two values for one name, the first counts.
absl::StatusOr<Launcher> Detect(std::string_view assignments) {
  std::map<std::string, std::string> variables;
  for (const std::string_view one : absl::StrSplit(assignments, ' ', absl::SkipEmpty())) {
    variables.insert(std::pair<std::string, std::string>(absl::StrSplit(one, '=')));
  }
  return Launcher::Detect([&](const char* name) -> std::optional<std::string_view> {
    const auto found = variables.find(name);
    if (found == variables.end()) return std::nullopt;
    return found->second;
  });
}

TEST(Launcher, TheInnermostIsFound) {
  for (const auto& [variables, expected] : std::vector<std::pair<std::string, std::string>>{
           {"", "no launcher 0/1 0/1 "},
           {"RANK=1 WORLD_SIZE=2", "no launcher 0/1 0/1 "},
           {kBatchScript, "no launcher 0/1 0/1 "},
           {"SLURM_STEP_ID=4294967290" + kSrun, "no launcher 0/1 0/1 "},
           {kSrun, "srun 9/11 1/3 r1n07"},
           {"PMIX_RANK=9 MASTER_ADDR=head" + kSrun, "srun 9/11 1/3 head with MPI"},
           {"PMI_RANK=9 PMI_SIZE=11" + kSrun, "srun 9/11 1/3 r1n07 with MPI"},
           {"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1" + kSrun, "mpirun 1/2 0/1  with MPI"},
           {kMpirun + kSrun, "mpirun 2/3 0/1  with MPI"},
           {absl::StrCat(kTorchrun, kMpirun, kSrun), "torchrun 5/8 1/4 head"},
           {absl::StrCat(kLaunch, kTorchrun, kSrun), "dtensor launch 1/2 1/2 "}}) {
    const Launcher found = OrThrow(Detect(variables));
    EXPECT_EQ(
        absl::StrCat(found.name(), " ", found.rank, "/", found.size, " ", found.local_rank, "/",
                     found.local_size, " ", found.root_host, found.starts_mpi ? " with MPI" : ""),
        expected);
  }
}

TEST(Launcher, JobsDiffer) {
  for (const auto& [job, change] :
       std::vector<std::pair<std::string, std::string>>{{kTorchrun, "MASTER_PORT=29501"},
                                                        {kTorchrun, "TORCHELASTIC_RUN_ID=x"},
                                                        {kSrun, "SLURM_JOB_ID=8"},
                                                        {kSrun, "SLURM_STEP_ID=1"},
                                                        {kSrun, "SLURM_RESTART_COUNT=1"},
                                                        {kLaunch, "DTENSOR_JOB=cd"}}) {
    EXPECT_NE(OrThrow(Detect(change + job)).job, OrThrow(Detect(job)).job) << change;
  }
}

TEST(Launcher, TwoTorchrunsOnAHostDifferByTheirLogFolders) {
  const auto host_of = [](std::string_view file) {
    return OrThrow(Detect(absl::StrCat("TORCHELASTIC_ERROR_FILE=", file, kTorchrun))).host;
  };
  EXPECT_EQ(host_of("/t/none_a/attempt_0/0/error.json"),
            host_of("/t/none_a/attempt_0/1/error.json"));
  EXPECT_NE(host_of("/t/none_a/attempt_0/0/error.json"),
            host_of("/t/none_b/attempt_0/0/error.json"));
  EXPECT_EQ(host_of("/other/0.json"), host_of("/other/1.json"));
}

TEST(Launcher, BadVariablesAreNamed) {
  EXPECT_TRUE(FailsWith(Detect("RANK=8" + kTorchrun), "RANK is 8, outside 0 to 7"));
  EXPECT_TRUE(FailsWith(Detect("LOCAL_RANK=x" + kTorchrun), "LOCAL_RANK"));
  EXPECT_TRUE(FailsWith(Detect("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1"), "LOCAL_WORLD_SIZE is not set"));
  EXPECT_TRUE(FailsWith(Detect("SLURM_STEP_TASKS_PER_NODE=4,4" + kSrun), "no count for this node"));
}

}  // namespace
}  // namespace dtensor::testing
