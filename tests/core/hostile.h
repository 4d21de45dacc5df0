// Feeds any bytes to a part of the core that reads records from other processes.
//
// An input is a byte that picks the target, one that picks a round of ops, and then chunks between
// separators. So a mutation may change the length of a chunk. A bad record must end its connection
// with an error. Anything else that goes wrong leaves `feed` as an exception, or ends the process.
#pragma once

#include <deque>

#include "call.h"
#include "control/host_control.h"
#include "control/tree_control.h"
#include "simulation.h"
#include "transport/network.h"

namespace hvdbind::tests::hostile {

enum class Target : uint8_t { relays, rank_behind_a_relay, rank_on_one_host, count };

// What a target has made of an input.
struct Effect {
    bool has_refused = false;  // a record
    size_t successes = 0;      // ops that have run
};

constexpr View SEPARATOR = "\xfe\xed";
constexpr int SIZE = 4;

// Its first two bytes say where the body goes, and in what.
struct Chunk {
    static constexpr uint8_t RAW = 0xf0;  // from here, the body must have its own framing

    uint8_t place;
    uint8_t wrapping;
    View body;

    void put(std::string& out) const {
        out += {static_cast<char>(place), static_cast<char>(wrapping)};
        out.append(body).append(SEPARATOR);
    }

    std::string framed() const {
        if (wrapping >= RAW) return std::string(body);
        FrameWriter frame;
        frame.open(static_cast<FrameType>(wrapping % 8)).append(body);
        frame.seal();
        return std::string(frame.unsent());
    }
};

inline std::vector<Chunk> chunks_in(View bytes) {
    std::vector<Chunk> chunks;
    while (!bytes.empty()) {
        const View one = bytes.substr(0, bytes.find(SEPARATOR));
        if (one.size() >= 2)
            chunks.push_back(
                {static_cast<uint8_t>(one[0]), static_cast<uint8_t>(one[1]), one.substr(2)});
        bytes.remove_prefix(std::min(bytes.size(), one.size() + SEPARATOR.size()));
    }
    return chunks;
}

inline const Program& rounds() {
    static const Program ROUNDS =
        Author(1, SIZE, {24, true, {Flaw::refusal, Flaw::mismatch}, {0, 3, 6}, 90}).write();
    return ROUNDS;
}

// It has no peers, but touches every byte that a real library would.
class LoneLibrary final : public Library {
  public:
    bool can_sum() const override { return false; }
    void start(const std::vector<Part>& sends, const std::vector<Part>& receives) override {
        for (const Part& part : sends) sent_.assign({part.address, part.bytes});
        for (const Part& part : receives)
            std::memset(const_cast<char*>(part.address), 0, part.bytes);
    }
    void start_sum(char* /*address*/, size_t /*bytes*/, Dtype /*dtype*/) override {}
    bool finish() override { return true; }
    void begin(const Group& /*group*/, Serial /*serial*/) override {}
    void end() override {}
    int recover() override { return NOBODY; }
    void abandon() override {}
    int blame() override { return NOBODY; }

  private:
    Bytes sent_;
};

// An engine that has posted its ops of a round. It has no thread of its own.
class WaitingRank {
  public:
    WaitingRank(int rank, const Round& round, std::unique_ptr<Control> control)
        : memory_(round.before[rank]),
          engine_(rank, SIZE, std::move(control),
                  std::make_unique<Network>(std::make_unique<LoneLibrary>(), range(SIZE), nullptr,
                                            rank, 1 << 20)) {
        for (size_t i = 0; i < round.steps.size(); i++) {
            if (round.steps[i].roles.count(rank) == 0) continue;
            engine_.submit(
                calls_.emplace_back(engine_, round.steps[i], std::to_string(i), memory_));
            engine_.post_now();
        }
    }

    // Has it act on all that has come, which it does on the way to a barrier of its own.
    Effect finish() {
        Step barrier;
        barrier.members = {engine_.rank()};
        barrier.roles[engine_.rank()] = {};
        Call last(engine_, barrier, "last", memory_);
        engine_.submit(last);
        engine_.wait(last, false, {});
        engine_.drop_out({Cause::left});
        Effect effect{engine_.failure().value().cause == Cause::bad_record};
        for (const Call& call : calls_) {
            if (!call.has_ended()) throw std::logic_error("an op has outlived its engine");
            effect.successes += call.fault ? 0 : 1;
        }
        return effect;
    }

  private:
    Cells memory_;
    std::deque<Call> calls_;
    Engine engine_;
};

class RankOnASocket {
  public:
    RankOnASocket(int rank, const Round& round) : RankOnASocket(rank, round, socket_pair()) {}

    FrameReader said() const {
        FrameReader frames;
        Link(other_.fd()).receive(frames);
        return frames;
    }

    Effect hear(View bytes) {
        ::send(other_.fd(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        shutdown(other_.fd(), SHUT_WR);
        return rank_.finish();
    }

  private:
    RankOnASocket(int rank, const Round& round, std::array<int, 2> ends)
        : own_(ends[0]),
          other_(ends[1]),
          rank_(rank, round, std::make_unique<TreeControl>(own_.fd(), "relay", rank, SIZE, 1)) {}

    Descriptor own_;
    Descriptor other_;
    WaitingRank rank_;
};

// A chunk's place is a wire, or a tick, or the end of a rank's connection.
constexpr uint8_t TICK = 0xf0;
constexpr uint8_t HANG_UP = 0xf8;

// For as long as only ranks lie, no relay may find fault with another: that would cost all ranks
// below it their connection. Nor may a rank be unable to parse what its relay sends.
inline Effect feed_relays(const std::vector<Chunk>& chunks) {
    Simulation job(hosts_of(2, SIZE / 2));
    Effect effect;
    bool has_a_relay_lied = false;
    for (const Chunk& chunk : chunks) {
        const Simulation::Wire& wire = job.wires()[chunk.place % job.wires().size()];
        if (wire.is_cut) continue;
        if (chunk.place >= HANG_UP) {
            if (wire.rank != NOBODY) job.cut(wire);
        } else if (chunk.place >= TICK) {
            job.tick();
        } else {
            has_a_relay_lied = has_a_relay_lied || wire.rank == NOBODY;
            wire.sender->in.arrivals().append(chunk.framed());
            if (!job.deliver_or_cut(wire)) effect.has_refused = true;
        }
        for (auto busy = job.busy_wires(); !busy.empty(); busy = job.busy_wires())
            if (!job.deliver_or_cut(*busy.front()) && !has_a_relay_lied)
                throw std::logic_error("a relay has passed on a bad record");
    }
    for (const Simulation::Wire& wire : job.wires()) {
        if (wire.rank == NOBODY || wire.is_cut || has_a_relay_lied) continue;
        for (const Response& response : job.read(wire.rank).responses)
            effect.successes += response.verdict < Verdict::fault ? 1 : 0;
    }
    return effect;
}

inline Effect feed_link(const Round& round, const std::vector<Chunk>& chunks) {
    std::string bytes;
    for (const Chunk& chunk : chunks) bytes += chunk.framed();
    return RankOnASocket(0, round).hear(bytes);
}

// A chunk's place is its sender. It is a record of the log, with an odd wrapping if the message
// goes on in the next.
inline Effect feed_log(const Round& round, const std::vector<Chunk>& chunks) {
    HostMemory memory(SIZE);
    WaitingRank rank(0, round, std::make_unique<HostControl>(memory.arena(0)));
    for (const Chunk& chunk : chunks) {
        const std::shared_ptr<Arena> arena = memory.arena(1 + chunk.place % (SIZE - 1));
        if (chunk.wrapping < Chunk::RAW) {
            Log(*arena).append({}, chunk.body, chunk.body.size() + 1, chunk.wrapping % 2 == 0);
            continue;
        }
        for (Reader in(chunk.body); in.rest().size() >= sizeof(Word);)
            arena->log().words.at(arena->log().tail++) = in.plain<uint64_t>();
    }
    return rank.finish();
}

inline Effect feed(View input) {
    if (input.size() < 2) return {};
    const Round& round = rounds()[static_cast<uint8_t>(input[1]) % rounds().size()];
    const std::vector<Chunk> chunks = chunks_in(input.substr(2));
    switch (static_cast<Target>(static_cast<uint8_t>(input[0]) % static_cast<int>(Target::count))) {
    case Target::relays: return feed_relays(chunks);
    case Target::rank_behind_a_relay: return feed_link(round, chunks);
    default: return feed_log(round, chunks);
    }
}

}  // namespace hvdbind::tests::hostile
