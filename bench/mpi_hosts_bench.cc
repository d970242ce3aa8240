// Open MPI's own collectives on four ranks, for between_hosts.py: mpi_hosts_bench WORK SIDE [BARE].
// With the name of a bare route, it times the limit for a backend on MPI's point-to-point calls.

#include <mpi.h>

#include <cstdio>
#include <cstring>
#include <functional>
#include <string_view>

#include "dtensor/bench/timing.h"

namespace dtensor::bench {
namespace {

constexpr int kRanks = 4;

double Largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

// For a job in which MPI doesn't yield the core by itself.
double LargestYielding(double value) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD, &request);
  for (int is_done = 0; is_done == 0; sched_yield())
    MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  return value;
}

// An element of a result, when each rank's source is all `repeat + rank`.
using Expected = std::function<int(int repeat, int index)>;

Expected Gathered(int each) {
  return [each](int repeat, int index) { return repeat + index / each; };
}

int Summed(int repeat, int /*index*/) { return kRanks * repeat + 6; }

class Collectives {
 public:
  Collectives(std::string work, int side, int rank)
      : work_(std::move(work)),
        side_(side),
        rank_(rank),
        source_(whole_),
        packed_(whole_),
        arrived_(whole_),
        result_(whole_) {}

  void MeasureAll() {
    const int part = whole_ / kRanks;
    Measure("S(0),S(0)->R,R", whole_, Gathered(part), [&] {
      MPI_Allgather(source_.data(), part, MPI_FLOAT, result_.data(), part, MPI_FLOAT,
                    MPI_COMM_WORLD);
    });
    Measure("P,P->R,R", whole_, Summed, [&] {
      MPI_Allreduce(source_.data(), result_.data(), whole_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
    Measure("P,P->S(0),S(0)", part, Summed, [&] {
      MPI_Reduce_scatter_block(source_.data(), result_.data(), part, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
    MeasureAllToAll("Open MPI", [&](int block) {
      MPI_Alltoall(packed_.data(), block, MPI_FLOAT, result_.data(), block, MPI_FLOAT,
                   MPI_COMM_WORLD);
    });
  }

  // By the routes of dtensor's plans for four hosts: with one peer and then another.
  void MeasureBareOnGrid() {
    const int part = whole_ / kRanks, row = rank_ & 2;
    const auto gather = [&] {
      std::copy_n(source_.data(), part, &result_[rank_ * part]);
      Swap(1, &result_[rank_ * part], &result_[(rank_ ^ 1) * part], part);
      Swap(2, &result_[row * part], &result_[(row ^ 2) * part], 2 * part);
    };
    const auto reduce = [&](int first, int second) {
      Swap(1, source_.data(), arrived_.data(), first);
      std::transform(&source_[0], &source_[0] + first, arrived_.data(), packed_.data(),
                     std::plus());
      Swap(2, packed_.data(), arrived_.data(), second);
      std::transform(&packed_[0], &packed_[0] + second, arrived_.data(), result_.data(),
                     std::plus());
    };
    Measure("S(0),S(0)->R,R", whole_, Gathered(part), gather, kBare);
    Measure("P,P->R,R", whole_, Summed, [&] { reduce(whole_, whole_); }, kBare);
    Measure("P,P->S(0),S(0)", part, Summed, [&] { reduce(2 * part, part); }, kBare);
    MeasureAllToAll(kBare, [&](int block) {
      // A rank's blocks are all alike here, so any two of them will do.
      std::copy_n(packed_.data(), block, &result_[rank_ * block]);
      Swap(1, packed_.data(), arrived_.data(), 2 * block);
      std::copy_n(arrived_.data(), block, &result_[(rank_ ^ 1) * block]);
      Swap(2, &result_[row * block], &result_[(row ^ 2) * block], 2 * block);
    });
  }

  // An all-to-all with one peer at a time, and with no packing.
  void MeasureBarePairwise() {
    const int part = whole_ / kRanks, block = part / kRanks;
    const auto move = [&] {
      for (int distance = 1; distance < kRanks; ++distance) {
        const int at = (rank_ ^ distance) * block;
        Swap(distance, &source_[at], &result_[at], block);
      }
      std::copy_n(&source_[rank_ * block], block, &result_[rank_ * block]);
    };
    Measure("S(0),S(0)->S(1),S(1)", part, Gathered(block), move, kBare);
  }

  // A swap of shards between neighbours, with no packing.
  void MeasureBareSwap() {
    const int part = whole_ / kRanks;
    const auto move = [&] { Swap(1, source_.data(), result_.data(), part); };
    Measure(
        "S(0),S(1)->S(0),R", part, [&](int repeat, int) { return repeat + (rank_ ^ 1); }, move,
        kBare);
  }

  // A reduce-scatter on two hosts, up to its last sum. The link idles while a host adds up what it
  // will send. A rank's second shard stands for its neighbour's, in shared memory.
  void MeasureBareOnTwoHosts() {
    const int part = whole_ / kRanks;
    const auto move = [&] {
      std::transform(&source_[0], &source_[part], &source_[part], packed_.data(), std::plus());
      Swap(2, packed_.data(), result_.data(), part);
    };
    Measure(
        "P,P->S(0),S(0)", part, [&](int repeat, int) { return 2 * (repeat + (rank_ ^ 2)); }, move,
        kBare);
  }

 private:
  static constexpr const char* kBare = "bare messages";

  template <typename SwapBlocks>
  void MeasureAllToAll(const char* contender, SwapBlocks swap_blocks) {
    const int part = whole_ / kRanks, width = side_ / kRanks, block = part / kRanks;
    const auto move = [&] {
      for (int64_t run = 0; run < side_; ++run)
        std::memcpy(&packed_[run * width], &source_[run % width * side_ + run / width * width],
                    width * sizeof(float));
      swap_blocks(block);
    };
    Measure("S(0),S(0)->S(1),S(1)", part, Gathered(block), move, contender);
  }

  // It polls and yields as the backend does.
  void Swap(int distance, const float* from, float* to, int count) const {
    MPI_Request requests[2];
    MPI_Isend(from, count, MPI_FLOAT, rank_ ^ distance, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(to, count, MPI_FLOAT, rank_ ^ distance, 0, MPI_COMM_WORLD, &requests[1]);
    for (int left = 2, idle = 0, ended = 0, places[2]; left > 0; left -= ended) {
      MPI_Testsome(2, requests, &ended, places, MPI_STATUSES_IGNORE);
      idle = ended > 0 ? 0 : idle + 1;
      if (idle > 0 && idle % 2 == 0) sched_yield();
    }
  }

  // The result has `count` elements.
  void Measure(const char* name, int count, const Expected& expected,
               const std::function<void()>& move, const char* contender = "Open MPI") {
    std::vector<double> starts;
    const auto rewrite = [&](int repeat) { std::ranges::fill(source_, repeat + rank_); };
    const auto work = [&] {
      starts.push_back(NowInMicroseconds());
      move();
    };
    const auto check = [&](int repeat) {
      for (int i = 0; i < count; ++i) {
        if (result_[i] != static_cast<float>(expected(repeat, i))) std::abort();
      }
    };
    std::vector<double> times = TimeRepeats(
        RepeatsOnLinks(int64_t{4} * whole_), rewrite,
        [&] { MeetQuietly(contender == kBare ? LargestYielding : Largest); }, work, check, 1);
    // All count from the first start, as in other_moves.cc.
    starts.erase(starts.begin());
    for (size_t i = 0; i < times.size(); ++i) times[i] += starts[i];
    MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, starts.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MIN,
                  MPI_COMM_WORLD);
    for (size_t i = 0; i < times.size(); ++i) times[i] -= starts[i];
    if (rank_ == 0) Report({work_, name, contender}, times);
  }

  const std::string work_;
  const int side_;
  const int whole_ = side_ * side_;
  const int rank_;
  std::vector<float> source_;
  std::vector<float> packed_;
  std::vector<float> arrived_;
  std::vector<float> result_;
};

}  // namespace
}  // namespace dtensor::bench

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  const bool is_bare = argc > 3;
  int level = 0, rank = 0;
  // A backend needs threads for its calls in the background. Open MPI is faster without.
  MPI_Init_thread(&argc, &argv, is_bare ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  dtensor::bench::BindToCore(rank);
  const auto side = static_cast<int>(std::strtol(argv[2], nullptr, 10));
  dtensor::bench::Collectives collectives(argv[1], side, rank);
  const std::string_view route = is_bare ? argv[3] : "";
  if (!is_bare) {
    collectives.MeasureAll();
  } else if (route == "grid") {
    collectives.MeasureBareOnGrid();
  } else if (route == "pairwise") {
    collectives.MeasureBarePairwise();
  } else if (route == "swap") {
    collectives.MeasureBareSwap();
  } else if (route == "two-hosts") {
    collectives.MeasureBareOnTwoHosts();
  } else {
    static_cast<void>(std::fprintf(stderr, "mpi_hosts_bench: there is no route '%s'\n", argv[3]));
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  MPI_Finalize();
}
