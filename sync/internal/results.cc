#include "dtensor/sync/internal/results.h"

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/changes.h"

namespace dtensor::sync {
namespace {

// From elements that have travelled, in row-major order.
Read Widening(const LinkPlan::Move& move) {
  return {.dtype = move.read.result_dtype(),
          .sizes = move.read.sizes,
          .strides = ContiguousStrides(move.read.sizes),
          .casts = move.casts};
}

// The target's elements as they travelled: in place if they lie so. Null if they can't have.
std::byte* Narrowed(const LinkPlan::Move& move, const View& to) {
  thread_local std::vector<std::byte> buffer;
  Read read{.dtype = move.read.result_dtype(), .sizes = move.read.sizes, .strides = to.strides};
  if (!move.casts.empty()) read.casts = {std::exchange(read.dtype, move.casts.back())};
  return const_cast<std::byte*>(PackedResult(read, {to.data}, buffer).value_or(nullptr));
}

}  // namespace

bool FitsBase(const Result& result, const LinkPlan::Move& move, const View& to) {
  if (result.is_whole()) return true;
  const std::byte* elements = Narrowed(move, to);
  return elements != nullptr &&
         Result::ChecksumOf(elements, move.read.ResultBytes()) == result.base_checksum;
}

absl::Status WriteResult(const Result& result, const LinkPlan::Move& move, std::string_view name,
                         const View& to, bool stream) {
  if (result.is_whole()) return CarryOut(Widening(move), {result.elements(), name}, to, stream);
  std::byte* const elements = Narrowed(move, to);
  Decoder::Expect(elements != nullptr);
  ApplyChanges(result.bytes, elements, NumElements(move.read.sizes),
               SizeOf(move.read.result_dtype()));
  return elements == to.data ? absl::OkStatus() : CarryOut(Widening(move), {elements, name}, to);
}

absl::Status WriteFrom(const ReadSource& source, const LinkPlan::Move& move, const View& to,
                       bool stream) {
  if (move.casts.empty()) return CarryOut(move.read, source, to, stream);
  thread_local std::vector<std::byte> buffer;
  DT_ASSIGN_OR_RETURN(const std::byte* elements, PackedResult(move.read, source, buffer));
  return CarryOut(Widening(move), {elements, source.name}, to);
}

}  // namespace dtensor::sync
