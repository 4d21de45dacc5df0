"""hvdbind's own engine: matching by name, fusion, join and stall reports over a transport."""
