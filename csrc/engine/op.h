// This rank's side of one op: its memory, its state and in the end its outcome.
//
// The submitter fills an op in, owns it, and keeps it alive until it has ended. In between it
// belongs to the OpTable, and any thread may ask only `has_ended`. Then it is the owner's again.
#pragma once

#include <atomic>
#include <memory>

#include "base/table.h"
#include "engine/memory.h"
#include "engine/plan.h"
#include "transport/transport.h"

namespace hvdbind {

struct Op;

// One tensor of an op.
struct Buffer {
    Op* op = nullptr;
    TensorMemory input;
    Bytes copy;  // of the input, which then stands in for it

    // The result goes to the submitter's memory if that has just the right size, and else to ours.
    char* reserved = nullptr;
    size_t reserved_bytes = 0;
    Bytes unreserved;
    size_t result_bytes = 0;
    uint64_t result_rows = 0;  // where they depend on the other members

    Extent claim;  // on memory that other ops may use too
    bool is_claimed = false;
    bool is_copied = false;
};

// Handles the tensors that only Python can reach, such as those on a GPU. The driver calls it.
class Assistant {
  public:
    virtual ~Assistant() = default;

    // Returns true if it has moved the data itself. Otherwise it has set each buffer's `input` and
    // `reserved` to host memory.
    virtual bool move(Op& op, const Transfer& transfer, const std::vector<Share>& shares) = 0;

    virtual void deliver() = 0;

    // Copies an input, which a later op is about to overwrite.
    virtual void save(size_t index) = 0;
};

enum class State : uint8_t {
    held,    // behind an earlier op that uses its name or its memory
    queued,  // for the driver to post
    posted,
    moving,
    done,
    failed,
};

struct Op : Keyed {
    const Plan* plan = nullptr;
    std::vector<Buffer> buffers;
    std::unique_ptr<Assistant> assistant;
    Bytes shares;                // this rank's, and once it has ended those of all members
    uint8_t flags = 0;           // likewise
    bool is_blocking = false;    // the submitter waits at once
    bool is_refusal = false;     // it stands for an op that could not be submitted, for `fault`
    bool has_timed_out = false;  // always the owner's, like `limit_seconds`

    int last_rank = 0;  // the member whose request came last
    std::unique_ptr<Fault> fault;
    float limit_seconds = 0;

    // The rest is the OpTable's.
    uint32_t blockers = 0;
    uint64_t sequence = 0;
    Op* successor = nullptr;  // which waits for the same key
    double name_taken_until = 0;
    uint64_t ends_seen = 0;  // by the program, when it was submitted
    bool is_abandoned = false;
    bool is_explaining = false;  // it is in a second round, about the mismatch in `fault`
    bool overlaps_itself = false;
    bool wants_callback = false;
    bool is_in_table = false;

    State state() const { return state_.load(std::memory_order_relaxed); }
    bool has_ended() const { return state_ >= State::done; }

    // All legal moves stand here.
    void move_to(State next) {
        const State from = state();
        const bool is_next = static_cast<int>(next) == static_cast<int>(from) + 1;
        const bool is_second_round = from == State::posted && next == State::queued;
        if (from >= State::done || !(is_next || is_second_round || next == State::failed))
            throw std::logic_error("an op has made an illegal move");
        next >= State::done ? state_.store(next) : state_.store(next, std::memory_order_relaxed);
    }

    // Makes it as new, but keeps what it has allocated. It must have ended, or never have begun.
    void reset(const Plan& new_plan);

    View name() const { return View(key).substr(plan->key_prefix.size()); }

    // A receiver has an assistant in case its message comes from a GPU.
    bool is_assisted() const { return assistant != nullptr && (flags & ASSISTED) != 0; }

  private:
    std::atomic<State> state_{State::held};
};

inline void Op::reset(const Plan& new_plan) {
    plan = &new_plan;
    key.assign(plan->key_prefix);
    buffers.clear();
    buffers.resize(plan->tensors.size());
    for (Buffer& buffer : buffers) buffer.op = this;
    assistant.reset();
    flags = plan->flags;
    shares.clear();
    fault.reset();
    is_blocking = is_refusal = is_abandoned = is_explaining = false;
    overlaps_itself = wants_callback = is_in_table = false;
    blockers = 0;
    successor = nullptr;
    name_taken_until = 0;
    state_.store(State::held, std::memory_order_relaxed);
}

}  // namespace hvdbind
