#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/checkpoint/internal/storage/extent_store.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::checkpoint {

// A file or a folder that goes with the weights, such as a config or a tokenizer.
struct Companion {
  std::string name;
  // It is copied from `path` if that isn't empty, and otherwise holds `text`. A folder is made
  // empty, before what is in it.
  std::string path;
  std::string text = {};
  bool is_folder = false;
};

// A checkpoint: a model, and what only its files have.
struct Contents : Model {
  std::string format;
  // That of its files, and then the trainer's folders around it.
  std::vector<std::string> folders;
  // A folder in it whose files belong beside the weights.
  std::string root_files;
  // What the values read from.
  std::shared_ptr<ExtentStore> store = std::make_shared<ExtentStore>(FileSet::Mode::kRead);
  // Of safetensors files, without what describes the format.
  std::map<std::string, std::string> metadata;
  // What the files of whole tensors are to be called, before ".safetensors".
  std::string weights_name = "model";
  bool has_compressed_checksums = false;
  // Among how many files a trainer says that it has cut the model.
  int64_t model_parallel_size = 1;
  // For each pipeline stage that saved DTensors tell of, whether its files are here.
  std::vector<bool> has_stage;
  // Why this looks like only a part of a checkpoint. It can be looked at, but not taken for a
  // whole.
  absl::Status incomplete;
  // Why no tensor can be read.
  absl::Status unreadable;
};

}  // namespace dtensor::checkpoint
