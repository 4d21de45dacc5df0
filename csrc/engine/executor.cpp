#include "engine/executor.h"

#include "base/adasum.h"
#include "base/on_exit.h"

namespace hvdbind {
namespace {

constexpr uint64_t MOST_BYTES = uint64_t{1} << 48;  // of a result, so that no sum can overflow

Group group_from(const Ranks& present, int rank) {
    std::vector<int> ranks;
    present.for_each([&](int each) { ranks.push_back(each); });
    return {std::move(ranks), rank};
}

char* source_of(const Buffer& buffer) {
    return buffer.is_copied ? buffer.copy.data() : buffer.input.first;
}

char* target_of(Buffer& buffer, size_t bytes) {
    buffer.result_bytes = bytes;
    return bytes == buffer.reserved_bytes ? buffer.reserved : buffer.unreserved.reset(bytes);
}

size_t checked_bytes(uint64_t rows, uint64_t row_bytes) {
    require(rows < MOST_BYTES && (row_bytes == 0 || rows < MOST_BYTES / row_bytes),
            "a tensor is too large");
    return rows * row_bytes;
}

template <class By>
Stream& stream_for(std::vector<std::pair<By, Stream>>& streams, const By& by) {
    for (auto& [each, stream] : streams)
        if (each == by) return stream;
    return streams.emplace_back(by, Stream()).second;
}

}  // namespace

Executor::Executor(int rank, int size, OpTable& ops, Transport& transport, Patience& patience,
                   Recorder& recorder)
    : rank_(rank),
      ops_(ops),
      transport_(transport),
      patience_(patience),
      recorder_(recorder),
      everyone_(group_from(Ranks::below(size), rank)) {}

void Executor::carry_out(Responses& responses, size_t count) {
    moving_.clear();
    for (size_t i = 0; i < count; i++) {
        Response& response = responses[i];
        Op& op = ops_.find(response);
        if (response.verdict == Verdict::fault || op.is_explaining) {
            fail(op, response);
            continue;
        }
        begin(op, response);
        if (response.verdict == Verdict::transfer && op.plan->moves_tensors()) {
            moving_.push_back(&op);
            continue;
        }
        if (op.plan->moves_tensors()) use_carried_data(op, response);
        finish(op);
    }
    if (!moving_.empty()) transfer_batch(responses[0]);
}

// A mismatch takes a second round, after which every member can word the same error.
void Executor::fail(Op& op, const Response& response) {
    if (!op.is_explaining) {
        Fault fault = Fault::take(response.detail);
        if (fault.cause == Cause::mismatch) return ops_.begin_explaining(op, std::move(fault));
        return ops_.finish(op, std::make_unique<Fault>(std::move(fault)));
    }
    auto fault = std::make_unique<Fault>(*op.fault);
    if (response.verdict == Verdict::fault)
        *fault = {Cause::unexplained, NOBODY, {}, {}, {}, {Fault::take(response.detail)}};
    for_each_parcel(response.shares, [&](const Parcel& parcel) {
        for (Fault& faction : fault->parts)
            if (faction.rank == parcel.rank) faction.text = parcel.bytes;
    });
    ops_.finish(op, std::move(fault));
}

void Executor::begin(Op& op, Response& response) {
    ops_.begin_moving(op);
    require((response.flags & ASSISTED) == 0 || response.verdict == Verdict::transfer,
            "data came with a request that can have none");
    const bool may_lack_members = op.plan->motion == Kind::allreduce || !op.plan->moves_tensors();
    require(may_lack_members || response.present == op.plan->members, "a member is missing");
    op.flags |= response.flags;
    op.last_rank = response.last_rank;
    op.shares.swap(response.shares);
}

void Executor::finish(Op& op) {
    if (op.is_assisted()) {
        op.assistant->deliver();
    } else {
        for (Buffer& buffer : op.buffers) {
            if (!buffer.is_copied) continue;
            if (op.plan->in_place && !op.is_abandoned)
                buffer.input.unpack(buffer.copy.data(), buffer.copy.size());
            buffer.copy = {};
        }
    }
    ops_.finish(op, nullptr);
}

const Group& Executor::group_of(const Response& response) {
    if (response.present.empty()) return everyone_;
    if (response.present != some_present_) {
        some_present_ = response.present;
        some_ = group_from(some_present_, rank_);
    }
    return some_;
}

void Executor::use_carried_data(Op& op, const Response& response) {
    const Plan& plan = *op.plan;
    const Group& group = group_of(response);
    parcels_.clear();
    for_each_parcel(response.data, [&](const Parcel& parcel) { parcels_.push_back(parcel); });
    std::sort(parcels_.begin(), parcels_.end(),
              [](const Parcel& a, const Parcel& b) { return a.rank < b.rank; });
    if (plan.is_reduction()) return fold_parcels(op, group);
    if (plan.motion == Kind::broadcast) {
        Reader data(parcels_.empty() ? View() : parcels_.front().bytes);
        for (size_t i = 0; i < op.buffers.size(); i++) {
            const Span span = same_shape_span(op, i);
            copy_bytes(span.target, data.take(span.bytes).data(), span.bytes);
        }
        return;
    }
    read_shares(op, group);
    plan_exchange(op, 0, group);
    const size_t row_bytes = exchange_row_bytes(plan, 0, group);
    const bool is_split = plan.motion == Kind::alltoall || plan.motion == Kind::scatter;
    auto parcel = parcels_.begin();
    char* next = exchange_.target;
    for (size_t from = 0; from < group.size(); next += exchange_.incoming[from++]) {
        if (exchange_.incoming[from] == 0) continue;
        while (parcel != parcels_.end() && parcel->rank != group.ranks[from]) ++parcel;
        require(parcel != parcels_.end(), "a member's data is missing");
        Reader data(parcel->bytes);
        for (size_t to = 0; is_split && to < group.me; to++)
            data.take(checked_bytes(rows_sent(plan, 0, group, from, to), row_bytes));
        copy_bytes(next, data.take(exchange_.incoming[from]).data(), exchange_.incoming[from]);
    }
}

void Executor::fold_parcels(Op& op, const Group& group) {
    const Plan& plan = *op.plan;
    require(!parcels_.empty() || plan.bytes == 0, "a member's data is missing");
    require(plan.can_carry, "too much data came with a request");
    inputs_.clear();
    for (const Parcel& parcel : parcels_) {
        require(parcel.bytes.size() == plan.bytes, "a member's data has the wrong size");
        inputs_.push_back(parcel.bytes.data());
    }
    const auto fold_next = [&](const Reduction& how, char* target, size_t bytes) {
        if (target != nullptr) fold(how, target, inputs_.data(), inputs_.size(), bytes);
        for (const char*& input : inputs_) input += bytes;
    };
    if (plan.motion == Kind::allreduce) {
        for (size_t i = 0; i < op.buffers.size(); i++)
            fold_next(plan.tensors[i].how, same_shape_span(op, i).target, plan.tensors[i].bytes);
        return;
    }
    const Sizes sizes = reduced_sizes(plan, 0, group);
    for (size_t i = 0; i <= group.me; i++)
        fold_next(plan.tensors[0].how, i == group.me ? target_of(op.buffers[0], sizes[i]) : nullptr,
                  sizes[i]);
}

// Joined ranks take no part.
void Executor::transfer_batch(const Response& first) {
    const Transfer transfer{group_of(first), first.serial, patience_};
    std::optional<Transport::Loss> loss;
    recorder_.note_transfer(false, moving_.size());
    transfer_ = &transfer;
    {
        const OnExit end_transfer([this] {
            transfer_ = nullptr;
            recorder_.note_transfer(true, 0);
        });
        try {
            move_all(transfer);
        } catch (const RankLost& lost) {
            loss = transport_.recover(lost);
        }
    }
    for (Op* op : moving_)
        loss ? ops_.finish(*op, std::make_unique<Fault>(Fault{Cause::died, loss->rank}))
             : finish(*op);
    if (loss && loss->must_leave) throw DroppedOut({Cause::lost_in_transfer, loss->rank});
}

void Executor::move_all(const Transfer& transfer) {
    transport_.begin(transfer);
    reductions_.clear();
    broadcasts_.clear();
    for (Op* op : moving_) move(*op, transfer);
    for (const auto& [how, stream] : reductions_)
        if (stream.bytes() != 0) transport_.allreduce(transfer, stream, how);
    for (const auto& [root, stream] : broadcasts_)
        if (stream.bytes() != 0) transport_.broadcast(transfer, stream, root);
    transport_.end();
}

// Allreduces and broadcasts are only added to the streams that fuse them.
void Executor::move(Op& op, const Transfer& transfer) {
    const Plan& plan = *op.plan;
    const Group& group = transfer.group;
    if (op.is_assisted() || plan.motion > Kind::broadcast) read_shares(op, group);
    if (op.is_assisted() && op.assistant->move(op, transfer, shares_)) return;
    for (size_t i = 0; i < op.buffers.size(); i++) {
        const Reduction& how = plan.tensors[i].how;
        if (plan.motion == Kind::allreduce && how.can_fold()) {
            stream_for(reductions_, how).add(same_shape_span(op, i));
        } else if (plan.motion == Kind::broadcast) {
            stream_for(broadcasts_, plan.root).add(same_shape_span(op, i));
        } else if (plan.is_reduction()) {
            reduce_apart(op, i, transfer);
        } else if (plan_exchange(op, i, group); plan.motion == Kind::allgather) {
            transport_.allgather(transfer, exchange_.source, exchange_.target, exchange_.incoming);
        } else {
            transport_.alltoall(transfer, exchange_);
        }
    }
}

void Executor::reduce_apart(Op& op, size_t index, const Transfer& transfer) {
    const Group& group = transfer.group;
    const TensorPlan& tensor = op.plan->tensors[index];
    Buffer& buffer = op.buffers[index];
    if (tensor.how.can_fold()) {
        const Sizes sizes = reduced_sizes(*op.plan, index, group);
        char* target = target_of(buffer, sizes[group.me]);
        if (op.plan->motion == Kind::reduce)
            return transport_.reduce(transfer, {source_of(buffer), target, tensor.bytes},
                                     tensor.how, op.plan->root);
        return transport_.reducescatter(transfer, source_of(buffer), target, sizes, tensor.how);
    }
    // Adasum needs all of each member's tensor at once.
    Bytes all;
    if (op.plan->has_result) all.reset(tensor.bytes * group.size());
    const Sizes each(group.size(), tensor.bytes);
    if (op.plan->motion == Kind::allreduce) {
        transport_.allgather(transfer, source_of(buffer), all.data(), each);
    } else {
        transport_.alltoall(transfer,
                            {source_of(buffer), all.data(), reduced_sizes(*op.plan, index, group),
                             op.plan->has_result ? each : Sizes(group.size()), tensor.bytes});
    }
    if (op.plan->has_result)
        adasum(tensor.how, same_shape_span(op, index).target, all.data(), group.size(),
               tensor.bytes);
}

void Executor::read_shares(const Op& op, const Group& group) {
    shares_.resize(group.size());
    for (Share& share : shares_) {
        share.rows.clear();
        share.header = share.card = {};
    }
    for_each_parcel(op.shares, [&](const Parcel& parcel) {
        const size_t index = group.index_of(parcel.rank);
        // A relay may still hold the share of a rank whose earlier request has failed.
        if (index < group.size() && group.ranks[index] == parcel.rank)
            shares_[index].take(parcel.bytes);
    });
}

// For an op whose result has the shape of its input.
Span Executor::same_shape_span(Op& op, size_t index) {
    Buffer& buffer = op.buffers[index];
    const size_t bytes = op.plan->tensors[index].bytes;
    char* source = source_of(buffer);
    const bool stays = !op.plan->has_result || (op.plan->in_place && !op.is_assisted());
    return {source, stays ? source : target_of(buffer, bytes), bytes};
}

// Each member's share of the result. In a reducescatter the lowest ranks get the extra rows.
Sizes Executor::reduced_sizes(const Plan& plan, size_t index, const Group& group) {
    const TensorPlan& tensor = plan.tensors[index];
    Sizes sizes(group.size());
    if (plan.motion == Kind::reduce) {
        sizes.at(group.index_of(plan.root)) = tensor.bytes;
    } else if (tensor.bytes != 0) {
        const size_t rows = tensor.bytes / tensor.row_bytes;
        for (size_t i = 0; i < sizes.size(); i++)
            sizes[i] = (rows + sizes.size() - 1 - i) / sizes.size() * tensor.row_bytes;
    }
    return sizes;
}

uint64_t Executor::rows_sent(const Plan& plan, size_t index, const Group& group, size_t from,
                             size_t to) const {
    if (plan.motion == Kind::gather && group.ranks[to] != plan.root) return 0;
    if (plan.motion == Kind::scatter && group.ranks[from] != plan.root) return 0;
    const bool is_split = plan.motion == Kind::alltoall || plan.motion == Kind::scatter;
    const std::vector<uint64_t>& rows = shares_[from].rows;
    require((is_split ? to : index) < rows.size(), "a member's rows are missing");
    return rows[is_split ? to : index];
}

size_t Executor::exchange_row_bytes(const Plan& plan, size_t index, const Group& group) const {
    if (plan.motion != Kind::scatter) return plan.tensors[index].row_bytes;
    return shares_.at(group.index_of(plan.root)).row_bytes;
}

// For an op whose rows go whole from one member to another.
void Executor::plan_exchange(Op& op, size_t index, const Group& group) {
    const Plan& plan = *op.plan;
    const size_t row_bytes = exchange_row_bytes(plan, index, group);
    Buffer& buffer = op.buffers[index];
    exchange_.outgoing.clear();
    exchange_.incoming.clear();
    exchange_.longest = 0;
    buffer.result_rows = 0;
    size_t sent = 0;
    for (size_t i = 0; i < group.size(); i++) {
        const uint64_t rows = rows_sent(plan, index, group, i, group.me);
        exchange_.incoming.push_back(checked_bytes(rows, row_bytes));
        exchange_.outgoing.push_back(
            checked_bytes(rows_sent(plan, index, group, group.me, i), row_bytes));
        buffer.result_rows += rows;
        sent = plan.motion == Kind::allgather ? exchange_.outgoing.back()
                                              : sent + exchange_.outgoing.back();
        if (plan.motion == Kind::allgather) continue;
        for (const uint64_t each : shares_[i].rows)
            exchange_.longest = std::max(exchange_.longest, checked_bytes(each, row_bytes));
    }
    require(sent <= plan.tensors[index].bytes, "this rank's own rows came back changed");
    exchange_.source = source_of(buffer);
    exchange_.target = target_of(buffer, checked_bytes(buffer.result_rows, row_bytes));
}

std::vector<Label> Executor::labels() const {
    std::vector<Label> labels;
    for (const Op* op : moving_) labels.emplace_back(*op);
    return labels;
}

}  // namespace hvdbind
