#pragma once

#include <cstdint>

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

// A random value depends on the seed, the number of the draw and its global index alone, so every
// layout gets the same bits. Replicas whose streams differ are an error. For that, Dropout and the
// fills that name no stream are collective: they compare streams at the 1st, 2nd, 4th, ... such
// call among the same replicas.
namespace dtensor {

// Ranks with equal streams draw equal local tensors.
struct RandomStream {
  uint64_t seed = 0;
  // Each call takes one.
  uint64_t draws = 0;
};

// This rank's stream for calls that name none, and for new parameters. Assign to it to seed it.
RandomStream& DefaultRandomStream(World& world);

// These overwrite a tensor of floats that is not Partial.
void FillUniform(const DTensor& tensor, double low = 0, double high = 1,
                 RandomStream* stream = nullptr);
void FillNormal(const DTensor& tensor, double mean = 0, double deviation = 1,
                RandomStream* stream = nullptr);

// Zeroes each element with `probability`, and scales the others to keep the mean.
DTensor Dropout(const DTensor& x, double probability, RandomStream* stream = nullptr);

}  // namespace dtensor

#pragma GCC visibility pop
