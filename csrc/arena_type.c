/* hvdbind._native.Arena: the log and the collectives as methods. */
#include "arguments.h"
#include "log.h"

typedef struct {
    PyObject_HEAD
    struct arena arena;
} Arena;

static struct arena *arena_of(PyObject *self) { return &((Arena *)self)->arena; }

/* A turn that runs without the GIL and takes it back to report a delay. */
struct call {
    struct turn turn;
    PyObject *on_delay;
    PyThreadState *thread;
};

static bool keep_waiting(struct turn *turn, int rank) {
    struct call *call = (struct call *)turn;
    PyEval_RestoreThread(call->thread);
    PyObject *result =
        PyErr_CheckSignals() ? NULL : PyObject_CallFunction(call->on_delay, "i", rank);
    bool patient = result != NULL;
    Py_XDECREF(result);
    call->thread = PyEval_SaveThread();
    return patient;
}

static int to_call(PyObject *tuple, void *result) {
    struct call *call = result;
    struct turn *turn = &call->turn;
    PyObject *ranks;
    unsigned long long serial;
    if (!PyArg_ParseTuple(tuple, "O!KO", &PyTuple_Type, &ranks, &serial, &call->on_delay)) return 0;
    turn->keep_waiting = keep_waiting;
    turn->me = -1;
    Py_ssize_t members = PyTuple_Size(ranks);
    bool valid = members <= turn->arena->size;
    for (int i = 0; valid && i < members; i++) {
        long rank = PyLong_AsLong(PyTuple_GetItem(ranks, i));
        valid = rank >= 0 && rank < turn->arena->size;
        turn->team.ranks[i] = (int)rank;
        if (rank == turn->arena->rank) turn->me = i;
    }
    if (!valid || turn->me < 0) {
        PyErr_Format(PyExc_ValueError, "rank %d cannot take a turn with %R", turn->arena->rank,
                     ranks);
        return 0;
    }
    turn->team.size = (int)members;
    turn_begin(turn, serial);
    return 1;
}

#define PARSE_CALL(format, ...)          \
    struct call call;                    \
    call.turn.arena = arena_of(self);    \
    if (!PyArg_ParseTuple(args, "O&" format, to_call, &call, __VA_ARGS__)) return NULL

/* Runs `collective`, frees `memory` and returns the rank that was lost, or None. */
#define RETURN_OUTCOME(memory, collective)                 \
    if (!(memory)) return NULL;                            \
    call.thread = PyEval_SaveThread();                     \
    bool finished = collective;                            \
    PyEval_RestoreThread(call.thread);                     \
    PyMem_Free(memory);                                    \
    if (finished) Py_RETURN_NONE;                          \
    return PyErr_Occurred() ? NULL : PyLong_FromLong(call.turn.lost)

static PyObject *Arena_allreduce(PyObject *self, PyObject *args) {
    PyObject *spans;
    struct reduction how;
    PARSE_CALL("O!O&", &PyList_Type, &spans, to_reduction, &how);
    struct stream *stream = new_stream(spans);
    RETURN_OUTCOME(stream, allreduce(&call.turn, stream, &how));
}

static PyObject *Arena_broadcast(PyObject *self, PyObject *args) {
    PyObject *spans;
    int root_index;
    PARSE_CALL("O!i", &PyList_Type, &spans, &root_index);
    if (root_index < 0 || root_index >= call.turn.team.size)
        return PyErr_Format(PyExc_ValueError, "the turn has no member %d", root_index);
    struct stream *stream = new_stream(spans);
    RETURN_OUTCOME(stream, broadcast(&call.turn, stream, root_index));
}

static PyObject *Arena_allgather(PyObject *self, PyObject *args) {
    char *source, *target;
    PyObject *list;
    PARSE_CALL("O&O&O", to_address, &source, to_address, &target, &list);
    size_t *sizes = new_sizes(list, call.turn.team.size);
    RETURN_OUTCOME(sizes, allgather(&call.turn, source, target, sizes));
}

static PyObject *Arena_alltoall(PyObject *self, PyObject *args) {
    char *source, *target;
    PyObject *list;
    PARSE_CALL("O&O&O", to_address, &source, to_address, &target, &list);
    size_t *sizes = new_sizes(list, call.turn.team.size * call.turn.team.size);
    RETURN_OUTCOME(sizes, alltoall(&call.turn, source, target, sizes));
}

static PyObject *Arena_reducescatter(PyObject *self, PyObject *args) {
    char *source, *target;
    PyObject *list;
    struct reduction how;
    PARSE_CALL("O&O&OO&", to_address, &source, to_address, &target, &list, to_reduction, &how);
    size_t *sizes = new_sizes(list, call.turn.team.size);
    RETURN_OUTCOME(sizes, reducescatter(&call.turn, source, target, sizes, &how));
}

static PyObject *Arena_append(PyObject *self, PyObject *args) {
    const char *body;
    Py_ssize_t bytes;
    int last;
    if (!PyArg_ParseTuple(args, "y#p", &body, &bytes, &last)) return NULL;
    if (bytes > MAX_RECORD_BYTES) return PyErr_Format(PyExc_ValueError, "the record is too long");
    int obstacle = log_append(arena_of(self), body, (size_t)bytes, last);
    if (obstacle == APPENDED) Py_RETURN_NONE;
    return PyLong_FromLong(obstacle);
}

static PyObject *Arena_read(PyObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *records = PyList_New(0);
    for (struct record record; records && log_peek(arena_of(self), &record);) {
        PyObject *body = PyBytes_FromStringAndSize(NULL, record.bytes);
        if (body) log_take(arena_of(self), &record, PyBytes_AsString(body));
        PyObject *item = Py_BuildValue("iNi", record.sender, body, record.last);
        if (!item || PyList_Append(records, item)) Py_CLEAR(records);
        Py_XDECREF(item);
    }
    return records;
}

static PyObject *Arena_post_alike(PyObject *self, PyObject *args) {
    struct arena *arena = arena_of(self);
    const char *header, *source, *inputs[MAX_RANKS];
    char *target;
    Py_ssize_t common, whole, own;
    struct reduction how;
    if (!PyArg_ParseTuple(args, "y#(O&O&n)nO&", &header, &common, to_address, &source, to_address,
                          &target, &whole, &own, to_reduction, &how))
        return NULL;
    if (own < 0 || own > whole) return PyErr_Format(PyExc_ValueError, "the span is too short");
    if (common + own > MAX_RECORD_BYTES) Py_RETURN_NONE;
    /* First for our record, then for everyone's payloads. */
    char *buffer = PyMem_Malloc((size_t)(common + own * arena->size));
    if (!buffer) return PyErr_NoMemory();
    memcpy(buffer, header, (size_t)common);
    if (own) memcpy(buffer + common, source, (size_t)own);
    for (int rank = 0; rank < arena->size; rank++) inputs[rank] = buffer + rank * own;
    PyThreadState *thread = PyEval_SaveThread();
    bool posted = log_append(arena, buffer, (size_t)(common + own), true) == APPENDED;
    bool alike = posted && log_take_alike(arena, header, (size_t)common, (size_t)own, buffer);
    if (alike) how.run(&how, target, inputs, arena->size, (size_t)own);
    PyEval_RestoreThread(thread);
    PyMem_Free(buffer);
    if (!posted) Py_RETURN_NONE;
    return PyBool_FromLong(alike);
}

static PyObject *Arena_position(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLongLong(seat_of(arena_of(self), arena_of(self)->rank)->cursor);
}

static PyObject *Arena_wait(PyObject *self, PyObject *args) {
    unsigned long long position;
    double timeout;
    int background;
    if (!PyArg_ParseTuple(args, "Kdp", &position, &timeout, &background)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    log_await(arena_of(self), position, timeout, background);
    Py_END_ALLOW_THREADS
    if (background) arena_of(self)->nudged = 0;
    Py_RETURN_NONE;
}

static PyObject *Arena_doze(PyObject *self, PyObject *args) {
    double timeout;
    if (!PyArg_ParseTuple(args, "d", &timeout)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    arena_doze(arena_of(self), timeout);
    Py_END_ALLOW_THREADS
    arena_of(self)->nudged = 0;
    Py_RETURN_NONE;
}

static PyObject *Arena_nudge(PyObject *self, PyObject *Py_UNUSED(args)) {
    arena_nudge(arena_of(self));
    Py_RETURN_NONE;
}

static PyObject *Arena_is_gone(PyObject *self, PyObject *args) {
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank)) return NULL;
    return PyBool_FromLong(arena_is_gone(arena_of(self), rank));
}

static PyObject *Arena_leave(PyObject *self, PyObject *Py_UNUSED(args)) {
    arena_leave(arena_of(self));
    Py_RETURN_NONE;
}

static PyObject *Arena_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, rank, size, crowded;
    if (!PyArg_ParseTuple(args, "iiip", &fd, &rank, &size, &crowded)) return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS)
        return PyErr_Format(PyExc_ValueError, "cannot seat rank %d of %d: a host takes %d ranks",
                            rank, size, MAX_RANKS);
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !arena_open(arena_of(self), fd, rank, size, crowded)) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return self;
}

static void Arena_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    arena_unmap(arena_of(self));
    PyObject_Free(self);
    Py_DECREF(type);
}

#define METHOD(name, flags) {#name, Arena_##name, flags, NULL}

static PyMethodDef arena_methods[] = {
    METHOD(allreduce, METH_VARARGS),     METHOD(broadcast, METH_VARARGS),
    METHOD(allgather, METH_VARARGS),     METHOD(alltoall, METH_VARARGS),
    METHOD(reducescatter, METH_VARARGS), METHOD(append, METH_VARARGS),
    METHOD(read, METH_NOARGS),           METHOD(position, METH_NOARGS),
    METHOD(wait, METH_VARARGS),          METHOD(doze, METH_VARARGS),
    METHOD(nudge, METH_NOARGS),          METHOD(is_gone, METH_VARARGS),
    METHOD(leave, METH_NOARGS),          METHOD(post_alike, METH_VARARGS),
    {NULL, NULL, 0, NULL},
};

static PyType_Slot arena_slots[] = {
    {Py_tp_new, Arena_new}, {Py_tp_dealloc, Arena_dealloc}, {Py_tp_methods, arena_methods},
    {0, NULL},
};

PyType_Spec arena_spec = {
    "hvdbind._native.Arena", sizeof(Arena), 0, Py_TPFLAGS_DEFAULT, arena_slots,
};
