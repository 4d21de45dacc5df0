// A set of ranks, as a bit mask. It allocates nothing in a job of up to 64 ranks.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace hvdbind {

constexpr int MOST_RANKS = 1 << 20;
constexpr int NOBODY = -1;

class Ranks {
  public:
    static Ranks only(int rank) {
        Ranks ranks;
        ranks.add(rank);
        return ranks;
    }

    static Ranks below(int size) {
        Ranks ranks;
        for (int rank = 0; rank < size; rank++) ranks.add(rank);
        return ranks;
    }

    bool empty() const { return low_ == 0 && high_.empty(); }
    bool has(int rank) const { return (word(rank / 64) >> rank % 64 & 1) != 0; }

    size_t words() const { return 1 + high_.size(); }
    uint64_t word(size_t index) const {
        if (index == 0) return low_;
        return index <= high_.size() ? high_[index - 1] : 0;
    }

    int count() const {
        int total = __builtin_popcountll(low_);
        for (const uint64_t bits : high_) total += __builtin_popcountll(bits);
        return total;
    }

    int lowest() const {
        for (size_t i = 0; i < words(); i++)
            if (word(i) != 0) return static_cast<int>(64 * i) + __builtin_ctzll(word(i));
        return NOBODY;
    }

    // In rising order.
    template <class Visit>
    void for_each(Visit visit) const {
        for (size_t i = 0; i < words(); i++)
            for (uint64_t bits = word(i); bits != 0; bits &= bits - 1)
                visit(static_cast<int>(64 * i) + __builtin_ctzll(bits));
    }

    bool intersects(const Ranks& other) const {
        if ((low_ & other.low_) != 0) return true;
        for (size_t i = 0; i < std::min(high_.size(), other.high_.size()); i++)
            if ((high_[i] & other.high_[i]) != 0) return true;
        return false;
    }

    // Whether each of these ranks is in `some` or in `others`.
    bool is_within(const Ranks& some, const Ranks& others) const {
        if ((low_ & ~(some.low_ | others.low_)) != 0) return false;
        for (size_t i = 1; i < words(); i++)
            if ((word(i) & ~(some.word(i) | others.word(i))) != 0) return false;
        return true;
    }

    bool is_within(const Ranks& other) const { return is_within(other, other); }

    bool operator==(const Ranks& other) const { return low_ == other.low_ && high_ == other.high_; }
    bool operator!=(const Ranks& other) const { return !(*this == other); }

    void clear() {
        low_ = 0;
        high_.clear();
    }

    void add(int rank) {
        const auto index = static_cast<size_t>(rank / 64);
        if (index > high_.size()) high_.resize(index);
        (index == 0 ? low_ : high_[index - 1]) |= uint64_t{1} << rank % 64;
    }

    Ranks& operator|=(const Ranks& other) {
        low_ |= other.low_;
        if (high_.size() < other.high_.size()) high_.resize(other.high_.size());
        for (size_t i = 0; i < other.high_.size(); i++) high_[i] |= other.high_[i];
        return *this;
    }

    Ranks& operator-=(const Ranks& other) {
        low_ &= ~other.low_;
        for (size_t i = 0; i < high_.size(); i++) high_[i] &= ~other.word(i + 1);
        trim();
        return *this;
    }

    Ranks& operator&=(const Ranks& other) {
        low_ &= other.low_;
        for (size_t i = 0; i < high_.size(); i++) high_[i] &= other.word(i + 1);
        trim();
        return *this;
    }

    friend Ranks operator|(Ranks a, const Ranks& b) { return std::move(a |= b); }
    friend Ranks operator-(Ranks a, const Ranks& b) { return std::move(a -= b); }
    friend Ranks operator&(Ranks a, const Ranks& b) { return std::move(a &= b); }

    void put(Bytes& out) const {
        put_number(out, low_);
        put_number(out, high_.size());
        for (const uint64_t bits : high_) put_plain(out, bits);
    }

    void take(Reader& in) {
        low_ = in.number();
        Reader words(in.take(in.number_below(MOST_RANKS / 64) * sizeof low_));
        high_.clear();
        while (!words.at_end()) high_.push_back(words.plain<uint64_t>());
        trim();
    }

  private:
    // So that equal sets have equal words.
    void trim() {
        while (!high_.empty() && high_.back() == 0) high_.pop_back();
    }

    uint64_t low_ = 0;
    std::vector<uint64_t> high_;
};

}  // namespace hvdbind
