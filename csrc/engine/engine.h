// Carries submitted ops to their end.
//
// All the work is in `advance`: post our requests, read the responses, and run what is ready. One
// thread at a time does that, and is then called the driver. A thread that waits for an op drives
// if it can. When nobody waits, the background thread does, which the owner lends by calling `run`.
//
// Any thread may call any public method, except where one says otherwise. Nobody blocks in order to
// become the driver, so the driver may call Python. It holds no lock while it does.
#pragma once

#include <functional>
#include <thread>

#include "engine/executor.h"

namespace hvdbind {

// What this rank is waiting for, as of the last tick.
struct Survey {
    struct Unmatched {
        Label label;
        Pending pending;
    };

    struct SlowTransfer {
        Serial serial;
        std::vector<int> ranks;
        std::vector<Label> labels;
        int slow_rank;
    };

    std::vector<Unmatched> unmatched;  // its oldest ops that others have yet to request
    std::optional<SlowTransfer> transfer;
    Obstacle obstacle;
    RanksByText call_sites;
    RanksByText silent_relays;
    std::vector<Label> cut_off;  // some of its ops, if a relay is silent
};

struct Departures {
    Ranks all;
    Ranks shut_down;  // those that meant to
    bool ours_was_last = false;
    std::optional<int> before_ours;  // how many, once this rank has begun to leave
};

// A thread has waited for an op from within a call that the engine made.
struct Reentered : std::exception {};

class Engine final : private Patience {
  public:
    // Called now and then while a transfer holds up a waiter. It may throw DroppedOut.
    using Interruption = std::function<void()>;

    Engine(int rank, int size, std::unique_ptr<Control> control,
           std::unique_ptr<Transport> transport);

    int rank() const { return rank_; }
    int size() const { return size_; }
    const Control& control() const { return *control_; }
    Recorder& recorder() { return recorder_; }

    // The background thread's loop. It returns when this rank has left the job.
    void run();

    // These are as those of an OpTable.
    bool submit(Op& op);
    void forget(Op& op) { ops_.forget(op); }
    void note_end_seen() { ops_.note_end_seen(); }
    bool ask_for_callback(Op& op);
    void declare_waiting(Waiting note, const Op* blocker);

    // Posts what is queued, so that the caller's next work overlaps the wait for its peers.
    void post_now();

    // Does what takes only a moment, and returns whether the op has ended. It never sleeps.
    bool hurry(const Op& op, bool may_spin);

    // Returns whether the op has ended. It gives up after a short while, or at a signal.
    bool wait(const Op& op, bool is_first_try, const Interruption& interruption);

    // It may wait for a transfer to end, and drops out of the job if that takes long. It also
    // does unless the op `is_detached`: its assistant, if it has one, has let go of the tensors.
    void abandon(Op& op, bool is_detached);

    // Waits for ops that want a callback to end. It returns none once there can be no more.
    std::vector<Op*> await_callbacks();

    // Texts for all ranks, which all read in the same order.
    void publish(View note);
    std::vector<std::string> take_notes();

    // Waits until there are notes, or this rank has left the job.
    void await_notes(double timeout);

    // In between, notes are read at once. An idle rank would leave them until its next tick.
    void expect_notes(bool begins);

    Survey survey() const;
    Departures departures() const;

    // Ranks that are no longer connected, whether or not they said that they would go.
    void report_gone(const Ranks& ranks);
    Ranks gone() const;

    // Finishes the ops that are ready, since peers are counting on us, and tells them that we go.
    void depart();

    // Leaves the job, at once or as soon as the driver notices, and fails all ops.
    void drop_out(const Fault& fault);
    std::optional<Fault> failure() const;
    bool has_left() const { return has_left_; }

    // Only for an Assistant, in the middle of a transfer.
    Transport& transport() { return *transport_; }

  private:
    enum class Effort : uint8_t { posting, light, full };

    // What a thread waits for: the end of an op, or without one this rank's departure.
    struct Goal {
        const Op* op;
        const Interruption& interruption;
    };

    bool try_to_drive();
    void stop_driving();
    bool is_reached(const Goal& goal) const;
    bool wait_for_goal(const Goal& goal, bool is_first_try);
    void drive_to_goal(double deadline, bool spin);
    bool has_work() const {
        return !ops_.is_idle() || ops_.has_news() || has_backlog_ || expecting_notes_ != 0;
    }
    void rouse_background(bool at_once);
    void draw_attention();

    bool advance(Effort effort);
    void send_messages();
    bool read_messages();
    void carry_out_responses(Effort effort);
    void note_departure(const Fault& departure);
    void tick();
    void wait_for(int rank) override;
    void check_not_dropped_out() const;
    void count_predecessors();
    void record_failure(const Fault& fault);
    void leave();

    static constexpr double NEVER = 1e300;

    const int rank_;
    const int size_;
    const std::unique_ptr<Control> control_;
    const std::unique_ptr<Transport> transport_;
    Recorder recorder_;
    OpTable ops_;

    // Only the driver uses these.
    Executor executor_;
    Responses inbox_;
    const Goal* goal_ = nullptr;  // unless the driver is no waiter
    bool is_unsent_ = false;
    int slow_rank_ = NOBODY;  // in the transfer under way

    std::atomic<std::thread::id> driver_{};
    std::atomic<int> waiters_{0};
    std::atomic<int> expecting_notes_{0};
    Bell progress_;  // rung when ops have ended, or the driver has stopped
    Bell callbacks_;
    Bell notes_bell_;
    Bell urgency_;  // ends the background thread's nap
    std::atomic<uint64_t> activity_{0};
    std::atomic<bool> is_dozing_{false};  // the background thread needs waking
    std::atomic<bool> is_urgent_{false};
    std::atomic<bool> is_tick_due_{false};
    std::atomic<bool> has_backlog_{false};  // there are messages to send, or responses to carry out
    std::atomic<bool> has_notes_{false};
    std::atomic<bool> has_departed_{false};
    std::atomic<double> closing_deadline_{NEVER};
    std::atomic<bool> must_leave_{false};
    std::atomic<bool> has_left_{false};

    mutable std::mutex mutex_;  // for the rest
    std::vector<std::string> notes_;
    Survey survey_;
    Departures departures_;
    Ranks reported_gone_;
    std::optional<Fault> failure_;
};

}  // namespace hvdbind
