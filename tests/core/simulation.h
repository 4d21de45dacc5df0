// The real relays of a job of any size, joined by queues in one thread, on a clock of ours.
#pragma once

#include <ctime>

#include "hosts.h"

namespace hvdbind::tests {

class Simulation {
  public:
    // One direction of a link, which ends at the relay on `host`.
    struct Wire {
        FrameWriter* from;
        int host;
        Neighbour* sender;
        int rank = NOBODY;  // that sends on it, unless a relay does
        bool is_cut = false;
    };

    // What has come to a rank.
    struct Mail {
        std::vector<Response> responses;
        std::vector<Status> statuses;
    };

    explicit Simulation(const std::vector<int>& by_rank) : ranks_(by_rank.size()) {
        const std::vector<Host> hosts = lay_out(by_rank, TICK_SECONDS);
        seconds_.resize(hosts.size());
        relays_.resize(hosts.size());
        for (int index = 0; index < static_cast<int>(hosts.size()); index++) {
            const Host& host = hosts[index];
            if (host.has_relay) add_relay(index, host.place);
            for (const int rank : host.ranks)
                ranks_[rank].down = attach(host.has_relay ? index : parent_of(index),
                                           ranks_[rank].up, Ranks::only(rank), "");
        }
    }

    // As one message.
    void post(int rank, const std::vector<Request>& requests) {
        for (const Request& request : requests) {
            Bytes& out = ranks_[rank].up.open(FrameType::requests);
            Ranks().put(out);
            request.put(out);
        }
        ranks_[rank].up.seal();
    }

    Mail read(int rank) {
        FrameReader frames;
        move(*ranks_[rank].down, frames, SIZE_MAX);
        Mail mail;
        while (const std::optional<Frame> frame = frames.take()) {
            Reader in(frame->body);
            if (frame->type == FrameType::status) mail.statuses.push_back(Status::take(in));
            while (!in.at_end()) mail.responses.emplace_back().take(in);
        }
        return mail;
    }

    // In both directions of its link.
    size_t bytes_under_way(int rank) const {
        return ranks_[rank].up.unsent().size() + ranks_[rank].down->unsent().size();
    }

    const std::vector<Wire>& wires() const { return wires_; }
    bool leads_down(const Wire& wire) const { return wire.sender == relays_[wire.host]->parent(); }

    std::vector<const Wire*> busy_wires() const {
        std::vector<const Wire*> busy;
        for (const Wire& wire : wires_)
            if (!wire.is_cut && !wire.from->unsent().empty()) busy.push_back(&wire);
        return busy;
    }

    void deliver(const Wire& wire, size_t most_bytes = SIZE_MAX) {
        move(*wire.from, wire.sender->in, most_bytes);
        const double before = thread_seconds();
        const double start = thread_seconds();
        read_arrivals(wire);
        relays_[wire.host]->flush();
        // Reading this clock is a system call, which takes about as long as the work.
        seconds_[wire.host] += thread_seconds() - start - (start - before);
    }

    // Like a RelayServer, it survives only what reading throws. Returns whether the wire lasts.
    bool deliver_or_cut(const Wire& wire) {
        move(*wire.from, wire.sender->in, SIZE_MAX);
        try {
            read_arrivals(wire);
        } catch (const BadRecord&) {
            cut(wire);
        } catch (const DroppedOut&) {
            cut(wire);
        }
        relays_[wire.host]->flush();
        return !wire.is_cut;
    }

    void cut(const Wire& wire) {
        for (Wire& each : wires_)
            if (&each == &wire || each.from == &wire.sender->out) each.is_cut = true;
        if (!leads_down(wire)) relays_[wire.host]->lose_child(*wire.sender, now_);
        relays_[wire.host]->flush();
    }

    void settle() {
        for (auto busy = busy_wires(); !busy.empty(); busy = busy_wires())
            for (const Wire* wire : busy) deliver(*wire);
    }

    void tick() {
        now_ += TICK_SECONDS;
        for (const auto& relay : relays_)
            if (relay) relay->tick(now_);
    }

    // Of each relay's work since the last call.
    std::vector<double> take_seconds() {
        return std::exchange(seconds_, std::vector<double>(seconds_.size()));
    }

  private:
    static constexpr double TICK_SECONDS = 1;

    struct RankLink {
        FrameWriter up;
        FrameWriter* down = nullptr;
    };

    static double thread_seconds() {
        timespec time{};
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
        return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
    }

    static void move(FrameWriter& from, FrameReader& to, size_t most_bytes) {
        const View bytes = from.unsent().substr(0, most_bytes);
        to.arrivals().append(bytes);
        from.mark_sent(bytes.size());
    }

    void read_arrivals(const Wire& wire) {
        Relay& relay = *relays_[wire.host];
        leads_down(wire) ? relay.read_parent(now_) : relay.read_child(*wire.sender, now_);
    }

    void add_relay(int host, const RelayPlace& place) {
        relays_[host] = std::make_unique<Relay>(place, now_);
        Neighbour* parent = relays_[host]->parent();
        if (parent == nullptr) return;
        FrameWriter* down = attach(parent_of(host), parent->out, place.below, name_of_host(host));
        wires_.push_back({down, host, parent});
    }

    // Returns the way down to the new child.
    FrameWriter* attach(int host, FrameWriter& up, const Ranks& ranks, std::string name) {
        const int rank = name.empty() ? ranks.lowest() : NOBODY;
        Neighbour* child = relays_[host]->admit(ranks, std::move(name), now_);
        wires_.push_back({&up, host, child, rank});
        return &child->out;
    }

    double now_ = 0;
    std::vector<RankLink> ranks_;
    std::vector<std::unique_ptr<Relay>> relays_;  // by host
    std::vector<double> seconds_;                 // likewise
    std::vector<Wire> wires_;
};

}  // namespace hvdbind::tests
