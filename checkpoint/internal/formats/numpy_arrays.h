#pragma once

#include <string>

#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/formats/pickle.h"

// NumPy arrays, whose elements lie inside the pickle.
namespace dtensor::checkpoint {

// Whether it is an array of numbers.
bool IsNumpyArray(const Pickle::Value& value);

// Gives `item` the array's type, shape and values. Returns why it can't, or nothing.
std::string DecodeNumpyArray(const Pickle::Value& array, Item& item);

}  // namespace dtensor::checkpoint
