#include "engine/engine.h"

#include "base/on_exit.h"

namespace hvdbind {
namespace {

constexpr double TICK_SECONDS = 0.1;     // between looks for dead and stalled ranks
constexpr double WAIT_SECONDS = 0.05;    // before a waiter returns to look for signals
constexpr double RETRY_SECONDS = 0.001;  // between tries to send while a rank is in the way
constexpr double NAP_SECONDS = 0.0002;   // async ops that follow each other sooner are a burst
constexpr double LONG_NAP_SECONDS = 0.001;
constexpr double LONGEST_BURST_SECONDS = 0.002;
constexpr double CLOSING_SECONDS = 2;     // for which a rank that goes waits for a slow one
constexpr double ABANDONING_SECONDS = 1;  // likewise, for an abandoned op's transfer
constexpr int MOST_BRIEF_WAITS = 8;
constexpr size_t MOST_LABELS = 256;

}  // namespace

Engine::Engine(int rank, int size, std::unique_ptr<Control> control,
               std::unique_ptr<Transport> transport)
    : rank_(rank),
      size_(size),
      control_(std::move(control)),
      transport_(std::move(transport)),
      ops_(rank, recorder_),
      executor_(rank, size, ops_, *transport_, *this, recorder_) {}

// While ops keep coming it only naps. They are then posted together and fused, and none of them
// pays for waking it. Each nap ends by taking a core from the program, so they are long while the
// program waits for its ops and thereby drives them itself.
void Engine::run() {
    uint64_t seen = 0;
    double next_tick = 0;
    double burst_end = 0;
    uint64_t ends_seen = 0;
    const auto nap = [&] {
        const uint64_t before = std::exchange(ends_seen, ops_.ends_seen());
        urgency_.await([this] { return is_urgent_.load(); },
                       ends_seen != before ? LONG_NAP_SECONDS : NAP_SECONDS);
    };
    while (!has_left_) {
        const double time = now();
        if (time >= next_tick) {
            next_tick = time + TICK_SECONDS;
            is_tick_due_ = true;
        }
        const bool is_urgent = is_urgent_.exchange(false) || ops_.has_callbacks();
        const uint64_t activity = activity_;
        const bool in_burst = std::exchange(seen, activity) != activity && !is_urgent;
        bool is_behind = in_burst;
        if (waiters_ == 0 && (!in_burst || time >= burst_end)) {
            burst_end = time + LONGEST_BURST_SECONDS;
            if (try_to_drive()) {
                advance(Effort::full);
                stop_driving();
            } else {
                is_behind = true;
            }
        }
        if (is_behind) {
            nap();
            continue;
        }
        is_dozing_ = true;
        if (activity_ == seen && !has_left_) {
            const double timeout = next_tick - time;
            if (waiters_ != 0 || !has_work()) {
                control_->rest(timeout);
            } else {
                control_->await_news(Sleeper::background, has_backlog_ ? RETRY_SECONDS : timeout,
                                     false);
            }
        }
        is_dozing_ = false;
        ends_seen = ops_.ends_seen();
    }
}

void Engine::rouse_background(bool at_once) {
    if (at_once) {
        is_urgent_ = true;
        urgency_.ring();
    }
    activity_++;
    if (is_dozing_ && is_dozing_.exchange(false)) control_->wake(Sleeper::background);
}

// Has the driver, or the background thread, act soon on what another thread has queued.
void Engine::draw_attention() {
    if (waiters_ != 0) control_->wake(Sleeper::waiter);
    rouse_background(true);
}

bool Engine::submit(Op& op) {
    const bool is_blocking = op.is_blocking;
    if (!ops_.submit(op)) return false;
    if (waiters_ != 0) control_->wake(Sleeper::waiter);
    if (!is_blocking) rouse_background(false);
    return true;
}

bool Engine::ask_for_callback(Op& op) {
    if (!ops_.ask_for_callback(op)) return false;
    rouse_background(true);
    return true;
}

void Engine::declare_waiting(Waiting note, const Op* blocker) {
    ops_.declare_waiting(std::move(note), blocker);
    draw_attention();
}

void Engine::publish(View note) {
    ops_.announce(Event::note, note);
    draw_attention();
}

bool Engine::try_to_drive() {
    std::thread::id nobody;
    return driver_.compare_exchange_strong(nobody, std::this_thread::get_id());
}

void Engine::stop_driving() {
    driver_ = std::thread::id();
    progress_.ring();
}

void Engine::post_now() {
    if (!try_to_drive()) return;
    advance(Effort::posting);
    stop_driving();
}

bool Engine::hurry(const Op& op, bool may_spin) {
    if (op.has_ended() || !try_to_drive()) return op.has_ended();
    advance(Effort::light);
    for (int waits = may_spin ? MOST_BRIEF_WAITS : 0; waits > 0; waits--) {
        if (op.has_ended() || has_backlog_ || !control_->await_briefly()) break;
        advance(Effort::light);
    }
    const bool has_ended = op.has_ended();
    const bool needs_a_transfer = inbox_.size() != 0;
    stop_driving();
    // A caller that may spin is about to wait, if it must.
    if ((has_ended || !may_spin) && has_work()) {
        if (waiters_ != 0) control_->wake(Sleeper::waiter);
        if (may_spin || needs_a_transfer) rouse_background(!may_spin);
    }
    return has_ended;
}

bool Engine::wait(const Op& op, bool is_first_try, const Interruption& interruption) {
    return wait_for_goal({&op, interruption}, is_first_try);
}

bool Engine::is_reached(const Goal& goal) const {
    return goal.op != nullptr ? goal.op->has_ended() : has_departed_ || has_left_;
}

bool Engine::wait_for_goal(const Goal& goal, bool is_first_try) {
    if (driver_ == std::this_thread::get_id()) throw Reentered();
    waiters_++;
    const OnExit leave_the_rest_to_the_background([this] {
        waiters_--;
        if (has_work() || must_leave_) rouse_background(false);
    });
    const double deadline = now() + WAIT_SECONDS;
    while (!is_reached(goal)) {
        if (try_to_drive()) {
            goal_ = &goal;
            drive_to_goal(deadline, is_first_try);
            goal_ = nullptr;
            stop_driving();
            break;
        }
        const auto can_go_on = [&] { return is_reached(goal) || driver_ == std::thread::id(); };
        if (!progress_.await(can_go_on, deadline - now())) break;
    }
    return is_reached(goal);
}

// It spins only while there is news for this rank.
void Engine::drive_to_goal(double deadline, bool spin) {
    for (;; spin = false) {
        spin = advance(Effort::full) || spin;
        if (is_reached(*goal_) || has_left_) return;
        const double left = deadline - now();
        const double timeout = has_backlog_ ? std::min(left, RETRY_SECONDS) : left;
        if (left <= 0 || !control_->await_news(Sleeper::waiter, timeout, spin)) return;
    }
}

void Engine::abandon(Op& op, bool is_detached) {
    const auto has_ended = [&op] { return op.has_ended(); };
    try {
        if (is_detached && ops_.abandon(op)) return draw_attention();
        for (const double end = now() + ABANDONING_SECONDS; now() < end;)
            if (progress_.await(has_ended, WAIT_SECONDS)) return;
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it drops out below
    } catch (const DroppedOut& dropped) {
        drop_out(dropped.fault);
    }
    drop_out(Fault::saying(Cause::error, "a call was interrupted in the middle of its transfer."));
    while (!progress_.await(has_ended, WAIT_SECONDS)) continue;
}

std::vector<Op*> Engine::await_callbacks() {
    while (!callbacks_.await([this] { return ops_.has_ended_callbacks() || has_left_; }, 3600))
        continue;
    return ops_.take_ended();
}

// Returns whether anything has come for this rank. Half-done work cannot be resumed, so any error
// makes the rank leave. That fails the peers' ops too, with no hang.
bool Engine::advance(Effort effort) {
    if (has_left_) return false;
    try {
        bool any = false;
        do {
            check_not_dropped_out();
            send_messages();
            if (effort == Effort::posting) break;
            any = read_messages() || any;
            if (inbox_.size() != 0) carry_out_responses(effort);
        } while (ops_.has_news());
        return any;
    } catch (const DroppedOut& dropped) {
        record_failure(dropped.fault);
    } catch (const BadRecord& error) {
        record_failure(Fault::saying(Cause::bad_record, error.what()));
    } catch (const std::bad_alloc&) {
        record_failure(Fault::saying(Cause::error, "it has run out of memory."));
    } catch (const std::exception& error) {
        record_failure(Fault::saying(Cause::error, error.what()));
    }
    leave();
    return true;
}

void Engine::send_messages() {
    if (is_tick_due_.load(std::memory_order_relaxed)) tick();
    if (ops_.has_news()) ops_.post(*control_);
    is_unsent_ = !control_->flush();
    has_backlog_.store(is_unsent_ || inbox_.size() != 0, std::memory_order_relaxed);
}

bool Engine::read_messages() {
    const size_t before = inbox_.size();
    const bool any = control_->read(inbox_);
    for (size_t i = before; i < inbox_.size(); i++) {
        if (inbox_[i].verdict != Verdict::note) continue;
        const std::lock_guard lock(mutex_);
        notes_.emplace_back(inbox_[i].detail);
        has_notes_ = true;
        notes_bell_.ring();
    }
    return any;
}

// A light effort stops at the first batch that needs a transfer. So does a waiter whose op has
// ended, since that transfer may wait for a rank which its op did not need.
void Engine::carry_out_responses(Effort effort) {
    while (inbox_.size() != 0) {
        const Response& first = inbox_[0];
        size_t count = 1;
        if (first.verdict == Verdict::departure) note_departure(Fault::take(first.detail));
        if (first.is_for_an_op()) {
            bool needs_a_transfer = first.verdict == Verdict::transfer;
            for (; count < inbox_.size() && inbox_[count].is_for_an_op() &&
                   inbox_[count].serial == first.serial;
                 count++)
                needs_a_transfer = needs_a_transfer || inbox_[count].verdict == Verdict::transfer;
            if (first.concerns(rank_)) {
                const bool is_done = goal_ != nullptr && is_reached(*goal_);
                if (needs_a_transfer && (effort == Effort::light || is_done)) break;
                executor_.carry_out(inbox_, count);
            }
        }
        inbox_.drop_front(count);
        progress_.ring();
        if (ops_.has_ended_callbacks()) callbacks_.ring();
    }
    has_backlog_.store(is_unsent_ || inbox_.size() != 0, std::memory_order_relaxed);
}

void Engine::note_departure(const Fault& departure) {
    const std::lock_guard lock(mutex_);
    departures_.all |= departure.ranks;
    if (departure.cause == Cause::shut_down) departures_.shut_down |= departure.ranks;
    departures_.ours_was_last =
        departure.ranks == Ranks::only(rank_) && departures_.all.count() == size_;
    if (departure.ranks.has(rank_)) has_departed_ = true;
}

void Engine::tick() {
    is_tick_due_ = false;
    Status status = control_->tick();
    Survey survey;
    if (!ops_.is_idle()) {
        ops_.report_unshared();
        if (const Ranks died = gone() - departures().all; !died.empty())
            ops_.announce(Event::departure, Fault{Cause::died, NOBODY, died}.bytes());
        for (auto& [key, pending] : status.pending)
            if (std::optional<Label> label = ops_.label_of(key);
                label && pending.present.has(rank_))
                survey.unmatched.push_back({std::move(*label), std::move(pending)});
        survey.call_sites = std::move(status.call_sites);
        survey.silent_relays = std::move(status.silent);
        if (!survey.silent_relays.empty()) survey.cut_off = ops_.labels(MOST_LABELS);
    }
    survey.obstacle = control_->obstacle();
    if (const Transfer* transfer = executor_.transfer();
        transfer != nullptr && slow_rank_ != NOBODY)
        survey.transfer = {transfer->serial, transfer->group.ranks, executor_.labels(), slow_rank_};
    slow_rank_ = NOBODY;
    const std::lock_guard lock(mutex_);
    survey_ = std::move(survey);
}

// The messages go on, so that a stall can be reported.
void Engine::wait_for(int rank) {
    if (goal_ != nullptr && goal_->interruption) goal_->interruption();
    check_not_dropped_out();
    slow_rank_ = transport_->blame(rank);
    if (now() > closing_deadline_) throw DroppedOut({Cause::closing, slow_rank_});
    is_tick_due_ = true;
    send_messages();
    read_messages();
    is_tick_due_ = true;  // once the transfer has ended, the survey must not say that it is slow
}

void Engine::check_not_dropped_out() const {
    if (must_leave_) throw DroppedOut(Fault());  // whose fault is on record already
}

std::vector<std::string> Engine::take_notes() {
    const std::lock_guard lock(mutex_);
    has_notes_ = false;
    return std::exchange(notes_, {});
}

void Engine::await_notes(double timeout) {
    notes_bell_.await([this] { return has_notes_ || has_left_; }, timeout);
}

void Engine::expect_notes(bool begins) {
    expecting_notes_ += begins ? 1 : -1;
    if (begins) draw_attention();
}

Survey Engine::survey() const {
    const std::lock_guard lock(mutex_);
    return survey_;
}

Departures Engine::departures() const {
    const std::lock_guard lock(mutex_);
    return departures_;
}

void Engine::report_gone(const Ranks& ranks) {
    const std::lock_guard lock(mutex_);
    reported_gone_ |= ranks;
}

Ranks Engine::gone() const {
    Ranks ranks = control_->gone();
    const std::lock_guard lock(mutex_);
    return ranks |= reported_gone_;
}

void Engine::count_predecessors() {
    const Ranks unconnected = gone();
    const std::lock_guard lock(mutex_);
    if (!departures_.before_ours)
        departures_.before_ours = ((departures_.all | unconnected) - Ranks::only(rank_)).count();
}

void Engine::depart() {
    count_predecessors();
    closing_deadline_ = now() + CLOSING_SECONDS;
    ops_.announce(Event::departure, Fault{Cause::shut_down, NOBODY, Ranks::only(rank_)}.bytes());
    if (waiters_ != 0) control_->wake(Sleeper::waiter);
    while (!wait_for_goal({nullptr, {}}, true) && now() < closing_deadline_) continue;
}

void Engine::record_failure(const Fault& fault) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = fault;
    must_leave_ = true;
}

void Engine::drop_out(const Fault& fault) {
    record_failure(fault);
    if (try_to_drive()) {
        advance(Effort::light);
        stop_driving();
    }
    draw_attention();
}

std::optional<Fault> Engine::failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
}

// Only the driver does this, so no peer takes us for gone while we still write to its buffers.
void Engine::leave() {
    count_predecessors();
    control_->leave();  // first, or the matcher might blame a rank whose transfer we have cut
    transport_->abandon();
    transport_->leave();
    ops_.fail_all(failure().value_or(Fault()));
    recorder_.history().let_go();
    has_left_ = true;
    for (Bell* bell : {&progress_, &callbacks_, &notes_bell_}) bell->ring();
    rouse_background(true);
}

}  // namespace hvdbind
