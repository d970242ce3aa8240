#pragma once

#include <initializer_list>
#include <string>

// What the files of a model are usually called. These take names without a folder.
namespace dtensor::checkpoint {

// An S3 folder has this object while its files are being replaced.
inline constexpr const char* kCommitMarker = ".dtensor-committing";

using FilePatterns = std::initializer_list<const char*>;

// As a shell matches them.
bool MatchesAny(const std::string& name, FilePatterns patterns);

// Weights or their index, under a name that a format gives them. "manifest.json" is too common a
// name to be among them.
bool IsWeightsFile(const std::string& name);
// Those of an adapter or a diffusion model, which may also lie beside a model's.
bool IsAddedWeightsFile(const std::string& name);
// Meta's and Mistral's.
bool IsConsolidatedFile(const std::string& name);
// The weights of the model itself, in either form.
bool IsMainWeightsFile(const std::string& name);
bool IsConfigOrTokenizerFile(const std::string& name);
bool IsOptimiserFile(const std::string& name);
// All those, and whatever else a trainer or a library writes anew with each save.
bool IsSavedWithModels(const std::string& name);

// While it is copied. A log may go on growing, but half of one save and half of the next is of no
// use.
bool MustNotChange(const std::string& path);

}  // namespace dtensor::checkpoint
