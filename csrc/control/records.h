// What ranks tell the matcher, what it answers, and the form of both as bytes.
//
// Where a set of ranks goes to other processes, an empty one stands for all of them. So a record
// has the same size in a job of any size. Each `take` checks lengths and ranges, and throws
// BadRecord. No record is thread-safe.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/kernels.h"
#include "base/ranks.h"

namespace hvdbind {

// clang-format off
enum class Kind : uint8_t {
    allreduce, reduce, reducescatter, broadcast, allgather, gather, alltoall, scatter, send,
    barrier, join, change_of_sets, explanation,
    unnamed,  // the scope of all unnamed ops, so that ranks which call different ones are told so
    last = unnamed
};

inline constexpr std::array KIND_NAMES{
    "allreduce", "reduce", "reducescatter", "broadcast", "allgather", "gather", "alltoall",
    "scatter", "send", "barrier", "join", "change of process sets", "explanation", "op"};
// clang-format on

// What ops are matched by: the members, a scope, which is a Kind, and a name. As bytes they stand
// in that order. A rank has at most one request under a key at a time.
struct Key {
    View members;  // as `Ranks::put` writes them
    Kind scope;
    View name;

    explicit Key(View bytes);
    Ranks ranks() const;

    // The name follows.
    static void put_prefix(Bytes& out, const Ranks& members, Kind scope);
};

// A digest of all that the members must agree on.
using PlanId = std::array<char, 16>;

// An op has a flag if any member's request has it.
enum Flag : uint8_t {
    MARKED = 1,         // for the framework, such as that an input wants a gradient
    ASSISTED = 2,       // only Python can reach the tensors, as on a GPU
    SHARES_MEMORY = 4,  // with an earlier op of the set that writes there too
    REFUSED = 8,        // the sender could not submit the op, for the reason in `text`
    OVERTAKES = 16,     // an earlier op of the set, which the sender has yet to post
};

// Bytes that belong to one rank. A request's shares and its data are each a run of these, so
// merging requests is appending. Each is padded, which keeps the data aligned for the kernels.
struct Parcel {
    int rank = NOBODY;
    View bytes;

    // Returns the place for the bytes.
    static char* put(Bytes& out, int rank, size_t bytes);
    static Parcel take(Reader& in);
};

template <class Visit>
void for_each_parcel(View parcels, Visit visit) {
    for (Reader in(parcels); !in.at_end();) visit(Parcel::take(in));
}

enum class Event : uint8_t {
    request,
    withdrawal,  // the program has abandoned the op under `key`
    caught_up,   // the op under `key` no longer overtakes any
    unshared,    // the earlier ops whose memory it shared have ended
    departure,   // `text` is a Fault
    waiting,     // `text` is a Waiting
    note,        // `text` is for every rank to read
    last = note
};

// One rank has submitted an op or, if a relay has merged their requests, several have. The other
// events use only `key` and `text`. It refers to bytes that it does not own.
struct Request {
    Event event = Event::request;
    Kind kind = Kind::barrier;
    uint8_t flags = 0;
    bool is_combinable = false;  // relays may reduce its data, by `dtype` and `op`
    Dtype dtype = Dtype::uint8;
    ReduceOp op = ReduceOp::sum;
    uint32_t carried = 0;  // the number of ranks whose tensors `data` stands for
    uint32_t sharers = 0;  // the number of ranks on which it shares memory
    PlanId plan{};
    View key;
    View shares;  // what the other members must know, such as each one's rows
    View data;    // small tensors, which then need no transfer
    View text;

    void put(Bytes& out) const;
    static Request take(Reader& in);
};

enum class Cause : uint8_t {
    // An op has failed, and the job goes on.
    refused,      // by `rank`, for the reason in `text`
    interrupted,  // on `rank`
    joined,       // `ranks` have joined, and this kind of op needs them
    deadlock,     // each of `parts` is a `rank` at `text`, waiting for `ranks` in `title`
    mismatch,     // each of `parts` has the `ranks` of one plan, with its signature in `text`
    unexplained,  // a mismatch, whose signatures could not be exchanged because of `parts`
    // It needs `rank`, which has left together with `ranks`.
    shut_down,
    died,
    behind_lost_relay,  // `text` is the relay's host
    // This rank has left the job.
    left,              // `text` says why, as a whole message
    error,             // `text` is the cause alone
    relay_ended,       // `text` is its host
    link_dead,         // likewise
    lost_in_transfer,  // `rank` was
    closing,           // it had no more time to wait for `rank`
    resized,           // a tensor of an op was, whose kind is `title` and whose name is `text`
    bad_record,        // `text` says what was wrong with it
    last = bad_record
};

// clang-format off
inline constexpr std::array CAUSE_NAMES{
    "refused", "interrupted", "joined", "deadlock", "mismatch", "unexplained",
    "shut down", "died", "behind a lost relay",
    "left", "error", "relay ended", "link dead", "lost in transfer", "closing", "resized",
    "bad record"};
// clang-format on

// Why something has failed. Python puts it into words.
struct Fault {
    Cause cause = Cause::error;
    int rank = NOBODY;
    Ranks ranks{};
    std::string text{};
    std::string title{};
    std::vector<Fault> parts{};

    static Fault saying(Cause cause, View text) { return {cause, NOBODY, {}, std::string(text)}; }

    Bytes bytes() const;
    static Fault take(View bytes);
};

// The sender has waited long at a line of its program, or no longer does if `site` is empty.
struct Waiting {
    std::string site;
    std::string title;  // of the op that blocks all of the program, if one does
    std::string key;    // of that op
    // What a matcher knew of that op. control/deadlocks.h explains them.
    uint64_t arrival = 0;
    uint64_t as_of = 0;
    uint64_t last_request = 0;
    Ranks missing;

    Bytes bytes() const;
    static Waiting take(View bytes);
};

// A batch's place in the one order in which all ranks make their transfers. Both parts are numbers
// of events: the one that made the batch ready, and the turn of its first op.
struct Serial {
    uint64_t event = 0;
    uint64_t op = 0;

    bool operator==(const Serial& other) const { return event == other.event && op == other.op; }
};

enum class Verdict : uint8_t {
    transfer,   // the members move the data
    carried,    // all of the data is in the response
    fault,      // `detail` is a Fault
    departure,  // `detail` is a Fault. This and the next go to every rank, and have no key
    note,       // `detail` is its text
    last = note
};

// Responses with one serial form a batch, which may be fused. They all have the same ranks present.
struct Response {
    Verdict verdict = Verdict::transfer;
    uint8_t flags = 0;
    int last_rank = 0;  // the one whose request came last
    Serial serial;
    Ranks present;
    Bytes key;
    Bytes shares;
    Bytes data;
    Bytes detail;

    bool is_for_an_op() const { return verdict < Verdict::departure; }
    bool concerns(int rank) const { return present.empty() || present.has(rank); }

    void put(Bytes& out) const;
    void take(Reader& in);
};

// A queue that reuses its records' memory. Adding one moves none of the others.
class Responses {
  public:
    size_t size() const { return end_ - first_; }
    Response& operator[](size_t index) { return *records_[first_ + index]; }

    // Its bytes are empty, and the caller sets its other fields.
    Response& add();
    void drop_front(size_t count);

  private:
    std::vector<std::unique_ptr<Response>> records_;
    size_t first_ = 0;
    size_t end_ = 0;
};

// An op that some of its members have yet to request.
struct Pending {
    uint64_t arrival = 0;  // which tells apart the uses of one key
    Ranks present;
    Ranks missing;
    double seconds = 0;  // for which it is known to have waited
};

using RanksByText = std::map<std::string, Ranks>;

// What a rank needs in order to explain a wait.
struct Status {
    std::map<std::string, Pending, std::less<>> pending;  // by key
    RanksByText call_sites;                               // with the ranks that wait long at each
    RanksByText silent;  // the hosts of silent relays, with the ranks that depend on each

    // Without this, the next op under the same key would seem to have waited as long.
    void forget(const Response& response);

    void put(Bytes& out) const;
    static Status take(Reader& in);
};

}  // namespace hvdbind
