// A training step of a whole model, with its collectives blocking and then overlapped.

#include "dtensor/bench/suites.h"
#include "dtensor/examples/llama.h"

namespace dtensor::bench {
namespace {

void MeasureSteps(World& world, const std::string& work) {
  constexpr int64_t kSequences = 2, kLength = 256;
  for (const char* mesh_text : {"fsdp=2", "dp=2", "tp=2"}) {
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(mesh_text));
    DefaultRandomStream(world) = {.seed = 1};
    llama::Model model(world, {.vocabulary = 512,
                               .width = 512,
                               .hidden_width = 1408,
                               .layers = 8,
                               .attention = {.heads = 8}});
    nn::Parallelize(model, mesh, llama::ModelPlan({}));
    nn::Sgd optimizer(model.Parameters(), {.learning_rate = 0.01});
    const DTensor tokens = OrThrow(DTensor::FromWhole(
        world, Tensor::Iota({kSequences, kLength}, DType::kI64), nn::BatchLayout(mesh)));
    Measurement what{work, mesh_text,
                     world.options().overlap_bytes > 0 ? "dtensor" : "dtensor, blocking"};
    const auto step = [&] {
      optimizer.ZeroGrad();
      const DTensor loss = CrossEntropy(model(tokens), tokens);
      Backward(loss);
      optimizer.Step();
      what.check = Item(loss);
    };
    const std::vector<double> times =
        TimeRepeats(3, [](int) {}, BarrierOf(world), step, [](int) {});
    ReportSlowest(world, what, times);
  }
}

}  // namespace

void MeasureOverlap() {
  for (const int64_t bytes : {int64_t{0}, WorldOptions().overlap_bytes})
    OnRanks(2, [](World& world) { MeasureSteps(world, "shared memory"); },
            {.overlap_bytes = bytes, .compute_threads = 1});
}

void MeasureOverlapAcrossHosts() {
  for (const int64_t bytes : {int64_t{0}, WorldOptions().overlap_bytes}) {
    const auto world = OrThrow(JoinWorld(
        {.backend = Backend::kMpi, .world = {.overlap_bytes = bytes, .compute_threads = 1}}));
    // Both hosts are this machine, so mpirun would give both ranks its first core.
    if (bytes == 0) BindToCore(world->rank());
    MeasureSteps(*world, "2 Gbit/s link");
  }
}

}  // namespace dtensor::bench
