"""`Limits.token_checks`: bad tokens and a slow `verify` cost a known caller nothing."""

import asyncio
import threading
from collections import Counter

import pytest
from support.callers import bearer, forget_warnings, guarded, knock

from simple_mcp import BearerAuth, Limits, User

CHECKS = "simple_mcp.transports.checks"


class Gate:
    """An endpoint whose plain `verify` holds a token until it is let go.

    A token is `subject-anything`, and the subjects in `refused` are refused.
    """

    def __init__(self, **limits):
        self.app = guarded(BearerAuth(self.verify), Limits(**limits))
        self.refused = {"bad"}
        self.held = {}
        self._entered = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def verify(self, token):
        if release := self.held.get(token):
            self._loop.call_soon_threadsafe(self._entered.put_nowait, token)
            assert release.wait(60)
        subject = token.partition("-")[0]
        return subject not in self.refused and User(subject)

    async def status(self, token):
        return (await knock(self.app, bearer(token))).status_code

    async def send(self, tokens):
        """Start a request for each token, which `verify` will hold."""
        self.held.update({token: threading.Event() for token in tokens if token not in self.held})
        requests = [asyncio.create_task(self.status(token)) for token in tokens]
        await asyncio.sleep(0)  # Each reaches the endpoint,
        await asyncio.sleep(0)  # and then starts its check or waits.
        return requests

    async def entered(self, count=1):
        return [await self._entered.get() for _ in range(count)]

    def let_go(self, *tokens):
        for token in tokens or list(self.held):
            self.held.pop(token).set()


def bad(count):
    return [f"bad-{number}" for number in range(count)]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(f"{CHECKS}.WAIT_SECONDS", 60)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(f"{CHECKS}.WAIT_SECONDS", 0)


@pytest.mark.parametrize("tokens", [["one"] * 500, [f"caller{number}" for number in range(500)]])
async def test_500_first_calls_are_checked_at_once(tokens, impatient):
    gate = Gate()
    requests = await gate.send(tokens)
    await gate.entered(500)
    gate.let_go()
    assert await asyncio.gather(*requests) == [200] * 500


async def test_3000_bad_tokens_take_neither_all_threads_nor_a_known_callers_place(caplog):
    gate, threads = Gate(), threading.active_count()
    assert await gate.status("good") == 200
    forget_warnings(caplog)
    flood = await gate.send(bad(3000))
    await gate.entered(768)
    assert await gate.status("good") == 200
    assert Counter(await asyncio.gather(*flood[768:])) == {503: 2232}
    assert await gate.status("good") == 200
    assert threading.active_count() - threads < 800
    assert 0 < caplog.text.count("Limits.token_checks") < 10
    gate.let_go()
    assert Counter(await asyncio.gather(*flood[:768])) == {401: 768}
    assert await gate.status("newcomer") == 200


async def test_a_refusal_names_its_limit_and_is_no_challenge(impatient):
    entered, release = asyncio.Event(), asyncio.Event()

    async def verify(token):
        entered.set()
        await release.wait()
        return User(token)

    app = guarded(BearerAuth(verify), Limits(token_checks=1))
    first = asyncio.create_task(knock(app, bearer("first")))
    await entered.wait()
    refused = await knock(app, bearer("second"))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "the limit of 1 (Limits.token_checks)" in refused.text
    assert "www-authenticate" not in refused.headers
    release.set()
    assert (await first).status_code == 200


@pytest.mark.parametrize("is_known", [True, False])
async def test_a_burst_of_good_tokens_waits_for_as_long_as_they_pass(is_known, monkeypatch):
    """Time passes only in turns of the loop here, of which each wait is a few."""
    monkeypatch.setattr(f"{CHECKS}.WAIT_SECONDS", 0)

    async def verify(token):
        await asyncio.sleep(0)
        return User(token)

    app = guarded(BearerAuth(verify), Limits(token_checks=8))
    if is_known:
        await knock(app, bearer("one"))
    burst = await asyncio.gather(*(knock(app, bearer("one")) for _ in range(40)))
    assert {response.status_code for response in burst} == {200}


async def test_a_first_token_goes_ahead_of_a_burst_that_waits(patient):
    gate = Gate(token_checks=4)
    flood = await gate.send(bad(50))
    (newcomer,) = await gate.send(["newcomer"])
    gate.let_go((await gate.entered(3))[0])
    assert await gate.entered() == ["newcomer"]
    gate.let_go()
    assert await newcomer == 200
    assert await asyncio.gather(*flood) == [401] * 50


async def test_known_callers_take_turns_in_the_room_that_a_flood_leaves(patient):
    gate, known = Gate(token_checks=4), ["a", "b", "c"]
    assert [await gate.status(token) for token in known] == [200] * 3
    flood = await gate.send(bad(50))
    requests = await gate.send(known * 10)
    gate.let_go(*known)
    assert await asyncio.gather(*requests) == [200] * 30
    gate.let_go()
    assert await asyncio.gather(*flood) == [401] * 50


async def test_one_known_subject_leaves_room_for_others(impatient):
    gate, tokens = Gate(token_checks=4), [f"greedy-{number}" for number in range(4)]
    assert [await gate.status(token) for token in tokens] == [200] * 4
    requests = await gate.send(tokens)
    assert await requests.pop() == 503
    assert await gate.status("newcomer") == 200
    gate.let_go()
    assert await asyncio.gather(*requests) == [200] * 3


async def test_revoked_and_long_unused_tokens_are_strangers_again(impatient, monkeypatch):
    monkeypatch.setattr(f"{CHECKS}.KNOWN_TOKENS", 3)
    gate = Gate(token_checks=4)
    for token in ("steady", "unused", "revoked", "steady", "recent"):
        assert await gate.status(token) == 200
    gate.refused.add("revoked")
    assert await gate.status("revoked") == 401
    flood = await gate.send(bad(3))
    for token, status in {"steady": 200, "recent": 200, "unused": 503, "revoked": 503}.items():
        assert await gate.status(token) == status
    gate.let_go()
    await asyncio.gather(*flood)


async def test_the_thread_of_a_cancelled_request_keeps_its_place(monkeypatch, impatient):
    gate = Gate(token_checks=1)
    (request,) = await gate.send(["bad"])
    await gate.entered()
    request.cancel()
    assert await gate.status("good") == 503
    monkeypatch.setattr(f"{CHECKS}.WAIT_SECONDS", 60)
    gate.let_go()
    assert await gate.status("good") == 200


@pytest.mark.parametrize("when", ["while it waits", "as it is admitted"])
async def test_a_cancelled_wait_keeps_no_place(when, patient):
    release = asyncio.Event()

    async def verify(token):
        await release.wait()
        if token == "first":
            second.cancel()
        return User(token)

    app = guarded(BearerAuth(verify), Limits(token_checks=1))
    first, second = (asyncio.create_task(knock(app, bearer(one))) for one in ("first", "second"))
    await asyncio.sleep(0)
    if when == "while it waits":
        second.cancel()
        await asyncio.wait([second])
    release.set()
    assert (await first).status_code == 200
    assert (await knock(app, bearer("third"))).status_code == 200
    assert second.cancelled()
