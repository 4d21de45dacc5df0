// This rank's ops in flight, by their keys, and the queue of what it has yet to tell the matcher.
//
// Every change of an op's state happens here, under one lock, which is never held during a call
// into Python. Any thread may call the first group of methods, and only the driver the second.
#pragma once

#include <mutex>

#include "engine/overtaking.h"
#include "engine/recorder.h"
#include "engine/sharing.h"

namespace hvdbind {

// An async op may end before the program's next line. Horovod's cannot, so it refuses a duplicate
// there. A name thus stays taken for this long, unless the program sees an op end.
constexpr double NAME_TAKEN_SECONDS = 0.05;

class OpTable {
  public:
    OpTable(int rank, Recorder& recorder) : rank_(rank), recorder_(recorder) {}

    // Returns false if the program has another op under that name. A refusal waits for the name.
    bool submit(Op& op);

    // The owner calls this before it frees an op that has ended.
    void forget(Op& op);

    uint64_t ends_seen() const { return ends_seen_.load(std::memory_order_relaxed); }
    void note_end_seen() { ends_seen_.fetch_add(1, std::memory_order_relaxed); }

    // Makes sure that the op never touches the program's memory again, and that it fails on the
    // other members unless it has matched already. Returns false if it is moving just now.
    bool abandon(Op& op);

    // Returns false if the op has ended. Otherwise `take_ended` will give it.
    bool ask_for_callback(Op& op);
    std::vector<Op*> take_ended();

    void announce(Event event, View text);

    // `blocker` is the op that all of the program waits for, or null.
    void declare_waiting(Waiting note, const Op* blocker);

    bool is_idle() const { return in_flight_ == 0; }
    bool has_news() const { return has_news_; }
    bool has_callbacks() const { return callbacks_ != 0; }
    bool has_ended_callbacks() const { return has_ended_callbacks_; }

    // For the driver.
    void post(Control& control);
    void report_unshared();
    Op& find(const Response& response);
    void begin_moving(Op& op);
    void begin_explaining(Op& op, Fault mismatch);
    void finish(Op& op, std::unique_ptr<Fault> fault);
    void fail_all(const Fault& fault);  // also those that are submitted later
    std::optional<Label> label_of(View key);
    std::vector<Label> labels(size_t most);

  private:
    // An op, or another event.
    struct Notice {
        Event event;
        std::string key;
        std::string text;
    };
    struct Item {
        Op* op;
        std::unique_ptr<Notice> notice;
    };

    bool take_name(Op& op);
    void queue(Op& op);
    void queue_freed();
    void notify(Event event, View key, View text);
    void retract_waiting();
    void post_request(Op& op, bool with_data, Control& control);
    void post_explanation(const Op& op, Control& control);
    void copy_input(Buffer& buffer) const;
    void pass_name_on(Op& op);
    void end(Op& op, std::unique_ptr<Fault> fault);

    const int rank_;
    Recorder& recorder_;
    std::mutex mutex_;
    Table<Op> ops_;
    Sharing sharing_;
    Overtaking overtaking_;
    std::vector<Item> outbox_;
    std::vector<Op*> ended_;  // that want a callback
    size_t held_ = 0;
    Op* held_join_ = nullptr;
    uint64_t last_sequence_ = 0;
    bool is_declared_blocked_ = false;
    std::optional<Fault> failure_;

    // These change under the lock too, except for the first.
    std::atomic<uint64_t> ends_seen_{0};
    std::atomic<size_t> in_flight_{0};
    std::atomic<size_t> callbacks_{0};
    std::atomic<bool> has_news_{false};
    std::atomic<bool> has_ended_callbacks_{false};

    // Memory that is kept between calls.
    Sharing::Freed freed_;
    std::vector<Buffer*> readers_;
    Bytes data_;
};

}  // namespace hvdbind
