// Valid inputs for hostile.h, made of what real engines and relays send.
#pragma once

#include "hostile.h"

namespace hvdbind::tests::hostile {

// The other events, from one rank. Each is as `Request::put` writes it.
inline std::vector<std::string> other_events(int rank, View key) {
    Waiting note;
    note.site = "a line";
    note.key = key;
    note.missing = Ranks::below(SIZE) - Ranks::only(rank);
    const Bytes waiting = note.bytes();
    const Bytes departure = Fault{Cause::shut_down, NOBODY, Ranks::only(rank)}.bytes();
    std::vector<std::string> events;
    for (const auto& [event, text] : {std::pair<Event, View>{Event::waiting, waiting},
                                      {Event::note, "a note"},
                                      {Event::withdrawal, ""},
                                      {Event::caught_up, ""},
                                      {Event::unshared, ""},
                                      {Event::departure, departure}}) {
        Request request;
        request.event = event;
        request.text = text;
        if (text.empty()) request.key = key;
        Bytes bytes;
        request.put(bytes);
        events.emplace_back(bytes);
    }
    return events;
}

// That of a join, or of an op that no other rank has.
inline Bytes last_key(int rank, const Round& round) {
    Bytes key;
    Key::put_prefix(key, {}, round.ends_in_join ? Kind::join : Kind::barrier);
    if (!round.ends_in_join) key.append("own" + std::to_string(rank));
    return key;
}

// A rank's requests for a round, one more that its engine knows nothing of, and the other events.
inline std::vector<std::string> events_of(int rank, const Round& round) {
    std::vector<std::string> events;
    FrameReader frames = RankOnASocket(rank, round).said();
    while (const std::optional<Frame> frame = frames.take()) {
        Reader in(frame->body);
        Ranks().take(in);
        events.emplace_back(in.rest());
    }
    const Bytes key = last_key(rank, round);
    Request last;
    last.kind = Key(key).scope;
    last.key = key;
    Bytes bytes;
    last.put(bytes);
    events.emplace_back(bytes);
    for (std::string& event : other_events(rank, key)) events.push_back(std::move(event));
    return events;
}

inline void add_seeds(size_t index, std::vector<std::string>& seeds) {
    const auto begin = [&](Target target) {
        return std::string{static_cast<char>(target), static_cast<char>(index)};
    };
    const auto wrapping = [](FrameType type) { return static_cast<uint8_t>(type); };
    std::string up = begin(Target::relays);
    std::string down = begin(Target::rank_behind_a_relay);
    std::string log = begin(Target::rank_on_one_host);
    std::vector<std::vector<std::string>> events;
    size_t most = 0;
    for (const int rank : range(SIZE))
        most = std::max(most, events.emplace_back(events_of(rank, rounds()[index])).size());

    // The ranks take turns, and all end together, so that none departs before the ops have matched.
    Simulation job(hosts_of(2, SIZE / 2));
    for (size_t left = most; left > 0; left--) {
        for (uint8_t place = 0; place < job.wires().size(); place++) {
            const Simulation::Wire& wire = job.wires()[place];
            if (wire.rank == NOBODY || events[wire.rank].size() < left) continue;
            const std::string& event = events[wire.rank].end()[-static_cast<ptrdiff_t>(left)];
            if (wire.rank != 0) Chunk{static_cast<uint8_t>(wire.rank - 1), 0, event}.put(log);
            Bytes body;
            Ranks().put(body);
            body.append(event);
            const Chunk chunk{place, wrapping(FrameType::requests), body};
            chunk.put(up);
            wire.sender->in.arrivals().append(chunk.framed());
            job.deliver(wire);
            job.settle();
        }
        if (left != 4) continue;
        for (int ticks = 0; ticks < 2; ticks++) Chunk{TICK, 0, {}}.put(up);
        job.tick();
    }
    const auto pass_down = [&](FrameType type, const auto& record) {
        Bytes body;
        record.put(body);
        Chunk{0, wrapping(type), body}.put(down);
    };
    const Simulation::Mail mail = job.read(0);
    for (const Status& status : mail.statuses) pass_down(FrameType::status, status);
    for (const Response& response : mail.responses)
        if (View(response.key) != View(last_key(0, rounds()[index])))
            pass_down(FrameType::responses, response);
    Chunk{0, wrapping(FrameType::failure), Fault{Cause::relay_ended}.bytes()}.put(down);

    // The same again, for a relay from its parent.
    std::string between = up.substr(0, up.size() / 2) + std::string(SEPARATOR);
    for (uint8_t place = 0; place < job.wires().size(); place++) {
        if (job.wires()[place].rank != NOBODY || !job.leads_down(job.wires()[place])) continue;
        for (const Chunk& chunk : chunks_in(View(down).substr(2)))
            Chunk{place, chunk.wrapping, chunk.body}.put(between);
    }
    seeds.insert(seeds.end(), {up, down, log, between});
}

constexpr size_t SEEDS_OF_A_ROUND = 4;  // of which all but the last hold only valid records

inline std::vector<std::string> seed_inputs() {
    std::vector<std::string> seeds;
    for (size_t index = 0; index < rounds().size(); index++) add_seeds(index, seeds);
    return seeds;
}

}  // namespace hvdbind::tests::hostile
