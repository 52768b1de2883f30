"""Draws whole calls at random, makes them in real processes, and compares with NumPy and jax.jit.

A seed gives one sequence of calls, each a near miss of an earlier one, so that whatever the library
remembers from call to call is put to the test. Every process draws the same sequence for itself.

    calls.py       A call as plain data
    drawing.py     Sequences of calls, and the changes that lead from one call to the next
    formulas.py    The generated `convert` functions
    leaves.py      The type of each leaf that a call sends, and of its destination
    contract.py    Which calls are errors, which error each end gets, and which calls are not drawn
    values.py      The values that go in, and the values that must come out
    arguments.py   The real arrays, trees and indices of a call
    settings.py    The JAX settings under which a call is made
    running.py     Makes a call inside a job, on a link, or by publishing and fetching
    checking.py    Compares what a process saw with the prediction

To add a feature, give it a field in calls.py and a change in drawing.py, and pass it to the library
in arguments.py or running.py. If it affects the outcome, add its rule to contract.py or values.py.
"""
