// Damaged records from other processes. fuzzer.cpp goes on with this for as long as it is given.
#include <doctest/doctest.h>

#include "hostile_seeds.h"
#include "threads.h"

namespace hvdbind::tests::hostile {

void mutate(std::string& input, Chance& chance) {
    const size_t at = 2 + chance.below(input.size() - 2);
    const size_t length = chance.between(1, chance.pick({2, 80}));
    switch (chance.below(7)) {
    case 0: input[at] = static_cast<char>(chance.bits()); break;
    case 1: input[at] = static_cast<char>(input[at] ^ 1 << chance.below(8)); break;
    case 2: input[at] = static_cast<char>(input[at] + chance.pick({-1, 1})); break;
    case 3: input[at] = static_cast<char>(chance.below(16)); break;
    case 4: input.replace(at, chance.between(1, 9), chance.between(1, 9), '\xff'); break;
    case 5: input.erase(at + 1, length); break;
    default: {
        const std::vector<Chunk> chunks = chunks_in(View(input).substr(2));
        std::string repeated;
        if (!chunks.empty()) chance.pick(chunks).put(repeated);
        const size_t end = input.find(SEPARATOR, at);
        input.insert(end == View::npos ? 2 : end + SEPARATOR.size(), repeated);
    }
    }
}

TEST_CASE("valid records are refused by no target, and make ops run on each") {
    const TimeLimit limit("the valid records");
    const std::vector<std::string> inputs = seed_inputs();
    std::array<size_t, static_cast<size_t>(Target::count)> successes{};
    for (size_t i = 0; i < inputs.size(); i++) {
        CAPTURE(i);
        const Effect effect = feed(inputs[i]);
        if (i % SEEDS_OF_A_ROUND != SEEDS_OF_A_ROUND - 1) CHECK(!effect.has_refused);
        successes.at(inputs[i][0]) += effect.successes;
    }
    for (const size_t count : successes) CHECK(count > rounds().size());
}

TEST_CASE("a rank refuses to run a broadcast without its root") {
    Round round;
    Step& step = round.steps.emplace_back();
    step.kind = step.motion = Kind::broadcast;
    step.members = range(SIZE);
    step.root = 1;
    step.roles[0].inputs = {{0, 1}};
    round.before = {Cells(1)};
    Response response;
    response.present = Ranks::only(0);
    Key::put_prefix(response.key, {}, step.kind);
    response.key.append("0");
    Bytes body;
    response.put(body);
    CHECK(feed_link(round, {{0, static_cast<uint8_t>(FrameType::responses), body}}).has_refused);
}

TEST_CASE("a damaged record ends its connection with an error, and nothing else") {
    const std::vector<std::string> inputs = seed_inputs();
    std::array<size_t, static_cast<size_t>(Target::count)> refusals{};
    for (const int seed : seeds(10)) {
        CAPTURE(seed);
        const TimeLimit limit("seed " + std::to_string(seed));
        Chance chance(seed);
        for (const int trial : range(100)) {
            CAPTURE(trial);
            std::string input = chance.pick(inputs);
            for (int left = chance.between(1, 3); left > 0; left--) mutate(input, chance);
            Effect effect;
            REQUIRE_NOTHROW(effect = feed(input));
            refusals.at(input[0]) += effect.has_refused ? 1 : 0;
        }
    }
    for (const size_t count : refusals) CHECK(count > 0);
}

}  // namespace hvdbind::tests::hostile
