// Element-wise arithmetic. Nothing here knows about ranks, and any thread may call it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvdbind {

// clang-format off
enum class Dtype : uint8_t {
    float16, bfloat16, float32, float64, complex64, complex128,
    int8, int16, int32, int64, uint8, uint16, uint32, uint64, boolean, last = boolean
};

inline constexpr std::array DTYPE_NAMES{
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"};

inline constexpr std::array<uint8_t, DTYPE_NAMES.size()> ITEM_BYTES{
    2, 2, 4, 8, 8, 16, 1, 2, 4, 8, 1, 2, 4, 8, 1};
// clang-format on

inline size_t item_bytes(Dtype dtype) { return ITEM_BYTES[static_cast<size_t>(dtype)]; }
inline bool is_half(Dtype dtype) { return dtype <= Dtype::bfloat16; }
inline bool is_whole(Dtype dtype) { return dtype >= Dtype::int8; }

// Horovod's numbering. An average is a sum with a divisor.
enum class ReduceOp : uint8_t { average, sum, adasum, min, max, product, last = product };

struct Reduction {
    Dtype dtype = Dtype::uint8;
    ReduceOp op = ReduceOp::sum;
    int divisor = 1;
    double prescale = 1;
    double postscale = 1;

    bool is_sum() const { return op <= ReduceOp::sum; }
    bool is_scaled() const { return prescale != 1 || postscale != 1 || divisor != 1; }
    Reduction unscaled() const { return {dtype, op}; }

    // Whether there is a kernel for it. Adasum is not element-wise, and has none.
    bool can_fold() const;

    // Whether partial results, kept in the dtype, lose nothing that one fold would keep. Halves are
    // summed in float32, and integers are scaled in a wider type, so theirs would.
    bool is_combinable() const {
        return can_fold() && prescale == 1 && !is_half(dtype) && !(is_whole(dtype) && is_scaled());
    }

    bool operator==(const Reduction& other) const {
        return dtype == other.dtype && op == other.op && divisor == other.divisor &&
               prescale == other.prescale && postscale == other.postscale;
    }
};

// out = postscale * op(prescale * in[0], ..., prescale * in[inputs - 1]) / divisor, folded from
// left to right so that every caller gets the same bits. `out` may be one of the inputs.
void fold(const Reduction& how, char* out, const char* const* in, size_t inputs, size_t bytes);

// Like memcpy, for a target that would not stay in the cache, and so need not be read into it.
void copy_past_cache(char* to, const char* from, size_t bytes);

struct Inspection {
    uint64_t checksum;  // changes when the bytes are edited. It is not cryptographic
    bool is_finite;
};

// Halves would underflow, so they are scaled only once they have been summed.
inline bool can_scale_early(Dtype dtype) { return !is_half(dtype) && !is_whole(dtype); }

// Reads the values once. Unless `copy` is null, that pass also writes them there, times `factor`.
Inspection inspect(Dtype dtype, const char* data, size_t bytes, char* copy, double factor);

}  // namespace hvdbind
