// Weight sync from GPU to GPU, on the fakes.

#include <future>
#include <thread>

#include "dtensor/collectives/internal/gpu_link.h"
#include "dtensor/collectives/join.h"
#include "dtensor/sync/internal/connection.h"
#include "dtensor/sync/internal/meeting_place.h"
#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/testing/gpu/fakes.h"
#include "dtensor/testing/sync_channel.h"

namespace dtensor::testing {
namespace {

using namespace std::chrono_literals;

// A job of one rank on the CPU, with one tensor on a fake GPU.
struct OnGpu {
  OnGpu(int gpu, DType dtype)
      : world(OrThrow(JoinWorld({.backend = Backend::kShm, .announce = false}))),
        w(Tensor::Zeros({300}, dtype, Gpu::Of(Device::Cuda(gpu)).allocator())) {}

  std::unique_ptr<World> world;
  Tensor w;
  SyncTensors tensors = {{"w", {w}}};
};

TEST(SyncOnGpus, ACastHasTheHostsBitsAndErrors) {
  const Channel channel(false);
  OnGpu trainer(0, DType::kF32), server(1, DType::kF16);
  Publisher publisher = channel.Publish(*trainer.world, trainer.tensors, {.snapshots = 0});
  Subscriber subscriber = channel.Subscribe(*server.world, server.tensors);
  for (const float value : {1.0F / 3, INFINITY, NAN, 65519.0F, 65520.0F}) {
    trainer.w.Slice(0, 7, 8).Fill(value);
    const bool fits = value != 65520.0F;
    const std::jthread publishing(
        [&] { EXPECT_EQ(OrThrow(publisher.Publish(1, fits ? 60s : 1s)), fits); });
    const absl::Status status = subscriber.Pull(60s).status();
    if (fits) {
      EXPECT_OK(status);
      EXPECT_EQ(BytesOf(server.w), BytesOf(trainer.w.To(Device::Cpu()).To(DType::kF16)));
    } else {
      EXPECT_TRUE(Contains(status.message(), "doesn't fit f16")) << status;
      EXPECT_EQ(subscriber.version(), 1);
    }
  }
  EXPECT_EQ(subscriber.stats().bytes_through_nccl, 4 * 600);
  EXPECT_EQ(gpu::TakeViolations(), std::vector<std::string>());
}

TEST(SyncOnGpus, ASubscriberThatStopsInsideNcclLeavesNothingOnTheTrainersGpu) {
  for (const bool has_joined : {false, true}) {
    const Channel channel(false);
    OnGpu trainer(0, DType::kF32), server(1, DType::kF32);
    trainer.w.Fill(5);
    const gpu::Counts before = gpu::CountsOf(0);
    Publisher publisher = channel.Publish(*trainer.world, trainer.tensors, {.snapshots = 0});
    auto takers = std::async(std::launch::async, [&] { return publisher.Publish(1, 1s); });
    {
      const auto manifest = sync::Manifest::Decode(
          OrThrow(OrThrow(sync::MeetingPlace::Create(channel.name, "")).Look()));
      sync::Connection stopped(manifest, true);
      const int64_t sequence = OrThrow(stopped.Acquire(0, 60s)).sequence;
      const std::string reply = OrThrow(stopped.Call(
          0, sync::Request::kJoinGpus, sync::Encoder().Int(sequence).Int(1).Take(), 60s));
      sync::Decoder from(reply);
      sync::Encoder request;
      request.Int(sequence).Int(from.Int()).Int(0).Int(1200);
      sync::Read{0, DType::kF32, 0, {300}, {1}}.Encode(request);
      const auto link =
          has_joined ? GpuLink::driver.open(Device::Cuda(2), from.Text(), 1, 2, 60s) : nullptr;
      EXPECT_EQ(stopped.Call(0, sync::Request::kSendFromGpu, request.Take(), 60s).ok(), has_joined);
      EXPECT_EQ(OrThrow(takers.get()), 0);
      EXPECT_EQ((gpu::CountsOf(0) - before).live_communicators, 0);
      EXPECT_EQ(trainer.w.ToVector<float>(), std::vector<float>(300, 5));
    }
    const std::jthread publishing([&] { EXPECT_EQ(OrThrow(publisher.Publish(2, 60s)), 1); });
    EXPECT_EQ(OrThrow(channel.Subscribe(*server.world, server.tensors).Pull(60s)), 2);
    EXPECT_EQ(BytesOf(server.w), BytesOf(Tensor::Full({300}, 5, DType::kF32)));
  }
  EXPECT_EQ(gpu::TakeViolations(), std::vector<std::string>());
}

TEST(SyncOnGpus, GoesThroughTheHostWhereNcclCannotJoinTheJobs) {
  const GpuLink::Driver real = GpuLink::driver;
  GpuLink::driver.open = [](Device, std::string_view, int, int, std::chrono::milliseconds) {
    return OrThrow(absl::StatusOr<std::unique_ptr<GpuLink>>(absl::UnavailableError("no route")));
  };
  {
    const Channel channel(false);
    OnGpu trainer(0, DType::kF32), server(1, DType::kF32);
    trainer.w.Fill(5);
    Publisher publisher = channel.Publish(*trainer.world, trainer.tensors, {.snapshots = 0});
    const std::jthread publishing([&] { EXPECT_EQ(OrThrow(publisher.Publish(2, 60s)), 1); });
    Subscriber subscriber = channel.Subscribe(*server.world, server.tensors);
    EXPECT_EQ(OrThrow(subscriber.Pull(60s)), 2);
    EXPECT_EQ(server.w.ToVector<float>(), std::vector<float>(300, 5));
    EXPECT_EQ(subscriber.stats().bytes_received, 1200);
  }
  GpuLink::driver = real;
}

}  // namespace
}  // namespace dtensor::testing
