#include "dtensor/tensor/internal/math/onednn.h"

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <oneapi/dnnl/dnnl_threadpool.h>

#include <map>
#include <memory>
#include <oneapi/dnnl/dnnl_threadpool_iface.hpp>

#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::math {
namespace {

constexpr size_t kMostProducts = 1024;
// Below this many multiplications, waking threads costs more than they save.
constexpr int64_t kProductsWorthThreads = 1 << 19;

void CheckDnnl(dnnl_status_t status) {
  if (status == dnnl_success) return;
  throw Error(
      absl::InternalError(absl::StrCat("oneDNN failed in a matmul: ", dnnl_status2str(status))));
}

template <typename T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

template <typename T, typename Create>
Owned<T> Own(dnnl_status_t (*destroy)(T*), Create create) {
  T* object = nullptr;
  CheckDnnl(create(&object));
  return {object, destroy};
}

dnnl_engine_t Engine() {
  static dnnl_engine* const engine = Own(dnnl_engine_destroy, [](auto made) {
                                       return dnnl_engine_create(made, dnnl_cpu, 0);
                                     }).release();
  return engine;
}

Owned<dnnl_memory_desc> Describe(const Tensor& x) {
  const dnnl_data_type_t type = x.dtype() == DType::kF32    ? dnnl_f32
                                : x.dtype() == DType::kBF16 ? dnnl_bf16
                                                            : dnnl_f16;
  return Own(dnnl_memory_desc_destroy, [&](auto made) {
    return dnnl_memory_desc_create_with_strides(made, x.ndim(), x.shape().data(), type,
                                                x.strides().data());
  });
}

// Lends oneDNN the rank's threads.
class LentThreads final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  int get_num_threads() const override { return pool != nullptr ? pool->size() : 1; }
  bool get_in_parallel() const override { return is_working_; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    const auto run = [&](int64_t i) {
      const bool was_working = std::exchange(is_working_, true);
      task(static_cast<int>(i), count);
      is_working_ = was_working;
    };
    if (pool != nullptr && !is_working_) return pool->ParallelFor(count, run);
    for (int i = 0; i < count; ++i) run(i);
  }

  ThreadPool* pool = nullptr;

 private:
  static inline thread_local bool is_working_ = false;
};

// The code that oneDNN has generated for one set of shapes.
class Product {
 public:
  // The operands are a, b, out, and perhaps the bias.
  Product(absl::Span<const Tensor> operands, bool accumulates) {
    std::vector<Owned<dnnl_memory_desc>> shapes;
    for (const Tensor& operand : operands) shapes.push_back(Describe(operand));
    const auto attributes = Own(dnnl_primitive_attr_destroy, dnnl_primitive_attr_create);
    const auto afterwards = Own(dnnl_post_ops_destroy, dnnl_post_ops_create);
    if (accumulates)
      CheckDnnl(dnnl_post_ops_append_sum(afterwards.get(), 1, 0, dnnl_data_type_undef));
    CheckDnnl(dnnl_primitive_attr_set_post_ops(attributes.get(), afterwards.get()));
    CheckDnnl(dnnl_primitive_attr_set_scratchpad_mode(attributes.get(), dnnl_scratchpad_mode_user));

    dnnl_primitive_desc_t chosen = nullptr;
    const dnnl_status_t status = dnnl_matmul_primitive_desc_create(
        &chosen, Engine(), shapes[0].get(), shapes[1].get(),
        shapes.size() > 3 ? shapes[3].get() : nullptr, shapes[2].get(), attributes.get());
    const Owned<dnnl_primitive_desc> owned(chosen, dnnl_primitive_desc_destroy);
    if (operands[0].dtype() != DType::kF32 && (status == dnnl_unimplemented || IsSlow(chosen)))
      return;
    CheckDnnl(status);
    primitive_ =
        Own(dnnl_primitive_destroy, [&](auto made) { return dnnl_primitive_create(made, chosen); });

    constexpr int kRoles[] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS};
    for (size_t i = 0; i < shapes.size(); ++i) AddArgument(kRoles[i], shapes[i].get());
    const const_dnnl_memory_desc_t scratch =
        dnnl_primitive_desc_query_md(chosen, dnnl_query_scratchpad_md, 0);
    scratch_bytes_ = static_cast<int64_t>(dnnl_memory_desc_get_size(scratch));
    if (scratch_bytes_ > 0) AddArgument(DNNL_ARG_SCRATCHPAD, scratch);
  }

  bool exists() const { return primitive_ != nullptr; }

  void Run(dnnl_stream_t stream, absl::Span<const Tensor> operands) const {
    const Storage scratch =
        scratch_bytes_ > 0 ? OrThrow(HeapAllocator().Allocate(scratch_bytes_)) : Storage();
    for (size_t i = 0; i < memories_.size(); ++i) {
      CheckDnnl(dnnl_memory_set_data_handle(
          memories_[i].get(), i < operands.size() ? operands[i].bytes() : scratch.data()));
    }
    CheckDnnl(dnnl_primitive_execute(primitive_.get(), stream, static_cast<int>(arguments_.size()),
                                     arguments_.data()));
  }

 private:
  static bool IsSlow(const_dnnl_primitive_desc_t chosen) {
    const char* name = "";
    if (chosen != nullptr)
      dnnl_primitive_desc_query(chosen, dnnl_query_impl_info_str, 0, static_cast<void*>(&name));
    return std::string_view(name).starts_with("ref");
  }

  void AddArgument(int role, const_dnnl_memory_desc_t shape) {
    memories_.push_back(Own(dnnl_memory_destroy, [&](auto made) {
      return dnnl_memory_create(made, shape, Engine(), DNNL_MEMORY_NONE);
    }));
    arguments_.push_back({role, memories_.back().get()});
  }

  Owned<dnnl_primitive> primitive_ = {nullptr, dnnl_primitive_destroy};
  std::vector<Owned<dnnl_memory>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
  int64_t scratch_bytes_ = 0;
};

struct ThreadState {
  LentThreads threads;
  Owned<dnnl_stream> stream = Own(dnnl_stream_destroy, [this](auto made) {
    return dnnl_threadpool_interop_stream_create(made, Engine(), &threads);
  });
  std::map<absl::InlinedVector<int64_t, 32>, Product> products;
};

}  // namespace

// The generated code reads b where it lies, which is slow once b's long rows outgrow the cache.
bool IsBetterPacked(const Tensor& a, const Tensor& b) {
  constexpr int64_t kLongRow = 512, kLargeMatrix = 1 << 17;
  const bool is_one = b.ndim() == 2 || b.size(0) == 1;
  return is_one && b.dtype() == DType::kF32 && b.size(-1) >= kLongRow &&
         b.num_elements() >= kLargeMatrix && (b.strides().back() == 1 || a.size(-2) >= kLongRow);
}

bool MultiplyWithOneDnn(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                        bool accumulates, bool is_one_off) {
  thread_local ThreadState state;
  const bool is_large = out.num_elements() * a.size(2) >= kProductsWorthThreads;
  state.threads.pool = is_large ? ThreadScope::Current() : nullptr;
  CheckDnnl(dnnl_threadpool_interop_set_max_concurrency(state.threads.get_num_threads()));

  const bool suits_sgemm = b.size(0) == 1 && b.dtype() == DType::kF32 && !bias.defined();
  if (suits_sgemm && (is_one_off || IsBetterPacked(a, b))) {
    const auto order = [](const Tensor& x) { return x.strides()[2] == 1 ? 'N' : 'T'; };
    const auto pitch = [](const Tensor& x) { return x.strides()[x.strides()[2] == 1 ? 1 : 2]; };
    CheckDnnl(dnnl_threadpool_interop_sgemm(order(a), order(b), out.size(1), out.size(2), a.size(2),
                                            1, a.data<float>(), pitch(a), b.data<float>(), pitch(b),
                                            accumulates ? 1 : 0, out.data<float>(), pitch(out),
                                            &state.threads));
    return true;
  }
  absl::InlinedVector<Tensor, 4> operands = {a, b, out};
  if (bias.defined()) operands.push_back(bias.Reshape({1, 1, out.size(2)}));
  absl::InlinedVector<int64_t, 32> key = {accumulates, state.threads.get_num_threads()};
  for (const Tensor& operand : operands) {
    key.push_back(static_cast<int64_t>(operand.dtype()));
    key.insert(key.end(), operand.shape().begin(), operand.shape().end());
    key.insert(key.end(), operand.strides().begin(), operand.strides().end());
  }
  if (state.products.size() >= kMostProducts) state.products.clear();
  const Product& product = state.products.try_emplace(key, operands, accumulates).first->second;
  if (product.exists()) product.Run(state.stream.get(), operands);
  return product.exists();
}

}  // namespace dtensor::math
