#pragma once

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/testing/layouts.h"

namespace dtensor::testing {

// Where a test's local tensors live.
enum class Memory { kArena, kHeap, kArenaStrided, kHeapStrided };

// A tensor with a recognisable value in every element. A strided one has gaps, and its first and
// last dims swapped in memory.
Tensor MakeLocal(World& world, DimsView shape, DType dtype, Memory memory);

// The source of `move`, with values from the dense reference that are exact in any floating dtype
// of 32 bits or more, and in i32 and i64.
DTensor MakeSource(World& world, const Move& move, DType dtype = DType::kF32,
                   Memory memory = Memory::kArena);

// Collective over the world. Whether `result` holds what MakeSource made, in the target layout.
bool HoldsSource(const DTensor& result, const Move& move);

// Collective over the world. Redistributes, checks the result, and checks the bytes that ranks read
// from each other against a brute-force bound. Without kArena, the output is given too.
bool RedistributesCorrectly(World& world, const Move& move, DType dtype = DType::kF32,
                            Memory memory = Memory::kArena);

}  // namespace dtensor::testing
