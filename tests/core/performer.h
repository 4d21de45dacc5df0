// One thread of a rank, which runs a program. How it submits and waits is up to chance.
#pragma once

#include "call.h"
#include "threads.h"

namespace hvdbind::tests {

struct Outcome {
    std::optional<Fault> fault;
    Tensors results;
};

// What one rank has made of a round.
struct Performance {
    std::map<size_t, Outcome> steps;  // by index. A join comes after the last
    Cells memory;
};

class Performer {
  public:
    // Each of a rank's threads has its own `name`, which is empty if there is only one.
    Performer(Engine& engine, std::string name, uint64_t seed)
        : engine_(engine), name_(std::move(name)), chance_(seed) {
        join_.kind = join_.motion = Kind::join;
        join_.members = range(engine.size());
        join_.roles[engine.rank()] = {};
    }

    void perform(const Program& program) {
        rounds_.resize(program.size());
        for (size_t i = 0; i < program.size(); i++) perform(program[i], rounds_[i]);
        for (Flight& flight : abandoned_) land(flight);
    }

    const std::vector<Performance>& rounds() const { return rounds_; }

    // Any thread may ask.
    size_t submitted() const { return submitted_.load(std::memory_order_relaxed); }

  private:
    struct Flight {
        std::unique_ptr<Call> call;
        Outcome* outcome;
    };

    // The rounds use the same names again, as the steps of a training loop do.
    void perform(const Round& round, Performance& own) {
        Cells memory = round.before[engine_.rank()];
        std::vector<int> order = range(static_cast<int>(round.steps.size()));
        if (round.is_shuffled) chance_.shuffle(order);
        std::vector<Flight> flights;
        for (const int index : order) {
            const Step& step = round.steps[index];
            if (step.roles.count(engine_.rank()) == 0) continue;
            const bool gives_up = step.flaw == Flaw::abandonment && step.culprit == engine_.rank();
            const bool blocks = gives_up || (!round.is_shuffled && chance_.one_in(4));
            auto call = submit(step, name_ + std::to_string(index), memory, blocks);
            if (gives_up) abandon(*call);
            for (const Slice& slice : step.roles.at(engine_.rank()).inputs)
                if (gives_up && !round.shares_memory) slice.write(memory, Cells(slice.cells));
            if (blocks && !gives_up) wait(*call);
            (gives_up ? abandoned_ : flights).push_back({std::move(call), &own.steps[index]});
        }
        if (round.ends_in_join) {
            flights.push_back({submit(join_, "", memory, true), &own.steps[round.steps.size()]});
            wait(*flights.back().call);
        }
        chance_.shuffle(flights);
        for (Flight& flight : flights) land(flight);
        for (const Flight& flight : flights)
            if (!flight.outcome->fault) flight.outcome->results = flight.call->results(memory);
        own.memory = memory;  // a copy, so that a late use of the original is noticed
    }

    std::unique_ptr<Call> submit(const Step& step, const std::string& name, Cells& memory,
                                 bool blocks) {
        dawdle();
        auto call = std::make_unique<Call>(engine_, step, name, memory);
        call->is_blocking = blocks;
        if (!chance_.one_in(4)) call->reserve_results();
        if (!engine_.submit(*call)) throw std::logic_error("the name " + name + " is taken");
        submitted_.fetch_add(1, std::memory_order_relaxed);
        if (blocks && chance_.one_in(2)) engine_.post_now();
        return call;
    }

    // Now and then for longer than a waiter waits at a time.
    void dawdle() {
        if (chance_.one_in(6)) sleep_for_microseconds(chance_.below(2000));
        if (chance_.one_in(1500)) sleep_for_microseconds(120'000);
    }

    void abandon(Call& call) {
        if (chance_.one_in(2)) engine_.hurry(call, true);
        if (chance_.one_in(2)) sleep_for_microseconds(chance_.below(3000));
        engine_.abandon(call, true);
        call.free_results();
    }

    // No program has a deadlock, so telling the matcher of a wait must never fail an op.
    void wait(const Call& call) {
        if (engine_.hurry(call, true)) return;
        const bool declares = chance_.one_in(3);
        Waiting note;
        note.site = "a line";
        if (declares) engine_.declare_waiting(note, name_.empty() ? &call : nullptr);
        for (bool is_first_try = true; !engine_.wait(call, is_first_try, {}); is_first_try = false)
            engine_.survey();
        if (declares) engine_.declare_waiting({}, nullptr);
    }

    // The last two ways leave all work to other threads.
    void land(Flight& flight) {
        Call& call = *flight.call;
        const auto poll = [](auto holds) {
            while (!holds()) sleep_for_microseconds(300);
        };
        switch (chance_.below(5)) {
        default: wait(call); break;
        case 0: poll([&] { return engine_.hurry(call, false); }); break;
        case 1: poll([&] { return call.has_ended(); }); break;
        case 2:
            if (engine_.ask_for_callback(call)) poll([&] { return call.is_called_back.load(); });
        }
        engine_.note_end_seen();
        engine_.forget(call);
        if (call.fault) flight.outcome->fault = *call.fault;
    }

    Engine& engine_;
    const std::string name_;
    Chance chance_;
    Step join_;
    std::vector<Performance> rounds_;
    std::vector<Flight> abandoned_;  // which may outlast their rounds
    std::atomic<size_t> submitted_{0};
};

}  // namespace hvdbind::tests
