#include "dtensor/sync/subscriber.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/host/host_id.h"
#include "dtensor/models/internal/layout_chooser.h"
#include "dtensor/models/internal/transform_steps.h"
#include "dtensor/sync/internal/download.h"
#include "dtensor/sync/internal/finder.h"
#include "dtensor/sync/internal/gpu_download.h"
#include "dtensor/sync/internal/gpu_reads.h"
#include "dtensor/sync/internal/relay.h"

namespace dtensor {
namespace {

// All that a subscriber's rank keeps for one publisher.
struct Link {
  Link(sync::Manifest manifest, const SubscriberOptions& options)
      : catalog(std::move(manifest), options.config),
        connection(catalog.manifest(), options.shares_memory) {}

  sync::Catalog catalog;
  sync::Connection connection;
  // Whether any rank of one job is on another host than any of the other.
  int64_t spans_hosts = 0;
  std::vector<sync::Target> targets;
  std::optional<sync::GpuDownload> gpu_download;
  // The targets that it doesn't take.
  std::vector<sync::Target> through_host;
  // The host memory of each: the target itself, or a copy of one that is on a GPU.
  std::vector<Tensor> on_host;
  std::optional<sync::Download> download;
  std::optional<sync::Relay> relay;
};

// So that a mistake shows at once, and not when the publisher comes.
absl::Status CheckOptions(const SubscriberOptions& options) {
  if (options.memory_budget < 1) return Invalid("the memory is 0; use a size like 256MiB");
  if (options.layout)
    DT_RETURN_IF_ERROR(models::LayoutChooser::Load(*options.layout, "the layout").status());
  for (const std::string& text : options.transforms)
    DT_RETURN_IF_ERROR(WithContext(models::Transform::Load(text).status(), "the transform"));
  if (options.config.value_or("none") == "none") return absl::OkStatus();
  return WithContext(models::ModelConfig::Load(*options.config).status(), "the config");
}

}  // namespace

class Subscriber::Impl {
 public:
  Impl(World& world, SyncTensors tensors, SubscriberOptions options, sync::MeetingPlace place)
      : job_(world),
        tensors_(std::move(tensors)),
        options_(std::move(options)),
        finder_(std::move(place), options_.shares_memory),
        threads_(world.communicator().compute_threads()) {}

  absl::StatusOr<int64_t> Pull(std::chrono::milliseconds timeout) {
    const Deadline deadline(timeout);
    // A pull whose version was replaced is worth finishing, since others yield to it in the end.
    const Deadline retries(std::max(timeout, job_.world().options().timeout));
    cause_ = absl::OkStatus();
    absl::Status status;
    do {
      status = link_ == nullptr ? MakeLink(deadline) : absl::OkStatus();
      // Tensors that this pull has mixed are of no use until the version that replaced its own.
      const bool must_finish = is_mixed_ != 0 && absl::IsAborted(cause_);
      if (status.ok()) status = TakeVersion(deadline, must_finish ? retries : deadline);
      if (status.ok()) return *version();
      DT_RETURN_IF_ERROR(job_.world().status());
      if (sync::IsPassing(status)) cause_ = status;
      if (absl::IsUnavailable(status) && link_ != nullptr) {
        if (link_->gpu_download) ++nccl_failures_[link_->catalog.manifest().id];
        finder_.NoteFailure(link_->catalog.manifest().id, status);
        link_.reset();
      }
      int64_t is_late = retries.has_passed();
      DT_RETURN_IF_ERROR(job_.Vote({&is_late}));
      if (is_late != 0 && absl::IsAborted(status)) break;
    } while (sync::IsPassing(status));
    return Explained(status, timeout);
  }

  std::optional<int64_t> version() const {
    const std::scoped_lock lock(mutex_);
    return step_;
  }

  SubscriberStats stats;

 private:
  absl::Status Explained(const absl::Status& status, std::chrono::milliseconds timeout) const {
    std::string message(status.message());
    const bool is_late = absl::IsDeadlineExceeded(status);
    if (is_late) {
      message = absl::StrCat("no new version of ", finder_.place().ToString(), " came in ",
                             FormatSeconds(std::chrono::duration<double>(timeout).count()),
                             cause_.ok() ? "" : ": ", cause_.message());
    }
    if (is_mixed_ == 0) return {status.code(), message};
    // A caller that goes on serving after a timeout must not take this for one.
    return {is_late ? absl::StatusCode::kUnavailable : status.code(),
            message + "; the tensors hold parts of two versions, until a pull succeeds"};
  }

  void SetStep(std::optional<int64_t> step) {
    const std::scoped_lock lock(mutex_);
    step_ = step;
    is_mixed_ = !step;
  }

  absl::Status MakeLink(const Deadline& deadline) {
    std::string manifest;
    for (int64_t is_found = 0; is_found == 0;) {
      const auto look = [&]() -> absl::Status {
        if (job_.rank() != 0) return absl::OkStatus();
        absl::StatusOr<std::string> found = finder_.Find(deadline);
        is_found = found.ok();
        if (found.ok()) manifest.swap(*found);
        if (!sync::IsPassing(found.status())) return found.status();
        return deadline.has_passed() ? absl::DeadlineExceededError(found.status().message())
                                     : absl::OkStatus();
      };
      const absl::Status status = job_.Together(look, {&is_found});
      if (absl::IsDeadlineExceeded(status) && cause_.ok()) cause_ = status;
      DT_RETURN_IF_ERROR(status);
    }
    DT_ASSIGN_OR_RETURN(const auto all, job_.Gather(manifest));
    std::unique_ptr<Link> link;
    int64_t spans_hosts = 0;
    DT_RETURN_IF_ERROR(job_.Together(
        [&] {
          link = std::make_unique<Link>(sync::Manifest::Decode(all.front()), options_);
          spans_hosts = std::ranges::count(link->connection.is_near(), false) > 0;
          if (link->catalog.manifest().ranks.front().address.empty() &&
              link->catalog.manifest().ranks.front().host != HostId())
            return Invalid("the subscriber's ranks are on several hosts; give meet, in both jobs");
          return link->catalog.Transform(options_.transforms);
        },
        {&spans_hosts}));
    link->spans_hosts = spans_hosts;
    // Ranks refer to items by their places in the list.
    DT_RETURN_IF_ERROR(
        job_.CheckEqual(absl::StrJoin(link->catalog.model().transforms, ""), "transforms"));
    DT_ASSIGN_OR_RETURN(link->targets, MatchTargets(job_, link->catalog, tensors_, options_.layout,
                                                    spans_hosts != 0));
    const Device gpu = sync::GpuOf(job_.world(), tensors_);
    DT_ASSIGN_OR_RETURN(bool uses_nccl,
                        sync::GpuDownload::IsPossible(job_, link->catalog.manifest(), gpu));
    // NCCL may have no way between the two jobs, where UCX has one.
    uses_nccl = uses_nccl && nccl_failures_[link->catalog.manifest().id] < 2;
    DT_RETURN_IF_ERROR(job_.Together([&] { return Plan(*link, uses_nccl ? gpu : Device::Cpu()); }));
    link_ = std::move(link);
    base_ = 0;
    return absl::OkStatus();
  }

  absl::Status Plan(Link& link, Device gpu) {
    sync::Download::Context context{
        link.catalog, link.connection,        threads_,
        stats,        options_.memory_budget, [this] { SetStep(std::nullopt); }};
    std::vector<sync::Target>& targets = link.through_host = link.targets;
    if (!gpu.is_cpu()) link.gpu_download.emplace(context, job_, gpu, targets);
    for (sync::Target& target : targets) {
      const Tensor& local = target.local;
      link.on_host.push_back(local.device().is_cpu() ? local
                                                     : Tensor::Empty(local.shape(), local.dtype()));
      target.strides = link.on_host.back().strides();
    }
    DT_ASSIGN_OR_RETURN(
        sync::LinkPlan plan,
        sync::LinkPlan::Create(link.catalog, targets, job_.rank(), link.connection.is_near(),
                               sync::Download::ChunkBytes(options_.memory_budget)));
    const bool writes_tensors = std::ranges::any_of(
        targets, [](const sync::Target& target) { return target.local.device().is_cpu(); });
    context.before_writing = [this, writes_tensors] {
      base_ = 0;
      if (writes_tensors) SetStep(std::nullopt);
    };
    link.download.emplace(std::move(context), targets, link.on_host, std::move(plan), job_.rank());
    link.relay.emplace(job_.world(), link.targets);
    return absl::OkStatus();
  }

  absl::StatusOr<sync::Grant> Acquire(const Deadline& deadline) {
    const int64_t after = version() && publisher_ == link_->catalog.manifest().id ? sequence_ : 0;
    sync::Grant grant;
    while (grant.sequence == 0) {
      grant.step = INT64_MIN;
      const auto ask = [&]() -> absl::Status {
        if (job_.rank() != 0) return absl::OkStatus();
        if (finder_.HasSuccessorOf(link_->catalog.manifest().id))
          return absl::UnavailableError("another publisher has taken its place");
        DT_ASSIGN_OR_RETURN(
            grant, link_->connection.Acquire(after, std::min(deadline.left(), sync::kTurn)));
        return grant.sequence == 0 && deadline.has_passed() ? absl::DeadlineExceededError("")
                                                            : absl::OkStatus();
      };
      DT_RETURN_IF_ERROR(
          job_.Together(ask, {&grant.sequence, &grant.step, &grant.slot, &grant.is_contested}));
    }
    return grant;
  }

  // Until every rank is done. If one has written, none of them has the old version.
  absl::Status InTurns(absl::FunctionRef<absl::StatusOr<bool>(const Deadline&)> work) {
    for (int64_t is_busy = 1; is_busy != 0;) {
      const absl::Status status = job_.Together(
          [&]() -> absl::Status {
            if (job_.rank() == 0) link_->connection.Renew();
            DT_ASSIGN_OR_RETURN(const bool is_done, work(Deadline(sync::kTurn)));
            is_busy = !is_done;
            return absl::OkStatus();
          },
          {&is_busy, &is_mixed_});
      if (is_mixed_ != 0) SetStep(std::nullopt);
      DT_RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

  absl::Status TakeVersion(const Deadline& deadline, const Deadline& for_version) {
    Link& link = *link_;
    DT_ASSIGN_OR_RETURN(const sync::Grant grant, Acquire(for_version));
    link.catalog.read_source = [this, &link, grant, deadline](int source, const Box& box,
                                                              const sync::View& to) {
      (link.spans_hosts != 0 ? stats.bytes_received : stats.bytes_copied) +=
          box.volume() * to.element_bytes;
      return link.connection.ReadBox(link.catalog, grant, source, box, to, deadline);
    };
    const bool wants_changes = options_.sends_changes && link.spans_hosts != 0;
    link.download->Begin(grant, wants_changes ? base_ : 0);
    absl::Status status =
        InTurns([&](const Deadline& turn) { return link.download->Receive(turn, deadline); });
    if (status.ok() && link.gpu_download) status = link.gpu_download->Begin(grant);
    if (status.ok() && link.gpu_download)
      status = InTurns([&](const Deadline& turn) { return link.gpu_download->Receive(turn); });
    if (status.ok())
      status = InTurns([&](const Deadline& turn) { return link.download->Commit(turn); });
    if (status.ok()) base_ = grant.sequence;
    const absl::Status released = job_.Together(
        [&] {
          if (job_.rank() == 0) link.connection.Release(base_, wants_changes);
          return status.ok() ? Finish(link) : absl::OkStatus();
        },
        {&is_mixed_});
    if (is_mixed_ != 0) SetStep(std::nullopt);
    DT_RETURN_IF_ERROR(status);
    DT_RETURN_IF_ERROR(released);
    publisher_ = link.catalog.manifest().id;
    sequence_ = grant.sequence;
    if (link.gpu_download) nccl_failures_.clear();
    SetStep(grant.step);
    return absl::OkStatus();
  }

  // What no longer needs the publisher.
  absl::Status Finish(Link& link) {
    SetStep(std::nullopt);
    absl::Status uploaded = sync::Caught([&] {
      if (link.gpu_download) link.gpu_download->Commit();
      for (size_t index = 0; index < link.through_host.size(); ++index) {
        const Tensor& local = link.through_host[index].local;
        if (!local.device().is_cpu()) local.CopyFrom(link.on_host[index]);
      }
      for (const sync::Target& target : link.targets) target.local.MarkWritten();
      return absl::OkStatus();
    });
    DT_RETURN_IF_ERROR(link.relay->Run());
    stats.bytes_relayed += link.relay->bytes();
    for (const sync::Target& target : link.targets) {
      for (const Tensor& tied : target.tied) tied.CopyFrom(target.local);
    }
    return uploaded;
  }

  const sync::Job job_;
  const SyncTensors tensors_;
  const SubscriberOptions options_;
  sync::Finder finder_;
  ThreadPool threads_;
  std::unique_ptr<Link> link_;
  // The latest reason why this pull had to wait.
  absl::Status cause_;
  // In a row, by publisher.
  std::map<std::string, int> nccl_failures_;

  mutable std::mutex mutex_;
  std::optional<int64_t> step_;
  int64_t is_mixed_ = 0;
  // Which version that step is.
  std::string publisher_;
  int64_t sequence_ = 0;
  // The version that the host memory holds whole, or 0.
  int64_t base_ = 0;
};

absl::StatusOr<Subscriber> Subscriber::Create(World& world, const std::string& name,
                                              const StateDict& into,
                                              const SubscriberOptions& options) {
  const absl::StatusOr<SyncTensors> tensors = sync::TensorsOf(into);
  DT_RETURN_IF_ERROR(sync::Job(world).Together([&] { return tensors.status(); }));
  return Create(world, name, *tensors, options);
}

absl::StatusOr<Subscriber> Subscriber::Create(World& world, const std::string& name,
                                              const SyncTensors& into,
                                              const SubscriberOptions& options) {
  const sync::Job job(world);
  const absl::StatusOr<sync::MeetingPlace> place = sync::MeetingPlace::Create(name, options.meet);
  DT_RETURN_IF_ERROR(job.Together([&] {
    OrThrow(place.status());
    sync::CheckTensors(into, job);
    OrThrow(sync::CheckWritable(into));
    return CheckOptions(options);
  }));
  DT_RETURN_IF_ERROR(job.CheckEqual(name, "names"));
  return Subscriber(std::make_unique<Impl>(world, into, options, *place));
}

Subscriber::Subscriber(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Subscriber::Subscriber(Subscriber&&) noexcept = default;
Subscriber& Subscriber::operator=(Subscriber&&) noexcept = default;
Subscriber::~Subscriber() = default;

absl::StatusOr<int64_t> Subscriber::Pull(std::chrono::milliseconds timeout) {
  return impl_->Pull(timeout);
}
std::optional<int64_t> Subscriber::version() const { return impl_->version(); }
SubscriberStats Subscriber::stats() const { return impl_->stats; }

}  // namespace dtensor
