// RankPlan as nested tuples, which dtensor/torch/_messages.py names and carries out.

#include "dtensor/python/bindings/bindings.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/redistribute/rank_plan.h"

namespace dtensor::python {
namespace {

nb::tuple ToPython(const Box& box) {
  return nb::make_tuple(TupleOf(box.offsets), TupleOf(box.sizes));
}

nb::tuple ToPython(const Exchange::Region& region) {
  return nb::make_tuple(static_cast<int>(region.slot.role), region.slot.index,
                        TupleOf(region.box.offsets), TupleOf(region.box.sizes),
                        region.strides ? nb::object(TupleOf(*region.strides)) : nb::none());
}

nb::tuple ToPython(const RankPlan::Round& round) {
  nb::list sends, receives, writes;
  for (const RankPlan::Send& send : round.sends) {
    nb::list parts;
    for (const RankPlan::Packed& part : send.parts)
      parts.append(nb::make_tuple(ToPython(part.region), part.offset));
    sends.append(nb::make_tuple(send.peer, send.bytes, parts));
  }
  for (const RankPlan::Receive& receive : round.receives)
    receives.append(nb::make_tuple(receive.peer, receive.bytes));
  for (const RankPlan::Write& write : round.writes) {
    nb::list operands;
    for (const RankPlan::Operand& operand : write.operands)
      operands.append(nb::make_tuple(operand.receive, operand.offset));
    writes.append(nb::make_tuple(ToPython(write.region), operands,
                                 write.own ? nb::object(ToPython(*write.own)) : nb::none(),
                                 ToString(write.reduction), write.divisor));
  }
  return nb::make_tuple(sends, receives, writes);
}

nb::tuple ToPython(const RankPlan& plan) {
  nb::list scratch, fills, collectives, rounds;
  for (const Exchange::Slot& slot : plan.scratch)
    scratch.append(nb::make_tuple(ToString(slot.dtype), slot.shape[0]));
  for (const Exchange::Fill& fill : plan.fills) {
    const DType dtype = plan.outputs[fill.output].dtype;
    const Tensor value = Tensor::Full({}, fill.value, dtype);
    fills.append(nb::make_tuple(fill.output, IsFloating(dtype)
                                                 ? nb::cast(value.ToVector<double>()[0])
                                                 : nb::cast(value.ToVector<int64_t>()[0])));
  }
  for (const Exchange::Collective& collective : plan.collectives) {
    constexpr const char* kKinds[] = {"all_gather", "reduce_scatter", "all_reduce"};
    nb::list parts;
    for (const Box& part : collective.parts) parts.append(ToPython(part));
    collectives.append(nb::make_tuple(kKinds[collective.kind], collective.group,
                                      ToString(collective.reduction), parts));
  }
  for (const RankPlan::Round& round : plan.rounds) rounds.append(ToPython(round));
  return nb::make_tuple(scratch, fills, collectives, rounds);
}

}  // namespace

void BindRankPlans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("is_identity", &Plan::is_identity)
      .def("is_local", [](const Plan& self) {
        const nb::gil_scoped_release release;
        return OrThrow(PlanReport::Create({&self, 1})).summary.bytes_received == 0;
      });
  nb::class_<BatchPlanner>(module, "Planner")
      .def("__init__",
           [](BatchPlanner* self, const std::vector<int>& hosts, int64_t memory, size_t tensors) {
             new (self)
                 BatchPlanner({.hosts = hosts.empty() ? Hosts() : OrThrow(Hosts::FromList(hosts)),
                               .memory_budget = memory},
                              tensors);
           })
      .def("plan", [](BatchPlanner& self, std::string_view dtype, const BoundLayout& from,
                      const BoundLayout& to) {
        return OrThrow(
            self.PlanFor(from.shape(), OrThrow(ParseDType(dtype)), from.layout(), to.layout()));
      });
  module.def(
      "rank_plan", [](const std::vector<Plan>& plans, int rank, int world_size_for_collectives) {
        return ToPython(
            RunLong([&] { return RankPlan::Create(plans, rank, {world_size_for_collectives}); }));
      });
}

}  // namespace dtensor::python
