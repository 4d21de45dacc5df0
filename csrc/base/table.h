// A hash table whose entries hold their own keys and links, so that adding one allocates nothing.
// It is not thread-safe.
#pragma once

#include <memory>
#include <vector>

#include "base/bytes.h"

namespace hvdbind {

inline uint64_t hash_of(View key) {
    uint64_t hash = key.size();
    const auto mix = [&](uint64_t word) {
        const __uint128_t product = __uint128_t{hash ^ word} * 0x9e3779b97f4a7c15U;
        hash = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    };
    Reader in(key);
    while (in.rest().size() >= sizeof hash) mix(in.plain<uint64_t>());
    uint64_t tail = 0;
    for (const char byte : in.rest()) tail = tail << 8 | static_cast<uint8_t>(byte);
    mix(tail);
    return hash;
}

// The base of a table's entries.
struct Keyed {
    Bytes key;
    uint64_t hash = 0;
    Keyed* next_in_bucket = nullptr;
};

// It does not own its entries.
template <class Entry>
class Table {
  public:
    size_t size() const { return size_; }

    Entry* find(View key, uint64_t hash) const {
        Keyed* entry = buckets_[hash & (buckets_.size() - 1)];
        while (entry != nullptr && (entry->hash != hash || View(entry->key) != key))
            entry = entry->next_in_bucket;
        return static_cast<Entry*>(entry);
    }

    Entry* find(View key) const { return find(key, hash_of(key)); }

    // The entry has its key and its hash.
    void insert(Entry& entry) {
        if (++size_ > buckets_.size()) {
            std::vector<Keyed*> old(2 * buckets_.size());
            old.swap(buckets_);
            visit_all(old, [this](Entry& each) { link(each); });
        }
        link(entry);
    }

    void erase(Entry& entry) {
        Keyed** place = &buckets_[entry.hash & (buckets_.size() - 1)];
        while (*place != &entry) place = &(*place)->next_in_bucket;
        *place = entry.next_in_bucket;
        size_--;
    }

    // In no particular order. The visitor may erase the entry that it is given.
    template <class Visit>
    void for_each(Visit visit) const {
        if (size_ != 0) visit_all(buckets_, visit);
    }

  private:
    template <class Visit>
    static void visit_all(const std::vector<Keyed*>& buckets, Visit visit) {
        for (Keyed* entry : buckets)
            while (entry != nullptr)
                visit(*static_cast<Entry*>(std::exchange(entry, entry->next_in_bucket)));
    }

    void link(Keyed& entry) {
        entry.next_in_bucket = std::exchange(buckets_[entry.hash & (buckets_.size() - 1)], &entry);
    }

    std::vector<Keyed*> buckets_ = std::vector<Keyed*>(16);
    size_t size_ = 0;
};

// A table that owns its entries, and keeps a few that have gone for the next ones.
template <class Entry>
class OwningTable : private Table<Entry> {
  public:
    using Table<Entry>::find;
    using Table<Entry>::for_each;
    using Table<Entry>::size;

    OwningTable() = default;
    OwningTable(const OwningTable&) = delete;
    OwningTable& operator=(const OwningTable&) = delete;
    ~OwningTable() {
        for_each([](Entry& entry) { delete &entry; });
    }

    // The entry may have served before, so the caller sets all of its other fields.
    Entry& add(View key, uint64_t hash) {
        if (spare_.empty()) spare_.push_back(std::make_unique<Entry>());
        Entry& entry = *spare_.back();
        entry.key.assign(key);
        entry.hash = hash;
        Table<Entry>::insert(entry);
        static_cast<void>(spare_.back().release());
        spare_.pop_back();
        return entry;
    }

    void remove(Entry& entry) {
        Table<Entry>::erase(entry);
        std::unique_ptr<Entry> owned(&entry);
        if (spare_.size() < MOST_SPARE) spare_.push_back(std::move(owned));
    }

  private:
    static constexpr size_t MOST_SPARE = 256;
    std::vector<std::unique_ptr<Entry>> spare_;
};

}  // namespace hvdbind
