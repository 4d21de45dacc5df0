#include "control/merger.h"

namespace hvdbind {

void Merger::set_place(const Ranks& ranks, int place) {
    places_.resize(64 * below_.words());
    ranks.for_each([&](int rank) { places_.at(rank) = place; });
}

void Merger::add(const Ranks& senders, const Request& request, double now) {
    const bool is_request = request.event == Event::request;
    const bool is_join = is_request && Key(request.key).scope == Kind::join;
    // The matcher must know of the ops before one that shares memory with them.
    if (!is_request || is_join || (request.flags & SHARES_MEMORY) != 0) release(now);
    if (is_request && !is_join) return hold(senders, request, now);
    if (is_join) joined_ |= senders;
    outlet_.pass_up(senders, request);
}

void Merger::hold(const Ranks& senders, const Request& request, double now) {
    const uint64_t hash = hash_of(request.key);
    Entry* found = entries_.find(request.key, hash);
    Entry& entry = found != nullptr ? *found : open(request, hash, now);
    require(senders.is_within(entry.expected), "a request comes from outside its set");
    if ((request.flags & OVERTAKES) != 0) entry.is_out_of_order = true;
    if (entry.is_out_of_order) release(now);
    entry.add(senders, request);
    const bool needs_the_gone =
        entry.members.empty() ? !gone_.empty() : entry.members.intersects(gone_);
    if (needs_the_gone || is_complete(entry)) return pass_on(entry);
    if (!std::exchange(entry.is_held, true)) held_[entry.sequence] = &entry;
}

Merger::Entry& Merger::open(const Request& request, uint64_t hash, double now) {
    Reader members(Key(request.key).members);
    Entry& entry = entries_.add(request.key, hash);
    entry.begin(request);
    entry.members.take(members);
    entry.expected = below_;
    if (!entry.members.empty()) entry.expected &= entry.members;
    entry.passed.clear();
    entry.sequence = ++last_sequence_;
    entry.born = now;
    entry.is_held = entry.is_out_of_order = false;
    entry.how = {request.dtype, request.op};
    entry.is_combinable = request.is_combinable && entry.how.is_combinable();
    return entry;
}

bool Merger::is_complete(const Entry& entry) const {
    return entry.expected.is_within(entry.present, joined_);
}

void Merger::release(double born_by) {
    while (!held_.empty() && held_.begin()->second->born <= born_by)
        pass_on(*held_.begin()->second);
}

// Data waits until all of it is here, so that the order of a sum never depends on timing.
void Merger::pass_on(Entry& entry) {
    if (std::exchange(entry.is_held, false)) held_.erase(entry.sequence);
    Request request;
    request.kind = entry.kind;
    request.is_combinable = entry.is_combinable;
    request.dtype = entry.how.dtype;
    request.op = entry.how.op;
    request.key = entry.key;
    request.shares = entry.shares;
    request.sharers = std::exchange(entry.sharers, 0);
    const bool with_data = entry.carried != 0 && is_complete(entry) && entry.has_all_data();
    if (with_data) request.data = entry.is_combinable ? combined(entry) : View(entry.data);
    if (with_data && (!request.data.empty() || entry.data.empty())) request.carried = entry.carried;

    const auto pass = [&](const Ranks& ranks, const PlanId& plan, int flags, View reason) {
        senders_ = ranks;
        senders_ -= entry.passed;
        if (senders_.empty()) return;
        request.plan = plan;
        request.flags = static_cast<uint8_t>(flags);
        request.text = reason;
        outlet_.pass_up(senders_, request);
        request.shares = {};
        request.sharers = 0;
    };
    if (entry.factions.empty()) pass(entry.present, entry.plan, entry.flags, {});
    for (const Faction& each : entry.factions)
        pass(each.ranks, each.plan, entry.flags | (each.refuses ? REFUSED : 0), each.reason);

    entry.passed = entry.present;
    entry.flags &= ~OVERTAKES;  // which is true of these senders only
    entry.shares.clear();
    if (!with_data) return;
    entry.data.clear();
    entry.carried = 0;
}

// Returns nothing if the parcels cannot be the tensors of one plan.
View Merger::combined(const Entry& entry) {
    parcels_.clear();
    for_each_parcel(entry.data, [&](const Parcel& parcel) { parcels_.push_back(parcel); });
    if (parcels_.size() < 2) return entry.data;
    const size_t bytes = parcels_.front().bytes.size();
    if (bytes % item_bytes(entry.how.dtype) != 0) return {};
    for (const Parcel& parcel : parcels_)
        if (parcel.bytes.size() != bytes || !entry.present.has(parcel.rank)) return {};
    std::sort(parcels_.begin(), parcels_.end(), [this](const Parcel& a, const Parcel& b) {
        return places_.at(a.rank) < places_.at(b.rank);
    });
    inputs_.clear();
    for (const Parcel& parcel : parcels_) inputs_.push_back(parcel.bytes.data());
    folded_.clear();
    char* out = Parcel::put(folded_, parcels_.front().rank, bytes);
    fold(entry.how, out, inputs_.data(), inputs_.size(), bytes);
    return folded_;
}

void Merger::hear(const Response& response) {
    if (response.verdict == Verdict::departure) gone_ |= Fault::take(response.detail).ranks;
    if (!response.is_for_an_op()) return;
    const Ranks& answered = response.present.empty() ? below_ : response.present;
    if (Key(response.key).scope == Kind::join) joined_ -= answered;
    Entry* entry = entries_.find(response.key);
    if (entry == nullptr) return;
    if (entry->present.is_within(answered)) {
        if (entry->is_held) held_.erase(entry->sequence);
        entries_.remove(*entry);
        return;
    }
    // The other requests came after an error, and get a response of their own.
    entry->present -= answered;
    entry->passed -= answered;
    for (Faction& each : entry->factions) each.ranks -= answered;
    entry->data.clear();
    entry->carried = 0;
}

double Merger::waited(View key, double now) const {
    const Entry* entry = entries_.find(key);
    return entry != nullptr ? now - entry->born : 0;
}

Ranks Merger::waiting(double born_by) const {
    Ranks ranks = joined_;
    entries_.for_each([&](const Entry& entry) {
        if (entry.born <= born_by) ranks |= entry.present;
    });
    return ranks;
}

}  // namespace hvdbind
