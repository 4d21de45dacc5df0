#include "engine/sharing.h"

namespace hvdbind {
namespace {

bool writes(const Buffer& buffer) { return buffer.op->plan->in_place; }

// A message's peer may receive it before or after any collective, so it is in no set.
bool is_one_set(const Plan& a, const Plan& b) {
    return a.kind != Kind::send && b.kind != Kind::send && a.members == b.members;
}

}  // namespace

Sharing::Crowd& Sharing::Region::crowded() {
    if (!crowd) {
        crowd = std::make_unique<Crowd>();
        (writes(*only) ? crowd->writers : crowd->readers).insert(only);
    }
    return *crowd;
}

void Sharing::claim(Op& op) {
    for (Buffer& buffer : op.buffers) {
        if (buffer.claim.empty()) continue;
        buffer.is_claimed = true;
        if (lone_ == nullptr && regions_.empty()) {
            lone_ = &buffer;
            continue;
        }
        if (lone_ != nullptr) add(*std::exchange(lone_, nullptr));
        add(buffer);
    }
}

void Sharing::add(Buffer& buffer) {
    const auto [start, end] = buffer.claim;
    auto next = regions_.upper_bound(start);
    if (next != regions_.begin() && std::prev(next)->second.end > start) --next;
    if (next == regions_.end() || next->first >= end) {
        regions_.emplace_hint(next, start, Region{end, &buffer, nullptr});
        return;
    }
    auto merged = regions_.extract(next++);
    Region& region = merged.mapped();
    Crowd& crowd = region.crowded();
    for (; next != regions_.end() && next->first < end; next = regions_.erase(next)) {
        Crowd& other = next->second.crowded();
        crowd.writers.merge(other.writers);
        crowd.waiting_writers.merge(other.waiting_writers);
        crowd.readers.merge(other.readers);
        crowd.waiting_readers.merge(other.waiting_readers);
        crowd.is_merged = true;
        region.end = next->second.end;
    }
    merged.key() = std::min(merged.key(), start);
    region.end = std::max(region.end, end);
    regions_.insert(next, std::move(merged));

    Op& op = *buffer.op;
    if (!writes(buffer)) {
        const bool waits = !may_read(crowd, buffer);
        (waits ? crowd.waiting_readers : crowd.readers).insert(&buffer);
        op.blockers += waits ? 1 : 0;
        return;
    }
    if (!crowd.writers.empty() && (*crowd.writers.rbegin())->op == &op) op.overlaps_itself = true;
    crowd.writers.insert(&buffer);
    if (!may_write(crowd, buffer)) {
        crowd.waiting_writers.insert(&buffer);
        op.blockers++;
    }
}

Sharing::Regions::iterator Sharing::region_of(const Buffer& buffer) {
    return std::prev(regions_.upper_bound(buffer.claim.start));
}

// A writer that has been queued stands for all before it, unless the region is made of several.
bool Sharing::may_write(const Crowd& crowd, Buffer& writer) {
    bool follows_another = false;
    for (auto each = crowd.writers.find(&writer); each != crowd.writers.begin();) {
        const Op& earlier = *(*--each)->op;
        if (&earlier == writer.op) continue;
        if (earlier.state() == State::held || !is_one_set(*earlier.plan, *writer.op->plan))
            return false;
        follows_another = true;
        if (!crowd.is_merged) break;
    }
    if (follows_another) writer.op->flags |= SHARES_MEMORY;
    return true;
}

bool Sharing::may_read(const Crowd& crowd, const Buffer& reader) {
    return crowd.writers.empty() || Earlier()(&reader, *crowd.writers.begin());
}

void Sharing::admit_waiting(Crowd& crowd, Freed& freed) {
    const auto admit_first = [&](Claims& waiting) {
        Op& op = *(*waiting.begin())->op;
        if (--op.blockers == 0) freed.push_back(&op);
        return waiting.extract(waiting.begin());
    };
    while (!crowd.waiting_readers.empty() && may_read(crowd, **crowd.waiting_readers.begin()))
        crowd.readers.insert(admit_first(crowd.waiting_readers));
    while (!crowd.waiting_writers.empty() && may_write(crowd, **crowd.waiting_writers.begin()))
        admit_first(crowd.waiting_writers);
}

void Sharing::note_queued(const Op& op, Freed& freed) {
    for (const Buffer& buffer : op.buffers) {
        if (!buffer.is_claimed || &buffer == lone_) continue;
        if (const auto& crowd = region_of(buffer)->second.crowd) admit_waiting(*crowd, freed);
    }
}

void Sharing::release(Op& op, Freed& freed) {
    for (Buffer& buffer : op.buffers) {
        if (!std::exchange(buffer.is_claimed, false)) continue;
        if (&buffer == lone_) {
            lone_ = nullptr;
            continue;
        }
        const auto region = region_of(buffer);
        if (Crowd* crowd = region->second.crowd.get()) {
            crowd->writers.erase(&buffer);
            crowd->readers.erase(&buffer);
            if (crowd->waiting_writers.erase(&buffer) + crowd->waiting_readers.erase(&buffer) != 0)
                op.blockers--;
            admit_waiting(*crowd, freed);
            if (!crowd->writers.empty() || !crowd->readers.empty()) continue;
        }
        regions_.erase(region);
    }
}

bool Sharing::follows_a_writer(const Op& op) {
    return std::any_of(op.buffers.begin(), op.buffers.end(), [&](const Buffer& buffer) {
        if (!buffer.is_claimed || &buffer == lone_) return false;
        const auto& crowd = region_of(buffer)->second.crowd;
        return crowd && (*crowd->writers.begin())->op != &op;
    });
}

void Sharing::take_earlier_readers(const Op& op, std::vector<Buffer*>& readers) {
    for (const Buffer& buffer : op.buffers) {
        if (!buffer.is_claimed || &buffer == lone_) continue;
        const auto& crowd = region_of(buffer)->second.crowd;
        while (crowd && !crowd->readers.empty() && Earlier()(*crowd->readers.begin(), &buffer)) {
            readers.push_back(crowd->readers.extract(crowd->readers.begin()).value());
            readers.back()->is_claimed = false;
        }
    }
}

}  // namespace hvdbind
