// The log in shared memory, as it wraps around while some of its readers lag.
#include <doctest/doctest.h>

#include "chance.h"
#include "control/log.h"
#include "hosts.h"
#include "threads.h"

namespace hvdbind::tests::logging {

struct Letter {
    Ranks audience;
    std::string body;
};

struct Receipt {
    int sender;
    uint64_t number;
    std::string body;
};

// The last rank is seldom addressed, so others wrap the log around it, and fill its spill.
std::vector<Letter> random_letters(Chance& chance, int size) {
    std::vector<Letter> letters(300);
    for (Letter& letter : letters) {
        letter.audience = set_of(chance.sample(range(size - 1), chance.between(1, size - 1)));
        if (chance.one_in(12)) letter.audience = Ranks::below(size);
        letter.body = std::to_string(chance.bits());
        letter.body.append(chance.below(chance.pick({9, 200, 12'000})), letter.body.back());
    }
    return letters;
}

std::vector<Receipt> correspond(const Arena& arena, const std::vector<Letter>& letters,
                                size_t awaited, Chance chance) {
    Log log(arena);
    std::vector<Receipt> receipts;
    const bool lags = arena.rank() == arena.size() - 1;
    for (size_t sent = 0; sent < letters.size() || receipts.size() < awaited;) {
        const Letter* next = sent < letters.size() ? &letters[sent] : nullptr;
        const bool has_sent = next && log.append(next->audience, next->body, 1, true) == NOBODY;
        has_sent ? static_cast<void>(sent++) : sleep_for_microseconds(200);
        if (lags && chance.one_in(30)) sleep_for_microseconds(20'000);
        Log::Record record;
        while (!chance.one_in(lags ? 2 : 6) && log.take(record, log.tail()))
            receipts.push_back({record.sender, record.number, std::string(record.body)});
    }
    return receipts;
}

TEST_CASE("each rank reads just its own records of the log, whole and in order") {
    for (const int seed : seeds(3)) {
        CAPTURE(seed);
        const TimeLimit limit("seed " + std::to_string(seed));
        Chance chance(seed);
        const int size = 3 + seed % 3;
        using BySender = std::map<int, std::vector<std::string>>;
        std::vector<std::vector<Letter>> letters(size);
        std::vector<BySender> expected(size);
        std::vector<size_t> awaited(size);
        for (const int sender : range(size)) {
            letters[sender] = random_letters(chance, size);
            for (const Letter& letter : letters[sender])
                letter.audience.for_each([&](int rank) {
                    expected[rank][sender].push_back(letter.body);
                    awaited[rank]++;
                });
        }
        HostMemory memory(size);
        std::vector<std::vector<Receipt>> receipts(size);
        {
            Threads ranks;
            for (const int rank : range(size))
                ranks.start([&, rank, own = Chance(chance.bits())] {
                    receipts[rank] =
                        correspond(*memory.arena(rank), letters[rank], awaited[rank], own);
                });
        }
        std::map<uint64_t, std::string> by_number;
        for (const int rank : range(size)) {
            CAPTURE(rank);
            BySender read;
            uint64_t last = 0;
            for (const auto& [sender, number, body] : receipts[rank]) {
                read[sender].push_back(body);
                REQUIRE(std::exchange(last, number) < number);
                REQUIRE((by_number.emplace(number, body).first->second == body));
            }
            CHECK((read == expected[rank]));
        }
    }
}

}  // namespace hvdbind::tests::logging
