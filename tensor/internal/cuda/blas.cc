#include "dtensor/tensor/internal/cuda/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/shared_library.h"
#include "dtensor/tensor/internal/cuda/blas_library.h"

#define DT_BLAS(name) DT_LAZY_FUNCTION(FindBlasFunction, cublasLt##name)

namespace dtensor::cuda {
namespace {

// What NVIDIA recommends since Hopper.
constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

void CheckBlas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(absl::InternalError(
      absl::StrCat("cuBLASLt failed in a matmul: ", DT_BLAS(GetStatusString)(status))));
}

template <typename T>
using BlasObject = std::unique_ptr<T, cublasStatus_t (*)(T*)>;

template <typename T, typename Create, typename... Arguments>
BlasObject<T> MakeObject(cublasStatus_t (*destroy)(T*), Create create, Arguments... arguments) {
  T* object = nullptr;
  CheckBlas(create(&object, arguments...));
  return {object, destroy};
}

template <typename Setter, typename T, typename Attribute, typename Value>
void SetAttribute(Setter set, const BlasObject<T>& object, Attribute attribute, Value value) {
  CheckBlas(set(object.get(), attribute, static_cast<const void*>(&value), sizeof(value)));
}

cublasLtHandle_t HandleOf(Device device) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = (*handles)[device.index];
  if (handle == nullptr) CheckBlas(DT_BLAS(Create)(&handle));
  return handle;
}

// cuBLAS is column-major, so it sees a row-major matrix as its transpose, and computes bᵀ aᵀ.
bool IsRowMajor(const Tensor& x) { return x.strides()[2] == 1; }

BlasObject<cublasLtMatrixLayoutOpaque_t> LayoutOf(const Tensor& x) {
  // From f32 to e5m2, in the order of DType.
  constexpr cudaDataType kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3,
                                     CUDA_R_8F_E5M2};
  const cudaDataType type = kTypes[static_cast<int>(x.dtype()) - 1];
  const int inner = IsRowMajor(x) ? 2 : 1, outer = 3 - inner;
  auto layout = MakeObject(DT_BLAS(MatrixLayoutDestroy), DT_BLAS(MatrixLayoutCreate), type,
                           x.size(inner), x.size(outer), x.strides()[outer]);
  const auto set = DT_BLAS(MatrixLayoutSetAttribute);
  SetAttribute(set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(x.size(0)));
  SetAttribute(set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, x.strides()[0]);
  return layout;
}

// Without being told, cuBLASLt assumes 256 bytes, which a slice lacks.
uint32_t AlignmentOf(const Tensor& x) {
  uint64_t bits = reinterpret_cast<uintptr_t>(x.bytes()) | 256;
  if (x.size(0) > 1) bits |= x.strides()[0] * SizeOf(x.dtype());
  return static_cast<uint32_t>(bits & -bits);
}

// What cuBLASLt has chosen for one kind of product. It is made anew for other shapes, strides,
// dtypes or alignments.
class MatmulPlan {
 public:
  MatmulPlan(const Tensor& out, const Tensor& a, const Tensor& b, const Gpu::Product& options)
      : handle_(HandleOf(out.device())),
        product_(MakeObject(DT_BLAS(MatmulDescDestroy), DT_BLAS(MatmulDescCreate),
                            CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        first_(LayoutOf(b)),
        second_(LayoutOf(a)),
        result_(LayoutOf(out)) {
    const auto operation = [](const Tensor& x) -> int32_t {
      return IsRowMajor(x) ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    Set(CUBLASLT_MATMUL_DESC_TRANSA, operation(b));
    Set(CUBLASLT_MATMUL_DESC_TRANSB, operation(a));
    if (SizeOf(a.dtype()) == 1)
      Set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(options.fast_accumulation));
    SetScales(options);
    Choose(out, a, b);
  }

  // Returns false if cuBLASLt has no algorithm for it.
  bool Enqueue(const Tensor& out, const Tensor& a, const Tensor& b, const Gpu::Product& options,
               CudaStream stream) {
    if (found_ == 0) return false;
    SetScales(options);
    Storage workspace;
    if (const auto bytes = static_cast<int64_t>(chosen_.workspaceSize); bytes > 0)
      workspace = OrThrow(AllocatorOf(out.device()).Allocate(bytes));
    const float one = 1, kept = options.accumulates ? 1 : 0;
    CheckBlas(DT_BLAS(Matmul)(handle_, product_.get(), &one, b.bytes(), first_.get(), a.bytes(),
                              second_.get(), &kept, out.bytes(), result_.get(), out.bytes(),
                              result_.get(), &chosen_.algo, workspace ? workspace.data() : nullptr,
                              chosen_.workspaceSize, stream));
    return true;
  }

 private:
  template <typename Value>
  void Set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    SetAttribute(DT_BLAS(MatmulDescSetAttribute), product_, attribute, value);
  }

  void SetScales(const Gpu::Product& options) {
    if (!options.inverse_scale_a.defined()) return;
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, options.inverse_scale_b.bytes());
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, options.inverse_scale_a.bytes());
  }

  void Choose(const Tensor& out, const Tensor& a, const Tensor& b) {
    const auto wishes =
        MakeObject(DT_BLAS(MatmulPreferenceDestroy), DT_BLAS(MatmulPreferenceCreate));
    const auto wish = DT_BLAS(MatmulPreferenceSetAttribute);
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                 uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(b));
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(a));
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(out));
    SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(out));
    const cublasStatus_t searched = DT_BLAS(MatmulAlgoGetHeuristic)(
        handle_, product_.get(), first_.get(), second_.get(), result_.get(), result_.get(),
        wishes.get(), 1, &chosen_, &found_);
    if (searched != CUBLAS_STATUS_NOT_SUPPORTED && searched != CUBLAS_STATUS_ARCH_MISMATCH)
      return CheckBlas(searched);
    found_ = 0;
  }

  cublasLtHandle_t handle_;
  const BlasObject<cublasLtMatmulDescOpaque_t> product_;
  const BlasObject<cublasLtMatrixLayoutOpaque_t> first_;
  const BlasObject<cublasLtMatrixLayoutOpaque_t> second_;
  const BlasObject<cublasLtMatrixLayoutOpaque_t> result_;
  cublasLtMatmulHeuristicResult_t chosen_ = {};
  int found_ = 0;
};

}  // namespace

bool MultiplyWithBlas(const Tensor& out, const Tensor& a, const Tensor& b,
                      const Gpu::Product& options, CudaStream stream) {
  if (a.dtype() == DType::kE5M2 && b.dtype() == DType::kE5M2) return false;
  // Sequences of every length would make it grow without end.
  constexpr size_t kMostPlans = 4096;
  using Key = std::array<int64_t, 3 + 3 * 8>;
  // A plan holds its call's scales, so threads can't share one.
  thread_local std::map<Key, MatmulPlan> plans;
  Key key = {out.device().index, options.fast_accumulation, options.inverse_scale_a.defined()};
  auto next = key.begin() + 3;
  for (const Tensor* x : {&out, &a, &b}) {
    next = std::ranges::copy(x->strides(), std::ranges::copy(x->shape(), next).out).out;
    *next++ = static_cast<int64_t>(x->dtype());
    *next++ = AlignmentOf(*x);
  }
  if (plans.size() == kMostPlans && !plans.contains(key)) plans.clear();
  return plans.try_emplace(key, out, a, b, options)
      .first->second.Enqueue(out, a, b, options, stream);
}

}  // namespace dtensor::cuda
