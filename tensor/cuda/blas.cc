#include "dtensor/tensor/cuda/blas.h"

#include <cublasLt.h>

#include <map>
#include <memory>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/cuda/blas_library.h"

#define DT_BLAS(name)                                                \
  [] {                                                               \
    static void* const address = FindBlasFunction("cublasLt" #name); \
    return reinterpret_cast<decltype(&cublasLt##name)>(address);     \
  }()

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

BlasObject<cublasLtMatmulDescOpaque_t> NewProduct() {
  return MakeObject(DT_BLAS(MatmulDescDestroy), DT_BLAS(MatmulDescCreate), CUBLAS_COMPUTE_32F,
                    CUDA_R_32F);
}

// Returns false if cuBLASLt has no algorithm for it.
bool Enqueue(const BlasObject<cublasLtMatmulDescOpaque_t>& product, const Tensor& out,
             const Tensor& a, const Tensor& b, bool accumulates, CudaStream stream) {
  const auto operation = [](const Tensor& x) -> int32_t {
    return IsRowMajor(x) ? CUBLAS_OP_N : CUBLAS_OP_T;
  };
  SetAttribute(DT_BLAS(MatmulDescSetAttribute), product, CUBLASLT_MATMUL_DESC_TRANSA, operation(b));
  SetAttribute(DT_BLAS(MatmulDescSetAttribute), product, CUBLASLT_MATMUL_DESC_TRANSB, operation(a));
  const auto first = LayoutOf(b), second = LayoutOf(a), result = LayoutOf(out);

  const auto wishes = MakeObject(DT_BLAS(MatmulPreferenceDestroy), DT_BLAS(MatmulPreferenceCreate));
  const auto wish = DT_BLAS(MatmulPreferenceSetAttribute);
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
               uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(b));
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(a));
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(out));
  SetAttribute(wish, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(out));

  cublasLtHandle_t handle = HandleOf(out.device());
  cublasLtMatmulHeuristicResult_t chosen = {};
  int found = 0;
  const cublasStatus_t searched =
      DT_BLAS(MatmulAlgoGetHeuristic)(handle, product.get(), first.get(), second.get(),
                                      result.get(), result.get(), wishes.get(), 1, &chosen, &found);
  if (searched == CUBLAS_STATUS_NOT_SUPPORTED || searched == CUBLAS_STATUS_ARCH_MISMATCH)
    return false;
  CheckBlas(searched);
  if (found == 0) return false;
  const Storage workspace =
      OrThrow(AllocatorOf(out.device()).Allocate(static_cast<int64_t>(chosen.workspaceSize)));
  const float one = 1, kept = accumulates ? 1 : 0;
  CheckBlas(DT_BLAS(Matmul)(handle, product.get(), &one, b.bytes(), first.get(), a.bytes(),
                            second.get(), &kept, out.bytes(), result.get(), out.bytes(),
                            result.get(), &chosen.algo, workspace.data(), chosen.workspaceSize,
                            stream));
  return true;
}

}  // namespace

void MultiplyWithBlas(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates,
                      CudaStream stream) {
  if (!Enqueue(NewProduct(), out, a, b, accumulates, stream))
    CheckBlas(CUBLAS_STATUS_NOT_SUPPORTED);
}

bool MultiplyFloat8WithBlas(const Tensor& out, const Tensor& a, const Tensor& b,
                            const Gpu::Float8Product& options, CudaStream stream) {
  if (a.dtype() == DType::kE5M2 && b.dtype() == DType::kE5M2) return false;
  const auto product = NewProduct();
  const auto set = DT_BLAS(MatmulDescSetAttribute);
  SetAttribute(set, product, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
               static_cast<int8_t>(options.fast_accumulation));
  if (options.inverse_scale_a.defined()) {
    SetAttribute(set, product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                 options.inverse_scale_b.bytes());
    SetAttribute(set, product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                 options.inverse_scale_a.bytes());
  }
  const auto alone = [](const Tensor& x) {
    return x.WithStrides({1, x.size(0), x.size(1)},
                         {x.num_elements(), x.strides()[0], x.strides()[1]});
  };
  return Enqueue(product, alone(out), alone(a), alone(b), /*accumulates=*/false, stream);
}

}  // namespace dtensor::cuda
