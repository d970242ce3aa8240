#include "dtensor/collectives/internal/host/host_id.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "dtensor/base/hash.h"

namespace dtensor {
namespace {

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

}  // namespace

uint64_t MachineId() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  return Hasher().AddBytes(boot.empty() ? HostName() : boot).value();
}

uint64_t HostId() {
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return Hasher().Add(MachineId()).AddBytes(HostName()).Add(network.st_ino).Add(geteuid()).value();
}

}  // namespace dtensor
