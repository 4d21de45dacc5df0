// The engines of all ranks of a job, and its relays, in one process.
#pragma once

#include "call.h"
#include "control/host_control.h"
#include "control/relay_server.h"
#include "control/tree_control.h"
#include "mail_library.h"
#include "threads.h"
#include "transport/network.h"

namespace hvdbind::tests {

struct Setting {
    std::vector<int> hosts;  // of each rank
    Spinning spinning{};
    // These matter only across hosts.
    bool uses_shared_memory = true;
    size_t fusion_bytes = 1 << 20;
    double tick_seconds = 0.25;
};

class Job {
  public:
    explicit Job(const Setting& setting)
        : setting_(setting),
          hosts_(lay_out(setting.hosts, setting.tick_seconds)),
          mailboxes_(setting.hosts.size()),
          relays_(hosts_.size()),
          engines_(setting.hosts.size()) {
        for (int host = 0; host < static_cast<int>(hosts_.size()); host++) {
            if (hosts_.size() > 1 && hosts_[host].has_relay) add_relay(host);
            const std::vector<int>& ranks = hosts_[host].ranks;
            HostMemory& memory = memories_.emplace_back(ranks.size());
            for (const int slot : range(static_cast<int>(ranks.size())))
                add_rank(ranks[slot], memory.arena(slot, setting.spinning));
        }
        for (const auto& relay : relays_)
            if (relay) threads_.start([&relay] { serve(*relay); });
    }

    ~Job() {
        for (const auto& engine : engines_) engine->drop_out({Cause::left});
    }

    int size() const { return static_cast<int>(engines_.size()); }
    Engine& engine(int rank) { return *engines_[rank]; }

    void shut_down(int rank) {
        engine(rank).depart();
        engine(rank).drop_out({Cause::left});
    }

  private:
    static void serve(RelayServer& relay) {
        while (!relay.run()) {
            if (const auto complaints = relay.take_complaints(); !complaints.empty())
                throw BadRecord(complaints.front().text);
            if (relay.has_met_all()) relay.release();
        }
    }

    static void call_back(Engine& engine) {
        for (auto ops = engine.await_callbacks(); !ops.empty(); ops = engine.await_callbacks())
            for (Op* op : ops) static_cast<Call*>(op)->is_called_back = true;
    }

    // Returns the child's end.
    int connect(int host, const Ranks& ranks, std::string name) {
        const auto [own, other] = socket_pair();
        relays_[host]->admit(other, ranks, std::move(name));
        return own;
    }

    void add_relay(int host) {
        const RelayPlace& place = hosts_[host].place;
        relays_[host] = std::make_unique<RelayServer>(
            place, host == 0 ? -1 : connect(parent_of(host), place.below, name_of_host(host)));
    }

    void add_rank(int rank, const std::shared_ptr<Arena>& arena) {
        engines_[rank] = hosts_.size() > 1 ? engine_across_hosts(rank, arena)
                                           : std::make_unique<Engine>(
                                                 rank, size(), std::make_unique<HostControl>(arena),
                                                 std::make_unique<SharedMemory>(arena));
        threads_.start([this, rank] {
            engine(rank).run();
            mailboxes_[rank].is_closed = true;
        });
        threads_.start([this, rank] { call_back(engine(rank)); });
    }

    std::unique_ptr<Engine> engine_across_hosts(int rank, const std::shared_ptr<Arena>& arena) {
        const int own_host = setting_.hosts[rank];
        const int host = hosts_[own_host].has_relay ? own_host : parent_of(own_host);
        const int link = links_.emplace_back(connect(host, Ranks::only(rank), "")).fd();
        return std::make_unique<Engine>(
            rank, size(),
            std::make_unique<TreeControl>(link, name_of_host(host), rank, size(),
                                          setting_.tick_seconds),
            std::make_unique<Network>(std::make_unique<MailLibrary>(mailboxes_, rank),
                                      setting_.hosts, setting_.uses_shared_memory ? arena : nullptr,
                                      rank, setting_.fusion_bytes));
    }

    const Setting setting_;
    const std::vector<Host> hosts_;
    std::deque<HostMemory> memories_;
    std::vector<Mailbox> mailboxes_;
    std::deque<Descriptor> links_;
    std::vector<std::unique_ptr<RelayServer>> relays_;  // by host
    std::vector<std::unique_ptr<Engine>> engines_;
    Threads threads_;
};

}  // namespace hvdbind::tests
