#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <thread>
#include <vector>

// The one way in which every C++ contender is timed, and the rows that it prints. peer.py is the
// same for those in Python.
namespace dtensor::bench {

struct Measurement {
  std::string work;
  std::string name;
  std::string contender;
  // The bare loop's case that moves as many bytes, if it has none of this name.
  std::string like = {};
  // A digest of the result, which all contenders must agree on.
  std::optional<double> check = std::nullopt;
};

inline constexpr int kWarmUps = 3;

inline int RepeatsFor(int64_t bytes) {
  return static_cast<int>(std::clamp<int64_t>((int64_t{1} << 28) / bytes, 5, 5001));
}

inline int RepeatsOnLinks(int64_t bytes) {
  return static_cast<int>(std::clamp<int64_t>((int64_t{20} << 20) / bytes, 3, 101));
}

// The same clock in every process of this machine.
inline double NowInMicroseconds() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>(now).count();
}

inline std::string SizeName(int64_t bytes) {
  return bytes >> 30 != 0   ? std::to_string(bytes >> 30) + " GiB"
         : bytes >> 20 != 0 ? std::to_string(bytes >> 20) + " MiB"
                            : std::to_string(bytes >> 10) + " KiB";
}

// The ranks take in turn the cores that the process may use.
inline void BindToCore(int rank) {
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof(allowed), &allowed);
  CPU_ZERO(&own);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && seen++ == rank % CPU_COUNT(&allowed)) CPU_SET(core, &own);
  }
  sched_setaffinity(0, sizeof(own), &own);
}

// A barrier for ranks that share cores, whose own messages would count in the time of the slower
// ranks: they wait for the work to end, and leave by the clock. `largest` reduces over the ranks.
template <typename Largest>
void MeetQuietly(const Largest& largest) {
  constexpr int kQuietMicroseconds = 400;
  std::this_thread::sleep_for(std::chrono::microseconds(kQuietMicroseconds));
  const double start = largest(NowInMicroseconds()) + kQuietMicroseconds;
  while (NowInMicroseconds() < start) sched_yield();
}

// Returns this rank's time for each repeat, in microseconds. Only `work` is timed. `rewrite` gives
// the sources new values, so that no other core's cache holds them, and a stale result is wrong.
template <typename Rewrite, typename Barrier, typename Work, typename Check>
std::vector<double> TimeRepeats(int repeats, const Rewrite& rewrite, const Barrier& barrier,
                                const Work& work, const Check& check, int warm_ups = kWarmUps) {
  std::vector<double> times;
  for (int repeat = 0; repeat < warm_ups + repeats; ++repeat) {
    rewrite(repeat);
    barrier();
    barrier();  // A rank that slept in the first one is awake in the second.
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    if (repeat >= warm_ups) times.push_back(elapsed.count());
    barrier();  // Checking would take a core from the ranks that are still at work.
    check(repeat);
  }
  return times;
}

// `times` are the slowest rank's.
inline void Report(const Measurement& what, std::vector<double> times) {
  std::ranges::sort(times);
  std::printf(R"({"work": "%s", "case": "%s", "contender": "%s", "like": "%s", "us": %.3f)",
              what.work.c_str(), what.name.c_str(), what.contender.c_str(), what.like.c_str(),
              times[times.size() / 2]);
  if (what.check) std::printf(", \"check\": %.17g", *what.check);
  std::puts("}");
  std::fflush(stdout);
}

}  // namespace dtensor::bench
