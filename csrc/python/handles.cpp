// hvdbind._native.Handles: the numbers that stand for async ops. The GIL guards it.
#include "python/operation.h"

namespace hvdbind::python {
namespace {

const Name POLL("poll");
const Name WAIT("wait");

// A binding or the Horovod engine may have handles of its own.
Ref wait_for(PyObject* handle) {
    if (Object<Handle>::is_one(handle)) return Object<Handle>::of(handle)->wait();
    return call_method(handle, WAIT);
}

// Whether waiting raises the op's own error. If not, it was a signal handler's exception.
bool has_failed(PyObject* handle) {
    try {
        if (is_true(call_method(handle, POLL))) wait_for(handle);
    } catch (const Raised&) {
        PyErr_Clear();
        return true;
    }
    return false;
}

class Handles {
  public:
    explicit Handles(Arguments arguments) : on_unknown_(Ref::to(arguments[0])) {}

    Ref issue(Arguments arguments) { return add(arguments[0], false); }
    Ref issue_single(Arguments arguments) { return add(arguments[0], true); }

    Ref find(Arguments arguments) const {
        const auto found = entries_.find(number_of(arguments[0]));
        return found != entries_.end() ? found->second : none();
    }

    Ref collect(Arguments arguments) {
        const int64_t key = number_of(arguments[0]);
        const auto found = entries_.find(key);
        if (found == entries_.end()) return call(on_unknown_, arguments[0]);
        const Ref handle = found->second;
        Ref results;
        try {
            results = wait_for(handle);
        } catch (const Raised&) {
            const Caught caught;
            if (has_failed(handle)) entries_.erase(key);
            caught.raise_again();
        }
        entries_.erase(key);
        if (key % 2 == 0) return as_tuple(results);
        return length(results) != 0 ? Ref::take(PySequence_GetItem(results, 0)) : none();
    }

    Ref clear(Arguments /*arguments*/) {
        std::exchange(entries_, {});
        return none();
    }

  private:
    // No handle is 0 or below.
    static int64_t number_of(PyObject* object) {
        int overflow = 0;
        return PyLong_Check(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
    }

    // The number is odd if the op has one result, which is not to be in a tuple.
    Ref add(PyObject* handle, bool is_single) {
        const int64_t key = 2 * ++count_ + (is_single ? 1 : 0);
        entries_.emplace(key, Ref::to(handle));
        return number(key);
    }

    const Ref on_unknown_;
    std::unordered_map<int64_t, Ref> entries_;
    int64_t count_ = 0;
};

}  // namespace

void add_handles(PyObject* module) {
    add_type<Handles>(module, "hvdbind._native.Handles",
                      {
                          define<&Handles::issue>("issue"),
                          define<&Handles::issue_single>("issue_single"),
                          define<&Handles::find>("find"),
                          define<&Handles::collect>("collect"),
                          define<&Handles::clear>("clear"),
                      });
}

}  // namespace hvdbind::python
