// The transport of a job across hosts: shared memory within each host, where it has that, and a
// library only between hosts. transport.h says which thread may call.
//
// The way in which a tensor is summed depends on its size and on the group, and never on the
// tensors beside it. So neither do the bits of its sum.
#pragma once

#include <optional>

#include "transport/direct.h"
#include "transport/shared_memory.h"

namespace hvdbind {

class Network final : public Transport {
  public:
    // `hosts` has the number of each rank's host. The arena is null if the job uses none.
    Network(std::unique_ptr<Library> library, std::vector<int> hosts, std::shared_ptr<Arena> arena,
            int rank, size_t fusion_bytes);

    void begin(const Transfer& transfer) override;
    void end() override;
    Loss recover(const RankLost& lost) override;
    void abandon() override;
    void leave() override;
    int blame(int slow) override;

    void allreduce(const Transfer& transfer, const Stream& stream, const Reduction& how) override;
    void reduce(const Transfer& transfer, const Span& span, const Reduction& how,
                int root) override;
    void broadcast(const Transfer& transfer, const Stream& stream, int root) override;
    void allgather(const Transfer& transfer, const char* source, char* target,
                   const Sizes& sizes) override;
    void reducescatter(const Transfer& transfer, const char* source, char* target,
                       const Sizes& sizes, const Reduction& how) override;
    void alltoall(const Transfer& transfer, const Exchange& exchange) override;

  private:
    struct Stages {
        Reduction within_a_host;
        Reduction between_hosts;
    };

    std::optional<Stages> stages_of(const Reduction& how) const;
    static bool is_folded_at_once(const Transfer& transfer, const Span& span, const Reduction& how);
    int head_of(int host, int root) const;
    Group heads(int rank, int root) const;
    void allreduce_in_stages(const Transfer& transfer, const Stream& stream, const Stages& stages);
    Transport& route();

    std::unique_ptr<Library> library_;
    const std::vector<int> hosts_;
    Direct far_;
    std::shared_ptr<Arena> arena_;
    std::optional<SharedMemory> near_;
    Fusion fusion_;
    Bytes partial_;

    // Of the transfer under way.
    std::map<int, std::vector<int>> by_host_;  // its ranks, if the job uses shared memory
    bool uses_library_ = false;
};

}  // namespace hvdbind
