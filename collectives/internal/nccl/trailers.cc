#include "dtensor/collectives/internal/nccl/trailers.h"

#include <algorithm>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "dtensor/base/hash.h"
#include "dtensor/collectives/internal/nccl/trailer_kernels.h"
#include "dtensor/collectives/internal/pairing.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::nccl {
namespace {

constexpr int64_t kTrailerBytes = kTrailerWords * sizeof(int64_t);
constexpr size_t kCallTextChars = sizeof(CallText) - sizeof(int64_t);

int64_t HashOfText(const CallText& text) {
  Hasher hasher;
  for (int at = 0; at < CallText::kWords - 1; ++at) hasher.Add(text.words[at]);
  return static_cast<int64_t>(hasher.value());
}

CallText PackText(std::string_view description) {
  CallText text = {};
  CopyText(description, {reinterpret_cast<char*>(text.words), kCallTextChars});
  text.words[CallText::kWords - 1] = HashOfText(text);
  return text;
}

std::string_view UnpackText(const CallText& text) {
  if (text.words[CallText::kWords - 1] != HashOfText(text)) return "another call, or has failed";
  const std::string_view chars(reinterpret_cast<const char*>(text.words), kCallTextChars);
  return chars.substr(0, chars.find('\0'));
}

// Ranks that are threads have the verdict at one address, which CUDA registers only once.
class Registrations {
 public:
  static Registrations& OfProcess() {
    static auto* const registrations = new Registrations;
    return *registrations;
  }

  // Returns its address on the current device.
  void* Add(void* address, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (!users_.contains(address)) {
      cuda::Check(
          cudaHostRegister(address, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
          "pinning shared memory");
    }
    void* on_gpu = nullptr;
    const cudaError_t code = cudaHostGetDevicePointer(&on_gpu, address, 0);
    if (code != cudaSuccess && !users_.contains(address)) cudaHostUnregister(address);
    cuda::Check(code, "pinning shared memory");
    ++users_[address];
    return on_gpu;
  }

  void Remove(void* address) {
    const std::lock_guard lock(mutex_);
    if (--users_[address] > 0) return;
    users_.erase(address);
    cudaHostUnregister(address);
  }

 private:
  std::mutex mutex_;
  std::map<void*, int> users_;
};

}  // namespace

Trailers::Trailers(const Membership& membership, const Hosts& hosts, Verdict& verdict,
                   cuda::CudaGpu& gpu, Comms& comms, CudaStream stream)
    : membership_(membership),
      hosts_(hosts),
      gpu_(gpu),
      comms_(comms),
      stream_(stream),
      histories_(
          Tensor::Zeros({membership.world_size + Comms::kMost}, DType::kI64, gpu.allocator())),
      words_(Tensor::Empty({int64_t{2} * membership.world_size * kTrailerWords}, DType::kI64,
                           gpu.allocator())),
      verdict_(verdict) {
  cuda::Check(LoadTrailerKernels(), "loading the kernels");
  verdict_on_gpu_ = static_cast<Verdict*>(Registrations::OfProcess().Add(
      &verdict, sizeof(Verdict) + membership.segment->size() * sizeof(Finding)));
}

Trailers::~Trailers() {
  std::optional<cuda::DeviceScope> scope;
  try {
    scope.emplace(gpu_.allocator().device().index);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU runs nothing more.
  }
  Registrations::OfProcess().Remove(&verdict_);
}

std::optional<Trailers::Check> Trailers::Between(
    const std::map<int, uint64_t>& fingerprints) const {
  std::vector<Link> links;
  for (const auto& [peer, fingerprint] : fingerprints) {
    if (IsRemote(peer)) links.push_back({peer, fingerprint});
  }
  if (links.empty()) return std::nullopt;
  Check check;
  for (int64_t link = 0; link < std::ssize(links); ++link) {
    for (const Operation::Kind kind : {Operation::kSend, Operation::kReceive}) {
      check.operations.push_back({.kind = kind,
                                  .from = {0, link * kTrailerBytes},
                                  .to = {0, (std::ssize(links) + link) * kTrailerBytes},
                                  .count = kTrailerBytes,
                                  .peer = static_cast<int>(links[link].rank)});
    }
  }
  return WithLinks(std::move(check), links);
}

std::optional<Trailers::Check> Trailers::Among(int comm, uint64_t fingerprint) const {
  const std::vector<int>& members = comms_.members(comm);
  if (std::ranges::none_of(members, [&](int member) { return IsRemote(member); }))
    return std::nullopt;
  Check check{.comm = comm};
  std::vector<Link> links;
  for (const int member : members) {
    if (member == membership_.world_rank()) check.own_link = static_cast<int>(links.size());
    links.push_back({member, fingerprint});
  }
  check.operations.push_back({.kind = Operation::kAllReduce,
                              .count = std::ssize(links) + int64_t{2} * CallText::kWords,
                              .dtype = DType::kI64,
                              .reduction = Reduction::kMax});
  return WithLinks(std::move(check), links);
}

Trailers::Check Trailers::WithLinks(Check check, const std::vector<Link>& links) const {
  const size_t bytes = links.size() * sizeof(Link);
  check.link_count = static_cast<int>(links.size());
  check.links = OrThrow(gpu_.allocator().Allocate(static_cast<int64_t>(bytes)));
  // CUDA has read pageable memory when this returns.
  cuda::Check(
      cudaMemcpyAsync(check.links.data(), links.data(), bytes, cudaMemcpyHostToDevice, stream_),
      "a copy");
  return check;
}

void Trailers::Run(const Check& check, std::string_view description, uint64_t subject_hash) {
  const int history = check.own_link >= 0 ? membership_.world_size + check.comm : 0;
  const TrailerJob job{.links = reinterpret_cast<const Link*>(check.links.data()),
                       .link_count = check.link_count,
                       .own_link = check.own_link,
                       .rank = membership_.world_rank(),
                       .local_rank = static_cast<uint32_t>(membership_.local_rank),
                       .subject = subject_hash,
                       .histories = reinterpret_cast<uint64_t*>(histories_.bytes()) + history,
                       .words = reinterpret_cast<int64_t*>(words_.bytes()),
                       .verdict = verdict_on_gpu_,
                       .text = PackText(description)};
  cuda::Check(LaunchStamp(job, stream_), "launching a kernel");
  comms_.Launch(check.comm, check.operations, {words_.bytes()}, stream_);
  cuda::Check(LaunchJudge(job, stream_), "launching a kernel");
}

absl::Status StatusOf(Verdict& verdict) {
  const uint32_t state = verdict.Load();
  // A rank aborts only once its host's world is poisoned.
  if (state == Verdict::kSound || state == Verdict::kAborting) return absl::OkStatus();
  const Finding& finding = verdict.FindingOf(state - 1);
  const RankInCall self{finding.rank, UnpackText(finding.own)};
  if (finding.token != 0 && finding.token != (finding.expected | kFailedBit))
    return DifferentCallsError(self, {finding.peer, UnpackText(finding.theirs)});
  return absl::AbortedError(absl::StrCat("rank ", finding.peer, " has failed, so what rank ",
                                         self.rank, " received in ", self.call,
                                         " may be garbage; see that rank's error"));
}

}  // namespace dtensor::nccl
