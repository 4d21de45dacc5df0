#include "python/engine.h"

#include <pthread.h>

#include "control/host_control.h"
#include "control/tree_control.h"
#include "python/operation.h"
#include "python/records.h"
#include "transport/network.h"

namespace hvdbind::python {
namespace {

constexpr size_t MOST_SPARE_OPERATIONS = 256;

int forks = 0;  // between the process that loaded the module and this one
PyObject* rank_lost_type = nullptr;

unsigned long this_thread() { return static_cast<unsigned long>(pthread_self()); }

struct ArenaOwner {
    explicit ArenaOwner(Arguments arguments) {
        const int rank = to_int(arguments[1]);
        const int size = to_int(arguments[2]);
        const Spinning spinning{is_true(arguments[3]), to_real(arguments[4])};
        if (rank < 0 || rank >= size || size > MOST_RANKS_ON_A_HOST)
            raise(PyExc_ValueError, "a host has no place for that rank");
        arena = std::make_shared<Arena>(map_file(to_int(arguments[0]), rank, size), rank, size,
                                        spinning);
    }

    Ref leave(Arguments /*arguments*/) const { return arena->leave(), none(); }

    std::shared_ptr<Arena> arena;
};

// Gloo or MPI, by way of a transports.Carrier.
class Carrier final : public Library {
  public:
    Carrier(EngineOwner& engine, Ref carrier)
        : engine_(engine),
          carrier_(std::move(carrier)),
          can_sum_(is_true(attribute(carrier_, "can_sum"))) {}

    bool can_sum() const override { return can_sum_; }

    void start(const std::vector<Part>& sends, const std::vector<Part>& receives) override {
        const auto convert = [](const Part& part) {
            return tuple({number(part.peer), memory_view(part.address, part.bytes)});
        };
        engine_.call_back(
            [&] { call_method(carrier_, "start", list(sends, convert), list(receives, convert)); });
    }

    void start_sum(char* address, size_t bytes, Dtype dtype) override {
        const char* name = DTYPE_NAMES.at(static_cast<size_t>(dtype));
        engine_.call_back(
            [&] { call_method(carrier_, "start_sum", memory_view(address, bytes), text(name)); });
    }

    bool finish() override {
        return engine_.call_back([&] { return is_true(call_method(carrier_, "finish")); });
    }

    void begin(const Group& group, Serial serial) override {
        engine_.call_back([&] {
            call_method(carrier_, "begin", as_tuple(numbers(group.ranks)), to_python(serial));
        });
    }

    void end() override {
        engine_.call_back([&] { call_method(carrier_, "end"); });
    }

    int recover() override {
        return engine_.call_back([&] { return to_int(call_method(carrier_, "recover")); });
    }

    // This rank is leaving already, so there is nothing to do about a further error.
    void abandon() override {
        with_gil([&] {
            const PyObject* result = guarded([&] { return call_method(carrier_, "abandon"); });
            result != nullptr ? Py_DecRef(const_cast<PyObject*>(result))
                              : PyErr_WriteUnraisable(carrier_);
        });
    }

    int blame() override {
        return engine_.call_back([&] {
            const Ref rank = call_method(carrier_, "blame");
            return rank == Py_None ? NOBODY : to_int(rank);
        });
    }

  private:
    EngineOwner& engine_;
    const Ref carrier_;
    const bool can_sum_;
};

}  // namespace

EngineOwner::EngineOwner(Arguments arguments)
    : forks_(forks), wording_(Ref::to(arguments[2])), has_network_(arguments[4] != Py_None) {
    const int rank = to_int(arguments[0]);
    const int size = to_int(arguments[1]);
    std::shared_ptr<Arena> arena;
    if (arguments[3] != Py_None || !has_network_)
        arena = Object<ArenaOwner>::of(arguments[3]).arena;
    if (!has_network_) {
        core_ = std::make_unique<Engine>(rank, size, std::make_unique<HostControl>(arena),
                                         std::make_unique<SharedMemory>(arena));
        return;
    }
    const auto field = [&](const char* name) { return attribute(arguments[4], name); };
    core_ = std::make_unique<Engine>(
        rank, size,
        std::make_unique<TreeControl>(to_int(field("link")), to_string(field("relay_host")), rank,
                                      size, to_real(field("tick_seconds"))),
        std::make_unique<Network>(std::make_unique<Carrier>(*this, field("carrier")),
                                  to_vector(field("hosts"), to_int), arena, rank,
                                  to_size(field("fusion_bytes"))));
}

EngineOwner::~EngineOwner() {
    if (is_inherited()) static_cast<void>(core_.release());  // NOLINT(bugprone-unused-return-value)
}

bool EngineOwner::is_inherited() const { return forks_ != forks; }

void EngineOwner::fail_in_the_core() {
    const Caught caught;
    if (core_error_) std::rethrow_exception(std::exchange(core_error_, nullptr));
    if (caught.is(rank_lost_type)) throw RankLost(NOBODY);
    try {
        const bool is_waiting =
            std::any_of(waiters_.begin(), waiters_.end(),
                        [](const Waiter& each) { return each.thread == this_thread(); });
        if (is_waiting && !is_true(call_method(wording_, "is_ours", caught.value())))
            raised_.insert_or_assign(this_thread(), caught);
        throw DroppedOut(
            Fault::saying(Cause::error, to_string(call_method(wording_, "cause", caught.value()))));
    } catch (const Raised&) {
        PyErr_Clear();
        throw DroppedOut(Fault::saying(Cause::error, "an exception has ended a transfer."));
    }
}

std::unique_ptr<Operation> EngineOwner::new_operation() {
    if (spare_.empty()) return std::make_unique<Operation>();
    std::unique_ptr<Operation> operation = std::move(spare_.back());
    spare_.pop_back();
    return operation;
}

// Freeing a Python object may run any code, so nothing is freed while a list here is changing.
void EngineOwner::retire(std::unique_ptr<Operation> operation) {
    if (is_inherited()) return static_cast<void>(operation.release());
    if (operation->is_in_flight()) return unended_.push_back(std::move(operation));
    const Ref self = Object<EngineOwner>::holding(*this);
    core_->forget(operation->op);
    if (has_network_ && operation->op.state() == State::failed && core_->failure()) {
        operation->drop_plan();
        return kept_.push_back(std::move(operation));
    }
    operation->clear();
    if (spare_.size() < MOST_SPARE_OPERATIONS) spare_.push_back(std::move(operation));
}

Ref EngineOwner::sweep(Arguments /*arguments*/) {
    for (std::unique_ptr<Operation>& operation : std::exchange(unended_, {}))
        retire(std::move(operation));
    std::vector<Ref> overdue;
    for (auto& [op, callbacks] : callbacks_)
        if (Object<Handle>::of(callbacks.handle)->is_overdue())
            for (Ref& function : std::exchange(callbacks.functions, {}))
                overdue.push_back(std::move(function));
    return list(overdue, [](const Ref& function) { return function; });
}

void EngineOwner::wait(Operation& operation) {
    const Op& op = operation.op;
    const auto check_signals = [] {
        if (or_sleep_for_ever(PyErr_CheckSignals) != 0) throw Raised();
    };
    const Engine::Interruption interruption = [&] {
        if (syscall(SYS_gettid) == getpid()) call_back(check_signals);  // no other thread gets any
        if (operation.is_overdue()) call_back([&] { operation.time_out(); });
    };
    waiters_.push_back({this_thread(), &op});
    core_->recorder().note(Activity::waiting, false, op);
    const OnExit stop_waiting([&] {
        core_->recorder().note(Activity::waiting, true, op);
        waiters_.erase(std::find_if(waiters_.begin(), waiters_.end(), [&](const Waiter& each) {
            return each.thread == this_thread() && each.op == &op;
        }));
    });
    for (bool is_first_try = true;; is_first_try = false) {
        if (operation.is_overdue()) operation.time_out();
        bool has_ended = false;
        try {
            has_ended = without_gil([&] { return core_->wait(op, is_first_try, interruption); });
        } catch (const Reentered&) {
            raise_from("reentered");
        }
        if (!raised_.empty())
            if (const auto raised = raised_.extract(this_thread())) raised.mapped().raise_again();
        if (has_ended) return;
        check_signals();
    }
}

void EngineOwner::when_done(Op& op, Ref handle, Ref callback) {
    if (!core_->ask_for_callback(op)) return static_cast<void>(call(callback));
    Callbacks& callbacks = callbacks_[&op];
    callbacks.functions.push_back(std::move(callback));
    callbacks.handle = std::move(handle);
}

Ref EngineOwner::await_callbacks(Arguments /*arguments*/) {
    std::vector<Ref> functions;
    while (functions.empty()) {  // a sweep has taken those of an op that was overdue
        const auto ended = without_gil([&] { return core_->await_callbacks(); });
        if (ended.empty()) break;
        for (const Op* op : ended) {
            const auto entry = callbacks_.extract(op);
            functions.insert(functions.end(), entry.mapped().functions.begin(),
                             entry.mapped().functions.end());
        }
    }
    return list(functions, [](const Ref& function) { return function; });
}

Ref EngineOwner::run(Arguments /*arguments*/) {
    without_gil([&] { return core_->run(), 0; });
    return none();
}

Ref EngineOwner::await_notes(Arguments arguments) {
    const double timeout = to_real(arguments[0]);
    without_gil([&] { return core_->await_notes(timeout), 0; });
    return list(core_->take_notes(), text);
}

Ref EngineOwner::expect_notes(Arguments arguments) {
    return core_->expect_notes(is_true(arguments[0])), none();
}

Ref EngineOwner::publish(Arguments arguments) {
    return core_->publish(to_string(arguments[0])), none();
}

Ref EngineOwner::survey(Arguments /*arguments*/) { return to_python(core_->survey()); }

Ref EngineOwner::waiters(Arguments /*arguments*/) {
    struct Copy {
        unsigned long thread;
        uint64_t sequence;
        Label label;
    };
    std::vector<Copy> copies;  // since making an object may let another thread run
    for (const Waiter& each : waiters_)
        copies.push_back({each.thread, each.op->sequence, Label(*each.op)});
    return list(copies, [](const Copy& each) {
        return record({{"thread", number(each.thread)},
                       {"op", number(each.sequence)},
                       {"label", to_python(each.label)}});
    });
}

Ref EngineOwner::declare_waiting(Arguments arguments) {
    Waiting note;
    note.site = to_string(arguments[0]);
    note.title = to_string(arguments[1]);
    const size_t sequence = to_size(arguments[2]);
    const Op* blocker = nullptr;
    for (const Waiter& each : waiters_)
        if (each.op->sequence == sequence) blocker = each.op;
    core_->declare_waiting(std::move(note), blocker);
    return none();
}

Ref EngineOwner::set_recording(Arguments arguments) {
    return core_->recorder().turn(is_true(arguments[0])), none();
}

Ref EngineOwner::take_records(Arguments /*arguments*/) {
    return to_python(core_->recorder().take());
}

Ref EngineOwner::report_gone(Arguments arguments) {
    return core_->report_gone(to_ranks(arguments[0])), none();
}

Ref EngineOwner::departures(Arguments /*arguments*/) {
    const Departures known = core_->departures();
    return record({{"lost", to_python(core_->gone() - known.shut_down)},
                   {"before_ours", number(known.before_ours.value_or(0))},
                   {"ours_was_last", boolean(known.ours_was_last)},
                   {"has_left", boolean(core_->has_left())}});
}

Ref EngineOwner::failure(Arguments /*arguments*/) { return to_python(core_->failure()); }

// The core's exception cannot pass through Python, so it waits here for Python's to arrive.
template <class Work>
void EngineOwner::take_part(Work work) {
    if (transfer_ == nullptr) raise(PyExc_RuntimeError, "no transfer is under way");
    try {
        without_gil([&, transfer = transfer_] { return work(*transfer), 0; });
    } catch (const std::exception&) {
        core_error_ = std::current_exception();
        raise(PyExc_RuntimeError, "the transfer has failed");
    }
}

Ref EngineOwner::share_bytes(Arguments arguments) {
    const View own = to_view(arguments[0]);
    Bytes all;
    take_part([&](const Transfer& transfer) {
        const size_t members = transfer.group.size();
        core_->transport().allgather(transfer, own.data(), all.reset(members * own.size()),
                                     Sizes(members, own.size()));
    });
    return bytes(all);
}

Ref EngineOwner::wait_for(Arguments arguments) {
    const int rank = to_int(arguments[0]);
    take_part([&](const Transfer& transfer) { transfer.patience.wait_for(rank); });
    return none();
}

Ref EngineOwner::depart(Arguments /*arguments*/) {
    try {
        without_gil([&] { return core_->depart(), 0; });
    } catch (const Reentered&) {
        raise_from("reentered");
    }
    return none();
}

Ref EngineOwner::drop_out(Arguments arguments) {
    const Fault fault = Fault::saying(Cause::left, to_string(arguments[0]));
    without_gil([&] { return core_->drop_out(fault), 0; });
    return none();
}

void add_engine(PyObject* module) {
    pthread_atfork(nullptr, nullptr, [] { forks++; });
    const Ref rank_lost =
        Ref::take(PyErr_NewException("hvdbind._native.RankLost", nullptr, nullptr));
    add_to(module, "RankLost", rank_lost);
    rank_lost_type = rank_lost;
    add_type<ArenaOwner>(module, "hvdbind._native.Arena", {define<&ArenaOwner::leave>("leave")});
    add_type<EngineOwner>(module, "hvdbind._native.Engine",
                          {
                              define<&EngineOwner::run>("run"),
                              define<&EngineOwner::await_callbacks>("await_callbacks"),
                              define<&EngineOwner::await_notes>("await_notes"),
                              define<&EngineOwner::expect_notes>("expect_notes"),
                              define<&EngineOwner::publish>("publish"),
                              define<&EngineOwner::survey>("survey"),
                              define<&EngineOwner::waiters>("waiters"),
                              define<&EngineOwner::declare_waiting>("declare_waiting"),
                              define<&EngineOwner::set_recording>("set_recording"),
                              define<&EngineOwner::take_records>("take_records"),
                              define<&EngineOwner::report_gone>("report_gone"),
                              define<&EngineOwner::departures>("departures"),
                              define<&EngineOwner::failure>("failure"),
                              define<&EngineOwner::share_bytes>("share_bytes"),
                              define<&EngineOwner::wait_for>("wait_for"),
                              define<&EngineOwner::depart>("depart"),
                              define<&EngineOwner::drop_out>("drop_out"),
                              define<&EngineOwner::sweep>("sweep"),
                          });
}

}  // namespace hvdbind::python
