// Notes what the engine does: always in its history, and on request for the timeline and the
// report. Any thread may use it, but only the OpTable notes the start and the end of an op.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <optional>

#include "engine/history.h"

namespace hvdbind {

// An op as messages name it.
struct Label {
    Kind kind = Kind::unnamed;
    bool is_named = false;
    std::string name;

    Label() = default;
    explicit Label(const Op& op)
        : kind(op.plan->kind), is_named(op.plan->is_named), name(op.name()) {}
};

enum class Activity : uint8_t { op, waiting, transferring };

struct Record {
    Activity activity;
    bool ends;
    double time;
    long thread;
    uint64_t number;  // an op's sequence, or how many ops a transfer has
    Label label{};
    bool holds_up_a_framework = false;  // which waits for the op in a scheduler of its own
    std::optional<Fault> fault{};
};

class Recorder {
  public:
    void turn(bool on) { is_on_ = on; }

    History& history() { return history_; }

    void note(Activity activity, bool ends, const Op& op) {
        if (activity == Activity::op) ends ? history_.end(op) : history_.begin(op);
        if (activity == Activity::waiting || holds_up_a_framework(op)) history_.note_wait(ends);
        if (is_on_.load(std::memory_order_relaxed)) add(activity, ends, op.sequence, &op);
    }

    void note_transfer(bool ends, size_t ops) {
        if (is_on_.load(std::memory_order_relaxed)) add(Activity::transferring, ends, ops, nullptr);
    }

    std::vector<Record> take() {
        const std::lock_guard lock(mutex_);
        return std::exchange(records_, {});
    }

  private:
    static bool holds_up_a_framework(const Op& op) {
        return !op.plan->may_share_memory && !op.is_blocking;
    }

    [[gnu::noinline]] void add(Activity activity, bool ends, uint64_t number, const Op* op) {
        const std::lock_guard lock(mutex_);
        Record& record =
            records_.emplace_back(Record{activity, ends, now(), syscall(SYS_gettid), number});
        if (op == nullptr) return;
        record.label = Label(*op);
        record.holds_up_a_framework = holds_up_a_framework(*op);
        if (activity == Activity::op && ends && op->fault) record.fault = *op->fault;
    }

    History history_;
    std::atomic<bool> is_on_{false};
    std::mutex mutex_;
    std::vector<Record> records_;
};

}  // namespace hvdbind
