#include "control/relay.h"

#include "control/tree.h"

namespace hvdbind {

Relay::Relay(RelayPlace place, double now)
    : place_(std::move(place)),
      everyone_(Ranks::below(place_.size)),
      absent_(place_.below),
      merger_(place_.below, *this),
      matcher_(place_.size, Matcher::Sight::all_sets) {
    if (place_.parent_host) parent_ = Neighbour{everyone_, *place_.parent_host, now};
}

// A host's own ranks come before the hosts below it, which go by their first ranks.
Neighbour* Relay::admit(const Ranks& ranks, std::string host, double now) {
    if (ranks.empty() || !ranks.is_within(absent_)) return nullptr;
    absent_ -= ranks;
    merger_.set_place(ranks, ranks.lowest() + (ranks.is_within(place_.own) ? 0 : place_.size));
    return &children_.emplace_back(Neighbour{ranks, std::move(host), now});
}

void Relay::read_child(Neighbour& child, double now) {
    while (const std::optional<Frame> frame = child.in.take()) {
        child.heard = now;
        Reader in(frame->body);
        if (frame->type == FrameType::heartbeat) {
            child.silent = Status::take(in).silent;
            continue;
        }
        require(frame->type == FrameType::requests, "a frame goes the wrong way");
        while (!in.at_end()) {
            senders_.take(in);
            require(senders_.is_within(child.ranks), "a request comes in another rank's name");
            const Ranks& senders = senders_.empty() ? child.ranks : senders_;
            const Request request = Request::take(in);
            check(senders, request);
            merger_.add(senders, request, now);
        }
    }
}

// The first relay refuses all that the matcher would, so that a bad record costs only its sender.
void Relay::check(const Ranks& senders, const Request& request) const {
    if (request.event == Event::departure)
        require(Fault::take(request.text).ranks.is_within(everyone_), "a rank is out of range");
    if (request.event == Event::waiting) Waiting::take(request.text);
    if (request.event != Event::request) return;
    const Key key(request.key);
    const Ranks members = key.ranks();
    require(members.is_within(everyone_), "a set has ranks outside the job");
    require(key.scope != Kind::join || (members.empty() && !senders.intersects(merger_.joined())),
            "a rank has joined twice, or within a set");
}

void Relay::read_parent(double now) {
    Neighbour& above = parent_.value();
    while (const std::optional<Frame> frame = above.in.take()) {
        above.heard = now;
        Reader in(frame->body);
        if (frame->type == FrameType::failure) throw DroppedOut(Fault::take(frame->body));
        if (frame->type == FrameType::status) {
            status_ = Status::take(in);
            continue;
        }
        require(frame->type == FrameType::responses, "a frame goes the wrong way");
        while (!in.at_end()) {
            const View start = in.rest();
            response_.take(in);
            pass_down(response_, start.substr(0, start.size() - in.rest().size()));
        }
    }
}

// The matcher ignores this for the ranks that have departed already.
void Relay::lose_child(Neighbour& child, double now) {
    const Fault departure{child.host.empty() ? Cause::died : Cause::behind_lost_relay, NOBODY,
                          child.ranks, child.host};
    children_.remove_if([&](const Neighbour& each) { return &each == &child; });
    const Bytes text = departure.bytes();
    Request request;
    request.event = Event::departure;
    request.text = text;
    merger_.add(departure.ranks, request, now);
}

void Relay::fail(const Fault& fault) {
    for (Neighbour& child : children_) {
        child.out.open(FrameType::failure).append(fault.bytes());
        child.out.seal();
    }
}

void Relay::pass_up(const Ranks& senders, const Request& request) {
    if (!parent_) return matcher_.feed(senders, request, ++last_number_, decided_);
    Bytes& out = parent_->out.open(FrameType::requests);
    senders == place_.below ? Ranks().put(out) : senders.put(out);
    request.put(out);
}

void Relay::flush() {
    matcher_.end_batch();
    for (size_t i = 0; i < decided_.size(); i++) {
        encoded_.clear();
        decided_[i].put(encoded_);
        pass_down(decided_[i], encoded_);
    }
    decided_.drop_front(decided_.size());
    if (parent_) parent_->out.seal();
    for (Neighbour& child : children_) child.out.seal();
}

void Relay::pass_down(const Response& response, View bytes) {
    merger_.hear(response);
    status_.forget(response);
    for (Neighbour& child : children_)
        if (response.present.empty() || response.present.intersects(child.ranks))
            child.out.open(FrameType::responses).append(bytes);
}

void Relay::tick(double now) {
    merger_.release(now - place_.tick_seconds);
    flush();
    Status heartbeat;
    for (const Neighbour& child : children_) add_silent(child, now, heartbeat.silent);
    Status status = parent_ ? status_ : matcher_.status();
    if (parent_) {
        heartbeat.put(parent_->out.open(FrameType::heartbeat));
        add_silent(*parent_, now, status.silent);
    } else {
        status.silent = heartbeat.silent;
        for (auto& [key, op] : status.pending) op.seconds = merger_.waited(key, now);
    }
    const Ranks waiting = merger_.waiting(now - place_.tick_seconds);
    for (Neighbour& child : children_) {
        const bool listens = !child.host.empty() || child.ranks.intersects(waiting);
        if (!listens || !child.out.unsent().empty()) continue;
        Status own{{}, {}, status.silent};
        for (const auto& entry : status.pending)
            if (entry.second.present.intersects(child.ranks)) own.pending.insert(entry);
        if (!own.pending.empty()) own.call_sites = status.call_sites;
        own.put(child.out.open(FrameType::status));
    }
    flush();
}

void Relay::add_silent(const Neighbour& neighbour, double now, RanksByText& silent) const {
    if (!neighbour.host.empty() && now - neighbour.heard > SILENT_TICKS * place_.tick_seconds) {
        silent[neighbour.host] = neighbour.ranks;
    } else {
        silent.insert(neighbour.silent.begin(), neighbour.silent.end());
    }
}

}  // namespace hvdbind
