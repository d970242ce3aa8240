#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dtensor/collectives/world.h"

#pragma GCC visibility push(default)

namespace dtensor {

// While it lives, it records each of this rank's collectives. Traces may nest.
class Trace final : CallObserver {
 public:
  struct Record {
    // "all_reduce", "all_gather" and so on. A plan's steps are joined by "+".
    std::string collective;
    // The operator or style that caused it. Empty for the caller's own call.
    std::string operation;
    // The dotted name of the innermost module.
    std::string module;
    bool is_backward = false;
    // "f32[8x6]".
    std::string tensors;
    // The layouts of a redistribution, or of a batch's first. A classic collective has only `to`,
    // which is its ranks.
    std::string from;
    std::string to;
    // By this rank.
    int64_t bytes_received = 0;
    std::chrono::steady_clock::time_point began;
    // How long the caller waited: for an asynchronous call, and on a GPU, only to issue it.
    std::chrono::nanoseconds duration;
  };

  explicit Trace(World& world);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  const std::vector<Record>& records() const { return records_; }
  // A line for each different call, with its count and totals.
  std::string ToTable() const;

  // This rank's records, in the JSON that Perfetto and chrome://tracing open.
  absl::Status Write(const std::string& path) const;
  // Collective, for the whole world. Rank 0 writes one file, with a track for each rank.
  absl::Status WriteAllRanks(const std::string& path);

 private:
  void Observe(const Exchange& exchange, std::chrono::steady_clock::time_point began) override;
  std::string Events() const;

  World& world_;
  CallObserver* outer_;
  std::vector<Record> records_;
  // What a call's exchange says, by its fingerprint.
  std::map<uint64_t, Record> described_;
};

}  // namespace dtensor

#pragma GCC visibility pop
