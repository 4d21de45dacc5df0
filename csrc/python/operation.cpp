#include "python/operation.h"

#include <sys/mman.h>

#include <cmath>

#include "python/records.h"

namespace hvdbind::python {
namespace {

const Name ADDRESS("address");
const Name ALLOCATE("allocate");
const Name DELIVER("deliver");
const Name EMPTY("empty");
const Name LOCATE("locate");
const Name STAGE("stage");

// A blocking op's result of up to this size is allocated while the op is under way, and copied.
constexpr size_t SMALL_RESULT_BYTES = 4096;
constexpr size_t COPY_CHUNK_BYTES = 4 << 20;

// A staging.Staging, as the driver sees it.
class StagingAssistant final : public Assistant {
  public:
    StagingAssistant(EngineOwner& engine, PyObject* staging) : engine_(engine), staging_(staging) {}

    bool move(Op& op, const Transfer& transfer, const std::vector<Share>& shares) override {
        return engine_.call_back_during(transfer, [&] {
            const Ref spans =
                call_method(staging_, "move", to_python(Label(op)),
                            as_tuple(numbers(transfer.group.ranks)), to_python(shares));
            for (size_t i = 0; spans != Py_None && i < op.buffers.size(); i++) {
                op.buffers[i].input.first = to_address(item(item(spans, i), 0));
                op.buffers[i].reserved = to_address(item(item(spans, i), 1));
                op.buffers[i].reserved_bytes = to_size(item(item(spans, i), 2));
            }
            return spans == Py_None;
        });
    }

    void deliver() override {
        engine_.call_back([&] { call_method(staging_, DELIVER); });
    }

    void save(size_t index) override {
        engine_.call_back([&] { call_method(staging_, "save", number(index)); });
    }

  private:
    EngineOwner& engine_;
    PyObject* staging_;
};

// Gives back each chunk of a large result as it is copied, so that it never exists twice.
void move_bytes(char* to, Bytes from) {
    if (from.size() <= COPY_CHUNK_BYTES) return copy_bytes(to, from.data(), from.size());
    without_gil([&] {
        const auto page = static_cast<size_t>(getpagesize());
        size_t freed = page - reinterpret_cast<uintptr_t>(from.data()) % page;
        for (size_t start = 0; start < from.size(); start += COPY_CHUNK_BYTES) {
            const size_t end = std::min(from.size(), start + COPY_CHUNK_BYTES);
            std::memcpy(to + start, from.data() + start, end - start);
            const size_t whole_pages = (end - freed) / page * page;
            madvise(from.data() + freed, whole_pages, MADV_DONTNEED);
            freed += whole_pages;
        }
        return 0;
    });
}

// The header stays valid for as long as the op does.
View root_header_of(const Op& op) {
    View header;
    for_each_parcel(op.shares, [&](const Parcel& parcel) {
        if (parcel.rank == op.plan->root) header = Share::header_in(parcel.bytes);
    });
    return header;
}

}  // namespace

PlanOwner::PlanOwner(Arguments arguments)
    : owner(Ref::to(arguments[0])),
      engine(Object<EngineOwner>::of(owner)),
      description(Ref::to(arguments[1])),
      framework(attribute(description, "framework")) {
    const auto field = [&](const char* name) { return attribute(description, name); };
    core.kind = to_kind(field("kind"));
    core.motion = to_kind(field("motion"));
    core.is_named = is_true(field("is_named"));
    core.members = to_ranks(field("members"));
    core.member_count = core.members.empty() ? engine.core().size() : core.members.count();
    core.root = to_int(field("root"));
    core.signature = to_string(field("signature"));
    to_string(field("summary")).copy(core.summary.data(), core.summary.size());
    core.id = Reader(to_view(field("digest"))).plain<PlanId>();
    core.tensors = to_vector(field("inputs"), [](PyObject* input) {
        return TensorPlan{to_size(item(input, 0)), to_size(item(input, 1)),
                          to_reduction(item(input, 2))};
    });
    core.in_place = is_true(field("in_place"));
    core.has_result = is_true(field("has_result"));
    core.may_share_memory = is_true(field("may_share_memory"));
    core.spares_the_link = is_true(field("spares_the_link"));
    core.flags = is_true(field("flag")) ? MARKED : 0;
    header = to_string(field("header"));
    share.rows = to_vector(field("rows"), [](PyObject* rows) -> uint64_t { return to_size(rows); });
    share.header = header;
    if (!header.empty() && !core.tensors.empty()) share.row_bytes = core.tensors.front().row_bytes;
    share.put(core.share, engine.core().rank());
    core.complete(engine.core().rank(), engine.core().control());
    is_assisted = is_true(field("is_assisted"));
    may_be_assisted = is_true(field("may_be_assisted"));
    reserves_early = is_true(field("reserves_early"));
    if (const Ref found = field("reader"); found != Py_None)
        reader = &Object<TorchReader>::of(found);
    expect(field("expected"), header);
}

// Takes each result's Spec and its bytes.
void PlanOwner::expect(PyObject* specs, std::string root_header) {
    const auto convert = [](PyObject* sized) {
        PyObject* shape = item(item(sized, 0), 1);
        return Expectation::Result{Ref::to(item(sized, 0)), Ref::to(shape), to_size(item(sized, 1)),
                                   length(shape) != 0 ? to_size(item(shape, 0)) : 0};
    };
    expected = std::make_shared<Expectation>(
        Expectation{to_vector(specs, convert), std::move(root_header)});
}

Ref PlanOwner::start(Arguments arguments) {
    Handle handle(Object<PlanOwner>::holding(*this));
    handle->op.key.append(to_view(to_utf8(arguments[1])));
    handle->start(arguments[0], nullptr, arguments.flag(2));
    return Object<Handle>::make(std::move(handle));
}

Ref PlanOwner::refuse(Arguments arguments) {
    const Handle handle(Object<PlanOwner>::holding(*this));
    handle->op.key.append(to_view(to_utf8(arguments[0])));
    handle->op.is_refusal = true;
    handle->op.fault =
        std::make_unique<Fault>(Fault::saying(Cause::refused, to_string(arguments[1])));
    handle->submit();
    return none();
}

void Operation::begin(Ref new_plan) {
    plan_ = std::move(new_plan);
    op.reset(plan().core);
    expected_ = plan().expected;
    is_submitted_ = is_read_ = is_abandoned_ = op.has_timed_out = false;
    deadline_ = 0;
    may_have_moved_ = true;
}

void Operation::clear() {
    const Ref last_plan = std::move(plan_);
    op.buffers.clear();
    std::vector<Held> held = std::move(held_);
    held.clear();
    held_ = std::move(held);
    op.assistant.reset();
    expected_.reset();
    tensors_ = staging_ = results_ = Ref();
}

void Operation::start(PyObject* tensors, char* const* addresses, bool is_blocking) {
    op.is_blocking = is_blocking;
    const size_t count = length(tensors);
    if (count != op.buffers.size() && (count != 0 || op.plan->bytes != 0))
        raise(PyExc_ValueError, "the plan is for another number of tensors");
    held_.resize(op.buffers.size());
    for (size_t i = 0; i < count; i++)
        held_[i].tensor = Ref::take(PySequence_GetItem(tensors, static_cast<Py_ssize_t>(i)));
    is_read_ =
        plan().reader != nullptr && !plan().is_assisted && (count == 0 || take_read(addresses));
    if (count == 0 && (plan().may_be_assisted || plan().is_assisted))
        take_assistant(tensors, plan().is_assisted);
    if (count != 0 && !is_read_) take_through_adapter(tensors);
    if (!op.is_assisted()) reserve_results();
    if (is_read_ && op.plan->in_place) {
        if (is_blocking) tensors_ = Ref::to(tensors);
        if (!is_blocking) plan().reader->note_writes(tensors);
    }
    submit();
}

void Operation::start_in(char* memory, size_t bytes) {
    op.is_blocking = true;
    Buffer& buffer = op.buffers.at(0);
    if (op.plan->has_result) {
        buffer.reserved = memory;
        buffer.reserved_bytes = bytes;
    } else if (bytes == op.plan->bytes) {
        buffer.input.first = memory;
    } else {
        raise(PyExc_ValueError, "the plan is for a tensor of another size");
    }
    submit();
}

void Operation::submit() {
    if (!plan().engine.core().submit(op))
        plan().engine.raise_from("duplicate", to_python(Label(op)));
    is_submitted_ = true;
}

// A blocking op holds its storages only once it lets other code run.
bool Operation::take_read(char* const* addresses) {
    if (addresses == nullptr) return false;
    for (size_t i = 0; i < held_.size(); i++) {
        Buffer& buffer = op.buffers[i];
        buffer.input.first = held_[i].delivered_at = addresses[i];
        buffer.claim = buffer.input.extent(op.plan->tensors[i].bytes);
        if (op.is_blocking) continue;
        held_[i].memory = TorchReader::storage_of(held_[i].tensor);
        buffer.input.storage = plan().reader->watch(held_[i].memory);
        if (!buffer.input.storage.holds(buffer.claim))
            return false;  // the adapter says what is wrong
    }
    may_have_moved_ = !op.is_blocking;
    return true;
}

void Operation::take_through_adapter(PyObject* tensors) {
    const PlanOwner& owner = plan();
    for (size_t i = 0; i < held_.size(); i++) {
        held_[i].delivered_at = nullptr;
        if (!op.plan->may_share_memory) {
            held_[i].memory = call_method(owner.framework, STAGE, held_[i].tensor);
            op.buffers[i].input.first =
                to_address(call_method(owner.framework, ADDRESS, held_[i].memory));
        } else if (owner.is_assisted || !locate(i)) {
            return take_assistant(tensors, true);
        }
    }
}

// Takes a contract.Location apart. Returns false if there is none.
bool Operation::locate(size_t index) {
    const Ref location = call_method(plan().framework, LOCATE, held_[index].tensor);
    if (location == Py_None) return false;
    const TensorPlan& tensor = op.plan->tensors[index];
    Buffer& buffer = op.buffers[index];
    held_[index].memory = Ref::to(item(location, 0));
    buffer.input.first = to_address(item(location, 1));
    if (PyObject* axes = item(location, 2); axes != Py_None && tensor.bytes != 0) {
        const auto to_axis = [](PyObject* axis) {
            return Layout::Axis{to_size(item(axis, 0)), to_integer(item(axis, 1))};
        };
        buffer.input.layout =
            std::make_unique<Layout>(to_vector(axes, to_axis), item_bytes(tensor.how.dtype));
    }
    if (PyObject* words = item(location, 3); words != Py_None && tensor.bytes != 0)
        buffer.input.storage =
            StorageWatch({reinterpret_cast<uintptr_t*>(to_address(item(words, 0))),
                          reinterpret_cast<size_t*>(to_address(item(words, 1)))});
    buffer.claim = buffer.input.extent(tensor.bytes);
    return true;
}

void Operation::take_assistant(PyObject* tensors, bool is_certain) {
    PlanOwner& owner = plan();
    staging_ = call_method(owner.description, "stage", tensors, boolean(op.is_blocking));
    if (staging_ == Py_None) return static_cast<void>(staging_ = {});
    op.assistant = std::make_unique<StagingAssistant>(owner.engine, staging_);
    if (is_certain) op.flags |= ASSISTED;
    const Ref extents = as_tuple(attribute(staging_, "extents"));
    for (size_t i = 0; i < length(extents); i++) {
        Buffer& buffer = op.buffers.at(i);
        buffer.input = {};
        buffer.claim = {to_size(item(item(extents, i), 0)), to_size(item(item(extents, i), 1))};
    }
    const std::string card = to_string(attribute(staging_, "card"));
    Share share = owner.share;
    share.card = card;
    share.put(op.shares, owner.engine.core().rank());
}

// A guess may be too large to allocate, and is then simply not made.
void Operation::reserve_results() {
    const PlanOwner& owner = plan();
    if (owner.has_open_shapes() && !owner.reserves_early) return;
    for (size_t i = 0; i < expected_->results.size(); i++) {
        const size_t bytes = expected_->results[i].bytes;
        if (is_read_ && op.is_blocking && bytes <= SMALL_RESULT_BYTES) continue;
        try {
            held_[i].result = allocate(i, true);
        } catch (const Raised&) {
            const Caught caught;
            const bool is_too_large = caught.is(PyExc_MemoryError) || caught.is(PyExc_RuntimeError);
            if (!owner.has_open_shapes() || !is_too_large || bytes <= COPY_CHUNK_BYTES)
                caught.raise_again();
            continue;
        }
        op.buffers[i].reserved = address_of(held_[i].result);
        op.buffers[i].reserved_bytes = bytes;
    }
}

char* Operation::address_of(PyObject* tensor) const {
    if (is_read_) return TorchReader::address_of(tensor);
    return to_address(call_method(plan().framework, ADDRESS, tensor));
}

// Later on, a tensor that the program can change may no longer be of the plan's dtype.
Ref Operation::allocate(size_t index, bool is_at_start) const {
    const PlanOwner& owner = plan();
    const Expectation::Result& result = expected_->results[index];
    if (is_read_ && owner.reader->can_allocate(result.bytes)) {
        const bool is_small = result.bytes <= SMALL_RESULT_BYTES;
        if (result.prototype == nullptr)
            result.prototype =
                call_method(owner.description, "prototype", result.spec, boolean(is_small));
        return is_small ? owner.reader->allocate_like(result.prototype)
                        : TorchReader::allocate(result.prototype, result.shape);
    }
    PyObject* like = held_[index].memory;
    if (like == nullptr || is_read_ || (op.plan->may_share_memory && !is_at_start))
        return call_method(owner.framework, EMPTY, result.spec);
    return call_method(owner.framework, ALLOCATE, like, result.shape);
}

// The peers can read our request meanwhile. torch lets other threads run while it allocates.
void Operation::use_the_wait() {
    plan().engine.core().post_now();
    if (tensors_ != nullptr) plan().reader->note_writes(std::exchange(tensors_, {}));
    for (size_t i = 0; i < expected_->results.size(); i++) {
        if (held_[i].result != nullptr || expected_->results[i].bytes > SMALL_RESULT_BYTES)
            continue;
        hold_storages();
        held_[i].result = allocate(i, true);
    }
}

void Operation::hold_storages() {
    if (std::exchange(may_have_moved_, true)) return;
    for (Held& each : held_) each.memory = TorchReader::storage_of(each.tensor);
}

bool Operation::poll() {
    EngineOwner& engine = plan().engine;
    if (engine.is_inherited()) engine.raise_from("inherited");
    if (!engine.core().hurry(op, false)) return false;
    engine.core().note_end_seen();
    if (op.is_assisted() && !op.fault) return is_true(call_method(staging_, "has_arrived"));
    if (op.fault || !op.plan->in_place) return true;
    try {
        collect();
    } catch (const Raised&) {  // which `wait` will raise again
        if (const Caught caught; !caught.is(PyExc_RuntimeError)) caught.raise_again();
    }
    return true;
}

void Operation::await_end() {
    EngineOwner& engine = plan().engine;
    if (engine.is_inherited()) engine.raise_from("inherited");
    try {
        if (is_read_ && op.is_blocking && results_ == nullptr) use_the_wait();
        if (!engine.core().hurry(op, true)) {
            hold_storages();
            engine.wait(*this);
        }
    } catch (const Raised&) {
        const bool can_resume =
            op.plan->kind == Kind::send && op.plan->has_result && !op.plan->in_place;
        if (!op.has_timed_out && (!op.is_blocking || can_resume)) throw;  // so no message is lost
        const Caught caught;
        abandon();
        caught.raise_again();
    }
    engine.core().note_end_seen();
    if (op.has_timed_out && is_abandoned_) time_out();
    if (op.fault) engine.raise_from("failed", to_python(Label(op)), to_python(*op.fault));
}

View Operation::root_header() const { return root_header_of(op); }

void Operation::limit(double seconds) {
    const double deadline = std::ceil(10 * (running_seconds() + seconds));
    deadline_ = deadline < UINT32_MAX ? static_cast<uint32_t>(deadline) : 0;
    op.limit_seconds = static_cast<float>(seconds);
}

bool Operation::is_overdue() const {
    return deadline_ != 0 && !op.has_ended() && 10 * running_seconds() > deadline_;
}

void Operation::time_out() {
    op.has_timed_out = true;
    EngineOwner& engine = plan().engine;
    engine.raise_from("timed_out", to_python(Label(op)), real(op.limit_seconds),
                      to_python(engine.core().survey()));
}

void Operation::abandon() {
    is_abandoned_ = true;
    if (staging_ != nullptr) Py_DecRef(guarded([&] { return call_method(staging_, "abandon"); }));
    const bool is_detached = PyErr_Occurred() == nullptr;
    PyErr_Clear();
    Engine& core = plan().engine.core();
    without_gil([&] { return core.abandon(op, is_detached), 0; });
}

// An exception can come between the start of a blocking op and the wait for it.
void Operation::abandon_if_never_awaited() {
    if (!is_in_flight() || !op.is_blocking || is_abandoned_) return;
    std::array<PyObject*, 3> raised{};
    PyErr_Fetch(raised.data(), &raised[1], &raised[2]);
    Py_DecRef(guarded([&] { return abandon(), none(); }));
    PyErr_Restore(raised[0], raised[1], raised[2]);
}

// The program may replace a tensor's memory at any time, so a result in place is checked each time.
Ref Operation::collect() {
    if (op.is_assisted()) return call_method(staging_, "results");
    const bool in_place = op.plan->in_place;
    if (results_ != nullptr && !in_place) return results_;
    if (!in_place && plan().has_open_shapes()) learn_shapes();
    const size_t count = in_place ? held_.size() : expected_->results.size();
    Ref results = Ref::take(PyList_New(static_cast<Py_ssize_t>(count)));
    for (size_t i = 0; i < count; i++) {
        Ref result = in_place ? collect_in_place(i) : collect_new(i);
        PyList_SetItem(results, static_cast<Py_ssize_t>(i), result.release());
    }
    if (op.plan->motion == Kind::alltoall && PyList_Append(results, received_rows()) != 0)
        throw Raised();
    if (!in_place) results_ = results;
    return results;
}

// Where the guess was wrong, what was allocated for it holds the bytes at most.
void Operation::learn_shapes() {
    if (!op.plan->has_result) return;
    const View header = op.plan->motion == Kind::scatter ? root_header_of(op) : View();
    bool is_right = expected_->header == header && expected_->results.size() == op.buffers.size();
    for (size_t i = 0; is_right && op.plan->kind != Kind::send && i < op.buffers.size(); i++)
        is_right = expected_->results[i].rows == op.buffers[i].result_rows;
    if (is_right) return;
    PlanOwner& owner = plan();
    const Ref rows =
        list(op.buffers, [](const Buffer& buffer) { return number(buffer.result_rows); });
    owner.expect(call_method(owner.description, "results", rows, text(header)),
                 std::string(header));
    expected_ = owner.expected;
    for (size_t i = 0; i < held_.size(); i++) {
        Buffer& buffer = op.buffers[i];
        if (buffer.unreserved.empty() && buffer.result_bytes != 0)
            buffer.unreserved.assign({buffer.reserved, buffer.result_bytes});
        buffer.reserved_bytes = 0;
        held_[i].result = {};
    }
}

Ref Operation::collect_new(size_t index) {
    Held& held = held_[index];
    Buffer& buffer = op.buffers[index];
    if (buffer.result_bytes != expected_->results[index].bytes)
        raise(PyExc_RuntimeError, "a result's bytes do not fit its shape");
    if (held.result == nullptr) held.result = allocate(index, false);
    if (!buffer.unreserved.empty()) {
        char* address = address_of(held.result);
        move_bytes(address, std::move(buffer.unreserved));
    }
    const PlanOwner& owner = plan();
    if (op.plan->motion == Kind::scatter && (op.flags & ASSISTED) != 0)
        return call_method(owner.description, "place", held.result, text(expected_->header));
    if (is_read_ || held.tensor == nullptr) return held.result;
    return call_method(owner.framework, DELIVER, held.result, held.tensor, Py_False);
}

Ref Operation::collect_in_place(size_t index) {
    Held& held = held_[index];
    const PlanOwner& owner = plan();
    if (!op.plan->may_share_memory)
        return call_method(owner.framework, DELIVER, held.memory, held.tensor, Py_True);
    if (!may_have_moved_) return held.tensor;
    char* address = address_of(held.tensor);
    if (address == held.delivered_at) return held.tensor;
    Ref values = held.memory;
    if (is_read_) {
        TensorMemory& input = op.buffers[index].input;
        if (!input.refresh() || input.first == address)
            return held.tensor;  // the storage has moved
        values =
            call_method(owner.framework, EMPTY, item(attribute(owner.description, "specs"), index));
        char* copy = address_of(values);
        if (!input.refresh()) return held.tensor;
        input.pack(copy, op.plan->tensors[index].bytes);
    }
    try {
        call_method(owner.framework, DELIVER, values, held.tensor, Py_True);
    } catch (const Raised&) {
        const Caught caught;
        if (!caught.is(PyExc_ValueError)) caught.raise_again();
        owner.engine.raise_from("undeliverable", to_python(Label(op)), caught.value());
    }
    held.delivered_at = address;
    return held.tensor;
}

// An alltoall's second result.
Ref Operation::received_rows() const {
    std::vector<std::pair<int, uint64_t>> received;
    const int rank = plan().engine.core().rank();
    const Ranks& members = op.plan->members;
    const size_t me = members.empty() ? rank : (members & Ranks::below(rank)).count();
    Share share;
    for_each_parcel(op.shares, [&](const Parcel& parcel) {
        share.take(parcel.bytes);
        received.emplace_back(parcel.rank, share.rows.at(me));
    });
    std::sort(received.begin(), received.end());
    return call_method(plan().description, "counts",
                       list(received, [](auto each) { return number(each.second); }));
}

Handle::Handle(const Ref& plan) : operation_(Object<PlanOwner>::of(plan).engine.new_operation()) {
    operation_->begin(plan);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has checked the plan's type
Handle::~Handle() {
    if (!operation_) return;
    EngineOwner& engine = operation_->plan().engine;
    if (!engine.is_inherited()) operation_->abandon_if_never_awaited();
    engine.retire(std::move(operation_));
}

Ref Handle::when_done(Arguments arguments) {
    operation_->plan().engine.when_done(operation_->op, Object<Handle>::holding(*this),
                                        Ref::to(arguments[0]));
    return none();
}

Ref Handle::root_header(Arguments /*arguments*/) const { return text(root_header_of(ended())); }

const Op& Handle::ended() const {
    if (!operation_->op.has_ended()) raise(PyExc_RuntimeError, "the op is still in flight");
    return operation_->op;
}

void add_operations(PyObject* module) {
    add_type<PlanOwner>(module, "hvdbind._native.Plan",
                        {define<&PlanOwner::start>("start"), define<&PlanOwner::refuse>("refuse")});
    add_type<Handle>(module, "hvdbind._native.Handle",
                     {
                         define<&Handle::poll>("poll"),
                         define<&Handle::wait>("wait"),
                         define<&Handle::limit>("limit"),
                         define<&Handle::when_done>("when_done"),
                         define<&Handle::is_flagged>("is_flagged"),
                         define<&Handle::last_rank>("last_rank"),
                         define<&Handle::root_header>("root_header"),
                     });
}

}  // namespace hvdbind::python
