// Random programs on engines whose ranks are threads, held to the model's results.
#include <doctest/doctest.h>

#include "job.h"
#include "performer.h"

namespace hvdbind::tests::engines {

enum class Exit : uint8_t { none, shutting_down, dropping_out };

// Runs one program for each of a rank's threads, and judges what has come of them.
class Trial {
  public:
    Trial(const Setting& setting, std::vector<Program> programs, uint64_t seed)
        : programs_(std::move(programs)), chance_(seed), job_(setting), failures_(job_.size()) {
        performers_.resize(job_.size());
        job_.engine(0).recorder().history().keep_in(*history_);
        for (const int rank : range(job_.size())) {
            job_.engine(rank).recorder().turn(chance_.one_in(4));
            for (size_t thread = 0; thread < programs_.size(); thread++) {
                const std::string name = programs_.size() > 1 ? std::to_string(thread) + "." : "";
                performers_[rank].emplace_back(job_.engine(rank), name, chance_.bits());
            }
        }
    }

    // With an exit, one rank leaves from another thread, in the middle of its ops.
    void run(Exit exit) {
        Threads ranks;
        if (exit != Exit::none) {
            leaver_ = chance_.below(job_.size());
            ranks.start([this, exit] { leave_early(exit); });
        }
        for (const int rank : range(job_.size())) ranks.start([this, rank] { live(rank); });
    }

    void check() {
        for (const int rank : range(job_.size())) check_exit(rank);
        const uint64_t last = history_->last;
        CHECK(history_->entries[last % history_->entries.size()].sequence == last);
        CHECK((last > 0 || lost_.count() > 0 || performers_[0].front().submitted() == 0));
        for (size_t thread = 0; thread < programs_.size(); thread++) {
            for (size_t round = 0; round < programs_[thread].size(); round++) {
                INFO("thread ", thread, ", round ", round);
                std::vector<const Performance*> by_rank;
                for (const auto& threads : performers_)
                    by_rank.push_back(&threads[thread].rounds()[round]);
                check(programs_[thread][round], by_rank);
            }
        }
    }

    // The causes of all faults.
    const std::set<Cause>& causes() const { return causes_; }

  private:
    // Each rank shuts down as soon as it is done, which must not harm the others.
    void live(int rank) {
        {
            Threads threads;
            for (size_t i = 0; i < programs_.size(); i++)
                threads.start([this, rank, i] { performers_[rank][i].perform(programs_[i]); });
        }
        failures_[rank] = job_.engine(rank).failure();
        if (rank != leaver_) job_.shut_down(rank);
    }

    void leave_early(Exit exit) {
        size_t steps = 0;
        for (const Round& round : programs_.front())
            for (const Step& step : round.steps) steps += step.roles.count(leaver_);
        const size_t last = chance_.below(steps + 1);
        while (performers_[leaver_].front().submitted() < last) sleep_for_microseconds(200);
        sleep_for_microseconds(chance_.below(1000));
        exit == Exit::shutting_down ? job_.shut_down(leaver_)
                                    : job_.engine(leaver_).drop_out({Cause::left});
    }

    // On a busy machine a transfer can outlast the patience of a rank that abandons its op.
    void check_exit(int rank) {
        if (rank == leaver_ || failures_[rank]) lost_.add(rank);
        if (!failures_[rank]) return;
        const Fault& failure = *failures_[rank];
        INFO("rank ", rank, " has left: ", words_for(failure));
        const bool was_impatient = failure.text.find("was interrupted") != std::string::npos;
        const bool was_planned = failure.cause == Cause::left || failure.cause == Cause::closing;
        CHECK(((rank == leaver_ && was_planned) || was_impatient ||
               failure.cause == Cause::lost_in_transfer));
    }

    void check(const Round& round, const std::vector<const Performance*>& by_rank) {
        // Once a rank is lost, nobody can say which of the ops before an op have written its input.
        const bool is_predictable = !round.shares_memory || lost_.empty();
        for (size_t index = 0; index < round.steps.size(); index++) {
            const Step& step = round.steps[index];
            std::set<bool> failed;
            for (const auto& [rank, role] : step.roles) {
                INFO("step ", index, " (", std::string(KIND_NAMES[static_cast<size_t>(step.kind)]),
                     "), rank ", rank);
                const Outcome& outcome = by_rank[rank]->steps.at(index);
                failed.insert(outcome.fault.has_value());
                if (outcome.fault) {
                    check_fault(step, rank, *outcome.fault);
                    continue;
                }
                CHECK(!step.must_fail());
                const bool is_overwritten = step.in_place && round.shares_memory;
                if (is_predictable && !is_overwritten && rank != step.culprit)
                    CHECK((outcome.results == role.expected));
            }
            if (!lost_.intersects(set_of(step.members))) CHECK(failed.size() <= 1);
        }
        for (const int rank : range(job_.size())) {
            CAPTURE(rank);
            if (round.ends_in_join) CHECK(!by_rank[rank]->steps.at(round.steps.size()).fault);
            if (round.shares_memory && is_predictable)
                CHECK((by_rank[rank]->memory == round.after[rank]));
        }
    }

    void check_fault(const Step& step, int rank, const Fault& fault) {
        INFO(words_for(fault));
        causes_.insert(fault.cause);
        const Ranks members = set_of(step.members);
        if (fault.cause == Cause::refused || fault.cause == Cause::interrupted) {
            const bool is_refusal = fault.cause == Cause::refused;
            CHECK(step.flaw == (is_refusal ? Flaw::refusal : Flaw::abandonment));
            CHECK(fault.rank == step.culprit);
            CHECK(fault.text == std::string(is_refusal ? Call::REASON : ""));
        } else if (fault.cause == Cause::mismatch) {
            CHECK(step.flaw == Flaw::mismatch);
            REQUIRE(fault.parts.size() == 2);
            CHECK((fault.parts[0].ranks | fault.parts[1].ranks) == members);
            for (const Fault& part : fault.parts)
                CHECK(part.text == Call::signature_of(part.ranks == Ranks::only(step.culprit)));
        } else if (!lost_.has(rank)) {
            const Fault& loss = fault.cause == Cause::unexplained ? fault.parts.at(0) : fault;
            CHECK((loss.cause == Cause::shut_down || loss.cause == Cause::died));
            CHECK(members.has(loss.rank));
            CHECK(members.intersects(lost_));
        }
    }

    static std::string words_for(const Fault& fault) {
        return CAUSE_NAMES[static_cast<size_t>(fault.cause)] +
               (", rank " + std::to_string(fault.rank) + ", " + fault.text);
    }

    const std::vector<Program> programs_;
    Chance chance_;
    std::vector<std::deque<Performer>> performers_;  // by rank and thread
    const std::unique_ptr<HistoryPage> history_ = std::make_unique<HistoryPage>();  // rank 0's
    Job job_;
    std::vector<std::optional<Fault>> failures_;  // of each rank, when its programs had ended
    int leaver_ = NOBODY;
    Ranks lost_;
    std::set<Cause> causes_;
};

Setting random_setting(Chance& chance, bool is_one_host) {
    using Hosts = std::vector<int>;
    Setting setting;
    // The last has a relay between the root and a host, and hosts that have none.
    setting.hosts =
        is_one_host
            ? Hosts(chance.pick({1, 2, 2, 3, 4, 5}))
            : chance.pick<Hosts>(
                  {{0, 1}, {0, 0, 1, 1}, {0, 1, 0, 1, 1}, {0, 0, 0, 1, 2}, {0, 1, 2, 3, 4, 5, 5}});
    setting.spinning = {chance.one_in(2), chance.pick({0.0, 50e-6})};
    setting.uses_shared_memory = !chance.one_in(4);
    setting.fusion_bytes = chance.pick({0, 8 << 10, 1 << 20});
    setting.tick_seconds = chance.pick({0.002, 0.25});
    return setting;
}

// Returns the causes of the faults.
std::set<Cause> try_programs(int trials, int threads, const Style& style, Exit exit = Exit::none) {
    std::set<Cause> causes;
    for (const int seed : seeds(trials)) {
        CAPTURE(seed);
        const TimeLimit limit("seed " + std::to_string(seed));
        Chance chance(seed * 8 + threads + 4 * static_cast<int>(exit));
        const Setting setting = random_setting(chance, seed % 2 == 0);
        Author author(chance.bits(), static_cast<int>(setting.hosts.size()), style);
        std::vector<Program> programs(threads);
        for (Program& program : programs) program = author.write();
        Trial trial(setting, std::move(programs), chance.bits());
        trial.run(exit);
        trial.check();
        causes.insert(trial.causes().begin(), trial.causes().end());
    }
    return causes;
}

const std::vector<Flaw> ALL_FLAWS{Flaw::refusal, Flaw::mismatch, Flaw::abandonment};

TEST_CASE("ops give the model's results, also when ranks join early") {
    CHECK(try_programs(12, 1, {6, true}).empty());
}

TEST_CASE("ops from several threads of each rank give the model's results") {
    CHECK(try_programs(4, 3, {3}).empty());
}

TEST_CASE(
    "an op that is refused, mismatched or abandoned fails on all members, and harms no other") {
    std::set<Cause> causes = try_programs(8, 1, {6, false, ALL_FLAWS});
    causes.merge(try_programs(2, 2, {4, false, ALL_FLAWS}));
    for (const Cause cause : {Cause::refused, Cause::mismatch, Cause::interrupted})
        CHECK(causes.count(cause) == 1);
}

TEST_CASE("a rank that drops out fails only the ops that need it") {
    CHECK(try_programs(8, 2, {2, false, ALL_FLAWS}, Exit::dropping_out).count(Cause::died) == 1);
}

TEST_CASE("a rank that shuts down early fails only the ops that need it") {
    const auto causes = try_programs(8, 2, {2, false, ALL_FLAWS}, Exit::shutting_down);
    CHECK(causes.count(Cause::shut_down) == 1);
}

// Of the start of the memory of two ranks.
Step sum_of(size_t cells, const Reduction& how, bool in_place) {
    Step step;
    step.kind = step.motion = Kind::allreduce;
    step.members = range(2);
    step.how = how;
    step.in_place = in_place;
    for (const int rank : step.members) step.roles[rank].inputs = {{0, cells}};
    return step;
}

void try_round(const Setting& setting, Round round, int times) {
    const TimeLimit limit("the round");
    Author(0, 2, {}).complete(round, round.steps.front().how.dtype);
    Trial trial(setting, {Program(times, round)}, 0);
    trial.run(Exit::none);
    trial.check();
}

TEST_CASE("a sum that is large enough for the library gives the model's result") {
    Round round;
    round.steps = {sum_of(530'000, {Dtype::float32, ReduceOp::sum, 1, 1, 2}, false)};
    try_round({hosts_of(2, 1)}, round, 1);
}

TEST_CASE("a reader behind a mismatched writer does not see what the next writer writes") {
    Round round;
    round.shares_memory = true;
    for (const bool in_place : {true, false, true})
        round.steps.push_back(sum_of(4, {Dtype::uint32}, in_place));
    round.steps.front().flaw = Flaw::mismatch;
    round.steps.front().culprit = 1;
    try_round({hosts_of(1, 2)}, round, 30);
}

TEST_CASE("all ranks read all notes in one order") {
    constexpr size_t NOTES_EACH = 20;
    for (const std::vector<int>& hosts : {hosts_of(1, 4), hosts_of(2, 2)}) {
        const TimeLimit limit("the notes");
        Job job({hosts});
        std::vector<std::vector<std::string>> read(job.size());
        const auto exchange = [&](int rank) {
            Engine& engine = job.engine(rank);
            // Some take several records of the log.
            for (size_t i = 0; i < NOTES_EACH; i++)
                engine.publish(std::string(i * i * 200 + 1, static_cast<char>('a' + rank)));
            while (read[rank].size() < NOTES_EACH * job.size()) {
                engine.await_notes(1);
                for (std::string& note : engine.take_notes()) read[rank].push_back(std::move(note));
            }
        };
        {
            Threads ranks;
            for (const int rank : range(job.size())) ranks.start([&, rank] { exchange(rank); });
        }
        for (const int rank : range(job.size())) CHECK((read[rank] == read[0]));
        CHECK(std::set(read[0].begin(), read[0].end()).size() == NOTES_EACH * job.size());
    }
}

}  // namespace hvdbind::tests::engines
