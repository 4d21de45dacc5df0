// hvdbind._native.Dispatcher and Names: the way from a call to the plan that was made for its form.
// The GIL guards all that is here.
//
// A form is all that an op's checks depend on, as a run of words. A text or an object stands in it
// as the address of the first equal one that was seen, which is kept alive for that purpose.
#include "python/dispatcher.h"

#include <charconv>

namespace hvdbind::python {
namespace {

const Name DESCRIBE("describe");
const Name READER("reader");
const Name WAIT_METHOD("wait");

constexpr Py_ssize_t MOST_KNOWN_OBJECTS = 4096;

// The places of two fields in a collectives.Call.
constexpr size_t NAME_FIELD = 1;
constexpr size_t PROCESS_SET_FIELD = 2;

// How the ops of one series are named.
class Names {
  public:
    explicit Names(Arguments arguments)
        : prefix_(to_string(arguments[0])), suffix_(to_string(arguments[1])) {}

    // `given` is the op's own name, or null. Without one it takes the next number.
    void append(Bytes& out, PyObject* given) {
        if (given != nullptr) {
            out.append(to_view(to_utf8(given)));
            return out.append(suffix_);
        }
        std::array<char, 20> digits{};
        out.append(prefix_);
        out.append({digits.data(),
                    static_cast<size_t>(std::to_chars(digits.begin(), digits.end(), count_++).ptr -
                                        digits.data())});
    }

    Ref take(Arguments arguments) {
        Bytes name;
        append(name, is_true(arguments[0]) ? arguments[0] : nullptr);
        return text(name);
    }

  private:
    const std::string prefix_;
    const std::string suffix_;
    uint64_t count_ = 0;
};

class Dispatcher {
  public:
    explicit Dispatcher(Arguments arguments)
        : queues_(Ref::to(arguments[0])), known_(Ref::take(PyDict_New())) {}

    Ref on_miss(Arguments arguments) { return start_anew_ = Ref::to(arguments[0]), none(); }

    Ref on_profiling(Arguments arguments) {
        if (!PyDict_Check(arguments[0])) raise(PyExc_TypeError, "the flag must be in a dict");
        profiler_ = {Ref::to(arguments[0]), Ref::to(arguments[1]), Ref::to(arguments[2])};
        return none();
    }

    Ref start(Arguments arguments) { return enter(arguments, arguments.flag(4), false); }
    Ref run(Arguments arguments) { return enter(arguments, true, true); }

    Ref start_unprofiled(Arguments arguments) {
        return dispatch(arguments, arguments.flag(4), false);
    }

    Ref remember(Arguments arguments) {
        const View form = to_view(arguments[0]);
        const Ref names = attribute(arguments[2], "names");
        const bool is_current = Reader(form).plain<uint64_t>() == generation_;
        if (!is_current || plans_->find(form) != nullptr) return none();
        Entry& entry = plans_->add(form, hash_of(form));
        entry.planned = {Ref::to(arguments[1]), names};
        entry.channel = Ref::to(arguments[2]);
        return none();
    }

    // It is empty for an op that can have none, and no plan is ever found by that.
    Ref form_of(Arguments arguments) {
        Scratch scratch;
        PyObject* const call = arguments[1];
        const bool has_form =
            describe(arguments[0], call, name_in(call), arguments[2], false, scratch);
        return bytes(has_form ? View(scratch.form) : View());
    }

    std::optional<Planned> find(View form) const {
        const Entry* entry = plans_->find(form);
        return entry != nullptr ? std::optional(entry->planned) : std::nullopt;
    }

    // Freeing a plan may run any code, so that comes last.
    Ref forget(Arguments /*arguments*/) {
        const Ref known = std::exchange(known_, Ref::take(PyDict_New()));
        const auto plans = std::exchange(plans_, std::make_unique<OwningTable<Entry>>());
        generation_++;
        recent_ = {};
        return none();
    }

  private:
    struct Entry : Keyed {
        Planned planned;
        Ref channel;
    };

    // Another thread may run whenever Python does, so each call has one of its own.
    struct Scratch {
        Bytes form;
        std::vector<char*> addresses;  // if the torch reader has read every tensor
    };

    struct Profiler {
        Ref flags;
        Ref flag_name;
        Ref enter;

        bool is_on() const {
            return flags != nullptr && PyDict_GetItemWithError(flags, flag_name) == Py_True;
        }
    };

    Ref enter(Arguments arguments, bool is_blocking, bool waits) {
        if (!profiler_.is_on()) return dispatch(arguments, is_blocking, waits);
        return call(profiler_.enter, arguments[0], arguments[1], arguments[2], arguments[3],
                    boolean(is_blocking), boolean(waits));
    }

    Ref dispatch(Arguments arguments, bool is_blocking, bool waits) {
        PyObject* const framework = arguments[0];
        PyObject* const call = arguments[1];
        PyObject* const tensors = arguments[2];
        const bool in_place = arguments.flag(3);
        for (Py_ssize_t i = 0; i < PyList_Size(queues_); i++)
            python::call(Ref::to(PyList_GetItem(queues_, i)));

        Scratch scratch = std::move(spare_);
        const OnExit keep_its_memory([&] { spare_ = std::move(scratch); });
        PyObject* const name = name_in(call);
        const bool has_form = describe(framework, call, name, tensors, in_place, scratch);
        const Entry* entry = has_form ? plans_->find(scratch.form) : nullptr;
        if (entry == nullptr) {
            Ref handle =
                python::call(start_anew_, framework, call, tensors, boolean(in_place),
                             boolean(is_blocking), has_form ? bytes(scratch.form) : none());
            return waits ? call_method(handle, WAIT_METHOD) : handle;
        }
        const Ref channel = name == nullptr ? entry->channel : Ref();
        Handle handle = entry->planned.next_op(name);
        try {
            handle->start(tensors, scratch.addresses.empty() ? nullptr : scratch.addresses.data(),
                          is_blocking);
        } catch (const Raised&) {
            if (name != nullptr) throw;
            const Caught caught;
            call_method(channel, "refuse", text(handle->op.name()), caught.value());
            caught.raise_again();
        }
        return waits ? handle->wait() : Object<Handle>::make(std::move(handle));
    }

    static bool is_text(PyObject* object) { return Py_TYPE(object) == &PyUnicode_Type; }

    static PyObject* name_in(PyObject* call) {
        PyObject* const name = item(call, NAME_FIELD);
        const bool is_empty = name == Py_None || (is_text(name) && PyUnicode_GetLength(name) == 0);
        return is_empty ? nullptr : name;
    }

    // Returns false if the op can have no form. The checks will meet any error again.
    bool describe(PyObject* framework, PyObject* call, PyObject* name, PyObject* tensors,
                  bool in_place, Scratch& scratch) {
        if ((name != nullptr && !is_text(name)) || Py_TYPE(tensors) != &PyList_Type) return false;
        Bytes& form = scratch.form;
        form.clear();
        put_plain(form, generation_);
        try {
            put_object(form, framework);
            return put_call(form, call, (name != nullptr ? 2 : 0) | (in_place ? 1 : 0)) &&
                   put_tensors(framework, tensors, in_place, scratch);
        } catch (const Raised&) {
            const Caught caught;
            if (!caught.is(PyExc_TypeError) && !caught.is(PyExc_ValueError) &&
                !caught.is(PyExc_RuntimeError))
                caught.raise_again();
            return false;
        }
    }

    // `traits` gets two bits for the type of each field, so that 1 and 1.0 stay apart.
    bool put_call(Bytes& form, PyObject* call, uint64_t traits) {
        const auto fields = static_cast<size_t>(PyTuple_Size(call));
        for (size_t i = 0; i < fields; i++) {
            PyObject* field = item(call, i);
            const PyTypeObject* type = Py_TYPE(field);
            traits <<= 2;
            if (i == NAME_FIELD || field == Py_None || field == Py_False) {
                traits |= i != NAME_FIELD && field == Py_False ? 1 : 0;
            } else if (type == &PyFloat_Type) {
                traits |= 2;
                put_plain(form, PyFloat_AsDouble(field));
            } else if (type == &PyLong_Type || field == Py_True) {
                int overflow = 0;
                const int64_t value = PyLong_AsLongLongAndOverflow(field, &overflow);
                if (overflow != 0 || value < 0 || value > INT32_MAX) return false;
                traits |= 3;
                put_plain(form, 2 * value + 1);  // which no address is
            } else if (type == &PyUnicode_Type || i == PROCESS_SET_FIELD) {
                traits |= 3;
                put_object(form, field);
            } else if (type != &PyDict_Type || PyDict_Size(field) != 0) {
                return false;  // such as a tensor, which could change in place
            }
        }
        put_plain(form, traits);
        return true;
    }

    bool put_tensors(PyObject* framework, PyObject* tensors, bool in_place, Scratch& scratch) {
        Bytes& form = scratch.form;
        const size_t start = form.size();
        const auto tensor_at = [&](Py_ssize_t index) {
            return Ref::to(PyList_GetItem(tensors, index));
        };
        const Py_ssize_t count = PyList_Size(tensors);
        scratch.addresses.clear();
        if (const Ref reader = attribute(framework, READER); reader != Py_None) {
            for (Py_ssize_t i = 0; i < count; i++) {
                char* address = Object<TorchReader>::of(reader).read(tensor_at(i), form);
                if (address == nullptr) break;
                scratch.addresses.push_back(address);
            }
            if (scratch.addresses.size() == static_cast<size_t>(count)) return true;
            scratch.addresses.clear();
            form.truncate(start);
        }
        for (Py_ssize_t i = 0; i < count; i++) {
            const Ref spec = call_method(framework, DESCRIBE, tensor_at(i), boolean(in_place));
            PyObject* shape = item(spec, 1);
            put_object(form, item(spec, 0));
            put_object(form, item(spec, 2));
            put_plain(form, length(shape));
            for (size_t axis = 0; axis < length(shape); axis++)
                put_plain(form, to_integer(item(shape, axis)));
        }
        return true;
    }

    void put_object(Bytes& form, PyObject* object) {
        const auto address = reinterpret_cast<uintptr_t>(object);
        PyObject*& recent = recent_[(address >> 4 ^ address >> 12) % recent_.size()];
        if (recent == object) return put_plain(form, address);
        if (PyDict_Size(known_) >= MOST_KNOWN_OBJECTS) forget({nullptr, 0});
        const Ref known = known_;
        PyObject* first = PyDict_GetItemWithError(known, object);
        if (first == nullptr) {
            if (PyErr_Occurred() != nullptr || PyDict_SetItem(known, object, object) != 0)
                throw Raised();
            first = object;
        }
        if (first == object && known == known_) recent = object;
        put_plain(form, reinterpret_cast<uintptr_t>(first));
    }

    Ref start_anew_ = none();
    Profiler profiler_;
    const Ref queues_;
    uint64_t generation_ = 0;  // starts each form, so none outlives the objects that it names
    std::unique_ptr<OwningTable<Entry>> plans_ = std::make_unique<OwningTable<Entry>>();
    Ref known_;                            // each object as its own key
    std::array<PyObject*, 256> recent_{};  // some of those, by address
    Scratch spare_;
};

}  // namespace

Handle Planned::next_op(PyObject* name) const {
    Names& series = Object<Names>::of(names);
    Handle handle(plan);
    series.append(handle->op.key, name);
    return handle;
}

std::optional<Planned> find_plan(PyObject* dispatcher, View form) {
    return Object<Dispatcher>::of(dispatcher).find(form);
}

void add_dispatcher(PyObject* module) {
    add_type<Names>(module, "hvdbind._native.Names", {define<&Names::take>("take")});
    add_type<Dispatcher>(module, "hvdbind._native.Dispatcher",
                         {
                             define<&Dispatcher::on_miss>("on_miss"),
                             define<&Dispatcher::start>("start"),
                             define<&Dispatcher::on_profiling>("on_profiling"),
                             define<&Dispatcher::start_unprofiled>("start_unprofiled"),
                             define<&Dispatcher::run>("run"),
                             define<&Dispatcher::remember>("remember"),
                             define<&Dispatcher::form_of>("form_of"),
                             define<&Dispatcher::forget>("forget"),
                         });
}

}  // namespace hvdbind::python
