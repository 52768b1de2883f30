"""Makes the drawn calls in one process of the group, and has each outcome checked."""

import collections
import contextlib
import dataclasses
import itertools
from unittest import mock

import jax

import jax_xhost
from differential import arguments, checking, drawing, formulas, settings
from differential.calls import brief
from differential.contract import fault_of
from differential.leaves import leaves_of
from harness.member import SECRET
from jax_xhost._publishing._changes import _codec


@dataclasses.dataclass
class Outcome:
    """What one process passed to a call, and what it saw."""

    sends: bool
    receives: bool
    sources: dict = dataclasses.field(default_factory=dict)
    dsts: dict = dataclasses.field(default_factory=dict)
    result: object = None
    error: Exception | None = None
    staged_bytes: int = 0


class Runner:
    """Holds a process's ends of the link, and of publishing in both directions."""

    def __init__(self, me, stack):
        self.me = me
        self.numbers = itertools.count(1)
        self.plain, self.with_history = self._meet(stack, history=0), self._meet(stack, history=2)

    def _meet(self, stack, history):
        """This job's publisher, and its subscriber to the other's."""
        me = self.me
        publisher = jax_xhost.Publisher(f"{me.host}:0", secret=SECRET, history=history)
        addresses = me.gather(stack.enter_context(publisher).address)
        other = addresses[me.size - 1 if me.job == 0 else 0]
        return publisher, stack.enter_context(jax_xhost.Subscriber(other, secret=SECRET))

    def run(self, call):
        dsts = None
        if call.changed_share is not None and not (fault_of(call) or call.template_free):
            earlier = self._run(dataclasses.replace(call, is_earlier=True))
            dsts = formulas.unnest(earlier.result) if earlier.receives else None
        self._run(call, dsts)

    def _run(self, call, dsts=None):
        me, number = self.me, next(self.numbers)
        outcome = Outcome(me.job == call.sending_job, me.job == call.receiving_job, dsts=dsts or {})
        if self._takes_part(call, outcome):
            self._make(call, number, outcome)
            checking.check(call, outcome)
        if call.way == "fetch":
            me.barrier()  # Or the fetch might get the next call's version.
        return outcome

    def _takes_part(self, call, outcome):
        if call.way != "job" or not outcome.sends:
            return call.way != "job"
        # A process that holds no shard may make the call or skip it. It need not see mistakes.
        holders = arguments.sending_processes(call) | arguments.receiving_processes(call)
        return jax.process_index() in holders or (call.values % 2 and not fault_of(call))

    def _make(self, call, number, outcome):
        staged = call.staged[jax.process_index() if call.way == "job" else outcome.receives]
        jax_xhost.configure(staging="always" if staged else "auto")
        if outcome.receives and not outcome.dsts:
            outcome.dsts = arguments.destinations(call)
        if outcome.sends:
            outcome.sources = arguments.sources(call)
        forms = {leaf.destination.form for leaf in leaves_of(call).values()}
        needs_mesh = outcome.receives and "partition spec" in forms
        staged_before = jax_xhost.stats()["staged"] if call.way == "link" else 0
        with settings.applied(call, arguments.destination_mesh(call) if needs_mesh else None):
            try:
                outcome.result = self._call(call, number, outcome)
            except Exception as error:
                outcome.error = error
        if call.way == "link":
            outcome.staged_bytes = jax_xhost.stats()["staged"] - staged_before

    def _call(self, call, number, outcome):
        read, read_axis = arguments.index_and_axis(call, "read")
        written, written_axis = arguments.index_and_axis(call, "written")
        arrays = formulas.nest(outcome.sources)
        dsts = arguments.destination_tree(call, outcome.dsts) if outcome.receives else None
        publisher, subscriber = self.plain if call.changed_share is None else self.with_history
        options = {} if call.budget is None else {"budget": call.budget}
        if outcome.sends:
            options |= arguments.conversion_options(call)
        if call.way != "fetch":
            # A mistake may fail its channel for good, so it gets one of its own.
            options["tag"] = f"call {number}" if fault_of(call) else "tag" if call.tagged else None
            if outcome.receives:
                options["accumulate"] = call.accumulate

        if call.way == "job":
            transfer = jax_xhost.start_transfer(
                arrays, dsts, src_index=read, dst_index=written, axis=read_axis, **options
            )
        elif call.way == "link" and outcome.sends:
            transfer = self.me.link.send(arrays, index=read, axis=read_axis, **options)
        elif call.way == "link" and call.template_free:
            transfer = self.me.link.receive(sharding=lambda path, _: outcome.dsts[path], **options)
        elif call.way == "link":
            transfer = self.me.link.receive(dsts, index=written, axis=written_axis, **options)
        elif outcome.sends:
            publisher.publish(arrays, version=number, memory=call.snapshot_memory, **options)
            transfer = None
        elif call.template_free:
            transfer = subscriber.fetch(
                sharding=lambda path, _: outcome.dsts[path], at_least=number, **options
            )
        else:
            transfer = subscriber.fetch(
                dsts, at_least=number, index=read, axis=read_axis, **options
            )
        arguments.spoil(call, outcome.sources, [read, written])
        if transfer is None:
            return None
        if call.awaited:
            return transfer.future().result()
        transfer.wait()
        return transfer.result()


def run_sequences(me, seeds):
    """Makes the calls of these seeds.

    Returns how many there were of each way and outcome, and in how many this process got changes.
    """
    tally, patched = collections.Counter(), 0
    with contextlib.ExitStack() as stack:
        locate = stack.enter_context(mock.patch.object(_codec, "locate", wraps=_codec.locate))
        runner = Runner(me, stack)
        for seed in seeds:
            history = []
            for name, call in drawing.sequence(seed):
                history.append((name, call))
                try:
                    runner.run(call)
                except Exception as error:
                    error.add_note(_report(seed, history))
                    raise
                fault = fault_of(call)
                tally[call.way, "refused" if fault else "delivered"] += 1
                patched += locate.called
                locate.reset_mock()
            me.barrier()
    return tally, patched


def _report(seed, history):
    lines = [f"This was call {len(history)} of seed {seed}. To make that seed's calls alone:"]
    lines.append(f"    make test-differential SEED={seed} CALLS=1")
    for number, (name, call) in list(enumerate(history, 1))[-2:]:
        lines.append(f"Call {number} ({name}): {brief(call)}")
    return "\n".join(lines)
