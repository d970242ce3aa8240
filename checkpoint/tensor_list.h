#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/models/transform.h"
#include "dtensor/redistribute/plan_file.h"

#pragma GCC visibility push(default)

namespace dtensor {

// A model's tensors, to lay out and to plan for. No value is read. Layouts and transforms are text,
// as the command takes them, whose flags the errors name: short text, a preset like "tp=4:llama",
// JSON, or a file.
class TensorList {
 public:
  // `source` is a checkpoint, or a JSON list of names, shapes and dtypes, as a file or as text.
  // `options.from` is the layout that the tensors have; a checkpoint may record its own.
  static absl::StatusOr<TensorList> Open(const std::string& source,
                                         const OpenOptions& options = {});
  static absl::StatusOr<TensorList> Create(const std::vector<TensorDescription>& tensors,
                                           const OpenOptions& options = {});
  // One tensor, which a layout must fit as it is given, and which errors don't name.
  static absl::StatusOr<TensorList> Single(Shape shape, DType dtype,
                                           const OpenOptions& options = {});

  TensorList(TensorList&&) noexcept;
  TensorList& operator=(TensorList&&) noexcept;
  ~TensorList();

  // In the order given, or by name if they come from a checkpoint or a transform.
  std::vector<TensorDescription> Tensors() const;
  const std::vector<std::string>& warnings() const;
  // Of the model's config, if one is used.
  std::optional<std::string> config_path() const;
  // Whether the source is a checkpoint, and then that checkpoint, as transformed.
  bool has_values() const;
  std::optional<Checkpoint> Values() const;

  // Applies each in turn, to all of them. Afterwards the list is not to be used if this fails.
  absl::Status Transform(const std::vector<std::string>& transforms);
  // The layout of each of Tensors(). `option` names `layout` in errors.
  absl::StatusOr<std::vector<BoundLayout>> LayOut(const std::string& layout,
                                                  const std::string& option = "--to");
  // The plans that move them all to `layout`. A tensor with no layout starts whole on rank 0.
  absl::StatusOr<PlanFile> PlanTo(const std::string& layout, const PlanOptions& options = {});
  // Applies the plan's transforms, and fails unless it is for exactly the tensors that result.
  absl::Status Follow(const PlanFile& plan);

 private:
  struct Data;
  explicit TensorList(std::unique_ptr<Data> data);

  std::unique_ptr<Data> data_;
};

}  // namespace dtensor

#pragma GCC visibility pop
