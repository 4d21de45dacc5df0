// Seeded choices, which are the same with every standard library.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <numeric>
#include <utility>
#include <vector>

namespace hvdbind::tests {

inline std::vector<int> range(int count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
}

// SEEDS=100 in the environment makes a test that many times as long, and SEED=7 picks one seed.
inline std::vector<int> seeds(int usual_count) {
    if (const char* only = std::getenv("SEED")) return {std::atoi(only)};
    const char* factor = std::getenv("SEEDS");
    return range(usual_count * (factor != nullptr ? std::atoi(factor) : 1));
}

class Chance {
  public:
    explicit Chance(uint64_t seed) : state_(seed) {}

    // SplitMix64.
    uint64_t bits() {
        uint64_t mixed = state_ += 0x9e3779b97f4a7c15U;
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9U;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebU;
        return mixed ^ mixed >> 31;
    }

    int below(size_t limit) { return static_cast<int>(bits() % limit); }
    int between(int least, int most) { return least + below(most - least + 1); }
    bool one_in(int times) { return below(times) == 0; }

    template <class Item>
    Item pick(std::initializer_list<Item> items) {
        return items.begin()[below(items.size())];
    }

    template <class Item>
    Item pick(const std::vector<Item>& items) {
        return items[below(items.size())];
    }

    template <class Item>
    void shuffle(std::vector<Item>& items) {
        for (size_t left = items.size(); left > 1; left--)
            std::swap(items[left - 1], items[below(left)]);
    }

    // In the order that they had.
    std::vector<int> sample(std::vector<int> items, size_t count) {
        while (items.size() > count) items.erase(items.begin() + below(items.size()));
        return items;
    }

  private:
    uint64_t state_;
};

}  // namespace hvdbind::tests
