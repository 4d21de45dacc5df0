// float16 and bfloat16, which are computed as floats and rounded to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

// A kernel is compiled once for each instruction set, together with all that it calls.
#define HVDBIND_INLINE [[gnu::always_inline]] inline

namespace hvdbind {

HVDBIND_INLINE float from_bits(uint32_t bits) {
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

HVDBIND_INLINE uint32_t to_bits(float value) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

// A mask and not a branch, so that the conversions below vectorise.
HVDBIND_INLINE uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
    const uint32_t mask = -static_cast<uint32_t>(condition);
    return (yes & mask) | (no & ~mask);
}

// Each format says how its values are stored, and in which type they are computed.
template <class Float>
struct FullFloat {
    using Stored = Float;
    using Wide = Float;
    HVDBIND_INLINE static Float widen(Float value) { return value; }
    HVDBIND_INLINE static Float narrow(Float value) { return value; }
};

struct Float16 {
    using Stored = uint16_t;
    using Wide = float;

    HVDBIND_INLINE static float widen(uint16_t half) {
        const uint32_t size = half & 0x7fffU;
        const uint32_t normal = (size << 13) + pick(size >= 0x7c00U, 224U << 23, 112U << 23);
        const uint32_t subnormal = to_bits(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
        return from_bits(pick(size < 0x400U, subnormal, normal) | (half & 0x8000U) << 16);
    }

    HVDBIND_INLINE static uint16_t narrow(float value) {
        const uint32_t size = to_bits(value) & 0x7fffffffU;
        const uint32_t normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1)) >> 13;
        // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
        const uint32_t subnormal = to_bits(from_bits(size) + 0.5F) - to_bits(0.5F);
        const uint32_t finite = pick(size < to_bits(0x1p-14F), subnormal, normal);
        const uint32_t special = pick(size > 0x7f800000U, 0x7e00U, 0x7c00U);
        const uint32_t sign = to_bits(value) >> 16 & 0x8000U;
        return static_cast<uint16_t>(sign | pick(size < to_bits(0x1p16F), finite, special));
    }
};

struct BFloat16 {
    using Stored = uint16_t;
    using Wide = float;
    static constexpr uint32_t HIGH_HALF = 0xffff0000U;

    // The result is in the high half.
    HVDBIND_INLINE static uint32_t round(float value) {
        const uint32_t bits = to_bits(value);
        return (value != value ? 0x7fc00000U : bits + 0x7fffU + (bits >> 16 & 1)) & HIGH_HALF;
    }

    HVDBIND_INLINE static float widen(uint16_t half) { return from_bits(uint32_t{half} << 16); }
    HVDBIND_INLINE static uint16_t narrow(float value) { return round(value) >> 16; }
};

}  // namespace hvdbind
