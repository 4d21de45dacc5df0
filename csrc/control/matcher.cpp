#include "control/matcher.h"

namespace hvdbind {
namespace {

constexpr size_t MOST_PENDING = 256;  // of one process set's ops, in a status

}  // namespace

void Matcher::feed(const Ranks& senders, const Request& request, uint64_t number, Responses& out) {
    number_ = number;
    out_ = &out;
    switch (request.event) {
    case Event::request: return add(senders, request);
    case Event::withdrawal: return withdraw(senders.lowest(), request.key);
    case Event::caught_up: return catch_up(senders, request.key);
    case Event::unshared: return unshare(senders.lowest(), request.key);
    case Event::departure: return depart(Fault::take(request.text));
    case Event::waiting: return note_waiting(senders.lowest(), Waiting::take(request.text));
    case Event::note: return tell_everyone(Verdict::note, request.text);
    }
}

void Matcher::add(const Ranks& senders, const Request& request) {
    const uint64_t hash = hash_of(request.key);
    Match* found = pending_.find(request.key, hash);
    Match& match = found != nullptr ? *found : open(request, hash);
    require(senders.is_within(match.set->members), "a request comes from outside its set");
    match.add(senders, request);
    match.last_rank = senders.lowest();
    if ((request.flags & OVERTAKES) != 0) {
        if (!match.overtakers) match.overtakers = std::make_unique<Ranks>();
        *match.overtakers |= senders;
    } else {
        take_turn(match);
    }
    if ((request.flags & SHARES_MEMORY) != 0) match.set->last_sharing = number_;
    if (match.set->members.intersects(gone_)) {
        fail_for_departure(match);
    } else if (match.scope == Kind::join) {
        (request.flags & REFUSED) != 0 ? withdraw(match.last_rank, request.key) : join(match);
    } else if (is_ready(match)) {
        conclude(match);
    }
}

Matcher::Match& Matcher::open(const Request& request, uint64_t hash) {
    const Key key(request.key);
    const uint64_t set_hash = hash_of(key.members);
    Set* set = sets_.find(key.members, set_hash);
    if (set == nullptr) {
        const Ranks members = key.ranks();
        require(members.is_within(everyone_), "a set has ranks outside the job");
        set = &sets_.add(key.members, set_hash);
        set->members = members.empty() ? everyone_ : members;
    }
    Match& match = pending_.add(request.key, hash);
    match.begin(request);
    match.set = set;
    match.arrival = match.turn = number_;
    match.has_its_turn = false;
    match.overtakers.reset();
    match.withdrawn_by = NOBODY;
    match.scope = key.scope;
    return match;
}

// A join can make several ops ready at once. They then run by turn, which is the members' order.
void Matcher::take_turn(Match& match) const {
    if (!std::exchange(match.has_its_turn, true)) match.turn = number_;
}

void Matcher::catch_up(const Ranks& senders, View key) {
    Match* match = pending_.find(key);
    if (match == nullptr || !match->overtakers || !match->overtakers->intersects(senders)) return;
    *match->overtakers -= senders;
    if (match->overtakers->empty()) match->overtakers.reset();
    take_turn(*match);
    if (is_ready(*match)) conclude(*match);
}

void Matcher::unshare(int rank, View key) {
    Match* match = pending_.find(key);
    if (match == nullptr || !match->present.has(rank) || match->sharers == 0) return;
    match->sharers--;
    if (is_ready(*match)) conclude(*match);
}

// Each op that this makes ready is a batch of its own, as the matchers see different ones of them.
void Matcher::join(Match& joining) {
    joined_ = joining.present;
    for (Match* match :
         oldest_first([&](const Match& each) { return &each != &joining && is_ready(each); })) {
        end_batch();
        conclude(*match);
    }
    end_batch();
    if (is_ready(joining)) conclude(joining);
}

// The op still waits for the other members, so that each of them gets the error for the right op.
// A join cannot wait, as its rank would meanwhile count as joined.
void Matcher::withdraw(int rank, View key) {
    Match* match = pending_.find(key);
    if (match == nullptr || !match->present.has(rank)) return;
    if (match->withdrawn_by == NOBODY) match->withdrawn_by = rank;
    if (match->scope != Kind::join) return;
    deadlocks_.forget_all(number_);
    conclude(*match);
}

void Matcher::depart(Fault departure) {
    require(departure.ranks.is_within(everyone_), "a rank outside the job has left");
    departure.ranks -= gone_;
    if (departure.ranks.empty()) return;
    gone_ |= departure.ranks;
    departures_.push_back(departure);
    deadlocks_.forget_all(number_);
    for (Match* match : oldest_first(
             [&](const Match& each) { return each.set->members.intersects(departure.ranks); }))
        fail_for_departure(*match);
    tell_everyone(Verdict::departure, departure.bytes());
}

void Matcher::note_waiting(int rank, Waiting note) {
    deadlocks_.note(rank, std::move(note));
    if (sight_ == Sight::all_sets)
        deadlocks_.stamp_all([this](int each, Waiting& its) { return stamp(each, its); });
    const Deadlocks::Circle circle = deadlocks_.take_circle(number_);
    for (const Waiting& stuck : circle.ops) {
        Match* match = pending_.find(stuck.key);
        if (match != nullptr && match->arrival == stuck.arrival) fail(*match, circle.fault);
    }
}

bool Matcher::stamp(int rank, Waiting& note) const {
    const Match* match = pending_.find(note.key);
    if (match == nullptr || !match->present.has(rank)) return false;
    if (note.arrival != 0 && note.arrival != match->arrival) return false;
    note.arrival = match->arrival;
    note.as_of = number_;
    note.missing = missing(*match);
    return true;
}

// Those who explain a mismatch have all requested the op, and may have joined since.
const Ranks& Matcher::excused(const Match& match) const {
    return match.scope == Kind::explanation ? nobody_ : joined_;
}

bool Matcher::is_ready(const Match& match) const {
    return match.set->members.is_within(match.present, excused(match)) && !match.is_too_early();
}

Ranks Matcher::missing(const Match& match) const {
    return match.set->members - match.present - excused(match);
}

template <class Filter>
std::vector<Matcher::Match*> Matcher::oldest_first(Filter wanted) const {
    std::vector<Match*> matches;
    pending_.for_each([&](Match& match) {
        if (wanted(match)) matches.push_back(&match);
    });
    std::sort(matches.begin(), matches.end(),
              [](const Match* a, const Match* b) { return a->turn < b->turn; });
    return matches;
}

void Matcher::conclude(Match& match) {
    if (const std::optional<Fault> fault = objection(match)) return fail(match, *fault);
    if (match.arrival > match.set->last_sharing) {
        respond(match, match.has_all_data() ? Verdict::carried : Verdict::transfer);
        return;
    }
    // It may share memory with another op. So it runs by itself, on the data as it is by then.
    end_batch();
    respond(match, Verdict::transfer);
    end_batch();
}

std::optional<Fault> Matcher::objection(const Match& match) const {
    if (match.withdrawn_by != NOBODY) return Fault{Cause::interrupted, match.withdrawn_by};
    for (const Faction& each : match.factions) {
        const Cause cause = each.reason.empty() ? Cause::interrupted : Cause::refused;
        if (each.refuses) return Fault{cause, each.ranks.lowest(), {}, each.reason};
    }
    if (!match.factions.empty()) {
        Fault mismatch{Cause::mismatch};
        for (const Faction& each : match.factions)
            mismatch.parts.push_back({Cause::mismatch, each.ranks.lowest(), each.ranks});
        return mismatch;
    }
    const bool needs_all = match.kind != Kind::allreduce && match.kind != Kind::barrier;
    if (needs_all && match.present != match.set->members)
        return Fault{Cause::joined, NOBODY, match.set->members - match.present};
    return std::nullopt;
}

// It blames the first member to have gone, as the later ones are its victims.
void Matcher::fail_for_departure(Match& match) {
    for (Fault departure : departures_) {
        departure.rank = (departure.ranks & match.set->members).lowest();
        if (departure.rank != NOBODY) return fail(match, departure);
    }
}

void Matcher::fail(Match& match, const Fault& fault) {
    respond(match, Verdict::fault).detail = fault.bytes();
}

Response& Matcher::respond(Match& match, Verdict verdict) {
    if (batch_set_ != match.set || batch_present_ != match.present) {
        batch_set_ = match.set;
        batch_present_ = match.present;
        batch_serial_ = {number_, match.turn};
    }
    Response& response = out_->add();
    response.verdict = verdict;
    response.flags = match.flags;
    response.last_rank = match.last_rank;
    response.serial = batch_serial_;
    response.present.clear();
    if (match.present != everyone_) response.present |= match.present;
    response.key.swap(match.key);
    if (verdict != Verdict::fault) response.shares.swap(match.shares);
    if (verdict == Verdict::carried) response.data.swap(match.data);
    if (match.scope == Kind::join) joined_.clear();
    pending_.remove(match);
    return response;
}

void Matcher::tell_everyone(Verdict verdict, View detail) {
    end_batch();
    Response& response = out_->add();
    response.verdict = verdict;
    response.serial = {};
    response.present.clear();
    response.detail.assign(detail);
}

Status Matcher::status() const {
    Status status;
    status.call_sites = deadlocks_.call_sites();
    std::map<const Set*, std::vector<const Match*>> by_set;
    pending_.for_each([&](const Match& match) { by_set[match.set].push_back(&match); });
    for (auto& [set, matches] : by_set) {
        if (matches.size() > MOST_PENDING) {
            std::nth_element(
                matches.begin(), matches.begin() + MOST_PENDING, matches.end(),
                [](const Match* a, const Match* b) { return a->arrival < b->arrival; });
            matches.resize(MOST_PENDING);
        }
        for (const Match* match : matches) {
            const Ranks& behind = match->is_too_early() ? *match->overtakers : nobody_;
            status.pending[std::string(match->key)] = {match->arrival, match->present - behind,
                                                       missing(*match) | behind};
        }
    }
    return status;
}

}  // namespace hvdbind
