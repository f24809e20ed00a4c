"""What `api/connections.py` assumes of h11's and uvicorn's private state. Run these before you raise either's bound."""

import asyncio
import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import h11
import pytest
import uvicorn
from h11._readers import ContentLengthReader
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

GET = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"
PUT = b"PUT / HTTP/1.1\r\nHost: h\r\nContent-Length: 10\r\n\r\n"
START = {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"10")]}


def after(received):
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(received)
    while connection.next_event() not in (h11.NEED_DATA, h11.PAUSED):
        pass
    return connection


def test_h11_skips_the_bytes_that_are_taken_from_its_readers_count():
    connection = after(PUT + b"ab")
    assert isinstance(connection._reader, ContentLengthReader)
    assert (connection._reader._remaining, connection.trailing_data[0]) == (8, b"")
    connection._reader._remaining -= 7
    connection.receive_data(b"z" + GET)
    assert [connection.next_event(), connection.next_event()] == [h11.Data(b"z"), h11.EndOfMessage()]
    assert connection.trailing_data[0] == GET


@pytest.mark.parametrize("received", [GET[:5], PUT + bytes(10), GET[:-2] + b"Transfer-Encoding: chunked\r\n\r\n"])
def test_h11_has_that_reader_only_within_a_body_of_known_length(received):
    assert not isinstance(after(received)._reader, ContentLengthReader)


def test_h11_only_counts_what_is_passed_through():
    connection, data = after(GET), range(10)
    connection.send(h11.Response(status_code=200, headers=START["headers"]))
    assert connection.send_with_data_passthrough(h11.Data(data)) == [data]
    assert connection.send(h11.EndOfMessage()) == b""


@contextlib.asynccontextmanager
async def serving(received):
    """Yields uvicorn's own protocol, and the arguments of the application, which returns when the block ends."""
    called, done = asyncio.Future(), asyncio.Event()

    async def application(scope, receive, send):
        called.set_result(SimpleNamespace(scope=scope, receive=receive, send=send))
        await done.wait()

    config = uvicorn.Config(application, log_config=None, proxy_headers=False, ws="none")
    protocol = H11Protocol(config, ServerState(), {})
    protocol.app_state = {"own": protocol}
    protocol.connection_made(mock.Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False}))
    assert protocol.cycle is None
    protocol.data_received(received)
    yield protocol, await called
    done.set()
    await asyncio.gather(*protocol.tasks)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_uvicorn_hands_the_protocols_state_to_a_request():
    async with serving(GET) as (protocol, request):
        assert request.scope["state"]["own"] is protocol


@pytest.mark.anyio
async def test_uvicorn_hands_a_body_that_is_put_into_its_cycle_on_uncopied_and_reads_again():
    async with serving(PUT) as (protocol, request):
        assert not protocol.cycle.body
        protocol.cycle.body = data = bytes(4)
        protocol.flow.pause_reading()
        protocol.cycle.message_event.set()
        protocol.transport.pause_reading.assert_called_once()
        message = await request.receive()
        assert (message["body"] is data, message["more_body"], bool(protocol.cycle.body)) == (True, True, False)
        protocol.transport.resume_reading.assert_called_once()

        protocol.cycle.body = b"ab"  # what h11 reads next is added to it
        protocol.data_received(b"cd")
        assert (await request.receive())["body"] == b"abcd"


@pytest.mark.anyio
async def test_uvicorn_drops_the_rest_of_an_answer_in_silence_once_its_cycle_is_disconnected(caplog):
    async with serving(GET) as (protocol, request):
        await request.send(START)
        protocol.transport.write.reset_mock()
        protocol.cycle.disconnected = True
        await request.send({"type": "http.response.body", "body": b"short"})
        protocol.transport.write.assert_not_called()
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


@pytest.mark.anyio
async def test_uvicorn_ends_an_answer_whose_body_went_past_it_and_tells_the_protocol():
    with mock.patch.object(H11Protocol, "on_response_complete") as told:
        async with serving(GET) as (protocol, request):
            await request.send(START)
            protocol.conn.send_with_data_passthrough(h11.Data(range(10)))
            assert (protocol.cycle.response_complete, told.call_count) == (False, 0)
            await request.send({"type": "http.response.body"})
            assert (protocol.cycle.response_complete, told.call_count) == (True, 1)


@pytest.mark.anyio
@pytest.mark.parametrize("end", [H11Protocol.resume_writing, lambda protocol: protocol.connection_lost(None)])
async def test_a_drain_lasts_until_the_transport_has_room_or_is_lost(end):
    async with serving(GET) as (protocol, _):
        protocol.pause_writing()
        drain = asyncio.create_task(protocol.flow.drain())
        await asyncio.sleep(0)
        assert (protocol.flow.write_paused, drain.done()) == (True, False)
        end(protocol)
        assert not protocol.flow.write_paused
        await drain
