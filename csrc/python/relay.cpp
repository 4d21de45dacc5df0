// hvdbind._native.Relay. Python admits the connections, and the core does the rest.
#include "control/relay_server.h"
#include "python/records.h"
#include "python/types.h"

namespace hvdbind::python {
namespace {

class RelayOwner {
  public:
    explicit RelayOwner(Arguments arguments)
        : server_(place_from(arguments), to_int(arguments[5])) {}

    Ref admit(Arguments arguments) {
        server_.admit(to_int(arguments[0]), to_ranks(arguments[1]), to_string(arguments[2]));
        return none();
    }

    Ref release(Arguments /*arguments*/) { return server_.release(), none(); }

    Ref run(Arguments /*arguments*/) {
        const bool has_ended = without_gil([&] { return server_.run(); });
        return record({{"has_ended", boolean(has_ended)},
                       {"has_met_all", boolean(server_.has_met_all())},
                       {"complaints", to_python(server_.take_complaints())}});
    }

  private:
    static RelayPlace place_from(Arguments arguments) {
        RelayPlace place{to_int(arguments[0]),
                         to_ranks(arguments[1]),
                         to_ranks(arguments[2]),
                         {},
                         to_real(arguments[3])};
        if (arguments[4] != Py_None) place.parent_host = to_string(arguments[4]);
        return place;
    }

    RelayServer server_;
};

}  // namespace

void add_relay(PyObject* module) {
    add_type<RelayOwner>(module, "hvdbind._native.Relay",
                         {
                             define<&RelayOwner::admit>("admit"),
                             define<&RelayOwner::release>("release"),
                             define<&RelayOwner::run>("run"),
                         });
}

}  // namespace hvdbind::python
