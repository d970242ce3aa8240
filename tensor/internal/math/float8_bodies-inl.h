// The float8 kernels. See bodies-inl.h.

// scale, amax. The first real is the dtype's largest value, and the integer asks for a power of
// two. The roundings are torchao's: it takes an f32 logarithm, so 255.99998 gives 256.
DT_KERNEL void ScaleOfAmax(const Task& task) {
  const Row out = task.row(0), amaxes = task.row(1);
  for (int64_t i = Thread(); i < task.length(); i += GroupThreads()) {
    const double amax = amaxes.Real(i);
    auto scale = static_cast<float>(1 / (amax < 1e-12 ? 1e-12 : amax) * task.launch().reals[0]);
    if (task.launch().integer != 0) {
      const double exponent = floorf(static_cast<float>(log2(static_cast<double>(scale))));
      scale = static_cast<float>(exp2(exponent));
    }
    out.SetReal(i, scale);
  }
}

// payload, x, scale
DT_KERNEL void Quantize(const Task& task) {
  ForEachLanes(task.row(1), Float8Stream(task.row(0)), task.row(2), task.length(),
               [](const Lanes& at, const Stream& x, const Float8Stream& out, const Stream& scale)
                   DT_STEP { at.StoreSaturated(out, at.Load(x) * at.Load(scale)); });
}

// out, payload, inverse scale
DT_KERNEL void Dequantize(const Task& task) {
  ForEachLanes(
      task.row(0), Float8Stream(task.row(1)), task.row(2), task.length(),
      [](const Lanes& at, const Stream& out, const Float8Stream& payload, const Stream& inverse)
          DT_STEP { at.Store(out, at.Load(payload) * at.Load(inverse)); });
}

// out, sums, two inverse scales, bias
DT_KERNEL void Rescale(const Task& task) {
  const Stream out = task.row(0), sums = task.row(1), first = task.row(2), second = task.row(3),
               bias = task.row(4);
  for (Lanes at(task.length()); at; ++at)
    at.Store(out, at.Load(sums) * at.Load(first) * at.Load(second) + at.Load(bias));
}
