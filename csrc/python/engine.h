// hvdbind._native.Engine, which owns the core's engine and whatever of Python's its ops refer to.
// The GIL guards all that is here. The core's own threads reach it only through `call_back`.
#pragma once

#include <unordered_map>

#include "engine/engine.h"
#include "python/types.h"

namespace hvdbind::python {

class Operation;

class EngineOwner {
  public:
    explicit EngineOwner(Arguments arguments);
    EngineOwner(const EngineOwner&) = delete;
    EngineOwner& operator=(const EngineOwner&) = delete;
    ~EngineOwner();

    Engine& core() { return *core_; }

    // A forked child has none of the engine's threads, and must leave its locks and channels alone.
    bool is_inherited() const;

    // Raises what the wording's method of that name returns.
    template <class... Objects>
    [[noreturn]] void raise_from(const char* method, const Objects&... arguments) const {
        const Ref error = call_method(wording_, method, arguments...);
        PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(static_cast<PyObject*>(error))), error);
        throw Raised();
    }

    // For the driver. An exception in `work` ends the transfer, and this rank usually drops out.
    template <class Work>
    auto call_back(Work work) {
        return with_gil([&] {
            try {
                return work();
            } catch (const Raised&) {
                fail_in_the_core();
            }
        });
    }

    // Likewise, for an assistant, which may take part in the transfer meanwhile.
    template <class Work>
    auto call_back_during(const Transfer& transfer, Work work) {
        return call_back([&] {
            transfer_ = &transfer;
            const OnExit end([this] { transfer_ = nullptr; });
            return work();
        });
    }

    std::unique_ptr<Operation> new_operation();

    // Frees an operation that nobody wants any more, as soon as the core is done with it.
    void retire(std::unique_ptr<Operation> operation);

    // Lets go of the GIL until the op has ended. It raises what a signal's handler does, and when
    // the op's time is up.
    void wait(Operation& operation);

    // `handle` keeps the op alive.
    void when_done(Op& op, Ref handle, Ref callback);

    Ref run(Arguments arguments);
    Ref await_callbacks(Arguments arguments);
    Ref await_notes(Arguments arguments);
    Ref expect_notes(Arguments arguments);
    Ref publish(Arguments arguments);
    Ref survey(Arguments arguments);
    Ref waiters(Arguments arguments);
    Ref declare_waiting(Arguments arguments);
    Ref set_recording(Arguments arguments);
    Ref take_records(Arguments arguments);
    Ref report_gone(Arguments arguments);
    Ref departures(Arguments arguments);
    Ref failure(Arguments arguments);
    Ref share_bytes(Arguments arguments);
    Ref wait_for(Arguments arguments);
    Ref depart(Arguments arguments);
    Ref drop_out(Arguments arguments);
    Ref sweep(Arguments arguments);

  private:
    struct Waiter {
        unsigned long thread;
        const Op* op;
    };

    struct Callbacks {
        Ref handle;
        std::vector<Ref> functions;
    };

    [[noreturn]] void fail_in_the_core();
    template <class Work>
    void take_part(Work work);

    const int forks_;
    const Ref wording_;
    const bool has_network_;
    std::unique_ptr<Engine> core_;
    std::vector<Waiter> waiters_;
    std::unordered_map<const Op*, Callbacks> callbacks_;
    std::vector<std::unique_ptr<Operation>> spare_;
    std::vector<std::unique_ptr<Operation>> unended_;  // that have been retired
    std::vector<std::unique_ptr<Operation>> kept_;     // whose memory a library may still write to

    // Of the call back that is under way.
    const Transfer* transfer_ = nullptr;
    std::exception_ptr core_error_;  // which has ended the assistant's part in it

    // What a call back raised in a thread that waits, such as a signal handler's exception.
    std::unordered_map<unsigned long, Caught> raised_;
};

}  // namespace hvdbind::python
