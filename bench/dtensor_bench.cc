// Runs dtensor's side of one suite: dtensor_bench SUITE [ARGUMENTS]

#include <iostream>

#include "dtensor/bench/cases.h"
#include "dtensor/bench/suites.h"

int main(int argc, char** argv) try {
  using namespace dtensor::bench;
  const std::map<std::string, std::function<void()>> suites = {
      {"cases", [&] { MeasureCases(SidesFrom(argv + 2)); }},
      {"prepared", [&] { MeasurePreparedCases(SidesFrom(argv + 2)); }},
      {"callers-memory", [&] { MeasureCasesOnCallersMemory(SidesFrom(argv + 2)); }},
      {"avx2", [&] { MeasureCasesWithAvx2(SidesFrom(argv + 2)); }},
      {"awkward", MeasureAwkwardMoves},
      {"crowded", MeasureCrowdedMoves},
      {"state-dict", MeasureStateDict},
      {"between-hosts", [&] { MeasureMovesBetweenHosts(argv[2], argv + 3); }},
      {"operator", MeasureOperators},
      {"training", MeasureTraining},
      {"generation", [&] { MeasureGeneration(argc > 2 ? argv[2] : ""); }},
      {"float8", MeasureFloat8},
      {"experts", MeasureExperts},
      {"attention", MeasureAttention},
      {"pipeline", MeasurePipeline},
      {"checkpointing", [&] { MeasureCheckpointing(argc > 2 ? argv[2] : ""); }},
      {"activation-memory", [&] { MeasureActivationMemory(argc > 2 ? argv[2] : ""); }},
      {"overlap", MeasureOverlap},
      {"overlap-across-hosts", MeasureOverlapAcrossHosts},
      {"memory", MeasureMemory},
      {"load",
       [&] {
         OnRanks(4, [&](dtensor::World& world) {
           dtensor::OrThrow(LoadStateDict(world, argv[2], argv[3]));
         });
       }},
  };
  const auto suite = suites.find(argc > 1 ? argv[1] : "");
  if (suite == suites.end()) throw std::runtime_error("no such suite; use ./dev bench");
  suite->second();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
