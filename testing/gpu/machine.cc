#include "dtensor/testing/gpu/machine.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <set>
#include <thread>

namespace dtensor::testing::gpu {
namespace {

// No process has memory here, so a host that follows a device address crashes.
constexpr uintptr_t kFirstDeviceAddress = uintptr_t{1} << 60;
constexpr uintptr_t kSpacing = 512;
// Peers in other processes can't wake this one.
constexpr std::chrono::microseconds kPollInterval(200);

constinit bool is_inherited = false;

int DeviceCount() {
  const char* count = std::getenv("FAKE_GPU_COUNT");
  return count != nullptr ? static_cast<int>(std::strtol(count, nullptr, 10)) : 8;
}

}  // namespace

void NoteCall(const std::string& call) {
  static const char* const path = std::getenv("FAKE_CALL_LOG");
  if (path == nullptr) return;
  static std::mutex mutex;
  static auto* const noted = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (noted->insert(call).second) std::ofstream(path, std::ios::app) << call + "\n";
}

Machine::Access::Access()
    : machine_([]() -> Machine& {
        static auto* const machine = new Machine;
        return *machine;
      }()),
      lock_(machine_.mutex_) {}

void Machine::Access::WaitUntil(absl::FunctionRef<bool()> is_met) {
  for (machine_.Pump(); !is_met(); machine_.Pump())
    machine_.changed_.wait_for(lock_, kPollInterval);
}

Machine::Machine() : devices_(DeviceCount()), next_address_(kFirstDeviceAddress) {
  pthread_atfork(nullptr, nullptr, [] { is_inherited = true; });
  for (int index = 0; index < device_count(); ++index)
    devices_[index].default_stream = MakeStream(index);
}

bool Machine::IsInherited() { return is_inherited; }

int& Machine::CurrentDevice() {
  thread_local int device = 0;
  return device;
}

bool Machine::Violate(const std::string& contract) {
  std::cerr << "GPU double: broken contract: " + contract + "\n";
  NoteCall("broken contract");
  violations_.push_back(contract);
  return false;
}

std::vector<std::string> Machine::TakeViolations() {
  for (Device& device : devices_) device.error = cudaSuccess;
  return std::exchange(violations_, {});
}

CUstream_st* Machine::MakeStream(int device) { return &streams_.emplace_back(device); }

CUstream_st* Machine::StreamOf(cudaStream_t handle, int device) {
  CUstream_st* stream = handle != nullptr ? handle : devices_[CurrentDevice()].default_stream;
  if (handle == cudaStreamPerThread) {
    thread_local std::map<int, CUstream_st*> by_device;
    CUstream_st*& own = by_device[CurrentDevice()];
    stream = own = own != nullptr ? own : MakeStream(CurrentDevice());
  }
  const bool is_valid = (!stream->is_destroyed || Violate("a stream is used after its end")) &&
                        (stream->device == device || Violate("a stream is of another GPU"));
  return is_valid ? stream : nullptr;
}

void Machine::Enqueue(CUstream_st* stream, Work work) {
  if (work.is_wanted) {
    stream->nccl_kernels.push_back(EndOf(stream).count);
    changed_.notify_all();
    if (!std::exchange(has_server_, true)) std::thread([this] { ServePeers(); }).detach();
  }
  work.serial = ++serial_;
  stream->queue.push_back(std::move(work));
}

void Machine::Enqueue(CUstream_st* stream, std::function<void()> run) {
  Enqueue(stream, Work{[run = std::move(run)](bool&) { return run(), true; }});
}

void Machine::Demand(Point point) {
  if (point.stream != nullptr)
    point.stream->demanded = std::max(point.stream->demanded, point.count);
}

void Machine::DemandAll(int device) {
  for (CUstream_st& stream : streams_) {
    if (stream.device == device) Demand(EndOf(&stream));
  }
}

void Machine::Pump() {
  bool has_run = false;
  while (RunNewest()) has_run = true;
  if (has_run) changed_.notify_all();
}

bool Machine::CanRun(CUstream_st& stream) {
  if (stream.ended >= stream.demanded) return false;
  const Work& work = stream.queue.front();
  const CUstream_st* in_nccl = devices_[stream.device].in_nccl;
  return IsReached(work.after) && (!work.is_wanted || in_nccl == nullptr || in_nccl == &stream);
}

bool Machine::RunNewest() {
  for (CUstream_st& stream : streams_) {
    for (const uint64_t place : stream.nccl_kernels) {
      if (place < stream.demanded) break;
      if (!stream.queue[place - stream.ended].is_wanted()) continue;
      Demand({&stream, place + 1});
      break;
    }
  }
  for (bool has_spread = true; std::exchange(has_spread, false);) {
    for (const CUstream_st& stream : streams_) {
      if (stream.ended >= stream.demanded) continue;
      const Point after = stream.queue.front().after;
      has_spread |= after.stream != nullptr && after.stream->demanded < after.count;
      Demand(after);
    }
  }
  std::vector<CUstream_st*> ready;
  for (CUstream_st& stream : streams_) {
    if (CanRun(stream)) ready.push_back(&stream);
  }
  std::ranges::sort(ready, std::greater(),
                    [](auto* stream) { return stream->queue.front().serial; });
  for (CUstream_st* stream : ready) {
    if (!CanRun(*stream)) continue;
    const Work& work = stream->queue.front();
    CUstream_st*& in_nccl = devices_[stream->device].in_nccl;
    if (work.is_wanted) in_nccl = stream;
    bool progressed = false;
    if (work.run && !work.run(progressed)) {
      if (progressed) return true;
      continue;
    }
    if (work.is_wanted) {
      in_nccl = nullptr;
      stream->nccl_kernels.pop_front();
    }
    stream->queue.pop_front();
    ++stream->ended;
    return true;
  }
  return false;
}

// A GPU takes part in a transfer even while its host waits for nothing.
void Machine::ServePeers() {
  while (true) {
    std::this_thread::sleep_for(5 * kPollInterval);
    const std::lock_guard lock(mutex_);
    Pump();
  }
}

void* Machine::Allocate(CUstream_st* stream, size_t bytes) {
  const uintptr_t address =
      std::exchange(next_address_, next_address_ + (bytes / kSpacing + 2) * kSpacing);
  allocations_.try_emplace(address, stream->device, bytes);
  ++counts(stream->device).allocations;
  ++counts(stream->device).live_allocations;
  Device& device = devices_[stream->device];
  device.used_bytes += bytes;
  device.counts.pool_growths += device.used_bytes > device.pool_bytes ? 1 : 0;
  device.pool_bytes = std::max(device.pool_bytes, device.used_bytes);
  Enqueue(stream, [this, address] {
    const auto found = allocations_.find(address);
    if (found == allocations_.end()) return;
    found->second.memory = std::make_unique_for_overwrite<std::byte[]>(found->second.bytes);
    std::memset(found->second.memory.get(), 0xcd, found->second.bytes);
  });
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Machine::Free(CUstream_st* stream, const void* address) {
  --counts(stream->device).live_allocations;
  if (const auto found = allocations_.find(reinterpret_cast<uintptr_t>(address));
      found != allocations_.end())
    devices_[found->second.device].used_bytes -= found->second.bytes;
  Enqueue(stream, [this, device = stream->device, address] {
    if (Resolve(device, address, 0, 0) != nullptr &&
        allocations_.erase(reinterpret_cast<uintptr_t>(address)) == 0) {
      Violate("the middle of an allocation is freed");
    }
  });
}

void* Machine::AllocatePinned(size_t bytes) {
  ++counts(CurrentDevice()).pinned_allocations;
  std::vector<std::byte> memory(bytes, std::byte{0xcd});
  void* const address = memory.data();
  pinned_.emplace(reinterpret_cast<uintptr_t>(address), std::move(memory));
  return address;
}

bool Machine::IsPinned(const void* address, int64_t begin, int64_t end) const {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto after = pinned_.upper_bound(at + begin);
  return after != pinned_.begin() &&
         at + end <= std::prev(after)->first + std::prev(after)->second.size();
}

bool Machine::IsDeviceAddress(const void* address) {
  return reinterpret_cast<uintptr_t>(address) >= kFirstDeviceAddress;
}

std::byte* Machine::Resolve(int device, const void* address, int64_t begin, int64_t end) {
  if (IsPinned(address, begin, end)) return static_cast<std::byte*>(const_cast<void*>(address));
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto after = allocations_.upper_bound(at);
  const bool is_known = after != allocations_.begin() &&
                        at <= std::prev(after)->first + std::prev(after)->second.bytes;
  if (!is_known || std::prev(after)->second.memory == nullptr) {
    Violate(IsDeviceAddress(address) ? "memory is used before it is allocated, or after it is freed"
                                     : "a GPU is given host memory");
    devices_[device].error = cudaErrorIllegalAddress;
    return nullptr;
  }
  const auto& [start, allocation] = *std::prev(after);
  const auto offset = static_cast<int64_t>(at - start);
  const bool is_valid =
      (allocation.device == device || Violate("memory is of another GPU")) &&
      ((offset + begin >= 0 && offset + end <= static_cast<int64_t>(allocation.bytes)) ||
       Violate("an access is outside its allocation"));
  if (!is_valid) devices_[device].error = cudaErrorIllegalAddress;
  return is_valid ? allocation.memory.get() + offset : nullptr;
}

std::vector<std::string> TakeViolations() { return Machine::Access()->TakeViolations(); }

Counts CountsOf(int device) { return Machine::Access()->counts(device); }

Counts Counts::operator-(const Counts& before) const {
  using Fields = std::array<int64_t, sizeof(Counts) / sizeof(int64_t)>;
  auto fields = std::bit_cast<Fields>(*this);
  std::ranges::transform(fields, std::bit_cast<Fields>(before), fields.begin(), std::minus());
  return std::bit_cast<Counts>(fields);
}

void RunAllThatCan(int device) {
  const Machine::Access machine;
  machine->DemandAll(device);
  machine->Pump();
}

cudaError_t LaunchKernel(int64_t blocks, cudaStream_t handle,
                         std::function<void(Machine&, int)> kernel) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = machine->StickyError(stream->device)) return error;
  if (blocks < 1 || blocks >= int64_t{1} << 31) return cudaErrorInvalidConfiguration;
  ++machine->counts(stream->device).kernels_launched;
  machine->Enqueue(stream, [self = &*machine, stream, kernel = std::move(kernel)] {
    kernel(*self, stream->device);
  });
  return cudaSuccess;
}

}  // namespace dtensor::testing::gpu
