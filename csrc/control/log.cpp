// Positions count words, and never wrap.
//
// A record exists from the single store that moves `tail` past it. So a writer that is killed
// leaves all of it or nothing, and its lock can simply be taken over.
//
// Words are overwritten only once the cursor of every rank that is still present has passed them.
// A rank that does not read, perhaps because it is stopped, must not hold up the sets that it is
// not in. So a writer that needs room moves that rank's cursor itself, after it has copied the
// records that are meant for the rank into the rank's spill. Only a full spill stops the writers.
//
// A reader thus copies a record first, and trusts the copy only if its cursor has not been moved
// meanwhile. It reads its cursor before it looks at its spill, so a record that was spilled is
// taken before any later one. A record may reach it both ways, and is then known by its number.
#include "control/log.h"

namespace hvdbind {
namespace {

constexpr uint64_t LOG_WORDS = LOG_BYTES / sizeof(Word);
constexpr size_t HEADER_WORDS = 2;  // a Header and a number, which the audience's words follow
constexpr int LOCK_ATTEMPTS = 256;

struct Header {
    uint32_t body_bytes;
    uint16_t sender;
    uint8_t is_last;
    uint8_t audience_words;

    uint64_t body_offset() const { return HEADER_WORDS + audience_words; }
    uint64_t words() const { return body_offset() + round_up(body_bytes, 8) / 8; }
    bool is_plausible() const {
        return body_bytes <= Log::MOST_BODY_BYTES && audience_words <= MOST_RANKS_ON_A_HOST / 64;
    }
};

// The words are atomic only since a reader may look at some that are being overwritten.
class Ring {
  public:
    Ring(Word* words, uint64_t count) : words_(words), mask_(count - 1) {}

    uint64_t get(uint64_t at) const { return words_[at & mask_].load(std::memory_order_relaxed); }
    void set(uint64_t at, uint64_t word) const {
        words_[at & mask_].store(word, std::memory_order_relaxed);
    }

    void write(uint64_t at, View bytes) const {
        for (Reader in(bytes); in.rest().size() >= 8;) set(at++, in.plain<uint64_t>());
        uint64_t last = 0;
        if (const size_t odd = bytes.size() % 8; odd != 0) {
            std::memcpy(&last, bytes.data() + bytes.size() - odd, odd);
            set(at, last);
        }
    }

    void read(uint64_t at, size_t bytes, Bytes& out) const {
        char* to = out.reset(round_up(bytes, 8));
        for (size_t done = 0; done < bytes; done += 8) {
            const uint64_t word = get(at++);
            std::memcpy(to + done, &word, sizeof word);
        }
        out.truncate(bytes);
    }

    Header header(uint64_t at) const {
        const uint64_t word = get(at);
        Header header{};
        std::memcpy(&header, &word, sizeof header);
        return header;
    }

    bool is_for(int rank, uint64_t at, const Header& header) const {
        if (header.audience_words == 0) return true;
        return rank / 64 < header.audience_words &&
               (get(at + HEADER_WORDS + rank / 64) >> rank % 64 & 1) != 0;
    }

  private:
    Word* words_;
    uint64_t mask_;
};

Ring ring_of(const Arena& arena) { return {arena.log().words.data(), LOG_WORDS}; }
Ring spill_of(const Arena& arena, int rank) { return {arena.spill(rank), arena.spill_words()}; }

}  // namespace

int Log::append(const Ranks& audience, View body, size_t events, bool is_last) {
    if (const int holder = lock(); holder != arena_.rank()) return holder;
    SharedLog& log = arena_.log();
    const Header header{static_cast<uint32_t>(body.size()), static_cast<uint16_t>(arena_.rank()),
                        static_cast<uint8_t>(is_last),
                        static_cast<uint8_t>(audience.empty() ? 0 : audience.words())};
    const uint64_t start = log.tail.load(std::memory_order_relaxed);
    const uint64_t end = start + header.words();
    const int obstacle = end - oldest_cursor_ > LOG_WORDS / 2 ? make_room(end, audience) : NOBODY;
    if (obstacle == NOBODY) {
        const Ring ring = ring_of(arena_);
        const uint64_t last_number = log.last_number.load(std::memory_order_relaxed);
        log.last_number.store(last_number + events, std::memory_order_relaxed);
        ring.write(start, {reinterpret_cast<const char*>(&header), sizeof header});
        ring.set(start + 1, last_number + 1);
        for (size_t i = 0; i < header.audience_words; i++)
            ring.set(start + HEADER_WORDS + i, audience.word(i));
        ring.write(start + header.body_offset(), body);
        log.tail = end;
    }
    log.writer.store(0, std::memory_order_release);
    if (obstacle != NOBODY) return obstacle;
    for (int rank = 0; rank < arena_.size(); rank++)
        if (audience.empty() || audience.has(rank)) arena_.slot(rank).news.ring();
    return NOBODY;
}

// Returns the rank that holds the lock, which is ours on success.
int Log::lock() {
    std::atomic<int>& writer = arena_.log().writer;
    const int me = arena_.rank() + 1;
    int holder = 0;
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        holder = 0;
        if (writer.compare_exchange_strong(holder, me)) return arena_.rank();
        attempt < LOCK_ATTEMPTS / 2 ? cpu_relax() : static_cast<void>(sched_yield());
    }
    const int rank = holder - 1;
    require(rank >= 0 && rank < arena_.size(), "the log's lock is damaged");
    return arena_.is_gone(rank) && writer.compare_exchange_strong(holder, me) ? arena_.rank()
                                                                              : rank;
}

// Returns a rank that has yet to read what a log ending at `end` overwrites, or NOBODY.
int Log::make_room(uint64_t end, const Ranks& audience) {
    uint64_t oldest = tail();
    for (int rank = 0; rank < arena_.size(); rank++) {
        const Word& cursor = arena_.slot(rank).cursor;
        const bool is_addressed = audience.empty() || audience.has(rank);
        if (is_addressed && end - cursor > LOG_WORDS / 2) arena_.wake_background(rank);
        if (end - cursor > LOG_WORDS && !evict(rank, end - LOG_WORDS)) {
            if (!arena_.is_gone(rank)) return rank;
            arena_.slot(rank).cursor = tail();
        }
        oldest = std::min<uint64_t>(oldest, cursor);
    }
    oldest_cursor_ = oldest;
    return NOBODY;
}

// Moves the rank's cursor as far as its spill allows. Returns whether that is up to `until`.
bool Log::evict(int rank, uint64_t until) {
    Slot& slot = arena_.slot(rank);
    const Ring ring = ring_of(arena_);
    const Ring spill = spill_of(arena_, rank);
    const uint64_t end = tail();
    uint64_t cursor = slot.cursor;
    uint64_t at = cursor;
    while (at < end) {
        const Header header = ring.header(at);
        require(header.is_plausible(), "the log is damaged");
        if (ring.is_for(rank, at, header)) {
            const uint64_t spill_end = slot.spill_tail;
            if (spill_end + header.words() - slot.spill_head > arena_.spill_words()) break;
            for (uint64_t i = 0; i < header.words(); i++)
                spill.set(spill_end + i, ring.get(at + i));
            slot.spill_tail = spill_end + header.words();
        }
        at += header.words();
    }
    while (cursor < at && !slot.cursor.compare_exchange_weak(cursor, at)) cpu_relax();
    if (slot.spill_head != slot.spill_tail) arena_.wake_background(rank);
    return std::max(cursor, at) >= until;
}

bool Log::has_news() const {
    const Slot& slot = arena_.own_slot();
    return slot.cursor != tail() || slot.spill_head != slot.spill_tail;
}

bool Log::take(Record& record, uint64_t end) {
    Slot& slot = arena_.own_slot();
    for (;;) {
        uint64_t cursor = slot.cursor;
        const uint64_t spill_head = slot.spill_head;
        const bool is_spilled = spill_head != slot.spill_tail;
        if (!is_spilled && cursor >= end) return false;
        const Ring ring = is_spilled ? spill_of(arena_, arena_.rank()) : ring_of(arena_);
        const uint64_t at = is_spilled ? spill_head : cursor;
        const Header header = ring.header(at);
        const uint64_t number = ring.get(at + 1);
        const bool is_ours = header.is_plausible() && ring.is_for(arena_.rank(), at, header);
        if (is_ours) ring.read(at + header.body_offset(), header.body_bytes, body_);
        if (is_spilled) {
            slot.spill_head = at + header.words();
        } else if (!slot.cursor.compare_exchange_strong(cursor, at + header.words())) {
            continue;
        }
        require(header.is_plausible() && header.sender < arena_.size(), "the log is damaged");
        if (!is_ours || number <= last_taken_) continue;
        last_taken_ = number;
        record = {header.sender, header.is_last != 0, number, body_};
        return true;
    }
}

}  // namespace hvdbind
