// Where a test's ranks are: the tree of their hosts, and the memory that those of one host share.
#pragma once

#include <sys/mman.h>
#include <sys/socket.h>

#include <system_error>

#include "base/arena.h"
#include "control/relay.h"
#include "control/tree.h"

namespace hvdbind::tests {

inline Ranks set_of(const std::vector<int>& ranks) {
    Ranks set;
    for (const int rank : ranks) set.add(rank);
    return set;
}

// The host of each rank.
inline std::vector<int> hosts_of(int hosts, int ranks_each) {
    std::vector<int> by_rank;
    for (int host = 0; host < hosts; host++) by_rank.insert(by_rank.end(), ranks_each, host);
    return by_rank;
}

inline std::string name_of_host(int host) { return "host" + std::to_string(host); }

// The caller closes both ends.
inline std::array<int, 2> socket_pair() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
        throw std::system_error(errno, std::generic_category());
    return ends;
}

struct Host {
    std::vector<int> ranks;
    RelayPlace place;
    bool has_relay = true;  // not if there is nothing to merge. Its rank then uses the parent's
};

// It takes each rank's host, numbered in the order of their first ranks.
inline std::vector<Host> lay_out(const std::vector<int>& by_rank, double tick_seconds) {
    const auto size = static_cast<int>(by_rank.size());
    std::vector<Host> hosts(*std::max_element(by_rank.begin(), by_rank.end()) + 1);
    for (int rank = 0; rank < size; rank++) hosts[by_rank[rank]].ranks.push_back(rank);
    for (Host& host : hosts)
        host.place = {size, set_of(host.ranks), set_of(host.ranks), {}, tick_seconds};
    for (auto index = static_cast<int>(hosts.size()) - 1; index > 0; index--) {
        Host& host = hosts[index];
        hosts[parent_of(index)].place.below |= host.place.below;
        host.place.parent_host = name_of_host(parent_of(index));
        host.has_relay = host.place.below.count() > 1;
    }
    return hosts;
}

// All ranks see it at one address, which ThreadSanitizer needs. It must outlive their arenas.
class HostMemory {
  public:
    explicit HostMemory(int size)
        : size_(size),
          gone_(size),
          memory_(mmap(nullptr, Arena::bytes_for(size), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
        if (memory_ == MAP_FAILED) throw std::bad_alloc();
    }
    ~HostMemory() { munmap(memory_, Arena::bytes_for(size_)); }

    std::shared_ptr<Arena> arena(int rank, Spinning spinning = {}) {
        return std::make_shared<Arena>(std::make_unique<Tenant>(*this, rank), rank, size_,
                                       spinning);
    }

  private:
    class Tenant final : public Tenancy {
      public:
        Tenant(HostMemory& host, int rank) : host_(host), rank_(rank) {}

        char* memory() const override { return static_cast<char*>(host_.memory_); }
        bool is_gone(int rank) const override { return host_.gone_[rank]; }
        void leave() override { host_.gone_[rank_] = true; }

      private:
        HostMemory& host_;
        int rank_;
    };

    int size_;
    std::vector<std::atomic<bool>> gone_;
    void* memory_;
};

}  // namespace hvdbind::tests
