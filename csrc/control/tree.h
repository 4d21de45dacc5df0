// What all who take part in the tree of relays must agree on.
//
// The hosts are numbered in the order of their first ranks, and form a heap. A sum that may be made
// in parts is always made along that heap: a host's value is the fold of its own ranks' tensors, in
// order, and then of its children's values, in order. Relays and transfers both keep to this, so
// the bits of a sum do not depend on which of them has made it.
#pragma once

#include <cstddef>

namespace hvdbind {

constexpr int FAN_OUT = 4;
constexpr size_t TREE_PAYLOAD_BYTES = 64 << 10;  // that any link carries for one op
constexpr int SILENT_TICKS = 4;                  // after which a relay counts as stopped

constexpr int parent_of(int host) { return (host - 1) / FAN_OUT; }

}  // namespace hvdbind
