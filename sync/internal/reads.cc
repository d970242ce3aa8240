#include "dtensor/sync/internal/reads.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/quantising.h"
#include "dtensor/sync/internal/changes.h"
#include "dtensor/tensor/internal/cpu/convert.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"

namespace dtensor::sync {
namespace {

DType DecodeDType(Decoder& from) { return kAllDTypes[from.Below(std::ssize(kAllDTypes))]; }

// Elements on their way through a read's steps, each of which writes the buffer that they aren't
// in.
class Converter {
 public:
  Converter(const Read& read, const ReadSource& source)
      : read_(read),
        source_(source),
        count_(NumElements(read.sizes)),
        dtype_(read.dtype),
        elements_(source.elements + read.start * SizeOf(read.dtype)) {
    if (!IsContiguous(read.sizes, read.strides.data())) Gather(read.strides);
  }

  absl::Status Run(const View& to) {
    const Dims sizes = read_.ResultSizes();
    std::byte* const in_place = IsContiguous(sizes, to.strides.data()) ? to.data : nullptr;
    for (const DType& cast : read_.casts) {
      if (const int64_t at = models::FindMisfit(dtype_, cast, elements_, count_); at < count_) {
        return Invalid("tensor ", Quoted(source_.name), " holds ",
                       Scalar::Load(dtype_, elements_ + at * SizeOf(dtype_)).ToString(),
                       ", which doesn't fit ", ToString(cast));
      }
      ConvertTo(cast, &cast == &read_.casts.back() && !read_.quantising ? in_place : nullptr);
    }
    if (read_.quantising) Quantise(*read_.quantising, in_place);
    if (elements_ != in_place)
      cpu::CopyStrided(dtype_, sizes, to.data, to.strides, elements_, ContiguousStrides(sizes));
    return absl::OkStatus();
  }

 private:
  std::byte* NextBuffer() {
    thread_local std::vector<double> buffers[2];
    std::vector<double>& buffer = buffers[++steps_ % 2];
    buffer.resize(std::max<size_t>(buffer.size(), count_));
    return written_ = reinterpret_cast<std::byte*>(buffer.data());
  }

  void Gather(const Dims& strides) {
    cpu::CopyStrided(dtype_, read_.sizes, NextBuffer(), ContiguousStrides(read_.sizes), elements_,
                     strides);
    elements_ = written_;
  }

  void ConvertTo(DType dtype, std::byte* place) {
    if (place == nullptr) place = NextBuffer();
    cpu::Convert(count_, dtype, place, dtype_, elements_);
    elements_ = place;
    dtype_ = dtype;
  }

  void Quantise(const Read::Quantising& how, std::byte* place) {
    const Box box{how.offsets, read_.sizes};
    if (!how.to) {
      auto* amax = reinterpret_cast<float*>(NextBuffer());
      std::fill_n(amax, read_.Blocks().volume(), 0);
      models::RaiseAmax(reinterpret_cast<const float*>(elements_), box, how.blocks, amax);
      elements_ = written_;
      return;
    }
    if (elements_ != written_) Gather(ContiguousStrides(read_.sizes));
    models::ScaleToFit(reinterpret_cast<float*>(written_), box, how.blocks, source_.scales.data(),
                       *how.to);
    ConvertTo(*how.to, place);
  }

  const Read& read_;
  const ReadSource& source_;
  const int64_t count_;
  DType dtype_;
  const std::byte* elements_;
  std::byte* written_ = nullptr;
  int steps_ = 0;
};

View PackedView(const Read& read, std::byte* data) {
  return {data, ContiguousStrides(read.ResultSizes()), SizeOf(read.result_dtype())};
}

}  // namespace

DType Read::result_dtype() const {
  if (quantising) return quantising->to.value_or(DType::kF32);
  return casts.empty() ? dtype : casts.back();
}

int64_t Read::End() const {
  int64_t last = start;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return last + 1;
}

void Read::Encode(Encoder& to) const {
  to.Int(tensor).Int(static_cast<int64_t>(dtype)).Int(start).List(sizes).List(strides);
  to.Int(std::ssize(casts));
  for (const DType cast : casts) to.Int(static_cast<int64_t>(cast));
  to.Int(!quantising ? 0 : quantising->to ? 2 : 1);
  if (quantising) to.List(quantising->offsets).List(quantising->blocks);
  if (quantising && quantising->to) to.Int(static_cast<int64_t>(*quantising->to));
}

Read Read::Decode(Decoder& from, int64_t most_elements) {
  constexpr int64_t kFarthest = int64_t{1} << 40;
  Read read{static_cast<int>(from.Below(INT32_MAX)), DecodeDType(from), from.Below(kFarthest),
            from.List<Dims>(), from.List<Dims>()};
  for (int64_t left = from.Int(); left > 0; --left) read.casts.push_back(DecodeDType(from));
  const auto check = [&](const Dims& dims, int64_t least) {
    Decoder::Expect(dims.size() == read.sizes.size() && std::ranges::all_of(dims, [&](int64_t one) {
                      return one >= least && one < kFarthest;
                    }));
  };
  check(read.sizes, 1);
  check(read.strides, 0);
  Decoder::Expect(CheckShape(read.sizes).ok() && NumElements(read.sizes) <= most_elements);
  if (const int64_t kind = from.Int(); kind != 0) {
    Decoder::Expect(read.result_dtype() == DType::kF32);
    read.quantising = {from.List<Dims>(), from.List<Dims>()};
    check(read.quantising->offsets, 0);
    check(read.quantising->blocks, 1);
    if (kind == 2) read.quantising->to = DecodeDType(from);
  }
  return read;
}

absl::Status CarryOut(const Read& read, const ReadSource& source, const View& to, bool stream) {
  if (read.converts()) return Converter(read, source).Run(to);
  cpu::StridedLoop loop;
  loop.Reset(read.dtype, read.sizes, {.stream = stream});
  loop.AddOperand(to.data, to.strides.data());
  loop.AddOperand(source.elements + read.start * SizeOf(read.dtype), read.strides.data());
  loop.Prepare();
  loop.Run({0, NumElements(read.sizes)});
  return absl::OkStatus();
}

absl::StatusOr<const std::byte*> PackedResult(const Read& read, const ReadSource& source,
                                              std::vector<std::byte>& buffer) {
  if (!read.converts() && IsContiguous(read.sizes, read.strides.data()))
    return source.elements + read.start * SizeOf(read.dtype);
  buffer.resize(std::max<size_t>(buffer.size(), read.ResultBytes()));
  DT_RETURN_IF_ERROR(CarryOut(read, source, PackedView(read, buffer.data())));
  return buffer.data();
}

int64_t Result::ChecksumOf(const std::byte* elements, int64_t bytes) {
  return checkpoint::Crc32({reinterpret_cast<const char*>(elements), static_cast<size_t>(bytes)});
}

absl::Status Result::Encode(const Read& read, const ReadSource& source, const ReadSource* base,
                            Encoder& to) {
  const int64_t bytes = read.ResultBytes();
  if (base == nullptr) return CarryOut(read, source, PackedView(read, to.Int(-1).Space(bytes)));
  thread_local std::vector<std::byte> buffers[2];
  thread_local std::string changes;
  DT_ASSIGN_OR_RETURN(const std::byte* after, PackedResult(read, source, buffers[0]));
  DT_ASSIGN_OR_RETURN(const std::byte* before, PackedResult(read, *base, buffers[1]));
  const int64_t size = SizeOf(read.result_dtype());
  if (EncodeChanges(before, after, bytes / size, size, changes)) {
    to.Int(ChecksumOf(before, bytes)).Text(changes);
  } else {
    to.Int(-1).Text({reinterpret_cast<const char*>(after), static_cast<size_t>(bytes)});
  }
  return absl::OkStatus();
}

}  // namespace dtensor::sync
