#include "base/adasum.h"

#include <vector>

#include "base/halves.h"

namespace hvdbind {
namespace {

using Vector = std::vector<double>;

void combine(Vector& a, const Vector& b) {
    double overlap = 0;
    double a_norm = 0;
    double b_norm = 0;
    for (size_t i = 0; i < a.size(); i++) {
        overlap += a[i] * b[i];
        a_norm += a[i] * a[i];
        b_norm += b[i] * b[i];
    }
    const auto weight = [&](double norm) { return norm != 0 ? 1 - overlap / (2 * norm) : 1; };
    const double a_weight = weight(a_norm);
    const double b_weight = weight(b_norm);
    for (size_t i = 0; i < a.size(); i++) a[i] = a_weight * a[i] + b_weight * b[i];
}

template <class Format>
void adasum_of(const Reduction& how, char* out, const char* tensors, size_t count, size_t bytes) {
    using T = typename Format::Stored;
    const size_t length = bytes / sizeof(T);
    const T* next = reinterpret_cast<const T*>(tensors);
    std::vector<Vector> values(count, Vector(length));
    for (Vector& each : values)
        for (double& value : each) value = Format::widen(*next++) * how.prescale;
    for (size_t gap = 1; gap < count; gap *= 2)
        for (size_t i = 0; i + gap < count; i += 2 * gap) combine(values[i], values[i + gap]);
    for (size_t i = 0; i < length; i++)
        reinterpret_cast<T*>(out)[i] =
            Format::narrow(static_cast<typename Format::Wide>(values[0][i] * how.postscale));
}

}  // namespace

void adasum(const Reduction& how, char* out, const char* tensors, size_t count, size_t bytes) {
    switch (how.dtype) {
    case Dtype::float16: return adasum_of<Float16>(how, out, tensors, count, bytes);
    case Dtype::bfloat16: return adasum_of<BFloat16>(how, out, tensors, count, bytes);
    case Dtype::float32: return adasum_of<FullFloat<float>>(how, out, tensors, count, bytes);
    default: return adasum_of<FullFloat<double>>(how, out, tensors, count, bytes);
    }
}

}  // namespace hvdbind
