"""What holds for every test."""

import signal

import pytest

from legato.lowerings import registry


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and child processes inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def users_lowerings_are_forgotten():
    """While there is one, no plan is stored, so it would change the tests that come after."""
    yield
    if registry.has_user_rules():
        for rules in registry._rules.values():
            rules[:] = [rule for rule in rules if rule.priority != registry._USER]
