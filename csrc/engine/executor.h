// Carries out the matcher's responses on this rank's ops. Only the driver may use it.
#pragma once

#include "engine/op_table.h"

namespace hvdbind {

class Executor {
  public:
    Executor(int rank, int size, OpTable& ops, Transport& transport, Patience& patience,
             Recorder& recorder);

    // Takes a batch, which is the first `count` of the responses.
    void carry_out(Responses& responses, size_t count);

    // The transfer under way, if there is one, and its ops.
    const Transfer* transfer() const { return transfer_; }
    std::vector<Label> labels() const;

  private:
    void fail(Op& op, const Response& response);
    void begin(Op& op, Response& response);
    void finish(Op& op);
    const Group& group_of(const Response& response);

    void use_carried_data(Op& op, const Response& response);
    void fold_parcels(Op& op, const Group& group);
    void transfer_batch(const Response& first);
    void move_all(const Transfer& transfer);
    void move(Op& op, const Transfer& transfer);
    void reduce_apart(Op& op, size_t index, const Transfer& transfer);

    void read_shares(const Op& op, const Group& group);
    static Span same_shape_span(Op& op, size_t index);
    static Sizes reduced_sizes(const Plan& plan, size_t index, const Group& group);
    size_t exchange_row_bytes(const Plan& plan, size_t index, const Group& group) const;
    uint64_t rows_sent(const Plan& plan, size_t index, const Group& group, size_t from,
                       size_t to) const;
    void plan_exchange(Op& op, size_t index, const Group& group);

    const int rank_;
    OpTable& ops_;
    Transport& transport_;
    Patience& patience_;
    Recorder& recorder_;
    const Group everyone_;
    Ranks some_present_;
    Group some_;  // as those
    const Transfer* transfer_ = nullptr;
    std::vector<Op*> moving_;

    // Memory that is kept between calls.
    std::vector<std::pair<Reduction, Stream>> reductions_;
    std::vector<std::pair<int, Stream>> broadcasts_;  // by root
    std::vector<Share> shares_;                       // by member
    std::vector<Parcel> parcels_;
    std::vector<const char*> inputs_;
    Exchange exchange_;
};

}  // namespace hvdbind
