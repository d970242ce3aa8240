// Open MPI's own collectives on four ranks, for between_hosts.py: mpi_hosts_bench WORK SIDE [bare].
// With "bare" it times the limit for a backend on MPI's point-to-point calls.

#include <mpi.h>

#include <cstring>
#include <functional>

#include "dtensor/bench/timing.h"

namespace dtensor::bench {
namespace {

constexpr int kRanks = 4;

double Largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

class Collectives {
 public:
  Collectives(std::string work, int side, int rank)
      : work_(std::move(work)),
        side_(side),
        rank_(rank),
        source_(whole_),
        packed_(whole_),
        result_(whole_) {}

  void MeasureAll() {
    const int part = whole_ / kRanks;
    Measure("S(0),S(0)->R,R", whole_, part, [&] {
      MPI_Allgather(source_.data(), part, MPI_FLOAT, result_.data(), part, MPI_FLOAT,
                    MPI_COMM_WORLD);
    });
    Measure("P,P->R,R", whole_, 0, [&] {
      MPI_Allreduce(source_.data(), result_.data(), whole_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
    Measure("P,P->S(0),S(0)", part, 0, [&] {
      MPI_Reduce_scatter_block(source_.data(), result_.data(), part, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
    MeasureAllToAll("Open MPI", [&](int block) {
      MPI_Alltoall(packed_.data(), block, MPI_FLOAT, result_.data(), block, MPI_FLOAT,
                   MPI_COMM_WORLD);
    });
  }

  void MeasureBareMessages() {
    MeasureAllToAll("bare messages", [&](int block) { SwapBlocks(block); });
  }

 private:
  template <typename Swap>
  void MeasureAllToAll(const char* contender, Swap swap) {
    const int part = whole_ / kRanks, width = side_ / kRanks, block = part / kRanks;
    const auto move = [&] {
      for (int64_t run = 0; run < side_; ++run)
        std::memcpy(&packed_[run * width], &source_[run % width * side_ + run / width * width],
                    width * sizeof(float));
      swap(block);
    };
    Measure("S(0),S(0)->S(1),S(1)", part, block, move, contender);
  }

  void SwapBlocks(int block) {
    std::copy_n(&packed_[rank_ * block], block, &result_[rank_ * block]);
    MPI_Request requests[2 * kRanks];
    int count = 0;
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == rank_) continue;
      MPI_Irecv(&result_[peer * block], block, MPI_FLOAT, peer, 0, MPI_COMM_WORLD,
                &requests[count++]);
      MPI_Isend(&packed_[peer * block], block, MPI_FLOAT, peer, 0, MPI_COMM_WORLD,
                &requests[count++]);
    }
    for (int left = count, ended = 0, places[2 * kRanks]; left > 0; left -= ended)
      MPI_Testsome(count, requests, &ended, places, MPI_STATUSES_IGNORE);
  }

  // The result has `count` elements: `each` from every rank in turn, or with 0 their sums.
  void Measure(const char* name, int count, int each, const std::function<void()>& move,
               const char* contender = "Open MPI") {
    std::vector<double> starts;
    const auto rewrite = [&](int repeat) { std::ranges::fill(source_, repeat + rank_); };
    const auto work = [&] {
      starts.push_back(NowInMicroseconds());
      move();
    };
    const auto check = [&](int repeat) {
      for (int i = 0; i < count; ++i) {
        const int expected = each > 0 ? repeat + i / each : kRanks * repeat + 6;
        if (result_[i] != static_cast<float>(expected)) std::abort();
      }
    };
    std::vector<double> times = TimeRepeats(
        RepeatsOnLinks(int64_t{4} * whole_), rewrite, [] { MeetQuietly(Largest); }, work, check, 1);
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
  is_bare ? collectives.MeasureBareMessages() : collectives.MeasureAll();
  MPI_Finalize();
}
