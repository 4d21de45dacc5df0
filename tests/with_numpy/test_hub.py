"""Only holders of the secret get into the hub."""

import pytest

from hvdbind.common import HorovodInternalError
from hvdbind.hub.client import Connection
from hvdbind.hub.process import HubProcess


def test_a_wrong_secret_is_turned_away_and_takes_no_seat():
    hub = HubProcess(["127.0.0.1"], link_seconds=5)
    try:
        with pytest.raises(HorovodInternalError, match="does not share this job's secret"):
            Connection(hub.address._replace(secret="a guess"), "room", 1, 2, 5)
        first = Connection(hub.address, "room", 0, 2, 5)
        first.send(b"early")
        second = Connection(hub.address, "room", 1, 2, 5)
        assert next(second.records()) == next(first.records()) == (0, b"early")
        assert hub.address.secret not in repr(hub.address)
        first.close()
        second.close()
    finally:
        hub.stop()
