#include "transport/network.h"

#include "control/tree.h"

namespace hvdbind {
namespace {

constexpr size_t CHUNK_BYTES = 8 << 20;

}  // namespace

Network::Network(std::unique_ptr<Library> library, std::vector<int> hosts,
                 std::shared_ptr<Arena> arena, int rank, size_t fusion_bytes)
    : library_(std::move(library)),
      hosts_(std::move(hosts)),
      far_(*library_, hosts_, fusion_bytes),
      arena_(std::move(arena)),
      fusion_(fusion_bytes) {
    if (!arena_) return;
    std::vector<int> slots;
    int taken = 0;
    for (const int host : hosts_) slots.push_back(host == hosts_[rank] ? taken++ : NOBODY);
    near_.emplace(arena_, std::move(slots));
}

void Network::begin(const Transfer& transfer) {
    by_host_.clear();
    if (near_)
        for (const int rank : transfer.group.ranks) by_host_[hosts_[rank]].push_back(rank);
    uses_library_ = by_host_.size() != 1;
    if (uses_library_) library_->begin(transfer.group, transfer.serial);
}

void Network::end() {
    if (std::exchange(uses_library_, false)) library_->end();
}

Transport::Loss Network::recover(const RankLost& lost) {
    if (!uses_library_) return {lost.rank, false};
    return {library_->recover(), true};
}

void Network::abandon() {
    if (std::exchange(uses_library_, false)) library_->abandon();
}

void Network::leave() {
    if (arena_) arena_->leave();
}

// A rank of this host may be slow only because it waits for another host.
int Network::blame(int slow) { return uses_library_ ? library_->blame() : slow; }

Transport& Network::route() {
    return uses_library_ ? static_cast<Transport&>(far_) : near_.value();
}

void Network::allreduce(const Transfer& transfer, const Stream& stream, const Reduction& how) {
    const std::optional<Stages> stages = stages_of(how);
    if (!stages) return route().allreduce(transfer, stream, how);
    Stream small;
    Stream large;
    for (const Span& span : stream.spans())
        (is_folded_at_once(transfer, span, how) ? small : large).add(span);
    far_.allreduce(transfer, small, how);
    allreduce_in_stages(transfer, large, *stages);
}

// Such a tensor might have gone with its request, and must get the bits that it would get there.
bool Network::is_folded_at_once(const Transfer& transfer, const Span& span, const Reduction& how) {
    return !how.is_combinable() && span.bytes <= TREE_PAYLOAD_BYTES / transfer.group.size();
}

// There are none if they would save nothing, or if a host's part might not fit the dtype.
std::optional<Network::Stages> Network::stages_of(const Reduction& how) const {
    size_t most_on_a_host = 0;
    for (const auto& [host, ranks] : by_host_)
        most_on_a_host = std::max(most_on_a_host, ranks.size());
    if (by_host_.size() < 2 || most_on_a_host < 2) return std::nullopt;
    if (is_whole(how.dtype) && !how.is_scaled()) return Stages{how, how};
    if (is_whole(how.dtype) || !how.is_sum()) return std::nullopt;
    const Dtype dtype = how.dtype;
    if (!is_half(dtype))
        return Stages{{dtype, ReduceOp::sum, 1, how.prescale, 1},
                      {dtype, ReduceOp::sum, how.divisor, 1, how.postscale}};
    int headroom = 1;  // a power of two, so dividing by it is exact
    while (static_cast<size_t>(headroom) < most_on_a_host) headroom *= 2;
    return Stages{{dtype, ReduceOp::sum, headroom, how.prescale, how.postscale},
                  {dtype, ReduceOp::sum, how.divisor, 1, static_cast<double>(headroom)}};
}

// Each host reduces into lanes, the holders of a lane reduce it across hosts, and each host gathers
// the lanes. There are as many as the smallest host has members.
void Network::allreduce_in_stages(const Transfer& transfer, const Stream& stream,
                                  const Stages& stages) {
    const int rank = transfer.group.own_rank();
    const Group local(by_host_[hosts_[rank]], rank);
    size_t lanes = local.size();
    for (const auto& [host, ranks] : by_host_) lanes = std::min(lanes, ranks.size());
    std::vector<int> holding;
    if (local.me < lanes)
        for (const auto& [host, ranks] : by_host_) holding.push_back(ranks[local.me]);
    std::sort(holding.begin(), holding.end());
    const Group holders(std::move(holding), rank);
    fusion_.for_each_run(stream, [&](const Span& run, bool) {
        for (size_t start = 0; start < run.bytes; start += CHUNK_BYTES) {
            const Span chunk = run.part(start, CHUNK_BYTES);
            Sizes sizes = even_shares(chunk.bytes, lanes);
            sizes.resize(local.size());
            char* partial = partial_.reset(sizes.front());
            near_->reducescatter(transfer.among(local), chunk.source, partial, sizes,
                                 stages.within_a_host);
            far_.allreduce(transfer.among(holders), Stream({partial, partial, sizes[local.me]}),
                           stages.between_hosts);
            near_->allgather(transfer.among(local), partial, chunk.target, sizes);
        }
    });
}

// The one member of a host that deals with the other hosts.
int Network::head_of(int host, int root) const {
    return host == hosts_[root] ? root : by_host_.at(host).front();
}

Group Network::heads(int rank, int root) const {
    std::vector<int> ranks;
    for (const auto& [host, members] : by_host_) ranks.push_back(head_of(host, root));
    std::sort(ranks.begin(), ranks.end());
    return {std::move(ranks), rank};
}

void Network::reduce(const Transfer& transfer, const Span& span, const Reduction& how, int root) {
    const std::optional<Stages> stages = stages_of(how);
    if (!stages || is_folded_at_once(transfer, span, how))
        return route().reduce(transfer, span, how, root);
    const int rank = transfer.group.own_rank();
    const int head = head_of(hosts_[rank], root);
    const Group local(by_host_[hosts_[rank]], rank);
    for (size_t start = 0; start < span.bytes; start += CHUNK_BYTES) {
        const Span chunk = span.part(start, CHUNK_BYTES);
        char* partial = rank == head ? partial_.reset(chunk.bytes) : nullptr;
        near_.value().reduce(transfer.among(local), {chunk.source, partial, chunk.bytes},
                             stages->within_a_host, head);
        if (rank != head) continue;
        far_.reduce(transfer.among(heads(rank, root)), {partial, chunk.target, chunk.bytes},
                    stages->between_hosts, root);
    }
}

void Network::broadcast(const Transfer& transfer, const Stream& stream, int root) {
    if (by_host_.size() < 2) return route().broadcast(transfer, stream, root);
    const int rank = transfer.group.own_rank();
    const int head = head_of(hosts_[rank], root);
    if (rank == head) far_.broadcast(transfer.among(heads(rank, root)), stream, root);
    const Group local(by_host_[hosts_[rank]], rank);
    if (local.size() == 1) return;
    Stream arrived;
    for (const Span& span : stream.spans()) arrived.add({span.target, span.target, span.bytes});
    near_.value().broadcast(transfer.among(local), arrived, head);
}

void Network::allgather(const Transfer& transfer, const char* source, char* target,
                        const Sizes& sizes) {
    route().allgather(transfer, source, target, sizes);
}

void Network::reducescatter(const Transfer& transfer, const char* source, char* target,
                            const Sizes& sizes, const Reduction& how) {
    route().reducescatter(transfer, source, target, sizes, how);
}

void Network::alltoall(const Transfer& transfer, const Exchange& exchange) {
    route().alltoall(transfer, exchange);
}

}  // namespace hvdbind
