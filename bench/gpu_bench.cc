// Redistribute on GPUs beside the bare NCCL call, packing beside a device-to-device copy, and a
// float8 cast and a training step beside PyTorch.
//
// Usage: gpu_bench [LARGEST_MIB [OUTPUT_OF_TORCH_GPU_PY] | --versions]. It uses every GPU, or two
// ranks on a single one.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/text.h"
#include "dtensor/bench/model_work.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/nccl/library.h"
#include "dtensor/collectives/run_ranks.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/tensor/internal/cuda/batch.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::bench {
namespace {

constexpr int kRounds = 7;
constexpr int kCallsPerRound = 10;
constexpr int64_t kColumns = 1024;

void Check(ncclResult_t code) {
  if (code != ncclSuccess) throw Error(absl::InternalError(ncclGetErrorString(code)));
}

struct Comparison {
  double ours;
  double peer;
};

// Median seconds per call on the slowest rank, with the two taking turns. A round's calls are
// enqueued together, so the time includes whichever is slower, the host or the GPU.
Comparison Compare(World& world, const std::function<void()>& ours,
                   const std::function<void()>& peer) {
  const Tensor times = Tensor::Empty({2, kRounds + 1}, DType::kF64);
  auto* seconds = times.data<double>();
  for (int round = 0; round <= kRounds; ++round) {
    for (const int side : {round % 2, 1 - round % 2}) {
      OrThrow(Barrier(world, world.ranks()));
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < kCallsPerRound; ++call) (side == 0 ? ours : peer)();
      OrThrow(world.Synchronize());
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      seconds[side * (kRounds + 1) + round] = elapsed.count() / kCallsPerRound;
    }
  }
  OrThrow(AllReduceInPlace(world, world.ranks(), times, Reduction::kMax));
  // Round 0 warms up.
  const auto median = [](double* first) {
    std::sort(first + 1, first + kRounds + 1);
    return first[1 + kRounds / 2];
  };
  return {median(seconds), median(seconds + kRounds + 1)};
}

void Print(const World& world, const std::string& work, int64_t bytes, Comparison times) {
  if (world.rank() != 0) return;
  const bool has_peer = times.peer > 0;
  std::printf("%-34s %9s %11s %11s %7s\n", work.c_str(), FormatBytes(bytes).c_str(),
              FormatSeconds(times.ours).c_str(),
              has_peer ? FormatSeconds(times.peer).c_str() : "not run",
              has_peer ? absl::StrFormat("%.2f", times.peer / times.ours).c_str() : "-");
  static_cast<void>(std::fflush(stdout));
}

void ExpectEqual(const Tensor& ours, const Tensor& expected) {
  if (ours.ToVector<float>() != expected.ToVector<float>())
    throw Error(absl::DataLossError("a result is wrong"));
}

// Small integers, whose sums are exact in any order.
Tensor Values(World& world, DimsView shape) {
  const Tensor values = Tensor::Empty(shape, DType::kF32);
  auto* data = values.data<float>();
  for (int64_t i = values.num_elements() - 1; i >= 0; --i)
    data[i] = static_cast<float>((i + world.rank()) % 8191);
  return values.To(world.device());
}

ncclComm_t OpenBareNccl(World& world) {
  ncclUniqueId id{};
  if (world.rank() == 0) Check(ncclGetUniqueId(&id));
  OrThrow(
      Broadcast(world, world.ranks(), OrThrow(Tensor::Borrow(&id, {sizeof(id)}, DType::kU8)), 0));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  ncclComm_t comm = nullptr;
  Check(ncclCommInitRankConfig(&comm, world.size(), id, world.rank(), &config));
  return comm;
}

void CompareWithNccl(World& world, ncclComm_t comm, int64_t bytes) {
  const int64_t rows = std::max<int64_t>(bytes / 4 / kColumns / world.size(), 1) * world.size();
  const auto tensor = [&](const char* placement) {
    const Layout layout = OrThrow(Layout::Parse(absl::StrCat("a=", world.size(), ":", placement)));
    const Shape local =
        OrThrow(BoundLayout::Create(layout, {rows, kColumns})).LocalShape(world.rank());
    return OrThrow(DTensor::FromLocal(world, Values(world, local), layout, {rows, kColumns}));
  };
  for (const auto [from, to] : {std::pair{"S(0)", "R"}, {"P", "S(0)"}, {"P", "R"}}) {
    const DTensor source = tensor(from);
    const DTensor output = tensor(to);
    const Tensor bare = output.local().Clone();
    const void* read = source.local().bytes();
    const size_t count = std::min(source.local().num_elements(), bare.num_elements());
    const auto nccl = [&] {
      Check(*from == 'S' ? ncclAllGather(read, bare.bytes(), count, ncclFloat32, comm, nullptr)
            : *to == 'S'
                ? ncclReduceScatter(read, bare.bytes(), count, ncclFloat32, ncclSum, comm, nullptr)
                : ncclAllReduce(read, bare.bytes(), count, ncclFloat32, ncclSum, comm, nullptr));
    };
    const Comparison times =
        Compare(world, [&] { OrThrow(source.RedistributeInto(output)); }, nccl);
    ExpectEqual(output.local(), bare);
    Print(world, absl::StrCat(from, " to ", to, ", beside NCCL"), rows * kColumns * 4, times);
  }
}

// Packs eight blocks of columns, as for an all-to-all.
void CompareWithCopy(World& world, int64_t bytes, int64_t run_bytes) {
  constexpr int kBlocks = 8;
  const int64_t width = run_bytes / 4;
  const int64_t rows = std::max<int64_t>(bytes / run_bytes / kBlocks, 1);
  const Tensor source = Values(world, {rows, kBlocks, width});
  const Tensor packed = Tensor::Zeros({kBlocks, rows, width}, DType::kF32, world.allocator());
  const Tensor copy = source.Clone();
  cuda::Batch batch;
  for (int block = 0; block < kBlocks; ++block) {
    batch.Copy(DType::kF32, {rows, width}, {0, block * rows * run_bytes, {width, 1}},
               {1, block * run_bytes, {kBlocks * width, 1}});
  }
  std::vector<std::byte> tasks;
  batch.MoveTasksTo(tasks);
  const Tensor table =
      OrThrow(Tensor::Borrow(tasks.data(), {std::ssize(tasks)}, DType::kU8)).To(world.device());
  const Comparison times = Compare(
      world, [&] { batch.Launch(table.bytes(), {packed.bytes(), source.bytes()}, nullptr); },
      [&] { copy.CopyFrom(source); });
  ExpectEqual(packed, source.To(Device::Cpu()).Transpose(0, 1));
  Print(world, absl::StrCat("pack runs of ", FormatBytes(run_bytes), ", beside a copy"),
        source.num_bytes(), times);
}

// Reads PyTorch's figures for the same work, if it has run. `tolerance` is relative.
// A result that differs doesn't cost the figure.
absl::Status PrintBesidePyTorch(World& world, std::istream& figures, const std::string& name,
                                int64_t bytes, const std::function<void()>& work, double digest,
                                double tolerance) {
  double seconds = 0, expected = 0;
  const bool differs =
      figures >> seconds >> expected && !(std::abs(digest - expected) <= tolerance * expected);
  Print(world, name + ", beside PyTorch", bytes, {Compare(world, work, [] {}).ours, seconds});
  if (!differs) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("%s gives %.12g, and in PyTorch %.12g", name, digest, expected));
}

void CompareWithPyTorch(World& world, int64_t bytes, const std::string& figures_path) {
  std::ifstream figures(figures_path);
  const DTensor x =
      DTensor::Local(world, Noise({bytes / 2}, 1, 7).To(DType::kBF16).To(world.device()));
  absl::Status status = PrintBesidePyTorch(
      world, figures, "float8 cast", bytes, [&] { ToFloat8(x); }, DigestOf(ToFloat8(x)), 0);

  const auto [width, tokens] = bytes >= 64 << 20 ? std::pair(4096, 2048) : std::pair(64, 16);
  BlockTrainer trainer(world, width, tokens, DType::kBF16);
  // PyTorch has no master weights, so only the first step is the same, to a few roundings of bf16.
  const double digest = trainer.Digest(Item(trainer.Step()));
  status.Update(PrintBesidePyTorch(
      world, figures, "Llama block step", int64_t{2} * width * tokens,
      [&] { trainer.RewriteInput(), trainer.Step(); }, digest, 0x1p-7));
  OrThrow(status);
}

void PrintVersions() {
  int driver = 0;
  int runtime = 0;
  int nccl = 0;
  cudaDriverGetVersion(&driver);
  cudaRuntimeGetVersion(&runtime);
  ncclGetVersion(&nccl);
  std::printf("CUDA %d.%d on a driver for %d.%d, NCCL %d.%d.%d\n", runtime / 1000,
              runtime % 1000 / 10, driver / 1000, driver % 1000 / 10, nccl / 10000,
              nccl / 100 % 100, nccl % 100);
}

absl::Status Run(int64_t largest_bytes, const std::string& figures_path) {
  const int gpus = GpuCount();
  std::printf(
      "%s; a speed of 1.00 is the peer's%s\n%-34s %9s %11s %11s %7s\n",
      Counted(gpus, "GPU").c_str(),
      gpus == 1 ? ". Two ranks share it over sockets, which says little about NCCL's links" : "",
      "work", "tensor", "ours", "peer", "speed");
  const RunOptions options{.backend = Backend::kNccl, .world = {.share_gpus = gpus == 1}};
  // One part's failure doesn't cost the others' figures.
  absl::Status status = RunRanks(
      1,
      [&](World& world) {
        for (const int64_t run_bytes : {36, 64, 512, 16384})
          CompareWithCopy(world, largest_bytes, run_bytes);
      },
      options);
  status.Update(RunRanks(
      1, [&](World& world) { CompareWithPyTorch(world, largest_bytes, figures_path); }, options));
  // Over sockets, the 480 calls of a larger size could take minutes.
  const int64_t moved = gpus == 1 ? std::min<int64_t>(largest_bytes, 16 << 20) : largest_bytes;
  status.Update(RunRanks(
      std::max(gpus, 2),
      [&](World& world) {
        ncclComm_t comm = OpenBareNccl(world);
        for (const int shift : {8, 4, 0}) CompareWithNccl(world, comm, moved >> shift);
        Check(ncclCommDestroy(comm));
      },
      options));
  return status;
}

}  // namespace
}  // namespace dtensor::bench

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "--versions")
    return dtensor::bench::PrintVersions(), 0;
  const absl::StatusOr<int64_t> mebibytes =
      dtensor::ParseInteger(argc > 1 ? argv[1] : "256", "LARGEST_MIB");
  const absl::Status status = mebibytes.ok()
                                  ? dtensor::bench::Run(*mebibytes << 20, argc > 2 ? argv[2] : "")
                                  : mebibytes.status();
  if (!status.ok())
    static_cast<void>(
        std::fprintf(stderr, "gpu_bench: %s\n", std::string(status.message()).c_str()));
  return status.ok() ? 0 : 1;
} catch (const dtensor::Error& error) {
  static_cast<void>(std::fprintf(stderr, "gpu_bench: %s\n", error.what()));
  return 1;
}
