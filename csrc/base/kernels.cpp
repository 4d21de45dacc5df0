#include "base/kernels.h"

#include <algorithm>
#include <complex>
#include <cstring>
#include <type_traits>

#include "base/halves.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace hvdbind {
namespace {

// Elements accumulated at a time: few enough to stay in the first-level cache.
constexpr size_t BLOCK = 256;
constexpr size_t LINE_BYTES = 64;

struct Work {
    Reduction how;
    char* out;
    const char* const* in;
    size_t inputs;
    size_t start;  // the bytes before it are done already
    size_t bytes;

    template <class T>
    HVDBIND_INLINE const T* input(size_t index) const {
        return reinterpret_cast<const T*>(in[index] + start);
    }

    template <class T>
    HVDBIND_INLINE T* output() const {
        return reinterpret_cast<T*>(out + start);
    }

    template <class T>
    HVDBIND_INLINE size_t count() const {
        return (bytes - start) / sizeof(T);
    }

    // Dividing by a power of two is an exact multiplication, and much quicker as one.
    HVDBIND_INLINE bool must_divide() const { return (how.divisor & (how.divisor - 1)) != 0; }
    HVDBIND_INLINE double last_factor() const {
        return must_divide() ? how.postscale : how.postscale / how.divisor;
    }
};

// Folds the inputs after the first into one block of accumulators. NaN wins a Min or a Max.
template <class T, class Wide, class Load, class Multiply>
HVDBIND_INLINE void accumulate(const Work& work, size_t at, size_t count, Wide* acc, Load load,
                               Multiply multiply) {
    const T* x = work.input<T>(0) + at;
    for (size_t i = 0; i < count; i++) acc[i] = load(x[i]);
    for (size_t k = 1; k < work.inputs; k++) {
        x = work.input<T>(k) + at;
        if (work.how.op == ReduceOp::min) {
            for (size_t i = 0; i < count; i++) {
                const Wide b = load(x[i]);
                acc[i] = (int{b < acc[i]} | int{b != b}) != 0 ? b : acc[i];
            }
        } else if (work.how.op == ReduceOp::max) {
            for (size_t i = 0; i < count; i++) {
                const Wide b = load(x[i]);
                acc[i] = (int{b > acc[i]} | int{b != b}) != 0 ? b : acc[i];
            }
        } else if (work.how.op == ReduceOp::product) {
            for (size_t i = 0; i < count; i++) acc[i] = multiply(acc[i], load(x[i]));
        } else {
            for (size_t i = 0; i < count; i++) acc[i] += load(x[i]);
        }
    }
}

template <class Format>
struct Floats {
    using T = typename Format::Stored;
    using Wide = typename Format::Wide;

    HVDBIND_INLINE static void run(const Work& work) {
        const auto pre = static_cast<Wide>(work.how.prescale);
        const auto post = static_cast<Wide>(work.last_factor());
        const auto divisor = static_cast<Wide>(work.how.divisor);
        const auto load = [pre](T x) { return Format::widen(x) * pre; };
        const size_t total = work.count<T>();
        T* out = work.output<T>();
        if (work.inputs == 2 && work.how.is_sum() && !work.must_divide()) {  // in one pass
            const T* a = work.input<T>(0);
            const T* b = work.input<T>(1);
            for (size_t i = 0; i < total; i++)
                out[i] = Format::narrow((load(a[i]) + load(b[i])) * post);
            return;
        }
        Wide acc[BLOCK];
        for (size_t at = 0; at < total; at += BLOCK) {
            const size_t count = std::min(BLOCK, total - at);
            accumulate<T>(work, at, count, acc, load, [](Wide a, Wide b) { return a * b; });
            if (work.must_divide())
                for (size_t i = 0; i < count; i++) acc[i] /= divisor;
            for (size_t i = 0; i < count; i++) out[at + i] = Format::narrow(acc[i] * post);
        }
    }
};

// Truncates toward zero. It is clamped, because a conversion out of range is undefined.
[[gnu::noinline]] __int128_t scale_integer(__int128_t value, double factor) {
    if (factor == 1) return value;
    const long double scaled = static_cast<long double>(value) * factor;
    // Rounds as a double would where one can hold the product: 10 * 0.3 is 3, not 2.99...
    if (scaled > -0x1p53L && scaled < 0x1p53L)
        return static_cast<int64_t>(static_cast<double>(scaled));
    return static_cast<__int128_t>(std::clamp(scaled, -0x1p100L, 0x1p100L));
}

// `Wide` holds any sum, so an average is the true one. Sums and products wrap, as T's own do.
template <class T, class Wide, class Scale>
HVDBIND_INLINE void fold_integers(const Work& work, Scale scale) {
    const Reduction how = work.how;
    const auto load = [&](T x) -> Wide { return scale(x, how.prescale); };
    const auto multiply = [](Wide a, Wide b) -> Wide {
        return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
    };
    const size_t total = work.count<T>();
    Wide acc[BLOCK];
    for (size_t at = 0; at < total; at += BLOCK) {
        const size_t count = std::min(BLOCK, total - at);
        T* out = work.output<T>() + at;
        accumulate<T>(work, at, count, acc, load, multiply);
        for (size_t i = 0; i < count; i++) acc[i] = scale(acc[i], how.postscale);
        if (how.divisor != 1)
            for (size_t i = 0; i < count; i++) acc[i] /= how.divisor;
        for (size_t i = 0; i < count; i++) out[i] = static_cast<T>(acc[i]);
    }
}

template <class T, class Wide>
struct Integers {
    HVDBIND_INLINE static void run(const Work& work) {
        fold_integers<T, Wide>(work, [](Wide value, double) { return value; });
    }
};

template <class Part>
void multiply_complex(const Work& work) {
    using T = std::complex<Part>;
    const auto pre = static_cast<Part>(work.how.prescale);
    const auto post = static_cast<Part>(work.how.postscale);
    for (size_t i = 0; i < work.count<T>(); i++) {
        T product = work.input<T>(0)[i] * pre;
        for (size_t k = 1; k < work.inputs; k++) product *= work.input<T>(k)[i] * pre;
        work.output<T>()[i] = product * post;
    }
}

// Two to a word, so that widening and narrowing move nothing between a vector's lanes.
struct BFloat16Pairs {
    HVDBIND_INLINE static void run(Work& work) {
        constexpr uint32_t HIGH = BFloat16::HIGH_HALF;
        const auto pre = static_cast<float>(work.how.prescale);
        const auto post = static_cast<float>(work.last_factor());
        const size_t bytes = work.bytes - work.bytes % sizeof HIGH;
        const char* a = work.in[0];
        const char* b = work.in[1];
        char* out = work.out;
        for (size_t at = 0; at < bytes; at += sizeof HIGH) {
            uint32_t x = 0;
            uint32_t y = 0;
            std::memcpy(&x, a + at, sizeof x);
            std::memcpy(&y, b + at, sizeof y);
            const float low = from_bits(x << 16) * pre + from_bits(y << 16) * pre;
            const float high = from_bits(x & HIGH) * pre + from_bits(y & HIGH) * pre;
            const uint32_t sum = BFloat16::round(low * post) >> 16 | BFloat16::round(high * post);
            std::memcpy(out + at, &sum, sizeof sum);
        }
        work.start = bytes;
    }
};

// The bits of the exponents in a word. Of a double, only the second word has any.
uint32_t exponent_bits(Dtype dtype) {
    switch (dtype) {
    case Dtype::float16: return 0x7c007c00;
    case Dtype::bfloat16: return 0x7f807f80;
    case Dtype::float32:
    case Dtype::complex64: return 0x7f800000;
    case Dtype::float64:
    case Dtype::complex128: return 0x7ff00000;
    default: return 0;
    }
}

struct Inspecting {
    Dtype dtype;
    const char* data;
    size_t bytes;
    char* copy;
    double factor;
    Inspection found;
};

// `Part` is the type in which the copy is scaled, or char for a copy of the bytes.
template <class Part>
struct Inspector {
    static constexpr size_t AHEAD_BYTES = 2048;  // a processor's own prefetcher stops at a page
    static constexpr size_t LANES = 64;
    static constexpr size_t ROW_BYTES = LANES * sizeof(uint32_t);

    HVDBIND_INLINE static void copy_row(char* __restrict to, const char* __restrict from,
                                        size_t bytes, Part factor) {
        for (size_t at = 0; at < bytes; at += sizeof(Part)) {
            Part value = 0;
            std::memcpy(&value, from + at, sizeof value);
            if constexpr (std::is_floating_point_v<Part>) value *= factor;
            std::memcpy(to + at, &value, sizeof value);
        }
    }

    // Each lane's update is one-to-one in its state and in its word, so no single edit cancels.
    // Adding 1 to an exponent carries into the sign only if all of its bits are set.
    HVDBIND_INLINE static void run(Inspecting& job) {
        constexpr uint64_t ODD = 0x9e3779b97f4a7c15U;
        const Inspecting given = job;
        const uint32_t exponents = exponent_bits(given.dtype);
        const uint32_t ones = exponents & ~(exponents << 1);
        const auto factor = static_cast<Part>(given.factor);
        uint32_t lanes[LANES] = {};
        uint32_t carries[LANES] = {};
        const auto read_row = [&](const char* __restrict row) __attribute__((always_inline)) {
            for (size_t i = 0; i < LANES; i++) {
                uint32_t word = 0;
                std::memcpy(&word, row + i * sizeof word, sizeof word);
                lanes[i] = (lanes[i] << 7 | lanes[i] >> 25) + word;
                carries[i] |= (word & exponents) + ones;
            }
        };
        size_t at = 0;
        for (; at + ROW_BYTES <= given.bytes; at += ROW_BYTES) {
            for (size_t line = 0; line < ROW_BYTES; line += LINE_BYTES)
                __builtin_prefetch(given.data + std::min(at + AHEAD_BYTES + line, given.bytes));
            read_row(given.data + at);
            if (given.copy != nullptr)
                copy_row(given.copy + at, given.data + at, ROW_BYTES, factor);
        }
        if (const size_t left = given.bytes - at; left != 0) {
            char last[ROW_BYTES] = {};
            std::memcpy(last, given.data + at, left);
            read_row(last);
            if (given.copy != nullptr) copy_row(given.copy + at, last, left, factor);
        }
        const bool is_double = given.dtype == Dtype::float64 || given.dtype == Dtype::complex128;
        uint64_t checksum = given.bytes;
        uint32_t carried = 0;
        for (size_t i = 0; i < LANES; i++) {
            checksum = (checksum + lanes[i]) * ODD;
            if (!is_double || i % 2 == 1) carried |= carries[i];
        }
        job.found = {checksum, (carried & (exponents + ones)) == 0};
    }
};

#if defined(__x86_64__)

enum class Vectors : uint8_t { baseline, avx2, avx512 };

Vectors find_vectors() noexcept {
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        return Vectors::avx512;
    return __builtin_cpu_supports("avx2") ? Vectors::avx2 : Vectors::baseline;
}

const Vectors WIDEST = find_vectors();

template <class Kernel, class Job>
[[gnu::target("avx2")]] void with_avx2(Job& job) {
    Kernel::run(job);
}

template <class Kernel, class Job>
[[gnu::target("avx512f,avx512bw,avx512vl")]] void with_avx512(Job& job) {
    Kernel::run(job);
}

template <class Kernel, class Job>
[[gnu::noinline]] void vectorised(Job& job) {
    if (WIDEST == Vectors::avx512) return with_avx512<Kernel>(job);
    if (WIDEST == Vectors::avx2) return with_avx2<Kernel>(job);
    Kernel::run(job);
}

// Compilers do not find these conversions by themselves. Every CPU with AVX2 has them.
[[gnu::target("avx2,f16c")]] void start_float16_sum(Work& work) {
    if (work.inputs < 2) return;
    const bool divide = work.must_divide();
    const auto pre = static_cast<float>(work.how.prescale);
    const auto post = static_cast<float>(work.last_factor());
    const auto divisor = static_cast<float>(work.how.divisor);
    const size_t bytes = work.bytes - work.bytes % sizeof(__m128i);
    const Work given = work;
    const char* a = work.in[0];
    const char* b = work.in[1];
    for (size_t at = 0; at < bytes; at += sizeof(__m128i)) {
        __m256 sum = _mm256_cvtph_ps(*reinterpret_cast<const __m128i_u*>(a + at)) * pre +
                     _mm256_cvtph_ps(*reinterpret_cast<const __m128i_u*>(b + at)) * pre;
        for (size_t k = 2; k < given.inputs; k++)
            sum += _mm256_cvtph_ps(*reinterpret_cast<const __m128i_u*>(given.in[k] + at)) * pre;
        if (divide) sum /= divisor;
        *reinterpret_cast<__m128i_u*>(given.out + at) =
            _mm256_cvtps_ph(sum * post, _MM_FROUND_TO_NEAREST_INT);
    }
    work.start = bytes;
}

#else  // ARM's baseline has vectors already

template <class Kernel, class Job>
[[gnu::noinline]] void vectorised(Job& job) {
    Kernel::run(job);
}

#endif

void fold_float16(Work& work) {
#if defined(__x86_64__)
    if (work.how.is_sum() && WIDEST != Vectors::baseline) start_float16_sum(work);
#endif
    vectorised<Floats<Float16>>(work);
}

void fold_bfloat16(Work& work) {
    if (work.how.is_sum() && work.inputs == 2 && !work.must_divide())
        vectorised<BFloat16Pairs>(work);
    vectorised<Floats<BFloat16>>(work);
}

// A complex sum is a sum of twice as many floats.
template <class Part>
void fold_complex(Work& work) {
    if (work.how.is_sum()) return vectorised<Floats<FullFloat<Part>>>(work);
    multiply_complex<Part>(work);
}

// Neither scaling nor 128 bits vectorise.
template <class T, class Wide>
[[gnu::noinline]] void fold_whole(Work& work) {
    if (work.how.prescale != 1 || work.how.postscale != 1) {
        fold_integers<T, __int128_t>(work, scale_integer);
    } else if constexpr (sizeof(Wide) > sizeof(int64_t)) {
        Integers<T, Wide>::run(work);
    } else {
        vectorised<Integers<T, Wide>>(work);
    }
}

void fold_bools(Work& work) {
    const bool is_any = work.how.is_sum() || work.how.op == ReduceOp::max;
    work.how.op = is_any ? ReduceOp::max : ReduceOp::min;
    fold_whole<uint8_t, int32_t>(work);
}

}  // namespace

bool Reduction::can_fold() const {
    const bool is_complex = dtype == Dtype::complex64 || dtype == Dtype::complex128;
    const bool needs_order = op == ReduceOp::min || op == ReduceOp::max;
    return op != ReduceOp::adasum && divisor > 0 && !(is_complex && needs_order);
}

void fold(const Reduction& how, char* out, const char* const* in, size_t inputs, size_t bytes) {
    if (bytes == 0) return;
    Work work{how, out, in, inputs, 0, bytes};
    switch (how.dtype) {
    case Dtype::float16: return fold_float16(work);
    case Dtype::bfloat16: return fold_bfloat16(work);
    case Dtype::float32: return vectorised<Floats<FullFloat<float>>>(work);
    case Dtype::float64: return vectorised<Floats<FullFloat<double>>>(work);
    case Dtype::complex64: return fold_complex<float>(work);
    case Dtype::complex128: return fold_complex<double>(work);
    case Dtype::int8: return fold_whole<int8_t, int32_t>(work);
    case Dtype::int16: return fold_whole<int16_t, int32_t>(work);
    case Dtype::int32: return fold_whole<int32_t, int64_t>(work);
    case Dtype::int64: return fold_whole<int64_t, __int128_t>(work);
    case Dtype::uint8: return fold_whole<uint8_t, int32_t>(work);
    case Dtype::uint16: return fold_whole<uint16_t, int32_t>(work);
    case Dtype::uint32: return fold_whole<uint32_t, int64_t>(work);
    case Dtype::uint64: return fold_whole<uint64_t, __int128_t>(work);
    case Dtype::boolean: return fold_bools(work);
    }
}

// Only whole cache lines gain. ARM's cores notice such a copy by themselves.
void copy_past_cache(char* to, const char* from, size_t bytes) {
    size_t done = 0;
#if defined(__x86_64__)
    done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % LINE_BYTES);
    std::memcpy(to, from, done);
    for (const size_t end = bytes - (bytes - done) % LINE_BYTES; done < end;
         done += sizeof(__m128i))
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    _mm_sfence();
#endif
    std::memcpy(to + done, from + done, bytes - done);
}

Inspection inspect(Dtype dtype, const char* data, size_t bytes, char* copy, double factor) {
    Inspecting job{dtype, data, bytes, copy, factor, {}};
    if (factor == 1) {
        vectorised<Inspector<char>>(job);
    } else if (dtype == Dtype::float32 || dtype == Dtype::complex64) {
        vectorised<Inspector<float>>(job);
    } else {
        vectorised<Inspector<double>>(job);
    }
    return job.found;
}

}  // namespace hvdbind
