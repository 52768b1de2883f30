"""Sending only the elements that have changed, and the digest that proves that they arrived.

    _history      in the publisher: which elements each version changed
    _sending      reads those elements from the snapshot, and sends them
    _codec        how they travel
    _provenance   in a subscriber: which version each of its arrays holds
    _patching     receives the elements, and writes them
    _digest       the digest of a tree
    _shards       the loops over a shard's elements: in C++ if the host can read it, else
    _programs     in XLA
    _pacing       limits how many of those programs fetches queue on a device

`_protocol/_change_log.py` decides which leaves travel so.
"""
