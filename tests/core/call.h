// One rank's part in a step, as an op for its engine. It does what csrc/python does for a tensor.
#pragma once

#include "engine/engine.h"
#include "hosts.h"
#include "program.h"

namespace hvdbind::tests {

class Call : public Op {
  public:
    static constexpr View REASON = "it would rather not";

    static std::string signature_of(bool is_odd) { return is_odd ? "odd" : "usual"; }

    // The memory is the rank's own, which the step's slices are in.
    Call(const Engine& engine, const Step& step, View name, Cells& memory)
        : role_(step.roles.at(engine.rank())) {
        const Flaw flaw = step.culprit == engine.rank() ? step.flaw : Flaw::none;
        describe(engine, step, flaw == Flaw::mismatch);
        reset(plan_);
        key.append(name);
        if (flaw == Flaw::refusal) {
            is_refusal = true;
            fault = std::make_unique<Fault>(Fault::saying(Cause::refused, REASON));
            return;
        }
        for (size_t i = 0; i < buffers.size(); i++) locate(buffers[i], role_.inputs[i], memory);
    }

    // Without this, the engine allocates the results.
    void reserve_results() {
        if (plan_.in_place) return;
        for (const Cells& expected : role_.expected) {
            Buffer& buffer = buffers[reserved_.size()];
            buffer.reserved =
                reinterpret_cast<char*>(reserved_.emplace_back(expected.size()).data());
            buffer.reserved_bytes = expected.size() * sizeof(Cell);
        }
    }

    void free_results() { reserved_.clear(); }

    Tensors results(const Cells& memory) const {
        Tensors all;
        for (size_t i = 0; plan_.has_result && i < buffers.size(); i++)
            all.push_back(plan_.in_place ? role_.inputs[i].read(memory) : result_in(buffers[i]));
        return all;
    }

    std::atomic<bool> is_called_back{false};

  private:
    void describe(const Engine& engine, const Step& step, bool is_odd) {
        plan_.kind = step.kind;
        plan_.motion = step.motion;
        plan_.member_count = static_cast<int>(step.members.size());
        if (plan_.member_count != engine.size()) plan_.members = set_of(step.members);
        plan_.root = step.root;
        plan_.signature = signature_of(is_odd);
        plan_.id.front() = plan_.signature.front();
        plan_.in_place = step.in_place;
        plan_.has_result = step.has_result(engine.rank());
        plan_.may_share_memory = true;
        const size_t row_bytes = step.row_cells * sizeof(Cell);
        Share share;
        share.rows = role_.splits;
        for (const Slice& slice : role_.inputs) {
            plan_.tensors.push_back({slice.cells * sizeof(Cell), row_bytes, step.how});
            if (step.motion == Kind::allgather || step.motion == Kind::gather)
                share.rows.push_back(slice.cells / step.row_cells);
        }
        if (step.motion == Kind::scatter) share.row_bytes = row_bytes;
        share.put(plan_.share, engine.rank());
        plan_.complete(engine.rank(), engine.control());
    }

    static void locate(Buffer& buffer, const Slice& slice, Cells& memory) {
        buffer.input.first = reinterpret_cast<char*>(memory.data() + slice.start);
        const Layout::Axis axis{slice.cells, static_cast<ptrdiff_t>(slice.stride * sizeof(Cell))};
        if (slice.stride != 1 && slice.cells != 0)
            buffer.input.layout = std::make_unique<Layout>(std::vector{axis}, sizeof(Cell));
        buffer.claim = buffer.input.extent(slice.cells * sizeof(Cell));
    }

    static Cells result_in(const Buffer& buffer) {
        const bool fits = buffer.result_bytes == buffer.reserved_bytes;
        Cells cells(buffer.result_bytes / sizeof(Cell));
        copy_bytes(reinterpret_cast<char*>(cells.data()),
                   fits ? buffer.reserved : buffer.unreserved.data(), buffer.result_bytes);
        return cells;
    }

    const Step::Role& role_;
    Plan plan_;
    Tensors reserved_;
};

}  // namespace hvdbind::tests
