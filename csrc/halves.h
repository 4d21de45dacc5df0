/* float16 and bfloat16, which are computed as floats and rounded to nearest even. */
#ifndef HVDBIND_HALVES_H
#define HVDBIND_HALVES_H

#include <string.h>

#include "kernels.h"

/* Like the kernels for sums, with the same bits, but quicker. Each returns how many of the bytes it
 * has done, which may be none. */
size_t start_float16_sum(const struct reduction *how, char *out, const char *const *in, int inputs,
                         size_t bytes);
size_t start_bfloat16_sum(const struct reduction *how, char *out, const char *const *in, int inputs,
                          size_t bytes);

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A mask and not a branch, so that the conversions below vectorise. */
static inline uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float widen_float16(uint16_t half) {
    uint32_t size = half & 0x7fffu;
    uint32_t normal = (size << 13) + pick(size >= 0x7c00u, 224u << 23, 112u << 23);
    uint32_t subnormal = to_bits((float)(int32_t)size * 0x1p-24f);
    return from_bits(pick(size < 0x400u, subnormal, normal) | (half & 0x8000u) << 16);
}

static inline uint16_t narrow_float16(float value) {
    uint32_t size = to_bits(value) & 0x7fffffffu;
    uint32_t normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are: the addition rounds for us. */
    uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
    uint32_t finite = pick(size < to_bits(0x1p-14f), subnormal, normal);
    uint32_t special = pick(size > 0x7f800000u, 0x7e00u, 0x7c00u);
    uint32_t sign = to_bits(value) >> 16 & 0x8000u;
    return (uint16_t)(sign | pick(size < to_bits(0x1p16f), finite, special));
}

static inline float widen_bfloat16(uint16_t half) { return from_bits((uint32_t)half << 16); }

static const uint32_t HIGH_HALF = 0xffff0000u;

/* The result is in the high half. */
static inline uint32_t round_to_bfloat16(float value) {
    uint32_t bits = to_bits(value);
    return (value != value ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1)) & HIGH_HALF;
}

static inline uint16_t narrow_bfloat16(float value) { return round_to_bfloat16(value) >> 16; }

#endif
