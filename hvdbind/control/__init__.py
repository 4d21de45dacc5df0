"""The processes that a job across hosts has beside its ranks: the coordinator and the relays."""
