// The last few thousand ops of this rank, and the time for which it has waited. It is always on.
//
// It lies in memory that other processes read, even once this one is stopped or dead, so
// hvdbind/status/history.py has the same layout. They take no lock. An entry is whole before `last`
// counts it, and a reader drops those that `last` has lapped while it was reading.
//
// Only the holder of the OpTable's lock may begin or end an op. Any thread may call the rest.
#pragma once

#include <mutex>

#include "base/waiting.h"
#include "engine/op.h"

namespace hvdbind {

struct HistoryPage {
    enum class Outcome : uint8_t { in_flight, done, failed };

    struct Entry {
        uint64_t sequence;
        double submitted;
        double waited;   // as the header had it then
        uint32_t steps;  // likewise
        uint32_t plan;   // the start of its id
        Kind kind;
        Outcome outcome;
        bool is_named;
        uint8_t name_bytes;  // more than fit, if it is cut short
        Plan::Summary summary;
        std::array<char, 60> name;
    };

    std::atomic<uint64_t> last;  // the sequence of the newest entry
    std::atomic<uint64_t> steps;
    std::atomic<double> waited;         // in the waits that have ended
    std::atomic<double> waiting_since;  // or 0
    alignas(128) std::array<Entry, 4096> entries;
};

static_assert(sizeof(HistoryPage::Entry) == 128 && offsetof(HistoryPage, entries) == 128);

class History {
  public:
    // Call it before the first op. The page must outlive the engine.
    void keep_in(HistoryPage& page) {
        page.last = page.steps = 0;
        page.waited = page.waiting_since = 0;
        page_ = &page;
    }

    // Leaves the page as it is, for the next engine of this process.
    void let_go() { page_ = nullptr; }

    void begin(const Op& op) {
        HistoryPage* page = page_.load(std::memory_order_relaxed);
        if (page == nullptr) return;
        const Plan& plan = *op.plan;
        const View name = op.name();
        HistoryPage::Entry& entry = page->entries[op.sequence % page->entries.size()];
        entry.sequence = op.sequence;
        entry.submitted = now();
        const double since = page->waiting_since.load(std::memory_order_relaxed);
        entry.waited = page->waited.load(std::memory_order_relaxed) +
                       (since != 0 ? entry.submitted - since : 0);
        entry.steps = static_cast<uint32_t>(page->steps.load(std::memory_order_relaxed));
        std::memcpy(&entry.plan, plan.id.data(), sizeof(entry.plan));
        entry.kind = plan.kind;
        entry.outcome = HistoryPage::Outcome::in_flight;
        entry.is_named = plan.is_named;
        entry.name_bytes = static_cast<uint8_t>(std::min(name.size(), entry.name.size() + 1));
        entry.summary = plan.summary;
        name.copy(entry.name.data(), entry.name.size());
        page->last.store(op.sequence, std::memory_order_release);
    }

    void end(const Op& op) {
        HistoryPage* page = page_.load(std::memory_order_relaxed);
        if (page == nullptr) return;
        HistoryPage::Entry& entry = page->entries[op.sequence % page->entries.size()];
        if (entry.sequence == op.sequence)
            entry.outcome = op.fault ? HistoryPage::Outcome::failed : HistoryPage::Outcome::done;
    }

    // Waits that overlap count once.
    void note_wait(bool ends) {
        const std::lock_guard lock(mutex_);
        HistoryPage* page = page_.load(std::memory_order_relaxed);
        waits_ += ends ? -1 : 1;
        if (page == nullptr || waits_ != (ends ? 0 : 1)) return;
        const double time = now();
        if (ends) page->waited = page->waited + (time - page->waiting_since);
        page->waiting_since = ends ? 0 : time;
    }

  private:
    std::atomic<HistoryPage*> page_{nullptr};
    std::mutex mutex_;
    int waits_ = 0;
};

}  // namespace hvdbind
