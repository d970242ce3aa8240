#include "dtensor/cli/source_values.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"

namespace dtensor::cli {
namespace {

constexpr int64_t kBlockElements = 1 << 16;

// In the order of DType. For a float it is 2 / epsilon.
constexpr int64_t kExactLimits[] = {int64_t{1} << 53, 1 << 24,   2048,          256, 16,  8,
                                    int64_t{1} << 53, (1 << 30), (1 << 15) - 1, 127, 255, 1};

// A number below `limit`, from the upper half of a hash.
int64_t Below(int64_t limit, uint64_t hash) {
  return static_cast<int64_t>((hash >> 32) * std::min<int64_t>(limit, int64_t{1} << 31) >> 32);
}

// Calls visit(box, view of the local tensor, buffer of that shape) for every part of every piece.
template <typename Visit>
absl::Status ForEachBlock(const DTensor& tensor, Visit visit) {
  DT_ASSIGN_OR_RETURN(
      const Tensor buffer,
      Tensor::Allocate({std::min(kBlockElements, tensor.local().num_elements())}, tensor.dtype()));
  absl::Status status;
  for (const Piece& piece : tensor.Pieces()) {
    ForEachBlockOf(piece.box, kBlockElements, [&](const Box& box) {
      if (status.ok())
        status = visit(box, tensor.LocalView(piece, box),
                       buffer.Slice(0, 0, box.volume()).Reshape(box.sizes));
    });
  }
  return status;
}

// The tensor with its addends reduced by a plain all-reduce, which owes nothing to the planner.
absl::StatusOr<DTensor> WithoutPartials(const DTensor& tensor) {
  const Layout& layout = tensor.layout();
  World& world = tensor.world();
  if (!layout.reduction() || !layout.mesh().Contains(world.rank())) return tensor;
  const std::vector<int> group = layout.mesh().GroupAlong(layout.AxesOf<Partial>(), world.rank());
  // The sum inside an average of large values would overflow f32.
  const DType wide = layout.reduction() == Reduction::kAvg ? DType::kF64 : tensor.dtype();
  DT_ASSIGN_OR_RETURN(const Tensor reduced,
                      AllReduce(world, group, tensor.local().To(wide), *layout.reduction()));
  return DTensor::FromLocal(world, reduced.To(Device::Cpu()).To(tensor.dtype()), layout,
                            tensor.shape());
}

}  // namespace

SourceValues::SourceValues(std::string name, const Plan& plan, const Checkpoint* file)
    : name_(std::move(name)),
      plan_(plan),
      file_(file),
      seed_(Hasher().AddBytes(name_).value()),
      dtype_(plan.dtype()),
      addends_(plan.from().layout().addend_count()),
      reduction_(plan.from().layout().reduction().value_or(Reduction::kSum)),
      exact_limit_(kExactLimits[static_cast<int>(dtype_)]) {}

absl::Status SourceValues::Fill(const DTensor& source) const {
  const int addend = source.layout().AddendOf(source.world().rank());
  return ForEachBlock(source, [&](const Box& box, const Tensor& view, const Tensor& buffer) {
    if (view.is_contiguous() && view.device().is_cpu()) return Produce(box, addend, view);
    absl::Status status = Produce(box, addend, buffer);
    view.CopyFrom(buffer);
    return status;
  });
}

absl::StatusOr<std::optional<std::string>> SourceValues::FindDifference(
    const DTensor& result) const {
  DT_ASSIGN_OR_RETURN(const DTensor reduced, WithoutPartials(result));
  std::optional<std::string> difference;
  const absl::Status status =
      ForEachBlock(reduced, [&](const Box& box, const Tensor& view, const Tensor& expected) {
        DT_RETURN_IF_ERROR(Produce(box, kReduced, expected));
        const Tensor found = view.To(Device::Cpu()).Contiguous();
        if (difference || std::memcmp(found.bytes(), expected.bytes(), found.num_bytes()) == 0) {
          return absl::OkStatus();
        }
        for (int64_t i = 0; i < box.volume() && !difference; ++i) {
          const std::byte* is = found.bytes() + i * SizeOf(dtype_);
          const std::byte* should_be = expected.bytes() + i * SizeOf(dtype_);
          if (Agree(is, should_be)) continue;
          difference = absl::StrFormat(
              "tensor %s has %.9g at [%s] on rank %d, where the source has %.9g", Quoted(name_),
              Scalar::Load(dtype_, is).ToDouble(), absl::StrJoin(box.IndexAt(i), ", "),
              result.world().rank(), Scalar::Load(dtype_, should_be).ToDouble());
        }
        return absl::OkStatus();
      });
  DT_RETURN_IF_ERROR(status);
  return difference;
}

absl::Status SourceValues::Produce(const Box& box, int addend, const Tensor& out) const {
  if (file_ != nullptr) {
    // As from Replicate.
    if (addend <= 0 || (reduction_ != Reduction::kSum && reduction_ != Reduction::kProd)) {
      return file_->ReadBox(name_, box, out);
    }
    out.Fill(IdentityOf(reduction_, dtype_));
    return absl::OkStatus();
  }
  const Dims strides = ContiguousStrides(plan_.from().shape());
  const int64_t length = box.ndim() > 0 ? box.sizes.back() : 1;
  for (int64_t done = 0; done < box.volume(); done += length) {
    const Dims index = box.IndexAt(done);
    GenerateRow(std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0}), length,
                addend, out.bytes() + done * SizeOf(dtype_));
  }
  return absl::OkStatus();
}

void SourceValues::GenerateRow(int64_t first, int64_t count, int addend, std::byte* out) const {
  const int64_t bytes = SizeOf(dtype_);
  // Without the top bit of its exponent, a float is finite.
  const uint64_t mask = dtype_ == DType::kBool ? 1
                        : IsFloating(dtype_)   ? ~(uint64_t{1} << (8 * bytes - 2))
                                               : ~uint64_t{0};
  for (int64_t i = 0; i < count; ++i, out += bytes) {
    const uint64_t hash = Mix(seed_ + first + i);
    if (addends_ > 1) {
      (addend == kReduced ? Scalar(Reduced(hash)) : Scalar(Addend(hash, addend)))
          .Store(dtype_, out);
    } else {
      const uint64_t bits = hash & mask;
      std::memcpy(out, &bits, bytes);
    }
  }
}

int64_t SourceValues::Addend(uint64_t position_hash, int addend) const {
  const uint64_t hash = Mix(position_hash + addend);
  // Which addends matter most changes from one position to the next.
  int64_t turn = addend + Below(addends_, position_hash);
  if (turn >= addends_) turn -= addends_;
  if (dtype_ == DType::kBool) {
    const bool decides = turn == 0 && position_hash % 2 == 0;
    return decides == (reduction_ == Reduction::kSum || reduction_ == Reduction::kMax) ? 1 : 0;
  }
  const int64_t sign = dtype_ != DType::kU8 && (position_hash + addend) % 2 == 0 ? -1 : 1;
  switch (reduction_) {
    case Reduction::kMax:
    case Reduction::kMin:
      return sign * (1 + Below(exact_limit_, hash));
    case Reduction::kProd:
      return sign * (turn == 0 ? 1 + Below(exact_limit_ / 2, hash) : turn == 1 ? 2 : 1);
    default:
      return turn < exact_limit_
                 ? sign * (1 + Below(addends_ < exact_limit_ ? exact_limit_ / addends_ : 1, hash))
                 : 0;
  }
}

double SourceValues::Reduced(uint64_t position_hash) const {
  int64_t total = Addend(position_hash, 0);
  for (int addend = 1; addend < addends_; ++addend) {
    const int64_t next = Addend(position_hash, addend);
    total = reduction_ == Reduction::kMax    ? std::max(total, next)
            : reduction_ == Reduction::kMin  ? std::min(total, next)
            : reduction_ == Reduction::kProd ? total * next
                                             : total + next;
  }
  return static_cast<double>(total) / (reduction_ == Reduction::kAvg ? addends_ : 1);
}

bool SourceValues::Agree(const std::byte* found, const std::byte* expected) const {
  if (std::memcmp(found, expected, SizeOf(dtype_)) == 0) return true;
  const int target_addends = plan_.to().layout().addend_count();
  if (!IsFloating(dtype_) || (addends_ == 1 && target_addends == 1)) return false;
  // Arithmetic may change a zero's sign and a NaN's payload.
  const double is = Scalar::Load(dtype_, found).ToDouble();
  const double should_be = Scalar::Load(dtype_, expected).ToDouble();
  if (is == should_be || (std::isnan(is) && std::isnan(should_be))) return true;
  if (reduction_ != Reduction::kAvg && plan_.to().layout().reduction() != Reduction::kAvg) {
    return false;
  }
  // An average rounds: at each addition, in f32 or wider, and up to three times to the dtype.
  const double unit = 1 / static_cast<double>(exact_limit_);
  const double largest_mean = file_ == nullptr && addends_ > 1 && reduction_ == Reduction::kAvg &&
                                      plan_.addend_count() < addends_
                                  ? static_cast<double>(exact_limit_) / addends_
                                  : 0;
  const double error = (3 * unit + (addends_ + target_addends) * std::min(unit, 0x1p-24)) *
                       std::max(std::abs(should_be), largest_mean);
  return std::abs(is - should_be) <= error;
}

}  // namespace dtensor::cli
