#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtensor/bench/timing.h"
#include "dtensor/dtensor.h"

// dtensor's side of each suite. They print rows, and throw Error.
namespace dtensor::bench {

// The cases of cases.h.
void MeasureCases(const std::vector<int64_t>& sides);
void MeasurePreparedCases(const std::vector<int64_t>& sides);
void MeasureCasesOnCallersMemory(const std::vector<int64_t>& sides);
void MeasureCasesWithAvx2(const std::vector<int64_t>& sides);

void MeasureAwkwardMoves();
void MeasureCrowdedMoves();
void MeasureStateDict();
// As a rank under a launcher. Each five words are a work, a count of tensors, their side and two
// layouts.
void MeasureMovesBetweenHosts(const std::string& backend, char** words);

void MeasureOperators();
void MeasureTraining();
void MeasureGeneration(const std::string& folder);
void MeasureFloat8();

void MeasureExperts();
void MeasureAttention();
void MeasurePipeline();
// These two take the folder of SmolLM2.
void MeasureCheckpointing(const std::string& folder);
void MeasureActivationMemory(const std::string& folder);

void MeasureOverlap();
// As a rank under mpirun.
void MeasureOverlapAcrossHosts();

void MeasureMemory();

// Each rank is bound to its own cores, if there are enough.
inline void OnRanks(int count, const std::function<void(World&)>& body,
                    const WorldOptions& options = {}) {
  OrThrow(RunRanks(count, body, {.world = options, .bind_to_cores = true}));
}

inline auto BarrierOf(World& world) {
  return [&world] { OrThrow(Barrier(world, world.ranks())); };
}

// Collective.
inline void ReportSlowest(World& world, const Measurement& what, const std::vector<double>& times) {
  const Tensor own = Tensor::FromVector({std::ssize(times)}, times);
  const Tensor slowest = OrThrow(AllReduce(world, world.ranks(), own, Reduction::kMax));
  if (world.rank() == 0) Report(what, slowest.ToVector<double>());
}

}  // namespace dtensor::bench
