#include "control/relay_server.h"

#include <sys/epoll.h>

#include <cmath>

#include "base/waiting.h"

namespace hvdbind {
namespace {

constexpr int MOST_EVENTS = 256;
constexpr double LONGEST_SLEEP_SECONDS = 0.1;  // `running_seconds` must be read that often

}  // namespace

RelayServer::RelayServer(const RelayPlace& place, int parent_fd)
    : relay_(place, running_seconds()),
      tick_seconds_(place.tick_seconds),
      poller_(epoll_create1(EPOLL_CLOEXEC)) {
    watch(EPOLL_CTL_ADD, doorbell_.fd(), nullptr, false);
    if (relay_.parent() == nullptr) return;
    connections_.push_back(std::make_unique<Connection>(parent_fd, relay_.parent()));
    watch(EPOLL_CTL_ADD, parent_fd, connections_.back().get(), false);
}

void RelayServer::admit(int fd, Ranks ranks, std::string host) {
    const std::lock_guard lock(mutex_);
    newcomers_.push_back(
        {std::make_unique<Connection>(fd, nullptr), std::move(ranks), std::move(host)});
    doorbell_.ring();
}

void RelayServer::release() {
    is_released_ = true;
    doorbell_.ring();
}

bool RelayServer::run() {
    const bool had_met_all = has_met_all();
    try {
        while (relay_.has_children() || !is_released_) {
            turn();
            if (has_met_all() != had_met_all || !complaints_.empty()) return false;
        }
    } catch (const DroppedOut& cut_off) {
        relay_.fail(cut_off.fault);
        write_all();
    }
    connections_.clear();
    return true;
}

void RelayServer::turn() {
    std::array<epoll_event, MOST_EVENTS> events;
    const double sleep = std::clamp(next_tick_ - running_seconds(), 0.0, LONGEST_SLEEP_SECONDS);
    const int count = epoll_wait(poller_.fd(), events.data(), MOST_EVENTS,
                                 static_cast<int>(std::ceil(1e3 * sleep)));
    const double time = running_seconds();
    for (int i = 0; i < count; i++) {
        auto* connection = static_cast<Connection*>(events[i].data.ptr);
        if (connection == nullptr) {
            admit_newcomers(time);
        } else if (connection->neighbour == relay_.parent()) {
            read_parent(*connection, time);
        } else {
            read_child(*connection, time);
        }
    }
    relay_.flush();
    if (time >= next_tick_) {
        next_tick_ = time + tick_seconds_;
        relay_.tick(time);
    }
    write_all();
}

void RelayServer::watch(int operation, int fd, Connection* connection, bool for_room) const {
    epoll_event event{};
    event.events = for_room ? EPOLLIN | EPOLLOUT : EPOLLIN;
    event.data.ptr = connection;
    if (epoll_ctl(poller_.fd(), operation, fd, &event) != 0)
        throw std::system_error(errno, std::generic_category());
}

void RelayServer::admit_newcomers(double time) {
    const std::lock_guard lock(mutex_);
    doorbell_.silence();
    for (auto& [connection, ranks, host] : std::exchange(newcomers_, {})) {
        connection->neighbour = relay_.admit(ranks, host, time);
        if (connection->neighbour == nullptr) continue;
        watch(EPOLL_CTL_ADD, connection->link.fd(), connection.get(), false);
        connections_.push_back(std::move(connection));
    }
}

void RelayServer::read_parent(Connection& connection, double time) {
    Neighbour& parent = *connection.neighbour;
    if (!connection.link.receive(parent.in)) throw DroppedOut(connection.link.loss(parent.host));
    try {
        relay_.read_parent(time);
    } catch (const BadRecord& error) {
        throw DroppedOut(complaints_.emplace_back(Fault::saying(Cause::bad_record, error.what())));
    }
}

void RelayServer::read_child(Connection& connection, double time) {
    Neighbour& child = *connection.neighbour;
    try {
        if (connection.link.receive(child.in)) return relay_.read_child(child, time);
    } catch (const BadRecord& error) {
        const Fault fault{Cause::bad_record, NOBODY, child.ranks, error.what()};
        child.out.open(FrameType::failure).append(fault.bytes());
        connection.link.send(child.out);
        complaints_.push_back(fault);
    }
    relay_.lose_child(child, time);
    connections_.erase(std::find_if(connections_.begin(), connections_.end(),
                                    [&](const auto& each) { return each.get() == &connection; }));
}

void RelayServer::write_all() {
    for (const auto& connection : connections_) {
        FrameWriter& out = connection->neighbour->out;
        connection->link.send(out);
        const bool is_full = !out.unsent().empty();
        if (std::exchange(connection->awaits_room, is_full) != is_full)
            watch(EPOLL_CTL_MOD, connection->link.fd(), connection.get(), is_full);
    }
}

}  // namespace hvdbind
