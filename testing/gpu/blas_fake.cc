// The part of cuBLASLt that matmuls use, with its rules for shapes, types and alignment.

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <string>

#include "dtensor/tensor/internal/cuda/blas_library.h"
#include "dtensor/tensor/internal/math/row.h"
#include "dtensor/testing/gpu/machine.h"

namespace dtensor::cuda {
namespace {

using testing::gpu::Machine;

constexpr size_t kWorkspaceWanted = 1024;

// Every kind of descriptor is its attributes.
using Attributes = std::map<int, int64_t>;

template <typename Opaque>
Attributes& AttributesOf(Opaque* handle) {
  return *reinterpret_cast<Attributes*>(handle);
}

template <typename Opaque>
cublasStatus_t Describe(Opaque** handle, Attributes defaults) {
  *handle = reinterpret_cast<Opaque*>(new Attributes(std::move(defaults)));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Opaque>
cublasStatus_t Forget(Opaque* handle) {
  delete &AttributesOf(handle);
  return CUBLAS_STATUS_SUCCESS;
}

size_t BytesOf(cublasLtMatmulDescAttributes_t attribute) {
  if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER ||
      attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)
    return 8;
  return attribute == CUBLASLT_MATMUL_DESC_FAST_ACCUM ? 1 : 4;
}
size_t BytesOf(cublasLtMatrixLayoutAttribute_t attribute) {
  return attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ? 8 : 4;
}
size_t BytesOf(cublasLtMatmulPreferenceAttributes_t attribute) {
  return attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4;
}

template <typename Opaque, typename Attribute>
cublasStatus_t Set(Opaque* handle, Attribute attribute, const void* value, size_t bytes) {
  if (bytes != BytesOf(attribute) || !AttributesOf(handle).contains(attribute))
    return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(AttributesOf(handle)[attribute] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

const std::map<int64_t, std::pair<math::Element, int64_t>> kElements = {
    {CUDA_R_32F, {math::Element::kF32, 4}},
    {CUDA_R_16F, {math::Element::kF16, 2}},
    {CUDA_R_16BF, {math::Element::kBF16, 2}},
    {CUDA_R_8F_E4M3, {math::Element::kE4M3, 1}},
    {CUDA_R_8F_E5M2, {math::Element::kE5M2, 1}}};

// A batch of column-major matrices, after its operation.
struct Matrices {
  Matrices(cublasLtMatrixLayout_t layout, int64_t operation, const void* address) : data(address) {
    const Attributes& given = AttributesOf(layout);
    type = given.at(CUBLASLT_MATRIX_LAYOUT_TYPE);
    count = given.at(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    stride = given.at(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    rows = given.at(CUBLASLT_MATRIX_LAYOUT_ROWS);
    columns = given.at(CUBLASLT_MATRIX_LAYOUT_COLS);
    column_step = given.at(CUBLASLT_MATRIX_LAYOUT_LD);
    is_valid = rows > 0 && columns > 0 && count > 0 && column_step >= rows;
    if (operation != CUBLAS_OP_T) return;
    std::swap(rows, columns);
    std::swap(row_step, column_step);
  }

  int64_t IndexOf(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * stride + row * row_step + column * column_step;
  }
  // Its address is 0 if it isn't all in live memory.
  math::Row Resolve(Machine& machine, int device) const {
    const auto [element, size] = kElements.at(type);
    const int64_t end = (IndexOf(count - 1, rows - 1, columns - 1) + 1) * size;
    return {reinterpret_cast<int64_t>(machine.Resolve(device, data, 0, end)), size, element};
  }
  bool is_float8() const { return kElements.at(type).second == 1; }
  bool is_aligned() const {
    return rows % 16 == 0 && columns % 16 == 0 && row_step * column_step % 16 == 0 &&
           reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }

  const void* data;
  int64_t type, count, stride, rows, columns, column_step, row_step = 1;
  bool is_valid;
};

// The even GPUs have float8, so that tests see both kinds.
bool IsSupported(int device, const Matrices& a, const Matrices& b, const Matrices& d) {
  if (!a.is_float8() || !b.is_float8())
    return a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F);
  return device % 2 == 0 && (a.type != CUDA_R_8F_E5M2 || b.type != CUDA_R_8F_E5M2);
}

// Hopper's float8 tensor cores add 32 products at a time to their sum. They align all to the
// largest, and drop what is below its 14th bit. Unless it is told to be fast, cuBLASLt moves that
// sum to one in f32 after every 128 products.
float SumAsTensorCores(const std::vector<float>& products, bool is_fast) {
  float promoted = 0;
  double sum = 0;
  for (size_t begin = 0; begin < products.size(); begin += 32) {
    std::vector<double> terms(&products[begin],
                              &products[begin] + std::min<size_t>(32, products.size() - begin));
    terms.push_back(std::exchange(sum, 0));
    const double largest =
        std::abs(std::ranges::max(terms, {}, [](double x) { return std::abs(x); }));
    const double unit = std::isnormal(largest) ? std::ldexp(1.0, std::ilogb(largest) - 13) : 1;
    for (const double term : terms) sum += std::trunc(term / unit) * unit;
    if (!is_fast && begin % 128 == 96) promoted += static_cast<float>(std::exchange(sum, 0));
  }
  return promoted + static_cast<float>(sum);
}

// The algorithm remembers the alignments that it was promised.
cublasStatus_t Choose(cublasLtHandle_t handle, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t a,
                      cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                      cublasLtMatmulPreference_t preference, int /*wanted*/,
                      cublasLtMatmulHeuristicResult_t* chosen, int* found) {
  const int device = *reinterpret_cast<const int*>(handle);
  ++Machine::Access()->counts(device).matmul_searches;
  // It may find nothing, for any reason.
  if (AttributesOf(d).at(CUBLASLT_MATRIX_LAYOUT_ROWS) == testing::gpu::kColumnsWithNoMatmul) {
    *found = 0;
    return CUBLAS_STATUS_SUCCESS;
  }
  if (!IsSupported(device, {a, CUBLAS_OP_N, nullptr}, {b, CUBLAS_OP_N, nullptr},
                   {d, CUBLAS_OP_N, nullptr}))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const Attributes& wishes = AttributesOf(preference);
  for (int i = 0; i < 4; ++i)
    chosen->algo.data[i] = wishes.at(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i);
  chosen->workspaceSize =
      std::min<size_t>(kWorkspaceWanted, wishes.at(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES));
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Multiply(cublasLtHandle_t handle, cublasLtMatmulDesc_t product, const void* alpha,
                        const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                        cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                        cublasLtMatrixLayout_t c_layout, void* d_data,
                        cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                        void* workspace, size_t workspace_bytes, cudaStream_t stream_handle) {
  const Matrices a(a_layout, AttributesOf(product).at(CUBLASLT_MATMUL_DESC_TRANSA), a_data);
  const Matrices b(b_layout, AttributesOf(product).at(CUBLASLT_MATMUL_DESC_TRANSB), b_data);
  const Matrices d(d_layout, CUBLAS_OP_N, d_data);
  if (!a.is_valid || !b.is_valid || !d.is_valid || a.columns != b.rows || a.rows != d.rows ||
      b.columns != d.columns || a.count != d.count || b.count != d.count || c_data != d_data ||
      c_layout != d_layout) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  // Float8 takes only the transposed first operand, and multiples of 16.
  if (a.is_float8() && (a.column_step != 1 || b.row_step != 1 || !a.is_aligned() ||
                        !b.is_aligned() || !d.is_aligned()))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const int64_t scales[] = {AttributesOf(product).at(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
                            AttributesOf(product).at(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)};

  const Machine::Access machine;
  const int device = *reinterpret_cast<const int*>(handle);
  CUstream_st* stream = machine->StreamOf(stream_handle, Machine::CurrentDevice());
  if (stream == nullptr || stream->device != device) return CUBLAS_STATUS_EXECUTION_FAILED;
  const void* const addresses[] = {a_data, b_data, c_data, d_data};
  for (int i = 0; i < 4; ++i) {
    if (reinterpret_cast<uintptr_t>(addresses[i]) % algorithm->data[i] != 0) {
      machine->Violate("a matrix is less aligned than cuBLASLt was told");
    }
  }
  testing::gpu::NoteCall(a.is_float8()           ? "float8 matmul"
                         : a.type == CUDA_R_16BF ? "bf16 matmul"
                                                 : "matmul");
  const bool is_fast = AttributesOf(product).at(CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0;
  const float factor = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  machine->Enqueue(stream, [=, self = &*machine] {
    const math::Row left = a.Resolve(*self, device), right = b.Resolve(*self, device),
                    out = d.Resolve(*self, device);
    self->Resolve(device, workspace, 0, static_cast<int64_t>(workspace_bytes));
    if (left.address == 0 || right.address == 0 || out.address == 0) return;
    float scale = factor;
    for (const int64_t address : scales) {
      const std::byte* value =
          address != 0 ? self->Resolve(device, std::bit_cast<const void*>(address), 0, 4) : nullptr;
      if (value != nullptr) scale *= *reinterpret_cast<const float*>(value);
    }
    std::vector<float> products(a.columns);
    for (int64_t i = 0; i < d.count * d.rows * d.columns; ++i) {
      const int64_t matrix = i / d.columns / d.rows, row = i / d.columns % d.rows,
                    column = i % d.columns;
      for (int64_t k = 0; k < a.columns; ++k) {
        products[k] =
            left.Real(a.IndexOf(matrix, row, k)) * right.Real(b.IndexOf(matrix, k, column));
      }
      const float sum = a.is_float8() ? SumAsTensorCores(products, is_fast)
                                      : std::accumulate(products.begin(), products.end(), 0.0f);
      const int64_t at = d.IndexOf(matrix, row, column);
      out.SetReal(at, scale * sum + (kept != 0 ? kept * out.Real(at) : 0));
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Function>
void* Checked(std::type_identity_t<Function> function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

#define DT_FAKE(name, ...) {"cublasLt" #name, Checked<decltype(&cublasLt##name)>(__VA_ARGS__)}

void* FindBlasFunction(const char* name) {
  static const std::map<std::string, void*> functions = {
      DT_FAKE(Create,
              [](cublasLtHandle_t* handle) {
                *handle = reinterpret_cast<cublasLtHandle_t>(new int(Machine::CurrentDevice()));
                return CUBLAS_STATUS_SUCCESS;
              }),
      DT_FAKE(GetStatusString, [](cublasStatus_t) -> const char* { return "the fake refused it"; }),
      DT_FAKE(MatmulDescCreate,
              [](cublasLtMatmulDesc_t* made, cublasComputeType_t, cudaDataType_t) {
                return Describe(made, {{CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_N},
                                       {CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N},
                                       {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 0},
                                       {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 0},
                                       {CUBLASLT_MATMUL_DESC_FAST_ACCUM, 0}});
              }),
      DT_FAKE(MatrixLayoutCreate,
              [](cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows, uint64_t columns,
                 int64_t step) {
                return Describe(made, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                                       {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                                       {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                                       {CUBLASLT_MATRIX_LAYOUT_LD, step},
                                       {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1},
                                       {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 0}});
              }),
      DT_FAKE(MatmulPreferenceCreate,
              [](cublasLtMatmulPreference_t* made) {
                Attributes defaults = {
                    {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 0},
                    {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_MASK}};
                for (int i = 0; i < 4; ++i)
                  defaults[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i] = 256;
                return Describe(made, defaults);
              }),
      DT_FAKE(MatmulDescSetAttribute, Set),
      DT_FAKE(MatrixLayoutSetAttribute, Set),
      DT_FAKE(MatmulPreferenceSetAttribute, Set),
      DT_FAKE(MatmulDescDestroy, Forget),
      DT_FAKE(MatrixLayoutDestroy, Forget),
      DT_FAKE(MatmulPreferenceDestroy, Forget),
      DT_FAKE(MatmulAlgoGetHeuristic, Choose),
      DT_FAKE(Matmul, Multiply),
  };
  return functions.at(name);
}

}  // namespace dtensor::cuda
