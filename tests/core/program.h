// Random programs for all ranks, and what a plain model that runs one op at a time makes of them.
#pragma once

#include "base/kernels.h"
#include "chance.h"
#include "control/records.h"

namespace hvdbind::tests {

using Cell = uint32_t;  // or the bits of a float that is a small whole number, so sums are exact
using Cells = std::vector<Cell>;
using Tensors = std::vector<Cells>;

// A tensor in a rank's memory.
struct Slice {
    size_t start = 0;
    size_t cells = 0;
    size_t stride = 1;

    size_t end() const { return start + cells * stride; }

    Cells read(const Cells& memory) const {
        if (stride == 1) return {memory.data() + start, memory.data() + end()};
        Cells values(cells);
        for (size_t i = 0; i < cells; i++) values[i] = memory[start + i * stride];
        return values;
    }

    void write(Cells& memory, const Cells& values) const {
        if (stride == 1) std::copy(values.begin(), values.end(), memory.data() + start);
        for (size_t i = 0; stride != 1 && i < cells; i++) memory[start + i * stride] = values[i];
    }
};

// What one member does wrong.
enum class Flaw : uint8_t { none, refusal, mismatch, abandonment };

// One op of all its members.
struct Step {
    struct Role {
        std::vector<Slice> inputs;
        std::vector<uint64_t> splits;  // the rows for each member
        Tensors expected;              // none where the rank gets no result
    };

    Kind kind = Kind::barrier;
    Kind motion = Kind::barrier;
    std::vector<int> members;
    std::map<int, Role> roles;  // by rank, for the members that have not joined
    int root = 0;
    Reduction how;
    size_t row_cells = 1;
    bool in_place = false;
    Flaw flaw = Flaw::none;
    int culprit = NOBODY;

    bool must_fail() const { return flaw == Flaw::refusal || flaw == Flaw::mismatch; }

    bool has_result(int rank) const {
        if (kind == Kind::send) return rank != root;
        return kind == Kind::reduce || kind == Kind::gather ? rank == root : kind != Kind::barrier;
    }
};

// Ops that may be in flight together. A rank waits for all of them before it goes on.
struct Round {
    bool shares_memory = false;  // its tensors overlap, in a way that may differ by rank
    bool is_shuffled = false;    // each rank submits them in an order of its own
    bool ends_in_join = false;   // which some ranks call early
    std::vector<Step> steps;
    std::vector<Cells> before;  // each rank's memory
    std::vector<Cells> after;
};

// That of one thread in each rank.
using Program = std::vector<Round>;

namespace model {

inline float as_float(Cell cell) { return __builtin_bit_cast(float, cell); }
inline Cell as_cell(float number) { return __builtin_bit_cast(Cell, number); }

inline Cell combine(const Reduction& how, Cell a, Cell b) {
    if (how.dtype == Dtype::float32) return as_cell(as_float(a) + as_float(b));
    if (how.op == ReduceOp::max) return a > b ? a : b;
    return how.op == ReduceOp::product ? a * b : a + b;
}

inline Cells reduced(const Reduction& how, const Tensors& inputs) {
    Cells result = inputs.front();
    Cell* const cells = result.data();
    const size_t count = result.size();
    for (size_t member = 1; member < inputs.size(); member++) {
        const Cell* const more = inputs[member].data();
        for (size_t i = 0; i < count; i++) cells[i] = combine(how, cells[i], more[i]);
    }
    const auto scale = static_cast<float>(how.prescale * how.postscale);
    for (size_t i = 0; scale != 1 && i < count; i++) cells[i] = as_cell(scale * as_float(cells[i]));
    return result;
}

// Appends the rows that are meant for one member.
inline void add_split(Cells& to, const Cells& from, const std::vector<uint64_t>& splits,
                      size_t member, size_t row_cells) {
    const uint64_t skipped = std::accumulate(splits.data(), splits.data() + member, uint64_t{0});
    const Cell* first = from.data() + skipped * row_cells;
    to.insert(to.end(), first, first + splits[member] * row_cells);
}

// Takes one tensor of each member, and returns one for each.
inline Tensors results(const Step& step, const Tensors& inputs) {
    const size_t count = inputs.size();
    if (step.motion == Kind::allreduce || step.motion == Kind::reduce)
        return Tensors(count, reduced(step.how, inputs));
    Tensors results(count);
    if (step.motion == Kind::reducescatter) {
        const Cells all = reduced(step.how, inputs);
        const size_t rows = all.size() / step.row_cells;
        std::vector<uint64_t> splits(count, rows / count);
        for (size_t i = 0; i < rows % count; i++) splits[i]++;
        for (size_t to = 0; to < count; to++)
            add_split(results[to], all, splits, to, step.row_cells);
        return results;
    }
    const bool has_one_sender = step.motion == Kind::broadcast || step.motion == Kind::scatter;
    for (size_t from = 0; from < count; from++) {
        if (has_one_sender && step.members[from] != step.root) continue;
        const std::vector<uint64_t>& splits = step.roles.at(step.members[from]).splits;
        for (size_t to = 0; to < count; to++) {
            if (splits.empty())
                results[to].insert(results[to].end(), inputs[from].begin(), inputs[from].end());
            if (!splits.empty()) add_split(results[to], inputs[from], splits, to, step.row_cells);
        }
    }
    return results;
}

inline void run(Step& step, std::vector<Cells>& memory) {
    if (step.roles.empty() || step.must_fail()) return;
    for (size_t tensor = 0; tensor < step.roles.begin()->second.inputs.size(); tensor++) {
        Tensors inputs;
        for (const auto& [rank, role] : step.roles)
            inputs.push_back(role.inputs[tensor].read(memory[rank]));
        Tensors outputs = results(step, inputs);
        auto output = outputs.begin();
        for (auto& [rank, role] : step.roles) {
            if (step.has_result(rank)) role.expected.push_back(std::move(*output));
            ++output;
        }
    }
    for (const auto& [rank, role] : step.roles)
        for (size_t tensor = 0; step.in_place && tensor < role.inputs.size(); tensor++)
            role.inputs[tensor].write(memory[rank], role.expected[tensor]);
}

}  // namespace model

struct Style {
    int rounds = 6;
    bool may_join = false;  // a rank that joins does so for all of its threads
    std::vector<Flaw> flaws{};
    // The most cells of a tensor: on each side of the limits for data that goes with a request and
    // for a transfer in one step. One op in twenty is large, and fills a rank's buffer.
    std::vector<int> usual_cells{0, 4, 4, 60, 60, 1000, 1000, 6000};
    int large_cells = 160'000;
};

class Author {
  public:
    Author(uint64_t seed, int size, Style style)
        : chance_(seed), size_(size), style_(std::move(style)), sets_(3, range(size)) {
        while (sets_.size() < 6)
            sets_.push_back(chance_.sample(range(size), chance_.between(1, size)));
    }

    Program write() {
        Program program(style_.rounds);
        for (Round& round : program) write(round);
        return program;
    }

    // Gives the ranks their memory, and has the model run the steps.
    void complete(Round& round, Dtype dtype) {
        size_t cells = 1;
        for (const Step& step : round.steps)
            for (const auto& [rank, role] : step.roles)
                for (const Slice& slice : role.inputs) cells = std::max(cells, slice.end());
        for (int rank = 0; rank < size_; rank++) round.before.push_back(noise(cells, dtype));
        round.after = round.before;
        for (Step& step : round.steps) model::run(step, round.after);
    }

  private:
    void write(Round& round) {
        round.shares_memory = chance_.one_in(2);
        round.is_shuffled = !round.shares_memory && chance_.one_in(2);
        round.ends_in_join = style_.may_join && chance_.one_in(3);
        const bool has_floats = !round.shares_memory && chance_.one_in(2);
        const Dtype dtype = has_floats ? Dtype::float32 : Dtype::uint32;
        next_free_ = 0;
        round.steps.resize(chance_.between(1, 14));
        for (Step& step : round.steps) write(step, round, dtype);
        for (int rank = 0; round.ends_in_join && rank < size_; rank++)
            for (size_t i = chance_.below(2 * round.steps.size()); i < round.steps.size(); i++)
                round.steps[i].roles.erase(rank);
        complete(round, dtype);
    }

    void write(Step& step, const Round& round, Dtype dtype) {
        step.kind = static_cast<Kind>(chance_.between(0, static_cast<int>(Kind::barrier)));
        if (round.ends_in_join || chance_.one_in(3) || (step.kind == Kind::send && size_ == 1))
            step.kind = Kind::allreduce;
        const bool is_message = step.kind == Kind::send;
        step.motion = is_message ? chance_.pick({Kind::scatter, Kind::broadcast}) : step.kind;
        step.members = is_message ? chance_.sample(range(size_), 2) : chance_.pick(sets_);
        step.root = chance_.pick(step.members);
        step.row_cells = chance_.pick({1, 3});
        step.in_place =
            (step.kind == Kind::allreduce || step.kind == Kind::broadcast) && !chance_.one_in(3);
        step.how = {dtype, ReduceOp::sum};
        if (chance_.one_in(3) && dtype == Dtype::uint32)
            step.how.op = chance_.pick({ReduceOp::max, ReduceOp::product});
        if (chance_.one_in(2) && dtype == Dtype::float32)
            (chance_.one_in(2) ? step.how.prescale : step.how.postscale) = 2;
        for (const int rank : step.members) step.roles[rank] = {};
        const bool may_be_grouped = step.kind <= Kind::allgather && step.kind != Kind::reduce;
        for (int left = may_be_grouped ? chance_.pick({1, 1, 1, 2, 3}) : 1; left > 0; left--)
            if (step.kind != Kind::barrier) add_tensor(step, round);
        if (!round.ends_in_join) add_flaw(step, round);
    }

    void add_tensor(Step& step, const Round& round) {
        const bool is_large = chance_.one_in(20);
        const int most_cells = is_large ? style_.large_cells : chance_.pick(style_.usual_cells);
        const int most_rows = most_cells / static_cast<int>(step.row_cells);
        const size_t usual_rows = chance_.between(most_rows / 2, most_rows);
        const size_t stride = !is_large && chance_.one_in(6) ? 2 : 1;
        const auto shared_start = [this] { return chance_.pick({0, 0, 3, 50, 2000, 7000}); };
        size_t start = round.shares_memory ? shared_start() : next_free_;
        for (auto& [rank, role] : step.roles) {
            if (round.shares_memory && chance_.one_in(2)) start = shared_start();
            size_t rows =
                step.motion <= Kind::broadcast ? usual_rows : chance_.between(0, most_rows);
            if (step.motion == Kind::scatter && rank != step.root) {
                rows = 0;
            } else if (step.motion == Kind::scatter || step.motion == Kind::alltoall) {
                role.splits = split(step, rows);
            }
            role.inputs.push_back({start, rows * step.row_cells, stride});
            next_free_ = std::max(next_free_, role.inputs.back().end());
        }
    }

    std::vector<uint64_t> split(const Step& step, size_t rows) {
        std::vector<uint64_t> splits(step.members.size());
        if (step.kind == Kind::send) {
            splits[step.members[0] == step.root ? 1 : 0] = rows;
            return splits;
        }
        for (uint64_t& each : splits) rows -= each = chance_.below(rows + 1);
        splits.back() += rows;
        chance_.shuffle(splits);
        return splits;
    }

    // An abandoned op may or may not run, so no other op must depend on what it writes.
    void add_flaw(Step& step, const Round& round) {
        if (style_.flaws.empty() || step.members.size() < 2 || !chance_.one_in(6)) return;
        step.flaw = chance_.pick(style_.flaws);
        step.culprit = chance_.pick(step.members);
        if (step.flaw == Flaw::abandonment && round.shares_memory) step.in_place = false;
    }

    // Random pieces of a table, which is much faster under a sanitizer than a number for each cell.
    Cells noise(size_t cells, Dtype dtype) {
        static const Cells WHOLE = table([](uint64_t bits) { return static_cast<Cell>(bits); });
        static const Cells REAL =
            table([](uint64_t bits) { return model::as_cell(static_cast<float>(bits % 100'000)); });
        const Cells& source = dtype == Dtype::float32 ? REAL : WHOLE;
        Cells values;
        values.reserve(cells);
        while (values.size() < cells) {
            const Cell* first = source.data() + chance_.below(source.size() / 2);
            values.insert(values.end(), first,
                          first + std::min(cells - values.size(), source.size() / 2));
        }
        return values;
    }

    static Cells table(Cell (*convert)(uint64_t)) {
        Chance chance(0);
        Cells cells(50'000);
        for (Cell& cell : cells) cell = convert(chance.bits());
        return cells;
    }

    Chance chance_;
    int size_;
    Style style_;
    std::vector<std::vector<int>> sets_;
    size_t next_free_ = 0;  // in the memory of the round
};

}  // namespace hvdbind::tests
