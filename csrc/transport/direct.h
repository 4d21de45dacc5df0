// The collectives as direct exchanges between the members. transport.h says which thread may call.
//
// The library moves the bytes and our kernels do the arithmetic. So every dtype and op works on
// every library, and any subset of ranks can make a transfer with no group to set up. Only a large
// float tensor that all ranks sum goes to the library's own allreduce, and then always by itself.
#pragma once

#include "transport/library.h"

namespace hvdbind {

// Nearly equal lengths that split no element. The last ones may be 0.
Sizes even_shares(size_t bytes, size_t parts);

// Copies small tensors into one run of bytes and back, since an exchange costs more than that.
class Fusion {
  public:
    static constexpr size_t LARGE_BYTES = 1 << 20;  // from here a tensor goes by itself

    explicit Fusion(size_t limit) : limit_(limit) {}

    // The visitor fills each run's target. It also hears whether the run holds several tensors.
    template <class Visit>
    void for_each_run(const Stream& stream, Visit visit) {
        Stream small;
        const auto flush = [&] {
            if (small.spans().size() == 1) visit(small.spans().front(), false);
            if (small.spans().size() > 1) {
                char* run = buffer_.reset(small.bytes());
                small.pack(run, 0, small.bytes());
                visit(Span{run, run, small.bytes()}, true);
                small.unpack(run, 0, small.bytes());
            }
            small.clear();
        };
        for (const Span& span : stream.spans()) {
            if (span.bytes >= LARGE_BYTES) {
                visit(span, false);
                continue;
            }
            if (small.bytes() + span.bytes > limit_) flush();
            small.add(span);
        }
        flush();
    }

  private:
    size_t limit_;
    Bytes buffer_;
};

class Direct final : public Transport {
  public:
    // `hosts` has the number of each rank's host, as control/tree.h counts them.
    Direct(Library& library, const std::vector<int>& hosts, size_t fusion_bytes)
        : library_(library), hosts_(hosts), fusion_(fusion_bytes) {}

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
    using Parts = std::vector<Part>;  // one for each member of a group

    void allreduce_round(const Transfer& transfer, const Span& span, const Reduction& how);
    void broadcast_round(const Transfer& transfer, const Span& span, int root);
    void sum_in_library(const Transfer& transfer, const Span& span, const Reduction& how);
    void reduce_parts(const Transfer& transfer, const Parts& parts, char* target,
                      const Reduction& how);
    void fold_along_tree(const Parts& inputs, char* target, const Reduction& how);
    void swap(const Transfer& transfer, const Parts& sends, const Parts& receives);
    void exchange(const Transfer& transfer, Parts sends, Parts receives);
    void finish(const Transfer& transfer);

    Library& library_;
    const std::vector<int>& hosts_;
    Fusion fusion_;
    Bytes inbox_;
    Bytes own_share_;
    Bytes partial_sums_;
};

}  // namespace hvdbind
