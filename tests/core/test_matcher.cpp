// The matcher's responses, whatever the order of arrival, and whatever stands before it.
#include <doctest/doctest.h>

#include <cmath>
#include <deque>

#include "chance.h"
#include "control/host_control.h"
#include "simulation.h"

namespace hvdbind::tests::matching {

// Makes requests, and owns their bytes.
class Requests {
  public:
    // No members stand for all ranks.
    Request op(const std::vector<int>& members, View name, Kind kind = Kind::allreduce) {
        Bytes& key = kept_.emplace_back();
        Key::put_prefix(key, set_of(members), kind);
        key.append(name);
        Request request;
        request.kind = kind;
        request.key = key;
        return request;
    }

    Request event(Event event, Bytes text) {
        Request request;
        request.event = event;
        request.text = kept_.emplace_back(std::move(text));
        return request;
    }

    View parcel(int rank, View bytes) {
        copy_bytes(Parcel::put(kept_.emplace_back(), rank, bytes.size()), bytes.data(),
                   bytes.size());
        return kept_.back();
    }

    template <class Number>
    Request adding(Request request, int rank, Number number) {
        request.is_combinable = true;
        request.dtype = std::is_integral_v<Number> ? Dtype::int64 : Dtype::float64;
        request.carried = 1;
        request.data = parcel(rank, {reinterpret_cast<const char*>(&number), sizeof number});
        return request;
    }

  private:
    std::deque<Bytes> kept_;
};

std::string name_in(const Response& response) { return std::string(Key(response.key).name); }

template <class Number>
Number sum_in(const Response& response) {
    Number sum = 0;
    for_each_parcel(response.data,
                    [&](const Parcel& each) { sum += Reader(each.bytes).plain<Number>(); });
    return sum;
}

// Ranks that post random ops in random orders, and then join.
struct RandomOps {
    struct Expected {
        Ranks senders;
        Ranks joined;  // the other members
        Ranks odd;     // the senders that have another plan
        Kind kind;
    };

    RandomOps(Chance& chance, int size) : programs(size) {
        for (int number = 0; number < 15; number++) {
            const std::string name = std::to_string(number);
            const std::vector<int> members = chance.sample(range(size), chance.between(1, size));
            const std::vector<int> senders =
                chance.sample(members, chance.pick({members.size(), (members.size() + 1) / 2}));
            Expected& op = expected[name] = {set_of(senders),
                                             set_of(members) - set_of(senders),
                                             {},
                                             chance.pick({Kind::allreduce, Kind::allgather})};
            for (const int rank : senders) {
                Request request = requests.op(members, name, op.kind);
                if (op.kind == Kind::allgather) request.shares = requests.parcel(rank, name);
                if (op.kind == Kind::allreduce)
                    request = requests.adding(request, rank, int64_t{1} << rank);
                if (chance.one_in(5 * size)) {
                    request.plan.back() = 1;
                    op.odd.add(rank);
                }
                programs[rank].push_back(request);
            }
        }
        for (std::vector<Request>& program : programs) {
            chance.shuffle(program);
            program.push_back(requests.op({}, "", Kind::join));
        }
    }

    std::vector<int> unfinished() const {
        std::vector<int> ranks = range(static_cast<int>(programs.size()));
        const auto is_finished = [&](int rank) { return programs[rank].empty(); };
        ranks.erase(std::remove_if(ranks.begin(), ranks.end(), is_finished), ranks.end());
        return ranks;
    }

    std::vector<Request> take(int rank, size_t most) {
        std::vector<Request>& program = programs[rank];
        const auto end = program.begin() + static_cast<int>(std::min(most, program.size()));
        std::vector<Request> taken(program.begin(), end);
        program.erase(program.begin(), end);
        return taken;
    }

    void check(int rank, const std::vector<Response>& responses) {
        CAPTURE(rank);
        REQUIRE(!responses.empty());
        CHECK(Key(responses.back().key).scope == Kind::join);
        CHECK(responses.back().verdict != Verdict::fault);
        check_batches(responses);
        std::vector<std::string> names;
        for (size_t i = 0; i + 1 < responses.size(); i++) {
            names.push_back(name_in(responses[i]));
            check_verdict(responses[i], expected.at(names.back()));
        }
        std::sort(names.begin(), names.end());
        std::vector<std::string> own;
        for (const auto& [name, op] : expected)
            if (op.senders.has(rank)) own.push_back(name);
        CHECK(names == own);
    }

    // A join moves no data, so only its event has a place in the order.
    void check_batches(const std::vector<Response>& responses) {
        std::map<Place, std::string> own;
        for (const Response& response : responses) {
            const bool is_join = &response == &responses.back();
            const Place place{response.serial.event, is_join ? UINT64_MAX : response.serial.op};
            CHECK((own.empty() || own.rbegin()->first <= place));
            Bytes bytes;
            response.put(bytes);
            own[place] += bytes;
        }
        for (const auto& [place, batch] : own)
            CHECK(batches.emplace(place, batch).first->second == batch);
    }

    static void check_verdict(const Response& response, const Expected& op) {
        const bool is_mismatch = !op.odd.empty() && op.odd != op.senders;
        const bool needs_the_joined = op.kind == Kind::allgather && !op.joined.empty();
        REQUIRE((response.verdict == Verdict::fault) == (is_mismatch || needs_the_joined));
        if (is_mismatch) {
            const Fault fault = Fault::take(response.detail);
            CHECK(fault.cause == Cause::mismatch);
            REQUIRE(fault.parts.size() == 2);
            CHECK((fault.parts[0].ranks | fault.parts[1].ranks) == op.senders);
            CHECK((fault.parts[0].ranks == op.odd || fault.parts[1].ranks == op.odd));
        } else if (needs_the_joined) {
            CHECK(Fault::take(response.detail).cause == Cause::joined);
            CHECK(Fault::take(response.detail).ranks == op.joined);
        } else if (op.kind == Kind::allgather) {
            std::vector<int> sharers;
            for_each_parcel(response.shares, [&](const Parcel& share) {
                if (share.bytes == name_in(response)) sharers.push_back(share.rank);
            });
            CHECK(set_of(sharers) == op.senders);
            CHECK(static_cast<int>(sharers.size()) == op.senders.count());
        } else if (response.verdict == Verdict::carried || op.joined.empty()) {
            CHECK(sum_in<uint64_t>(response) == op.senders.word(0));
        }
    }

    using Place = std::pair<uint64_t, uint64_t>;

    Requests requests;
    std::vector<std::vector<Request>> programs;  // by rank
    std::map<std::string, Expected> expected;    // by name
    std::map<Place, std::string> batches;        // as the first of their ranks had them
};

std::vector<int> random_hosts(Chance& chance, int size) {
    std::map<int, int> numbers;
    std::vector<int> hosts;
    while (static_cast<int>(hosts.size()) < size)
        hosts.push_back(numbers.emplace(chance.below(30), numbers.size()).first->second);
    return hosts;
}

TEST_CASE("through relays each op gets one response, and all members get the same batches") {
    for (const int seed : seeds(60)) {
        CAPTURE(seed);
        Chance chance(seed);
        const int size = chance.pick({1, 2, 5, 12, 40});
        Simulation job(random_hosts(chance, size));
        RandomOps ops(chance, size);
        for (;;) {
            const std::vector<int> posting = ops.unfinished();
            const auto busy = job.busy_wires();
            if (posting.empty() && busy.empty()) break;
            if (chance.one_in(50)) {
                job.tick();
            } else if (!posting.empty() && chance.below(10) < 4) {
                const int rank = chance.pick(posting);
                job.post(rank, ops.take(rank, chance.between(1, 3)));
            } else if (!busy.empty()) {
                const Simulation::Wire& wire = *chance.pick(busy);
                job.deliver(wire, chance.one_in(3) ? chance.between(1, 100) : SIZE_MAX);
            }
        }
        for (const int rank : range(size)) ops.check(rank, job.read(rank).responses);
    }
}

TEST_CASE("on one host each op gets one response, and all members get the same batches") {
    for (const int seed : seeds(30)) {
        CAPTURE(seed);
        Chance chance(seed);
        const int size = chance.pick({1, 2, 3, 5, 12, 24});
        HostMemory memory(size);
        std::deque<HostControl> controls;
        for (const int rank : range(size)) controls.emplace_back(memory.arena(rank));
        RandomOps ops(chance, size);
        std::vector<std::vector<Response>> responses(size);
        const auto read = [&](int rank) {
            Responses decided;
            controls[rank].read(decided);
            for (size_t i = 0; i < decided.size(); i++)
                if (decided[i].concerns(rank)) responses[rank].push_back(std::move(decided[i]));
        };
        for (auto posting = ops.unfinished(); !posting.empty(); posting = ops.unfinished()) {
            const int rank = chance.pick(posting);
            for (const Request& each : ops.take(rank, chance.between(1, 3)))
                controls[rank].post(each);
            REQUIRE(controls[rank].flush());
            read(chance.below(size));
        }
        for (const int rank : range(size)) {
            read(rank);
            ops.check(rank, responses[rank]);
        }
    }
}

// All ranks submit the same ops in one order, up to a join of their own. Each posts some of them
// late, and has some in the memory of the op before.
struct HeldOps {
    static constexpr int COUNT = 5;

    HeldOps(Chance& chance, int size) : programs(size) {
        for (std::deque<Request>& program : programs) {
            std::vector<int> order = range(chance.one_in(3) ? chance.below(COUNT) : COUNT);
            if (chance.one_in(2)) chance.shuffle(order);
            std::set<int> posted;
            int first_unposted = 0;
            for (const int number : order) {
                program.push_back(op(number));
                if (number > first_unposted) program.back().flags |= OVERTAKES;
                if (posted.count(number - 1) != 0 && chance.one_in(size)) {
                    program.back().flags |= SHARES_MEMORY;
                    program.back().sharers = 1;
                    followers.insert(number);
                }
                for (posted.insert(number); posted.count(first_unposted) != 0; first_unposted++) {
                    if (first_unposted == number) continue;
                    program.push_back(op(first_unposted));
                    program.back().event = Event::caught_up;
                }
            }
            program.push_back(requests.op({}, "", Kind::join));
        }
    }

    Request op(int number) { return requests.op({}, std::to_string(number)); }

    Requests requests;
    std::vector<std::deque<Request>> programs;  // by rank
    std::set<int> followers;
};

TEST_CASE("an op follows the one whose memory it shares, though other ranks post it first") {
    for (const int seed : seeds(400)) {
        CAPTURE(seed);
        Chance chance(seed);
        const int ranks_each = chance.between(1, 3);
        const int size = ranks_each * chance.pick({2, 2, 3, 6});
        Simulation job(hosts_of(size / ranks_each, ranks_each));
        HeldOps ops(chance, size);
        const std::vector<int> ranks = range(size);
        for (std::vector<int> posting = ranks; !posting.empty();) {
            const int rank = chance.pick(posting);
            std::deque<Request>& program = ops.programs[rank];
            for (int left = chance.between(1, 6); left > 0 && !program.empty(); left--) {
                job.post(rank, {program.front()});
                program.pop_front();
            }
            if (program.empty()) posting.erase(std::find(posting.begin(), posting.end(), rank));
            if (chance.one_in(2)) job.settle();
            if (chance.one_in(20)) job.tick();
        }
        job.settle();
        for (const int rank : ranks) {
            std::vector<Response> responses = job.read(rank).responses;
            REQUIRE(!responses.empty());
            REQUIRE(Key(responses.back().key).scope == Kind::join);
            responses.pop_back();
            std::set<int> ended;
            for (const Response& response : responses) {
                const int number = std::stoi(name_in(response));
                if (ops.followers.count(number) != 0) REQUIRE(ended.count(number - 1) == 1);
                ended.insert(number);
            }
        }
    }
}

TEST_CASE("a sum has the same bits however late some ranks are") {
    std::vector<double> numbers;
    for (const int rank : range(30))
        numbers.push_back(std::sin(rank + 1) * std::pow(10.0, rank % 7));
    std::vector<double> sums;
    for (const int seed : range(10)) {
        Chance chance(seed);
        Simulation job(hosts_of(15, 2));
        Requests requests;
        std::vector<int> order = range(30);
        chance.shuffle(order);
        for (const int rank : order) {
            job.post(rank, {requests.adding(requests.op({}, "x"), rank, numbers[rank])});
            job.settle();
            if (chance.one_in(3)) job.tick();
        }
        job.settle();
        sums.push_back(sum_in<double>(job.read(0).responses.at(0)));
        CHECK(sums.back() == sums.front());
    }
    CHECK(sums.front() ==
          doctest::Approx(std::accumulate(numbers.begin(), numbers.end(), 0.0)).epsilon(1e-12));
}

TEST_CASE("a rank deep in the tree learns who is missing") {
    Simulation job(hosts_of(30, 1));
    Requests requests;
    for (const int rank : range(30))
        if (rank != 7 && rank != 23) job.post(rank, {requests.op({}, "x")});
    for (int ticks = 0; ticks < 12; ticks++) {
        job.read(29);  // since a relay sends no status while the last one is unread
        job.tick();
        job.settle();
    }
    const Status status = job.read(29).statuses.at(0);
    REQUIRE(status.pending.size() == 1);
    CHECK(status.pending.begin()->second.missing == set_of({7, 23}));
    CHECK(status.silent.empty());
    CHECK(job.bytes_under_way(7) == 0);
}

TEST_CASE("a rank's control bytes do not grow with the job") {
    const auto step_bytes = [](int size) {
        Simulation job(hosts_of(size / 4, 4));
        Requests requests;
        std::vector<Request> ops;
        for (const int number : range(5)) ops.push_back(requests.op({}, std::to_string(number)));
        for (const int rank : range(size)) job.post(rank, ops);
        const size_t up = job.bytes_under_way(size - 1);
        job.settle();
        const size_t down = job.bytes_under_way(size - 1);
        CHECK(job.read(size - 1).responses.size() == ops.size());
        return up + down;
    };
    CHECK(step_bytes(4) == step_bytes(256));
}

class FedMatcher {
  public:
    explicit FedMatcher(int size) : matcher_(size, Matcher::Sight::all_sets) {}

    // Returns the responses to ops.
    std::vector<Response> feed(int rank, const std::vector<Request>& events) {
        Responses decided;
        for (const Request& event : events)
            matcher_.feed(Ranks::only(rank), event, ++number_, decided);
        matcher_.end_batch();
        std::vector<Response> responses;
        for (size_t i = 0; i < decided.size(); i++)
            if (decided[i].is_for_an_op()) responses.push_back(std::move(decided[i]));
        return responses;
    }

  private:
    Matcher matcher_;
    uint64_t number_ = 0;
};

TEST_CASE("a departure fails only the ops that need the rank") {
    FedMatcher matcher(3);
    Requests requests;
    const std::vector<Request> ops{requests.op({}, "all"), requests.op({0, 1}, "pair")};
    CHECK(matcher.feed(0, ops).empty());
    const Fault leaving{Cause::shut_down, NOBODY, Ranks::only(2)};
    const auto failed = matcher.feed(2, {requests.event(Event::departure, leaving.bytes())});
    REQUIRE(failed.size() == 1);
    CHECK(name_in(failed[0]) == "all");
    CHECK(Fault::take(failed[0].detail).cause == Cause::shut_down);
    CHECK(Fault::take(failed[0].detail).rank == 2);
    const auto late = matcher.feed(1, ops);
    REQUIRE(late.size() == 2);
    CHECK(View(late[0].detail) == View(failed[0].detail));
    CHECK(late[1].verdict == Verdict::transfer);
}

TEST_CASE("a deadlock needs a circle of blocked ranks") {
    FedMatcher matcher(4);
    Requests requests;
    const auto block = [&](int rank, const std::vector<int>& members, const std::string& name) {
        const Request op = requests.op(members, name);
        Waiting note;
        note.site = "a line";
        note.title = name;
        note.key = op.key;
        return matcher.feed(rank, {op, requests.event(Event::waiting, note.bytes())});
    };
    CHECK(block(0, {0, 1}, "a").empty());
    CHECK(block(1, {1, 2}, "b").empty());          // 2 may yet come
    const auto failed = block(2, {0, 2, 3}, "c");  // whatever 3 does
    REQUIRE(failed.size() == 3);
    CHECK(name_in(failed[0]) + name_in(failed[1]) + name_in(failed[2]) == "abc");
    const Fault last = Fault::take(failed[0].detail).parts.at(2);
    CHECK(last.cause == Cause::deadlock);
    CHECK(last.rank == 2);
    CHECK(last.ranks == set_of({0, 3}));
    CHECK(last.text == "a line");
    CHECK(last.title == "c");
    CHECK(block(0, {0, 1}, "d").empty());  // the others are free again
}

}  // namespace hvdbind::tests::matching
