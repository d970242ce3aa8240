#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/collectives/world.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {

struct Float8Scale;

namespace autograd {
struct Access;
struct Node;

#pragma GCC visibility push(default)

// Internal. A call that passes no gradient, though its input required one.
enum class Gap : uint8_t { kNone, kFullTensor, kConcatUnevenRows, kPipeline };
// Internal. The output of the operator that made a tensor.
struct Edge {
  bool is_empty() const { return node == nullptr && gap == Gap::kNone; }

  std::shared_ptr<Node> node;
  int output = 0;
  // One that the tensor's values came through, so that Backward would miss a part of the gradient.
  Gap gap = Gap::kNone;
};
}  // namespace autograd

// While it lives, nothing on this thread is recorded for Backward.
class NoGradScope {
 public:
  NoGradScope();
  NoGradScope(const NoGradScope&) = delete;
  NoGradScope& operator=(const NoGradScope&) = delete;
  ~NoGradScope();

 private:
  const bool was_recording_;
};

// The result of a call that may still be running. It waits when destroyed.
template <typename T>
class [[nodiscard]] Pending {
 public:
  explicit Pending(const absl::Status& failure) : handle_(failure) {}
  Pending(Handle handle, T result) : result_(std::move(result)), handle_(std::move(handle)) {}

  // Doesn't block.
  bool IsDone() const { return handle_.IsDone(); }
  // May be called again, and gives the same result.
  absl::StatusOr<T> Wait() {
    if (absl::Status status = handle_.Wait(); !status.ok()) return status;
    if (!result_) return absl::InternalError("the call neither failed nor gave a result");
    return *result_;
  }

 private:
  friend struct autograd::Access;

  std::optional<T> result_;
  Handle handle_;
};

// One rank's view of a tensor that is spread over many: the global shape, the layout, and this
// rank's local tensor. Copies share that local tensor. The world must outlive any call on it.
//
// Calls marked collective are made by every rank of the layouts involved, with equal arguments.
// Other ranks may make them too. A rank outside a layout has a local tensor of shape [0].
class DTensor {
 public:
  // What FromLocal checks.
  enum class Check : uint8_t {
    // That this rank's tensor has the shape that the layout gives it. A mismatch poisons the world.
    kLocal,
    // Collective. Also that all ranks give the same shape, dtype and layout, and that replicas hold
    // the same bits. Every rank gets the same error, and the world stays usable.
    kAcrossRanks,
  };

  // Wraps `local` without copying it. A rank outside the layout passes an empty tensor of the
  // dtype.
  static absl::StatusOr<DTensor> FromLocal(World& world, Tensor local, const Layout& layout,
                                           DimsView shape, Check check = Check::kLocal);
  // Collective, for the layout's ranks only, which work out the global shape from their local ones.
  // Where one axis cuts a dim into other sizes than its shard would, the layout takes those sizes.
  static absl::StatusOr<DTensor> FromLocal(World& world, Tensor local, const Layout& layout);

  // Collective, with world rank `root`: by default the layout's first. Spreads the root's tensor.
  // The layout's other ranks may pass any `whole`; a rank outside it takes the shape and dtype from
  // its own.
  static absl::StatusOr<DTensor> Distribute(World& world, const Tensor& whole, const Layout& layout,
                                            std::optional<int> root = std::nullopt);

  // Each rank copies its part of `whole`, which they all have. It doesn't communicate.
  static absl::StatusOr<DTensor> FromWhole(World& world, const Tensor& whole, const Layout& layout);

  // A local tensor: one that is this rank's alone, for operators, gradients and MeshGroup. It wraps
  // `tensor` without copying it. Throws Error.
  static DTensor Local(World& world, Tensor tensor);

  // These use the world's allocator, and don't communicate.
  static absl::StatusOr<DTensor> Empty(World& world, DimsView shape, DType dtype,
                                       const Layout& layout);
  static absl::StatusOr<DTensor> Zeros(World& world, DimsView shape, DType dtype,
                                       const Layout& layout);
  static absl::StatusOr<DTensor> Full(World& world, DimsView shape, Scalar value, DType dtype,
                                      const Layout& layout);

  World& world() const { return *world_; }
  const Shape& shape() const { return bound_.shape(); }
  DType dtype() const { return local_.dtype(); }
  const Layout& layout() const { return bound_.layout(); }
  const BoundLayout& bound_layout() const { return bound_; }
  // This rank's part. Gradients don't flow through it; see ToLocal.
  const Tensor& local() const {
    if (float8_ != nullptr) AwaitArrival();
    return local_;
  }
  // Whether it is a local tensor; see Local.
  bool is_local() const;

  // For a float8 tensor of ops/float8.h, whose value is its payload over its scale. dtype() and
  // local() are the payload's.
  bool has_scale() const { return float8_ != nullptr; }
  // f32: a scalar, or with the tensor's dims and one element per row or block. Throws Error.
  const DTensor& scale() const;
  // The same memory, with no scale and no gradient.
  DTensor payload() const { return DTensor(*world_, bound_, local()); }
  // That of its gradient too. Without a scale, dtype().
  DType original_dtype() const;

  // The same memory as a leaf: a tensor whose gradient Backward adds up. One that requires a
  // gradient already is returned as it is. Throws Error.
  [[nodiscard]] DTensor RequireGrad() const;
  // The same memory, which no gradient flows through.
  [[nodiscard]] DTensor Detach() const {
    DTensor detached(*world_, bound_, local_);
    detached.float8_ = float8_;
    return detached;
  }
  bool requires_grad() const { return edge_.node != nullptr; }
  // A leaf's gradient so far, in its layout with Replicate for Partial. Copies of a leaf share it,
  // and so do its redistributions. A 16-bit one is summed in f32, and rounded once.
  std::optional<DTensor> grad() const;
  // Replaces it, or with nullopt clears it.
  void SetGrad(const std::optional<DTensor>& gradient) const;

  // This rank's pieces, and a view of the local tensor's elements for any box inside one of them.
  std::vector<Piece> Pieces() const { return bound_.Pieces(world_->rank()); }
  Tensor LocalView(const Piece& piece, const Box& box) const;
  Tensor LocalView(const Piece& piece) const { return LocalView(piece, piece.box); }

  // Collective. The whole tensor, on every rank of the layout. If this one requires a gradient,
  // Backward refuses a loss that is computed from the result.
  absl::StatusOr<Tensor> FullTensor() const;

  // Collective. The same values in another layout, which may be on other ranks. If that changes
  // nothing, the result shares this local tensor. The plan is cached. Gradients flow through
  // every form that makes its own result.
  absl::StatusOr<DTensor> Redistribute(const Layout& to) const;
  // The same, on this tensor's mesh.
  absl::StatusOr<DTensor> Redistribute(const std::vector<Placement>& placements) const;
  // Writes into `output`, whose layout is the target. It may overlap this tensor. No gradient can
  // flow into `output`, so outside a NoGradScope it refuses a tensor that requires one.
  absl::Status RedistributeInto(const DTensor& output) const;
  // These don't wait for the other ranks, except to confirm a bad argument. Don't write to this
  // tensor or touch the output until the wait.
  Pending<DTensor> RedistributeAsync(const Layout& to) const;
  Handle RedistributeIntoAsync(const DTensor& output) const;

  // The shape, the layout, and what this rank holds. It doesn't communicate.
  std::string ToString() const;
  friend std::ostream& operator<<(std::ostream& out, const DTensor& tensor);

 private:
  friend class RedistributeCall;
  friend struct autograd::Access;

  DTensor(World& world, BoundLayout bound, Tensor local)
      : world_(&world), bound_(std::move(bound)), local_(std::move(local)) {
    // What is later written through local() is the caller's own affair, as in loading weights.
    local_.set_drops_gradient(local_.drops_gradient());
  }

  // For values from the caller: turns their Tensor::drops_gradient into a gap.
  static DTensor Given(DTensor tensor);

  void AwaitArrival() const;

  World* world_;
  BoundLayout bound_;
  Tensor local_;
  autograd::Edge edge_;
  std::shared_ptr<const Float8Scale> float8_;
  // If set, it was gathered from these, and an operator keeps them for Backward in its place.
  std::shared_ptr<const DTensor> shards_;
};

// Declared here too, since a friend alone is not exported.
std::ostream& operator<<(std::ostream& out, const DTensor& tensor);

// Collective. Redistributes a whole state dict as one batch, in which small tensors share their
// synchronisations. Every rank passes every tensor, also those that it holds nothing of.
absl::StatusOr<std::vector<DTensor>> Redistribute(absl::Span<const DTensor> tensors,
                                                  absl::Span<const Layout> to);
absl::Status RedistributeInto(absl::Span<const DTensor> tensors, absl::Span<const DTensor> outputs);
Handle RedistributeIntoAsync(absl::Span<const DTensor> tensors, absl::Span<const DTensor> outputs);
Pending<std::vector<DTensor>> RedistributeAsync(absl::Span<const DTensor> tensors,
                                                absl::Span<const Layout> to);

#pragma GCC visibility pop

}  // namespace dtensor
