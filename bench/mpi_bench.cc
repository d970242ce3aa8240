// The cases of cases.h written by hand on MPI, with every buffer allocated beforehand, in two ways.

#include <mpi.h>

#include <cstring>

#include "dtensor/bench/cases.h"

namespace dtensor::bench {
namespace {

class Mover {
 public:
  Mover(int64_t side, int rank)
      : side_(side),
        half_(side / 2),
        rank_(rank),
        source_(side * side),
        packed_(side * side),
        landed_(side * side),
        result_(side * side) {}

  float* source() { return source_.data(); }

  // As MPI programs are written: pack, one collective, unpack.
  const float* WithCollective(const Case& which) {
    const int whole = static_cast<int>(side_ * side_);
    if (which.from == Held::kRows && which.to == Held::kWhole) {
      MPI_Allgather(source(), whole / 2, MPI_FLOAT, result_.data(), whole / 2, MPI_FLOAT,
                    MPI_COMM_WORLD);
    } else if (which.from == Held::kColumns) {
      MPI_Allgather(source(), whole / 2, MPI_FLOAT, landed_.data(), whole / 2, MPI_FLOAT,
                    MPI_COMM_WORLD);
      for (const int rank : {0, 1}) {
        CopyHalfRows(&result_[rank * half_], side_, &landed_[rank * whole / 2], half_, side_);
      }
    } else if (which.from == Held::kRows) {
      for (const int rank : {0, 1}) {
        CopyHalfRows(&packed_[rank * whole / 4], half_, &source_[rank * half_], side_, half_);
      }
      MPI_Alltoall(packed_.data(), whole / 4, MPI_FLOAT, result_.data(), whole / 4, MPI_FLOAT,
                   MPI_COMM_WORLD);
    } else if (which.to == Held::kWhole) {
      MPI_Allreduce(source(), result_.data(), whole, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    } else {
      for (const int rank : {0, 1}) {
        CopyHalfRows(&packed_[rank * whole / 2], half_, &source_[rank * half_], side_, side_);
      }
      MPI_Reduce_scatter_block(packed_.data(), result_.data(), whole / 2, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    }
    return result_.data();
  }

  // Tuned for exactly two ranks: one send-receive, and a rank's own part is never packed.
  const float* WithSendReceive(const Case& which) {
    const int64_t whole = side_ * side_;
    const int peer = 1 - rank_;
    if (which.from == Held::kRows && which.to == Held::kWhole) {
      Swap(source(), &result_[peer * whole / 2], whole / 2);
      std::memcpy(&result_[rank_ * whole / 2], source(), whole / 2 * sizeof(float));
    } else if (which.from == Held::kColumns) {
      Swap(source(), landed_.data(), whole / 2);
      CopyHalfRows(&result_[peer * half_], side_, landed_.data(), half_, side_);
      CopyHalfRows(&result_[rank_ * half_], side_, source(), half_, side_);
    } else if (which.from == Held::kRows) {
      CopyHalfRows(packed_.data(), half_, &source_[peer * half_], side_, half_);
      Swap(packed_.data(), &result_[peer * whole / 4], whole / 4);
      CopyHalfRows(&result_[rank_ * whole / 4], half_, &source_[rank_ * half_], side_, half_);
    } else if (which.to == Held::kWhole) {
      Swap(source(), result_.data(), whole);
      AddTo(result_.data(), source(), whole);
    } else {
      CopyHalfRows(packed_.data(), half_, &source_[peer * half_], side_, side_);
      Swap(packed_.data(), result_.data(), whole / 2);
      for (int64_t row = 0; row < side_; ++row) {
        AddTo(&result_[row * half_], &source_[row * side_ + rank_ * half_], half_);
      }
    }
    return result_.data();
  }

 private:
  void CopyHalfRows(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                    int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to + row * to_stride, from + row * from_stride, half_ * sizeof(float));
    }
  }

  [[gnu::target_clones("avx512f", "avx2", "default")]] static void AddTo(
      float* __restrict to, const float* __restrict from, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] += from[i];
  }

  void Swap(const float* sent, float* received, int64_t count) const {
    MPI_Sendrecv(sent, static_cast<int>(count), MPI_FLOAT, 1 - rank_, 0, received,
                 static_cast<int>(count), MPI_FLOAT, 1 - rank_, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
  }

  const int64_t side_;
  const int64_t half_;
  const int rank_;
  std::vector<float> source_;
  std::vector<float> packed_;
  std::vector<float> landed_;
  std::vector<float> result_;
};

void MeasureAll(int rank, int64_t side) {
  Mover mover(side, rank);
  for (const Case& which : kCases) {
    for (const bool tuned : {false, true}) {
      std::vector<double> times = TimeCase(
          which, side, rank, mover.source(), [] { MPI_Barrier(MPI_COMM_WORLD); },
          [&] { return tuned ? mover.WithSendReceive(which) : mover.WithCollective(which); });

      MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                    MPI_COMM_WORLD);
      if (rank == 0)
        Report(MeasurementOf(which, side, tuned ? "Open MPI, tuned" : "Open MPI"), times);
    }
  }
}

}  // namespace
}  // namespace dtensor::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (const int64_t side : dtensor::bench::SidesFrom(argv + 1))
    dtensor::bench::MeasureAll(rank, side);
  MPI_Finalize();
}
