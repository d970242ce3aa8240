#include "dtensor/sync/publisher.h"

#include <algorithm>

#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/host/host_id.h"
#include "dtensor/sync/internal/describing.h"
#include "dtensor/sync/internal/gpu_reads.h"
#include "dtensor/sync/internal/gpu_sender.h"
#include "dtensor/sync/internal/meeting_place.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {

using sync::Grant, sync::Versions;

class Publisher::Impl {
 public:
  Impl(World& world, SyncTensors tensors, PublisherOptions options)
      : job_(world),
        tensors_(std::move(tensors)),
        options_(std::move(options)),
        threads_(world.communicator().compute_threads()) {}

  absl::Status Start(const std::string& name, std::optional<models::ModelConfig> config,
                     const absl::Status& given) {
    std::optional<sync::MeetingPlace> place;
    DT_RETURN_IF_ERROR(job_.Together([&] {
      OrThrow(given);
      place = OrThrow(sync::MeetingPlace::Create(name, options_.meet));
      if (options_.config)
        config = OrThrow(WithContext(models::ModelConfig::Load(*options_.config), "the config"));
      sync::CheckTensors(tensors_, job_);
      return CheckOptions();
    }));
    DT_RETURN_IF_ERROR(
        job_.CheckEqual(absl::StrCat(options_.snapshots, name), "names, or counts of snapshots"));
    sync::Manifest manifest{.has_snapshots = options_.snapshots > 0,
                            .config = config ? config->text() : ""};
    DT_ASSIGN_OR_RETURN(
        manifest.tensors,
        DescribeTensors(job_, tensors_, options_.layout, config ? &*config : nullptr,
                        [&](const std::string& one) { return ChecksumOf(one); }));
    DT_ASSIGN_OR_RETURN(const auto ids, job_.Gather(RandomToken()));
    manifest.id = ids.front();
    DT_RETURN_IF_ERROR(job_.Together([&] { return StartServer(manifest, *place); }));
    const Device gpu =
        options_.snapshots == 0 ? sync::GpuOf(job_.world(), tensors_) : Device::Cpu();
    DT_ASSIGN_OR_RETURN(const auto ranks, job_.Gather(sync::Encoder()
                                                          .Int(static_cast<int64_t>(HostId()))
                                                          .Text(server_->address())
                                                          .Text(sync::IdentityOf(gpu))
                                                          .Take()));
    for (const std::string& bytes : ranks) {
      sync::Decoder from(bytes);
      manifest.ranks.push_back(
          {static_cast<uint64_t>(from.Int()), std::string(from.Text()), std::string(from.Text())});
      if (place->is_on_this_host() && manifest.ranks.back().host != manifest.ranks.front().host)
        return Invalid("the publisher's ranks are on several hosts; give meet, in both jobs");
    }
    if (std::ranges::none_of(manifest.ranks, &std::string::empty, &sync::Manifest::Rank::gpu))
      sender_.emplace(job_, *server_, gpu);
    return job_.Together([&] {
      if (job_.rank() == 0) store_ = OrThrow(place->Announce(manifest));
      return absl::OkStatus();
    });
  }

  absl::StatusOr<int> Publish(int64_t step, std::chrono::milliseconds timeout) {
    DT_RETURN_IF_ERROR(job_.CheckEqual(absl::StrCat(step), "steps"));
    Grant version{.sequence = ++sequence_, .step = step};
    OnFirstRank([&](Versions& versions) {
      version.slot = versions.ChooseSlot(std::chrono::steady_clock::now());
    });
    DT_RETURN_IF_ERROR(job_.Vote({&version.slot}));
    absl::StatusOr<int> takers = Offer(version, timeout);
    if (options_.snapshots == 0) {
      OnFirstRank([](Versions& versions) { versions.WithdrawLatest(); });
      server_->Withdraw(version.slot);
    }
    return takers;
  }

 private:
  // A tensor that this rank puts in its snapshots.
  struct Held {
    int index;
    const std::string* name;
    Tensor local;
  };

  absl::Status CheckOptions() const {
    if (options_.snapshots < 0 || options_.snapshots > sync::Snapshots::kMostSlots)
      return Invalid("snapshots is ", options_.snapshots, "; use 0, 1 or 2");
    if (options_.subscribers < 0) return Invalid("subscribers is negative; use 0 or more");
    if (options_.memory_budget < 1) return Invalid("the memory is 0; use a size like 256MiB");
    for (const auto& [name, tensor] : tensors_) {
      if (options_.snapshots > 0 || tensor.local.num_elements() == 0 ||
          (tensor.local.is_contiguous() && !options_.read))
        continue;
      return Invalid("with no snapshots, tensors must be contiguous",
                     options_.read ? " and on the CPU" : "", ", and ", Quoted(name),
                     " is not; keep one snapshot");
    }
    return absl::OkStatus();
  }

  uint32_t ChecksumOf(const std::string& name) const {
    Tensor values = tensors_.at(name).local;
    if (options_.read) {
      values = Tensor::Empty(values.shape(), values.dtype());
      OrThrow(options_.read(name, values));
    }
    values = values.To(Device::Cpu()).Contiguous();
    return static_cast<uint32_t>(sync::Result::ChecksumOf(values.bytes(), values.num_bytes()));
  }

  absl::Status StartServer(const sync::Manifest& manifest, const sync::MeetingPlace& place) {
    std::vector<sync::Server::Served> served;
    for (const sync::Manifest::Entry& entry : manifest.tensors) {
      const int index = static_cast<int>(served.size());
      if (entry.holder != index || NumElements(entry.layout.LocalShape(job_.rank())) == 0) {
        served.push_back({.bytes = 0});
        continue;
      }
      const auto& [name, tensor] = *tensors_.find(entry.name);
      served.push_back(
          {name, tensor.local.num_bytes(), options_.snapshots == 0 ? tensor.local : Tensor()});
      held_.push_back({index, &name, tensor.local});
      shard_bytes_ += tensor.local.num_bytes();
    }
    server_.emplace(std::move(served), options_.snapshots, options_.memory_budget,
                    manifest.SocketOf(job_.rank()), !place.is_on_this_host());
    return absl::OkStatus();
  }

  void OnFirstRank(absl::FunctionRef<void(Versions&)> work) {
    if (job_.rank() == 0) server_->WithVersions(work);
  }

  absl::StatusOr<int> Offer(const Grant& version, std::chrono::milliseconds timeout) {
    DT_RETURN_IF_ERROR(job_.Together([&] {
      server_->Withdraw(version.slot);
      options_.snapshots > 0 ? OrThrow(CopyTo(version.slot)) : AwaitGpus();
      server_->snapshots().SetSequence(version.slot, version.sequence);
      return absl::OkStatus();
    }));
    OnFirstRank([&](Versions& versions) { versions.Offer(version); });
    int64_t takers = 0, is_over = options_.snapshots > 0;
    for (const Deadline deadline(timeout); is_over == 0;) {
      const auto count = [&](const Versions& versions) {
        takers = versions.takers();
        is_over =
            deadline.has_passed() || (takers >= options_.subscribers && !versions.IsAnyBehind());
      };
      const auto wait = [&] {
        if (sender_) {
          // Every rank has work, and only rank 0 knows when it is over.
          sender_->Serve(Deadline(sync::kTurn / 10));
          OnFirstRank(count);
          return absl::OkStatus();
        }
        for (Deadline turn(sync::kTurn);
             job_.rank() == 0 && is_over == 0 && turn.Nap(std::chrono::milliseconds(1));)
          server_->WithVersions(count);
        return absl::OkStatus();
      };
      const absl::Status status = job_.Together(wait, {&takers, &is_over});
      if (sender_) DT_RETURN_IF_ERROR(sender_->UpdateLinks(deadline));
      DT_RETURN_IF_ERROR(status);
    }
    return static_cast<int>(takers);
  }

  // The server's thread reads on another stream.
  void AwaitGpus() const {
    Device last = Device::Cpu();
    for (const Held& held : held_) {
      const Device device = held.local.device();
      if (!device.is_cpu() && device != std::exchange(last, device))
        StreamMark(Gpu::Of(device), CurrentStream(device)).Wait();
    }
  }

  absl::Status CopyTo(int64_t slot) {
    for (const auto& [index, name, local] : held_) {
      std::byte* const place = server_->snapshots().data(slot, index);
      if (options_.read || !local.device().is_cpu()) {
        DT_ASSIGN_OR_RETURN(const Tensor to, Tensor::Borrow(place, local.shape(), local.dtype()));
        options_.read ? OrThrow(options_.read(*name, to)) : to.CopyFrom(local);
        continue;
      }
      cpu::StridedLoop loop;
      loop.Reset(local.dtype(), local.shape(), {.stream = shard_bytes_ >= sync::kSmallestStreamed});
      loop.AddOperand(place, ContiguousStrides(local.shape()).data());
      loop.AddOperand(local.bytes(), local.strides().data());
      loop.Prepare();
      const int64_t parts = local.num_bytes() < sync::kLargestChunk ? 1 : threads_.size();
      threads_.ParallelFor(
          parts, [&](int64_t part) { loop.Run(EvenPart(local.num_elements(), parts, part)); });
    }
    return absl::OkStatus();
  }

  const sync::Job job_;
  const SyncTensors tensors_;
  const PublisherOptions options_;
  ThreadPool threads_;
  std::vector<Held> held_;
  int64_t shard_bytes_ = 0;
  int64_t sequence_ = 0;
  std::optional<sync::Server> server_;
  std::optional<sync::GpuSender> sender_;
  // It ends first, so that nobody comes to a publisher that is closing.
  std::unique_ptr<Store> store_;
};

absl::StatusOr<Publisher> Publisher::Create(World& world, const std::string& name,
                                            const StateDict& state,
                                            const PublisherOptions& options) {
  const absl::StatusOr<SyncTensors> tensors = sync::TensorsOf(state);
  DT_RETURN_IF_ERROR(sync::Job(world).Together([&] { return tensors.status(); }));
  return Create(world, name, *tensors, options);
}

absl::StatusOr<Publisher> Publisher::Create(World& world, const std::string& name,
                                            const SyncTensors& tensors,
                                            const PublisherOptions& options) {
  auto impl = std::make_unique<Impl>(world, tensors, options);
  DT_RETURN_IF_ERROR(impl->Start(name, std::nullopt, absl::OkStatus()));
  return Publisher(std::move(impl));
}

absl::StatusOr<Publisher> Publisher::Create(World& world, const std::string& name,
                                            const Checkpoint& checkpoint,
                                            PublisherOptions options) {
  SyncTensors tensors;
  const absl::Status status = sync::Caught([&] {
    DT_RETURN_IF_ERROR(checkpoint.CheckWhole());
    const std::vector<Checkpoint::Entry>& entries = checkpoint.entries();
    for (size_t at = world.rank(); at < entries.size(); at += world.size()) {
      const Checkpoint::Entry& entry = entries[at];
      DT_RETURN_IF_ERROR(entry.problem);
      tensors[entry.name] = {.local = Tensor::Empty({}, entry.dtype).Expand(entry.shape),
                             .stored_type = std::string(entry.stored_type)};
    }
    return absl::OkStatus();
  });
  options.layout.reset();
  // Reading it whole checks its checksums.
  options.read = [checkpoint](const std::string& tensor, const Tensor& to) -> absl::Status {
    DT_ASSIGN_OR_RETURN(const Tensor values, checkpoint.Read(tensor));
    to.CopyFrom(values);
    return absl::OkStatus();
  };
  auto impl = std::make_unique<Impl>(world, std::move(tensors), std::move(options));
  DT_RETURN_IF_ERROR(impl->Start(name, checkpoint.contents().config, status));
  return Publisher(std::move(impl));
}

Publisher::Publisher(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

absl::StatusOr<int> Publisher::Publish(int64_t step, std::chrono::milliseconds timeout) {
  return impl_->Publish(step, timeout);
}

}  // namespace dtensor
