// The collectives within a host, at any size, streamed through the ranks' buffers.
// Sums go in rank order. transport.h says which thread may call.
#pragma once

#include "transport/steps.h"

namespace hvdbind {

class SharedMemory final : public Transport {
  public:
    // For a job on one host.
    explicit SharedMemory(const std::shared_ptr<Arena>& arena);
    SharedMemory(std::shared_ptr<Arena> arena, std::vector<int> slots)
        : steps_(std::move(arena), std::move(slots)) {}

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
    using Buffers = std::vector<char*>;

    size_t lane_bytes(const Group& group) const;
    void allreduce_chunk(const Transfer& transfer, const Stream& stream, const Reduction& how,
                         size_t start, size_t lane);
    const Buffers& scatter_step(const Transfer& transfer, const char* source, const Sizes& sizes,
                                size_t start);
    void fold_buffers(const Group& group, const Buffers& buffers, size_t offset, const Span& own,
                      const Reduction& how);

    Steps steps_;
    std::vector<const char*> inputs_;
};

}  // namespace hvdbind
