#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/formats/pickle.h"

// Entries that aren't tensors, between pickles and plain values.
namespace dtensor::checkpoint {

// `crcs` are those of the pickle's archive, and stand for the tensors inside objects.
PlainValue ToPlainValue(const Pickle& pickle, const Pickle::Value& value,
                        const std::map<std::string, uint32_t>& crcs);

// A DCP's entry: what torch.save wrote, or any bytes.
absl::StatusOr<PlainValue> ReadOpaqueEntry(const File& file, Range bytes);

// Gives an opaque item that a transform has changed the bytes in which a DCP keeps its value.
absl::Status EncodeOpaqueEntry(Item& item);

}  // namespace dtensor::checkpoint
