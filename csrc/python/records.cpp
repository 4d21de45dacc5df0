#include "python/records.h"

namespace hvdbind::python {
namespace {

constexpr std::array ACTIVITY_NAMES{"op", "waiting", "transferring"};

template <class Enum, class Names>
Ref name_of(Enum value, const Names& names) {
    return text(names.at(static_cast<size_t>(value)));
}

template <class Enum, class Names>
Enum named(PyObject* name, const Names& names) {
    const auto found = std::find(names.begin(), names.end(), to_string(name));
    if (found == names.end()) raise(PyExc_ValueError, "the core knows no such name");
    return static_cast<Enum>(found - names.begin());
}

Ref to_dict(const RanksByText& entries) {
    Ref made = Ref::take(PyDict_New());
    for (const auto& [key, ranks] : entries)
        if (PyDict_SetItem(made, text(key), to_python(ranks)) != 0) throw Raised();
    return made;
}

}  // namespace

Ref to_python(const Ranks& ranks) {
    Bytes words;
    for (size_t i = 0; i < ranks.words(); i++) put_plain(words, ranks.word(i));
    return call_method(reinterpret_cast<PyObject*>(&PyLong_Type), "from_bytes", bytes(words),
                       text("little"));
}

Ranks to_ranks(PyObject* mask) {
    const size_t bits = to_size(call_method(mask, "bit_length"));
    if (bits > MOST_RANKS) raise(PyExc_ValueError, "there are too many ranks");
    const Ref packed = call_method(mask, "to_bytes", number(bits / 8 + 1), text("little"));
    const View octets = to_view(packed);
    Ranks ranks;
    for (size_t rank = 0; rank < bits; rank++)
        if ((octets[rank / 8] >> rank % 8 & 1) != 0) ranks.add(static_cast<int>(rank));
    return ranks;
}

Ref to_python(const Label& label) {
    return record({{"kind", name_of(label.kind, KIND_NAMES)},
                   {"is_named", boolean(label.is_named)},
                   {"name", text(label.name)}});
}

Ref to_python(const Fault& fault) {
    return record({{"cause", name_of(fault.cause, CAUSE_NAMES)},
                   {"rank", number(fault.rank)},
                   {"ranks", to_python(fault.ranks)},
                   {"text", text(fault.text)},
                   {"title", text(fault.title)},
                   {"parts", to_python(fault.parts)}});
}

Ref to_python(const Share& share) {
    return record({{"rows", numbers(share.rows)},
                   {"header", text(share.header)},
                   {"card", text(share.card)}});
}

Ref to_python(const Record& record) {
    return python::record({{"activity", name_of(record.activity, ACTIVITY_NAMES)},
                           {"ends", boolean(record.ends)},
                           {"time", real(record.time)},
                           {"thread", number(record.thread)},
                           {"number", number(record.number)},
                           {"label", to_python(record.label)},
                           {"holds_up_a_framework", boolean(record.holds_up_a_framework)},
                           {"fault", to_python(record.fault)}});
}

Ref to_python(Serial serial) { return tuple({number(serial.event), number(serial.op)}); }

Ref to_python(const Survey& survey) {
    const auto unmatched = [](const Survey::Unmatched& op) {
        return record({{"label", to_python(op.label)},
                       {"arrival", number(op.pending.arrival)},
                       {"present", to_python(op.pending.present)},
                       {"missing", to_python(op.pending.missing)},
                       {"seconds", real(op.pending.seconds)}});
    };
    const auto slow = [](const Survey::SlowTransfer& transfer) {
        return record({{"serial", to_python(transfer.serial)},
                       {"ranks", numbers(transfer.ranks)},
                       {"labels", to_python(transfer.labels)},
                       {"slow_rank", number(transfer.slow_rank)}});
    };
    return record(
        {{"unmatched", list(survey.unmatched, unmatched)},
         {"transfer", survey.transfer ? slow(*survey.transfer) : none()},
         {"full_rank", survey.obstacle.rank != NOBODY ? number(survey.obstacle.rank) : none()},
         {"full_relay", text(survey.obstacle.relay)},
         {"call_sites", to_dict(survey.call_sites)},
         {"silent_relays", to_dict(survey.silent_relays)},
         {"cut_off", to_python(survey.cut_off)}});
}

Kind to_kind(PyObject* name) { return named<Kind>(name, KIND_NAMES); }

Dtype to_dtype(PyObject* name) { return named<Dtype>(name, DTYPE_NAMES); }

Reduction to_reduction(PyObject* fields) {
    const size_t op = to_size(item(fields, 1));
    if (op > static_cast<size_t>(ReduceOp::last))
        raise(PyExc_ValueError, "there is no such reduce op");
    return {to_dtype(item(fields, 0)), static_cast<ReduceOp>(op), to_int(item(fields, 4)),
            to_real(item(fields, 2)), to_real(item(fields, 3))};
}

}  // namespace hvdbind::python
