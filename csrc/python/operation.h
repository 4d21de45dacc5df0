// hvdbind._native.Plan and Handle: the core's plans and ops, with the framework's tensors that they
// stand for. The GIL guards all that is here, apart from the core's own records.
#pragma once

#include "python/engine.h"
#include "python/torch_reader.h"

namespace hvdbind::python {

// The results that an op is taken to have. Where those depend on the other members, they are the
// ones that the plan's last op had. The core can then write them in place, without the GIL.
struct Expectation {
    struct Result {
        Ref spec;
        Ref shape;
        size_t bytes;
        uint64_t rows;
        mutable Ref prototype{};  // for the torch reader
    };

    std::vector<Result> results;
    std::string header;  // of the root's tensor, where only the root knows that
};

struct PlanOwner {
    explicit PlanOwner(Arguments arguments);

    Ref start(Arguments arguments);
    Ref refuse(Arguments arguments);

    bool has_open_shapes() const { return core.motion > Kind::broadcast; }
    void expect(PyObject* specs, std::string header);

    const Ref owner;
    EngineOwner& engine;
    const Ref description;  // the engine's Python side of it
    const Ref framework;
    const TorchReader* reader = nullptr;
    Plan core;
    Share share;
    std::string header;
    bool is_assisted;      // whatever its tensors are
    bool may_be_assisted;  // as a receiver, in case the message comes from a GPU
    bool reserves_early;   // results whose shapes are open
    std::shared_ptr<const Expectation> expected;
};

class Operation {
  public:
    // The op's name goes at the end of its key, after this and before `start`.
    void begin(Ref plan);

    // `addresses` is null, or has what the torch reader has found for each tensor. It raises only
    // if the op was not submitted.
    void start(PyObject* tensors, char* const* addresses, bool is_blocking);

    // For a blocking message that goes from or to memory which stands for no tensor. A receiver's
    // is used only if the message has just that size. It has no results to collect.
    void start_in(char* memory, size_t bytes);

    bool poll();
    void await_end();
    Ref wait() { return await_end(), collect(); }
    View root_header() const;  // once it has ended

    // Once that time has passed, a wait abandons the op and raises. Every later one raises too.
    void limit(double seconds);  // before any wait
    bool is_overdue() const;     // needs no GIL
    [[noreturn]] void time_out();

    bool is_in_flight() const { return is_submitted_ && !op.has_ended(); }
    PlanOwner& plan() const { return Object<PlanOwner>::of(plan_); }
    void submit();
    void abandon_if_never_awaited();

    void clear();
    void drop_plan() { plan_ = {}; }

    Op op;

  private:
    struct Held {
        Ref tensor;  // the caller's
        Ref memory;  // keeps its values where the core reads them: a view, a copy or a storage
        Ref result;
        char* delivered_at = nullptr;  // the tensor's address when it got its result in place
    };

    bool take_read(char* const* addresses);
    void take_through_adapter(PyObject* tensors);
    bool locate(size_t index);
    void take_assistant(PyObject* tensors, bool is_certain);
    void reserve_results();
    Ref allocate(size_t index, bool is_at_start) const;
    char* address_of(PyObject* tensor) const;
    void use_the_wait();
    void hold_storages();
    void abandon();

    Ref collect();
    void learn_shapes();
    Ref collect_new(size_t index);
    Ref collect_in_place(size_t index);
    Ref received_rows() const;

    Ref plan_;
    Ref tensors_;  // a blocking call's list, until autograd has heard of the writes
    std::vector<Held> held_;
    std::shared_ptr<const Expectation> expected_;
    Ref staging_;  // which the op's assistant calls
    Ref results_;
    uint32_t deadline_ = 0;  // in tenths of a running second, since ops may be many. 0 for none.
    bool is_submitted_ = false;
    bool is_abandoned_ = false;
    bool is_read_ = false;        // by the torch reader
    bool may_have_moved_ = true;  // since other code has run meanwhile
};

// Gives an operation back to its engine when it goes.
class Handle {
  public:
    explicit Handle(const Ref& plan);
    Handle(Handle&& other) = default;
    ~Handle();

    Operation* operator->() const { return operation_.get(); }

    Ref poll(Arguments /*arguments*/) { return boolean(operation_->poll()); }
    Ref wait(Arguments /*arguments*/) { return operation_->wait(); }
    Ref limit(Arguments arguments) { return operation_->limit(to_real(arguments[0])), none(); }
    Ref when_done(Arguments arguments);
    Ref is_flagged(Arguments /*arguments*/) const { return boolean((ended().flags & MARKED) != 0); }
    Ref last_rank(Arguments /*arguments*/) const { return number(ended().last_rank); }
    Ref root_header(Arguments arguments) const;

  private:
    const Op& ended() const;

    std::unique_ptr<Operation> operation_;
};

}  // namespace hvdbind::python
