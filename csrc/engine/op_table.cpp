#include "engine/op_table.h"

namespace hvdbind {
namespace {

bool is_the_programs(const Op& op) { return !op.is_refusal && !op.is_abandoned; }

const TensorPlan& plan_of(const Buffer& buffer) {
    return buffer.op->plan->tensors[&buffer - buffer.op->buffers.data()];
}

void check_memory(Buffer& buffer) {
    if (buffer.input.refresh()) return;
    // The peers count on our data by now, so this rank cannot stay in the job.
    const Op& op = *buffer.op;
    throw DroppedOut({Cause::resized,
                      NOBODY,
                      {},
                      std::string(op.name()),
                      KIND_NAMES[static_cast<size_t>(op.plan->kind)]});
}

// The lock makes the two steps one.
void add(std::atomic<size_t>& count, int change) {
    count.store(count.load(std::memory_order_relaxed) + change, std::memory_order_release);
}

}  // namespace

bool OpTable::submit(Op& op) {
    op.hash = hash_of(op.key);
    if (op.plan->is_named && !op.is_blocking && !op.is_refusal)
        op.name_taken_until = now() + NAME_TAKEN_SECONDS;
    const std::lock_guard lock(mutex_);
    if (!failure_ && !take_name(op)) return false;
    op.sequence = ++last_sequence_;
    op.ends_seen = ends_seen();
    add(in_flight_, 1);
    recorder_.note(Activity::op, false, op);
    if (failure_) {
        end(op, std::make_unique<Fault>(*failure_));
        return true;
    }
    retract_waiting();
    sharing_.claim(op);
    // After a join the other ranks would run the held ops without us.
    if (op.plan->kind == Kind::join && held_ != 0 && held_join_ == nullptr) {
        held_join_ = &op;
        op.blockers++;
    }
    if (op.blockers == 0) {
        queue(op);
    } else {
        held_++;
        overtaking_.note_held(op);
    }
    return true;
}

bool OpTable::take_name(Op& op) {
    Op* holder = ops_.find(op.key, op.hash);
    if (holder != nullptr && holder->has_ended()) {
        const bool is_unseen = holder->ends_seen == ends_seen();
        if (is_the_programs(op) && is_unseen && now() < holder->name_taken_until) return false;
        ops_.erase(*holder);
        std::exchange(holder, nullptr)->is_in_table = false;
    }
    if (holder == nullptr) {
        ops_.insert(op);
        op.is_in_table = true;
        return true;
    }
    while (holder->successor != nullptr) holder = holder->successor;
    if (is_the_programs(op) && is_the_programs(*holder)) return false;
    holder->successor = &op;
    op.blockers++;
    return true;
}

void OpTable::forget(Op& op) {
    if (op.name_taken_until == 0) return;
    const std::lock_guard lock(mutex_);
    if (std::exchange(op.is_in_table, false)) ops_.erase(op);
}

void OpTable::queue(Op& op) {
    op.move_to(State::queued);
    outbox_.push_back({&op, nullptr});
    has_news_.store(true, std::memory_order_release);
    if (op.is_explaining) return;
    overtaking_.note_queued(op, [this](const Op& each) { notify(Event::caught_up, each.key, {}); });
}

// Queuing one op may free others. They go in the order of submission.
void OpTable::queue_freed() {
    const auto is_later = [](const Op* a, const Op* b) { return a->sequence > b->sequence; };
    for (size_t in_heap = 0;;) {
        if (freed_.empty() && held_ == 1 && held_join_ != nullptr && held_join_->blockers != 0) {
            Op* join = std::exchange(held_join_, nullptr);
            if (--join->blockers == 0) freed_.push_back(join);
        }
        if (freed_.empty()) return;
        while (in_heap < freed_.size())
            std::push_heap(freed_.data(), freed_.data() + ++in_heap, is_later);
        std::pop_heap(freed_.begin(), freed_.end(), is_later);
        Op& op = *freed_.back();
        freed_.pop_back();
        in_heap--;
        held_--;
        queue(op);
        sharing_.note_queued(op, freed_);
    }
}

bool OpTable::abandon(Op& op) {
    const std::lock_guard lock(mutex_);
    if (op.has_ended() || op.is_abandoned) return true;
    if (op.state() == State::moving) return false;
    const bool may_run = op.state() == State::posted && !op.is_explaining;
    for (Buffer& buffer : op.buffers) {
        if (may_run && op.assistant == nullptr) copy_input(buffer);
        buffer.input = {};
        buffer.reserved = nullptr;
        buffer.reserved_bytes = 0;
    }
    op.is_abandoned = true;
    retract_waiting();
    if (may_run) {
        notify(Event::withdrawal, op.key, {});
    } else if (!op.is_explaining) {
        op.is_refusal = true;
    }
    const bool was_blocked = op.blockers != 0;
    sharing_.release(op, freed_);
    const bool is_freed = std::find(freed_.begin(), freed_.end(), &op) != freed_.end();
    if (was_blocked && op.blockers == 0 && !is_freed) freed_.push_back(&op);
    queue_freed();
    return true;
}

bool OpTable::ask_for_callback(Op& op) {
    const std::lock_guard lock(mutex_);
    if (op.has_ended()) return false;
    if (!std::exchange(op.wants_callback, true)) callbacks_++;
    return true;
}

std::vector<Op*> OpTable::take_ended() {
    const std::lock_guard lock(mutex_);
    has_ended_callbacks_ = false;
    return std::exchange(ended_, {});
}

void OpTable::announce(Event event, View text) {
    const std::lock_guard lock(mutex_);
    notify(event, {}, text);
}

void OpTable::notify(Event event, View key, View text) {
    if (failure_) return;
    outbox_.push_back(
        {nullptr, std::make_unique<Notice>(Notice{event, std::string(key), std::string(text)})});
    has_news_ = true;
}

// A held op could yet be posted, so a rank that has one is not blocked for certain.
void OpTable::declare_waiting(Waiting note, const Op* blocker) {
    const std::lock_guard lock(mutex_);
    is_declared_blocked_ = blocker != nullptr && blocker->state() == State::posted && held_ == 0;
    if (is_declared_blocked_) note.key = View(blocker->key);
    notify(Event::waiting, {}, note.bytes());
}

void OpTable::retract_waiting() {
    if (std::exchange(is_declared_blocked_, false)) notify(Event::waiting, {}, Waiting().bytes());
}

// Small data goes with its requests, which saves a transfer. More is better fused into one.
void OpTable::post(Control& control) {
    const std::lock_guard lock(mutex_);
    size_t payload_bytes = 0;
    for (const Item& item : outbox_)
        if (item.op != nullptr && item.op->plan->can_carry)
            payload_bytes += item.op->plan->payload_bytes;
    const bool with_data = outbox_.size() == 1 || payload_bytes <= control.payload_limit(1);
    for (const auto& [op, notice] : outbox_) {
        if (op != nullptr) {
            op->is_explaining ? post_explanation(*op, control)
                              : post_request(*op, with_data, control);
            op->move_to(State::posted);
            continue;
        }
        Request request;
        request.event = notice->event;
        request.key = notice->key;
        request.text = notice->text;
        control.post(request);
    }
    outbox_.clear();
    has_news_.store(false, std::memory_order_relaxed);
}

void OpTable::post_request(Op& op, bool with_data, Control& control) {
    const Plan& plan = *op.plan;
    Request request;
    request.kind = plan.kind;
    request.key = op.key;
    if (op.is_refusal) {
        request.flags = REFUSED;
        if (op.fault) request.text = op.fault->text;
        return control.post(request);
    }
    request.plan = plan.id;
    request.flags = op.flags;
    request.sharers = (op.flags & SHARES_MEMORY) != 0 ? 1 : 0;
    request.shares = op.shares.empty() ? plan.share : op.shares;
    request.is_combinable = plan.is_combinable;
    if (plan.is_combinable) {
        request.dtype = plan.tensors.front().how.dtype;
        request.op = plan.tensors.front().how.op;
    }
    if (with_data && plan.can_carry && (op.flags & (ASSISTED | SHARES_MEMORY)) == 0) {
        data_.clear();
        char* next =
            plan.payload_bytes != 0 ? Parcel::put(data_, rank_, plan.payload_bytes) : nullptr;
        for (size_t i = 0; next != nullptr && i < op.buffers.size();
             next += plan.tensors[i++].bytes) {
            Buffer& buffer = op.buffers[i];
            if (buffer.is_copied) {
                copy_bytes(next, buffer.copy.data(), buffer.copy.size());
                continue;
            }
            check_memory(buffer);
            buffer.input.pack(next, plan.tensors[i].bytes);
        }
        request.carried = 1;
        request.data = data_;
    }
    control.post(request);
}

// The first rank of each plan tells the others its signature, under a key that holds the op's own.
void OpTable::post_explanation(const Op& op, Control& control) {
    Ranks present;
    data_.clear();
    for (const Fault& faction : op.fault->parts) {
        present |= faction.ranks;
        const View signature = op.plan->signature;
        if (faction.rank == rank_)
            copy_bytes(Parcel::put(data_, rank_, signature.size()), signature.data(),
                       signature.size());
    }
    Bytes key;
    Key::put_prefix(key, present, Kind::explanation);
    key.append(op.key);
    Request request;
    request.kind = Kind::explanation;
    request.key = key;
    request.shares = data_;
    control.post(request);
}

// This only ends a rare circle, in which two ops each wait for a held op that waits for the other.
// So it is enough to look at each tick.
void OpTable::report_unshared() {
    const std::lock_guard lock(mutex_);
    ops_.for_each([this](Op& op) {
        if (op.state() != State::posted || op.is_refusal || op.is_explaining) return;
        if ((op.flags & SHARES_MEMORY) == 0 || sharing_.follows_a_writer(op)) return;
        op.flags &= ~SHARES_MEMORY;
        notify(Event::unshared, op.key, {});
    });
}

Op& OpTable::find(const Response& response) {
    const Key key(response.key);
    const bool is_explanation = key.scope == Kind::explanation;
    const std::lock_guard lock(mutex_);
    Op* op = ops_.find(is_explanation ? key.name : View(response.key));
    require(op != nullptr && op->state() == State::posted && op->is_explaining == is_explanation,
            "a response is for no op of this rank");
    require(!op->is_refusal || response.verdict == Verdict::fault, "a refused op was to run");
    return *op;
}

void OpTable::copy_input(Buffer& buffer) const {
    if (buffer.is_copied) return;
    check_memory(buffer);
    const size_t bytes = plan_of(buffer).bytes;
    buffer.input.pack(buffer.copy.reset(bytes), bytes);
    buffer.is_copied = true;
}

// From here on nobody but the driver touches the op's buffers.
void OpTable::begin_moving(Op& op) {
    readers_.clear();
    {
        const std::lock_guard lock(mutex_);
        op.move_to(State::moving);
        if (op.plan->in_place) sharing_.take_earlier_readers(op, readers_);
        for (Buffer* reader : readers_)
            if (reader->op->assistant == nullptr) copy_input(*reader);
    }
    for (const Buffer* reader : readers_)
        if (const auto& assistant = reader->op->assistant)
            assistant->save(reader - reader->op->buffers.data());
    if (op.assistant != nullptr) return;
    for (Buffer& buffer : op.buffers) {
        if (!buffer.is_copied) check_memory(buffer);
        if (buffer.input.layout || op.overlaps_itself) copy_input(buffer);
    }
}

void OpTable::begin_explaining(Op& op, Fault mismatch) {
    const std::lock_guard lock(mutex_);
    op.fault = std::make_unique<Fault>(std::move(mismatch));
    op.is_explaining = true;
    queue(op);
    // It will never run, and a later writer may run before the second round ends.
    sharing_.release(op, freed_);
    queue_freed();
}

void OpTable::finish(Op& op, std::unique_ptr<Fault> fault) {
    const std::lock_guard lock(mutex_);
    sharing_.release(op, freed_);
    overtaking_.note_ended(op);
    pass_name_on(op);
    end(op, std::move(fault));
    if (held_ != 0) queue_freed();
}

void OpTable::pass_name_on(Op& op) {
    if (op.successor == nullptr && op.name_taken_until != 0) return;
    ops_.erase(op);
    op.is_in_table = false;
    if (op.successor == nullptr) return;
    ops_.insert(*op.successor);
    op.successor->is_in_table = true;
    if (--op.successor->blockers == 0) freed_.push_back(op.successor);
}

// The owner may free the op as soon as its state says so.
void OpTable::end(Op& op, std::unique_ptr<Fault> fault) {
    op.fault = std::move(fault);
    recorder_.note(Activity::op, true, op);
    add(in_flight_, -1);
    if (op.wants_callback) {
        callbacks_--;
        ended_.push_back(&op);
        has_ended_callbacks_ = true;
    }
    op.move_to(op.fault ? State::failed : State::done);
}

void OpTable::fail_all(const Fault& fault) {
    const std::lock_guard lock(mutex_);
    failure_ = fault;
    sharing_ = {};
    overtaking_ = {};
    outbox_.clear();
    has_news_ = false;
    std::vector<Op*> unended;
    ops_.for_each([&](Op& holder) {
        ops_.erase(holder);
        holder.is_in_table = false;
        if (holder.has_ended()) return;
        for (Op* op = &holder; op != nullptr; op = op->successor) unended.push_back(op);
    });
    for (Op* op : unended) end(*op, std::make_unique<Fault>(fault));
}

std::optional<Label> OpTable::label_of(View key) {
    const std::lock_guard lock(mutex_);
    const Op* op = ops_.find(key);
    if (op == nullptr || op->state() != State::posted || op->is_refusal) return std::nullopt;
    return Label(*op);
}

std::vector<Label> OpTable::labels(size_t most) {
    const std::lock_guard lock(mutex_);
    std::vector<Label> labels;
    ops_.for_each([&](const Op& op) {
        if (labels.size() < most && !op.has_ended()) labels.emplace_back(op);
    });
    return labels;
}

}  // namespace hvdbind
