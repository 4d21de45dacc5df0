// Why no rank ever reads a buffer that is stale or being rewritten:
//
// A step's number is its transfer's serial and a count. It is alike on all members, and each rank
// takes its steps in rising order, whatever the group. A reader uses a buffer only if it bears
// exactly the current number, which the owner stores after the data. The owner refills it only when
// each reader of its last use is gone, or has a `released` at or past that number, which it stores
// after reading.
//
// A number takes two words: the serial's event, and its op together with the count. A rank that
// releases a step stores the second word first, and the others read it last. So they can take a new
// second word for that of the event before, but only once the rank is done with all of that event.
//
// Nobody waits in a circle, as the lowest unfinished step waits for no later one. If a member goes
// before releasing a step, every survivor that waits in that step or a later one of the transfer
// sees so, gives up and releases all of it. The buffers then serve other groups as before.
#include "transport/steps.h"

namespace hvdbind {
namespace {

constexpr int COUNT_BITS = 24;
constexpr double PATIENCE_SECONDS = 0.05;

}  // namespace

Steps::Steps(std::shared_ptr<Arena> arena, std::vector<int> slots)
    : arena_(std::move(arena)), slots_(std::move(slots)) {}

char* Steps::begin(const Transfer& transfer) {
    if (!(transfer.serial == serial_)) {
        serial_ = transfer.serial;
        number_ = {serial_.event, serial_.op << COUNT_BITS};
    }
    std::atomic<int>& cpu = arena_->own_slot().cpu;
    if (const int current = sched_getcpu(); cpu != current) cpu = current;
    Use& use = uses_[next_buffer_];
    for (const int rank : use.readers) {
        if (lost_.has(rank)) continue;
        while (!await(rank, [&] { return has_released(rank, use.number); }) &&
               !arena_->is_gone(slots_[rank]))
            transfer.patience.wait_for(rank);
    }
    number_.step++;
    use.number = number_;
    use.readers = transfer.group.ranks;
    return arena_->buffer(arena_->rank(), next_buffer_);
}

const std::vector<char*>& Steps::swap(const Transfer& transfer) {
    StepNumber& published = arena_->own_slot().buffers[next_buffer_];
    published.event.store(number_.event, std::memory_order_relaxed);
    published.step = number_.step;
    next_buffer_ = (next_buffer_ + 1) % BUFFERS;
    wake(transfer.group);
    const std::vector<int>& ranks = transfer.group.ranks;
    if (!lost_.empty() &&
        std::any_of(ranks.begin(), ranks.end(), [&](int r) { return lost_.has(r); }))
        check_for_loss(transfer);
    buffers_.clear();
    for (const int rank : ranks) {
        int index = -1;
        while (!await(rank, [&] { return (index = find_buffer(rank)) >= 0; })) {
            check_for_loss(transfer);
            transfer.patience.wait_for(rank);
        }
        buffers_.push_back(arena_->buffer(slots_[rank], index));
    }
    return buffers_;
}

void Steps::release(const Transfer& transfer) {
    StepNumber& released = arena_->own_slot().released;
    released.step = number_.step;
    if (released.event.load(std::memory_order_relaxed) != number_.event)
        released.event = number_.event;
    wake(transfer.group);
}

// The second words are compared modulo 2^64, so that they may wrap.
bool Steps::has_released(int rank, Number number) const {
    const StepNumber& released = slot_of(rank).released;
    const uint64_t event = released.event;
    if (event != number.event) return event > number.event;
    return static_cast<int64_t>(released.step - number.step) >= 0;
}

int Steps::find_buffer(int rank) const {
    for (size_t index = 0; index < BUFFERS; index++) {
        const StepNumber& published = slot_of(rank).buffers[index];
        if (published.step == number_.step && published.event == number_.event)
            return static_cast<int>(index);
    }
    return -1;
}

// Spinning for a peer that is on our own core would only keep it from running.
template <class Condition>
bool Steps::await(int rank, Condition holds) const {
    if (holds()) return true;
    const Spinning& spinning = arena_->spinning();
    const bool spins = spinning.is_crowded || slot_of(rank).cpu != arena_->own_slot().cpu;
    return (spins && arena_->spin_until(holds, spinning.seconds)) ||
           arena_->own_slot().news.await(holds, PATIENCE_SECONDS);
}

void Steps::check_for_loss(const Transfer& transfer) {
    for (const int rank : transfer.group.ranks) {
        if (!arena_->is_gone(slots_[rank]) || has_released(rank, number_)) continue;
        lost_.add(rank);
        number_.step |= (uint64_t{1} << COUNT_BITS) - 1;
        release(transfer);
        throw RankLost(rank);
    }
}

void Steps::wake(const Group& group) const {
    for (const int rank : group.ranks)
        if (rank != group.own_rank()) slot_of(rank).news.ring();
}

}  // namespace hvdbind
