#include "control/records.h"

#include <cmath>

namespace hvdbind {
namespace {

constexpr size_t PARCEL_ALIGNMENT = 8;
constexpr size_t MOST_SPARE_RESPONSES = 256;
constexpr int DEEPEST_FAULT = 2;

struct ParcelHeader {
    uint32_t rank;
    uint32_t bytes;
};

// The fields of a request that have a fixed size.
struct RequestHeader {
    Kind kind;
    uint8_t flags;
    uint8_t is_combinable;
    Dtype dtype;
    ReduceOp op;
    PlanId plan;
};

void put_rank(Bytes& out, int rank) { put_number(out, rank - NOBODY); }
int take_rank(Reader& in) { return static_cast<int>(in.number_below(MOST_RANKS)) + NOBODY; }

View take_parcels(Reader& in) {
    const View parcels = in.text();
    for_each_parcel(parcels, [](const Parcel&) {});
    return parcels;
}

void put_fault(Bytes& out, const Fault& fault) {
    put_choice(out, fault.cause);
    put_rank(out, fault.rank);
    fault.ranks.put(out);
    put_text(out, fault.text);
    put_text(out, fault.title);
    put_number(out, fault.parts.size());
    for (const Fault& part : fault.parts) put_fault(out, part);
}

Fault take_fault(Reader& in, int depth) {
    require(depth <= DEEPEST_FAULT, "its faults are nested too deeply");
    Fault fault;
    fault.cause = in.choice<Cause>();
    fault.rank = take_rank(in);
    fault.ranks.take(in);
    fault.text = in.text();
    fault.title = in.text();
    for (uint64_t left = in.number(); left > 0; left--)
        fault.parts.push_back(take_fault(in, depth + 1));
    return fault;
}

void put_by_text(Bytes& out, const RanksByText& entries) {
    put_number(out, entries.size());
    for (const auto& [text, ranks] : entries) {
        put_text(out, text);
        ranks.put(out);
    }
}

RanksByText take_by_text(Reader& in) {
    RanksByText entries;
    for (uint64_t left = in.number(); left > 0; left--) entries[std::string(in.text())].take(in);
    return entries;
}

}  // namespace

Key::Key(View bytes) {
    Reader in(bytes);
    in.number();
    in.take(in.number_below(MOST_RANKS / 64) * sizeof(uint64_t));
    members = bytes.substr(0, bytes.size() - in.rest().size());
    scope = in.choice<Kind>();
    name = in.rest();
}

Ranks Key::ranks() const {
    Reader in(members);
    Ranks ranks;
    ranks.take(in);
    return ranks;
}

void Key::put_prefix(Bytes& out, const Ranks& members, Kind scope) {
    members.put(out);
    put_choice(out, scope);
}

char* Parcel::put(Bytes& out, int rank, size_t bytes) {
    if (bytes > UINT32_MAX) throw std::length_error("an op's description is too long to send");
    const ParcelHeader header{static_cast<uint32_t>(rank), static_cast<uint32_t>(bytes)};
    const size_t total = sizeof header + round_up(bytes, PARCEL_ALIGNMENT);
    char* start = out.extend(total);
    std::memset(start + total - PARCEL_ALIGNMENT, 0, PARCEL_ALIGNMENT);
    std::memcpy(start, &header, sizeof header);
    return start + sizeof header;
}

Parcel Parcel::take(Reader& in) {
    const auto header = in.plain<ParcelHeader>();
    require(header.rank < MOST_RANKS, "a rank is out of range");
    const View padded = in.take(round_up(header.bytes, PARCEL_ALIGNMENT));
    return {static_cast<int>(header.rank), {padded.data(), header.bytes}};
}

void Request::put(Bytes& out) const {
    put_choice(out, event);
    put_text(out, key);
    put_text(out, text);
    if (event != Event::request) return;
    put_plain(out,
              RequestHeader{kind, flags, static_cast<uint8_t>(is_combinable), dtype, op, plan});
    put_number(out, carried);
    put_number(out, sharers);
    put_text(out, shares);
    put_text(out, data);
}

Request Request::take(Reader& in) {
    Request request;
    request.event = in.choice<Event>();
    request.key = in.text();
    request.text = in.text();
    if (request.event != Event::request) return request;
    const auto header = in.plain<RequestHeader>();
    require(header.kind <= Kind::last && header.dtype <= Dtype::last && header.op <= ReduceOp::last,
            "a request's kind is unknown");
    request.kind = header.kind;
    request.flags = header.flags;
    request.is_combinable = header.is_combinable != 0;
    request.dtype = header.dtype;
    request.op = header.op;
    request.plan = header.plan;
    request.carried = static_cast<uint32_t>(in.number_below(MOST_RANKS));
    request.sharers = static_cast<uint32_t>(in.number_below(MOST_RANKS));
    request.shares = take_parcels(in);
    request.data = take_parcels(in);
    return request;
}

Bytes Fault::bytes() const {
    Bytes out;
    put_fault(out, *this);
    return out;
}

Fault Fault::take(View bytes) {
    Reader in(bytes);
    return take_fault(in, 0);
}

Bytes Waiting::bytes() const {
    Bytes out;
    for (const std::string* text : {&site, &title, &key}) put_text(out, *text);
    for (const uint64_t number : {arrival, as_of, last_request}) put_number(out, number);
    missing.put(out);
    return out;
}

Waiting Waiting::take(View bytes) {
    Reader in(bytes);
    Waiting note;
    for (std::string* text : {&note.site, &note.title, &note.key}) *text = in.text();
    for (uint64_t* number : {&note.arrival, &note.as_of, &note.last_request}) *number = in.number();
    note.missing.take(in);
    return note;
}

void Response::put(Bytes& out) const {
    put_choice(out, verdict);
    put_plain(out, flags);
    put_rank(out, last_rank);
    put_number(out, serial.event);
    put_number(out, serial.op);
    present.put(out);
    for (const Bytes* bytes : {&key, &shares, &data, &detail}) put_text(out, *bytes);
}

void Response::take(Reader& in) {
    verdict = in.choice<Verdict>();
    flags = in.plain<uint8_t>();
    last_rank = take_rank(in);
    serial.event = in.number();
    serial.op = in.number();
    present.take(in);
    key.assign(in.text());
    shares.assign(take_parcels(in));
    data.assign(take_parcels(in));
    detail.assign(in.text());
}

Response& Responses::add() {
    if (end_ == records_.size()) records_.push_back(std::make_unique<Response>());
    Response& response = *records_[end_++];
    for (Bytes* bytes : {&response.key, &response.shares, &response.data, &response.detail})
        bytes->clear();
    return response;
}

void Responses::drop_front(size_t count) {
    first_ += count;
    if (first_ != end_) return;
    first_ = end_ = 0;
    if (records_.size() > MOST_SPARE_RESPONSES) records_.resize(MOST_SPARE_RESPONSES);
}

void Status::forget(const Response& response) {
    if (const auto found = pending.find(View(response.key)); found != pending.end())
        pending.erase(found);
}

void Status::put(Bytes& out) const {
    put_number(out, pending.size());
    for (const auto& [key, op] : pending) {
        put_text(out, key);
        put_number(out, op.arrival);
        op.present.put(out);
        op.missing.put(out);
        put_plain(out, op.seconds);
    }
    put_by_text(out, call_sites);
    put_by_text(out, silent);
}

Status Status::take(Reader& in) {
    Status status;
    for (uint64_t left = in.number(); left > 0; left--) {
        Pending& op = status.pending[std::string(in.text())];
        op.arrival = in.number();
        op.present.take(in);
        op.missing.take(in);
        op.seconds = in.plain<double>();
        require(std::isfinite(op.seconds), "a time is out of range");
    }
    status.call_sites = take_by_text(in);
    status.silent = take_by_text(in);
    return status;
}

}  // namespace hvdbind
