#pragma once

#include <cstdlib>
#include <random>
#include <string>

#include "dtensor/sync/publisher.h"
#include "dtensor/sync/subscriber.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {

// One name, on this host or through UCX on the loopback interface.
struct Channel {
  explicit Channel(bool uses_network) : meet(uses_network ? TempPath("meet") : "") {
    setenv("UCX_TLS", "tcp", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("UCX_MEM_EVENTS", "no", 1);
  }

  template <typename Tensors>
  Publisher Publish(World& world, const Tensors& tensors, PublisherOptions options = {}) const {
    options.meet = meet;
    return OrThrow(Publisher::Create(world, name, tensors, options));
  }
  Subscriber Subscribe(World& world, const SyncTensors& into,
                       SubscriberOptions options = {}) const {
    options.meet = meet;
    options.shares_memory = meet.empty();
    return OrThrow(Subscriber::Create(world, name, into, options));
  }

  std::string name = std::to_string(std::random_device()());
  std::string meet;
};

inline std::string BytesOf(const Tensor& tensor) {
  const Tensor packed = tensor.To(Device::Cpu()).Contiguous();
  return {reinterpret_cast<const char*>(packed.bytes()), static_cast<size_t>(packed.num_bytes())};
}

}  // namespace dtensor::testing
