#pragma once

#include <cstdint>

namespace dtensor {

// Equal for processes under one kernel.
uint64_t MachineId();
// Equal for processes that can meet at a Unix socket, and share memory.
uint64_t HostId();

}  // namespace dtensor
