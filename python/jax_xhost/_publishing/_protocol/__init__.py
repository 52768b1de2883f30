"""The rules of publishing. Nothing here opens a socket, starts a thread or reads a clock.

    Coordinator   in the publisher's process 0: who reads which snapshot, and from where
    FetchLeader   in a subscriber's process 0: when a fetch asks, starts again and ends
    Member        in every process of both: sends and receives what those two tell it to

Each takes messages and the time, and appends the messages that it sends to its `outbox`. So
tests/harness/simulation.py can run them under schedules of crashes and delays.
"""
