#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "dtensor/redistribute/plan_file.h"

namespace dtensor::cli {

// "h.0.mlp.weight and 11 more: f32[768x3072], 9 MiB each".
std::string DescribeTensors(std::string_view first_name, int64_t count, DimsView shape,
                            DType dtype);

// A layout's text, cut short if it lists thousands of ranks.
std::string Abridged(std::string text);

// How a checkpoint holds a tensor: its layout, "whole" or "4 chunks".
std::string DescribeStorage(const std::optional<Layout>& layout, int64_t chunks);

// The indices of the plans, in groups that share one plan, in order of first appearance.
std::vector<std::vector<size_t>> GroupEqualPlans(const std::vector<Plan>& plans);

// "all_gather over dp,tp: 1 MiB".
std::string DescribeStep(const Step& step);

// Each step's collective, axes, layouts and bytes, once for each kind of tensor.
void PrintSteps(const PlanFile& moves, const PlanReport& report,
                const PlanFile::WriteOptions& options, std::ostream& out);

// "bytes received   96 B (lower bound: 96 B)", and the like.
void PrintLine(std::string_view label, std::string_view value, std::ostream& out);
std::string BesideBound(int64_t bytes, const PlanSummary& summary);

}  // namespace dtensor::cli
