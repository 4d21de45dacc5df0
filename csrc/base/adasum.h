// Adasum, from Maleki et al., "Scaling Distributed Training with Adaptive Summation" (2020).
//
//     adasum(a, b) = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b
//
// It is applied to each tensor by itself, over a binary tree of neighbouring ranks.
#pragma once

#include "base/kernels.h"

namespace hvdbind {

// `tensors` has that many of `bytes` each, one after another. Any thread may call it.
void adasum(const Reduction& how, char* out, const char* tensors, size_t count, size_t bytes);

}  // namespace hvdbind
