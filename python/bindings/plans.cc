#include <sstream>

#include "dtensor/checkpoint/tensor_list.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/svg_pictures.h"
#include "dtensor/cli/terminal_picture.h"
#include "dtensor/python/bindings/bindings.h"

namespace dtensor::python {
namespace {

struct ReportedPlan {
  PlanFile moves;
  PlanReport report;
};

TensorList OneTensor(const std::vector<int64_t>& shape, std::string_view dtype,
                     const OpenOptions& options = {}) {
  return OrThrow(
      TensorList::Single({shape.begin(), shape.end()}, OrThrow(ParseDType(dtype)), options));
}

void BindLayout(nb::module_& module) {
  nb::class_<BoundLayout>(module, "Layout")
      .def_static("choose",
                  [](const std::string& text, const std::vector<int64_t>& shape) {
                    return OrThrow(OneTensor(shape, "f32").LayOut(text, "the layout")).front();
                  })
      .def_static("parse",
                  [](std::string_view text, const std::vector<int64_t>& shape) {
                    return OrThrow(BoundLayout::Create(OrThrow(Layout::Parse(text)), shape));
                  })
      .def("text", [](const BoundLayout& self) { return self.layout().ToString(); })
      .def("json", [](const BoundLayout& self) { return self.layout().ToJson(); })
      .def("ranks", [](const BoundLayout& self) { return TupleOf(self.layout().ranks()); })
      .def("local_shape",
           [](const BoundLayout& self, int rank) { return TupleOf(self.LocalShape(rank)); })
      .def("pieces",
           [](const BoundLayout& self, int rank) {
             nb::list pieces;
             for (const Piece& piece : self.Pieces(rank))
               pieces.append(nb::make_tuple(TupleOf(piece.box.offsets), TupleOf(piece.box.sizes)));
             return pieces;
           })
      .def("grid",
           [](const BoundLayout& self) {
             std::ostringstream out;
             cli::DrawInTerminal(self, /*colour=*/false, out);
             return std::move(out).str();
           })
      .def("svg", [](const BoundLayout& self, const std::string& title) {
        return cli::LayoutsAsSvg({{title, self}});
      });
}

}  // namespace

void BindPlans(nb::module_& module) {
  BindLayout(module);
  nb::class_<ReportedPlan>(module, "ReportedPlan")
      .def_static(
          "create",
          [](const std::vector<int64_t>& shape, std::string_view dtype, const std::string& from,
             const std::string& to, std::optional<int64_t> ranks_per_host,
             std::optional<int64_t> memory) {
            const nb::gil_scoped_release release;
            PlanOptions options{.memory_budget = memory.value_or(PlanOptions().memory_budget)};
            if (ranks_per_host) options.hosts = OrThrow(Hosts::WithRanksPerHost(*ranks_per_host));
            PlanFile moves = OrThrow(OneTensor(shape, dtype, {.from = from}).PlanTo(to, options));
            PlanReport report = OrThrow(PlanReport::Create(moves.plans));
            return ReportedPlan{std::move(moves), std::move(report)};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("json",
           [](const ReportedPlan& self, bool transfers) {
             const nb::gil_scoped_release release;
             std::ostringstream out;
             self.moves.Write(self.report, {.transfers = transfers}, out);
             return std::move(out).str();
           })
      .def("text",
           [](const ReportedPlan& self) {
             std::ostringstream out;
             cli::PrintSteps(self.moves, self.report, {}, out);
             cli::PrintLine(
                 "bytes received",
                 cli::BesideBound(self.report.summary.bytes_received, self.report.summary), out);
             return std::move(out).str();
           })
      .def("svg", [](const ReportedPlan& self) {
        return OrThrow(cli::PlanAsSvg(self.moves, self.report));
      });
}

}  // namespace dtensor::python
