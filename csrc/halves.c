#include "halves.h"

/* Two to a word, so that widening and narrowing move nothing between a vector's lanes. */
VECTORISED static void add_words(char *out, const char *a, const char *b, size_t bytes, float pre,
                                 float post) {
    for (size_t at = 0; at < bytes; at += sizeof(uint32_t)) {
        uint32_t x, y;
        memcpy(&x, a + at, sizeof x);
        memcpy(&y, b + at, sizeof y);
        const float low = from_bits(x << 16) * pre + from_bits(y << 16) * pre;
        const float high = from_bits(x & HIGH_HALF) * pre + from_bits(y & HIGH_HALF) * pre;
        const uint32_t sum = round_to_bfloat16(low * post) >> 16 | round_to_bfloat16(high * post);
        memcpy(out + at, &sum, sizeof sum);
    }
}

size_t start_bfloat16_sum(const struct reduction *how, char *out, const char *const *in, int inputs,
                          size_t bytes) {
    if (inputs != 2 || must_divide(how)) return 0;
    bytes -= bytes % sizeof(uint32_t);
    add_words(out, in[0], in[1], bytes, (float)how->prescale, (float)last_factor(how));
    return bytes;
}

#if defined(__x86_64__)
#include <immintrin.h>

/* Compilers do not find these conversions by themselves. */
#define FLOAT16_SUM(name, features, Halves, Floats, WIDEN, NARROW)                          \
    __attribute__((target(features))) static size_t name(                                   \
        const struct reduction *how, char *out, const char *const *in, int inputs,          \
        size_t bytes) {                                                                     \
        const bool divide = must_divide(how);                                               \
        const float pre = (float)how->prescale, post = (float)last_factor(how);             \
        const float divisor = (float)how->divisor;                                          \
        const Halves *a = (const Halves *)in[0], *b = (const Halves *)in[1];                \
        const size_t count = bytes / sizeof(Halves);                                        \
        for (size_t i = 0; i < count; i++) {                                                \
            Floats sum = WIDEN(a[i]) * pre + WIDEN(b[i]) * pre;                             \
            for (int k = 2; k < inputs; k++) sum += WIDEN(((const Halves *)in[k])[i]) * pre; \
            if (divide) sum /= divisor;                                                     \
            ((Halves *)out)[i] = NARROW(sum * post, _MM_FROUND_TO_NEAREST_INT);             \
        }                                                                                   \
        return count * sizeof(Halves);                                                      \
    }

FLOAT16_SUM(sum_avx512, "avx512f", __m256i_u, __m512, _mm512_cvtph_ps, _mm512_cvtps_ph)
FLOAT16_SUM(sum_avx2, "avx2,f16c", __m128i_u, __m256, _mm256_cvtph_ps, _mm256_cvtps_ph)
#endif

size_t start_float16_sum(const struct reduction *how, char *out, const char *const *in, int inputs,
                         size_t bytes) {
    if (inputs < 2) return 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) return sum_avx512(how, out, in, inputs, bytes);
    if (__builtin_cpu_supports("avx2")) return sum_avx2(how, out, in, inputs, bytes); /* and F16C */
#else
    (void)how, (void)out, (void)in, (void)bytes;
#endif
    return 0;
}
