// Runs of bytes, and the numbers and texts that records are made of. No class here is thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace hvdbind {

using View = std::string_view;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Like memcpy, but it also takes a null pointer with no bytes, and a copy onto itself.
inline void copy_bytes(char* to, const char* from, size_t bytes) {
    if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// A growing buffer that is aligned for any dtype. Unlike a vector, it leaves new bytes unwritten.
class Bytes {
  public:
    Bytes() = default;
    Bytes(Bytes&& other) noexcept { swap(other); }
    Bytes& operator=(Bytes&& other) noexcept {
        Bytes(std::move(other)).swap(*this);
        return *this;
    }
    ~Bytes() { std::free(data_); }

    char* data() const { return data_; }
    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    operator View() const { return {data_, size_}; }

    void clear() { size_ = 0; }
    void truncate(size_t size) { size_ = size; }

    // Returns the start of the new bytes.
    char* extend(size_t bytes) {
        if (bytes > capacity_ - size_) grow(size_ + bytes);
        size_ += bytes;
        return data_ + size_ - bytes;
    }

    // Returns room for that many bytes, in place of the contents.
    char* reset(size_t bytes) {
        clear();
        return extend(bytes);
    }

    void append(View more) { copy_bytes(extend(more.size()), more.data(), more.size()); }

    void assign(View text) {
        clear();
        append(text);
    }

    void drop_front(size_t bytes) {
        size_ -= bytes;
        if (size_ != 0 && bytes != 0) std::memmove(data_, data_ + bytes, size_);
    }

    void swap(Bytes& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        std::swap(capacity_, other.capacity_);
    }

  private:
    [[gnu::noinline]] void grow(size_t needed) {
        const size_t capacity = std::max({needed, 2 * capacity_, size_t{24}});
        void* larger = std::realloc(data_, capacity);
        if (larger == nullptr) throw std::bad_alloc();
        data_ = static_cast<char*>(larger);
        capacity_ = capacity;
    }

    char* data_ = nullptr;
    size_t size_ = 0;
    size_t capacity_ = 0;
};

// Bytes from another process that do not form a valid record.
struct BadRecord : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// It stands apart so that each check is small enough to be inlined.
[[noreturn, gnu::noinline]] inline void reject(const char* problem) { throw BadRecord(problem); }

inline void require(bool holds, const char* problem) {
    if (!holds) reject(problem);
}

template <class Plain>
void put_plain(Bytes& out, const Plain& value) {
    std::memcpy(out.extend(sizeof value), &value, sizeof value);
}

// Seven bits to a byte, with the lowest first.
inline void put_number(Bytes& out, uint64_t number) {
    for (; number >= 0x80; number >>= 7) *out.extend(1) = static_cast<char>(number | 0x80);
    *out.extend(1) = static_cast<char>(number);
}

inline void put_text(Bytes& out, View text) {
    put_number(out, text.size());
    out.append(text);
}

// Takes back what the functions above have put. It throws BadRecord rather than read too far.
class Reader {
  public:
    explicit Reader(View bytes) : rest_(bytes) {}

    bool at_end() const { return rest_.empty(); }
    View rest() const { return rest_; }

    View take(size_t bytes) {
        require(bytes <= rest_.size(), "it ends too soon");
        const View taken(rest_.data(), bytes);
        rest_.remove_prefix(bytes);
        return taken;
    }

    template <class Plain>
    Plain plain() {
        Plain value;
        std::memcpy(&value, take(sizeof value).data(), sizeof value);
        return value;
    }

    uint64_t number() {
        const auto first = plain<uint8_t>();
        return first < 0x80 ? first : long_number(first);
    }

    uint64_t number_below(uint64_t limit) {
        const uint64_t value = number();
        require(value < limit, "a number is out of range");
        return value;
    }

    // A value of an enum that counts from 0 and ends with `last`.
    template <class Enum>
    Enum choice() {
        // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): it is checked
        return static_cast<Enum>(number_below(static_cast<uint64_t>(Enum::last) + 1));
    }

    View text() { return take(number()); }

  private:
    [[gnu::noinline]] uint64_t long_number(uint8_t first) {
        uint64_t value = first & 0x7fU;
        for (int shift = 7; shift < 64; shift += 7) {
            const auto byte = plain<uint8_t>();
            value |= uint64_t{byte & 0x7fU} << shift;
            if (byte < 0x80) return value;
        }
        throw BadRecord("a number is too long");
    }

    View rest_;
};

template <class Enum>
void put_choice(Bytes& out, Enum value) {
    put_number(out, static_cast<uint64_t>(value));
}

}  // namespace hvdbind
