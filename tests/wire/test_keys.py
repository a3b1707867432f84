import shutil

import pytest

from support.serving import PATIENCE_S, running
from twoam import Command
from twoam.errors import InputError
from twoam.wire import Client, Server, Unreachable
from twoam.wire.address import Address
from twoam_runtime import serve
from twoam_runtime.cli.keys import main


@pytest.fixture
def keys(tmp_path):
    assert main([str(tmp_path / "keys")]) == 0
    return tmp_path / "keys"


def call(address, keys, timeout_s=PATIENCE_S):
    with Client(address, Command, keys=keys) as client:
        return client.call(Command("hello"), timeout_s)


def test_secrets_are_private_and_never_overwritten(keys, capsys):
    before = {path.name: path.read_bytes() for path in keys.iterdir()}
    assert set(before) == {"server.key", "server.key_secret", "client.key", "client.key_secret", "token"}
    assert all(path.stat().st_mode & 0o077 == 0 for path in [keys, keys / "token", *keys.glob("*_secret")])
    assert main([str(keys)]) == 1 and "never overwritten" in capsys.readouterr().err
    assert before == {path.name: path.read_bytes() for path in keys.iterdir()}


def test_only_a_known_key_gets_anything(keys, tmp_path):
    stranger, heard = tmp_path / "stranger", []
    main([str(stranger)])
    with running(Server("tcp://127.0.0.1:0", Command, keys=keys), lambda c: heard.append(c) or c) as address:
        with pytest.raises(Unreachable, match=r"refused.*keys"):
            call(address, None)
        with pytest.raises(Unreachable, match="keys"):
            call(address, stranger, 0.5)
        shutil.copy(keys / "server.key", stranger)  # Knowing the server's public key is not enough.
        with pytest.raises(Unreachable, match="refused"):
            call(address, stranger)
        assert not heard
        assert call(address, keys) == Command("hello")


def test_a_client_with_keys_does_not_fall_back_to_a_server_without(keys):
    with (
        running(Server("tcp://127.0.0.1:0", Command), lambda c: c) as address,
        pytest.raises(Unreachable, match="keys"),
    ):
        call(address, keys, 0.5)


def test_each_side_needs_only_its_own_secret_however_the_files_were_saved(keys, tmp_path):
    client = shutil.copytree(keys, tmp_path / "client")
    (client / "server.key_secret").unlink()
    (keys / "client.key_secret").unlink()
    for path in [*keys.iterdir(), *client.iterdir()]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with running(Server("tcp://127.0.0.1:0", Command, keys=keys), lambda c: c) as address:
        assert call(address, client) == Command("hello")


@pytest.mark.parametrize("name", ["server.key_secret", "client.key"])
@pytest.mark.parametrize("content", [None, b"", b'public-key = "short"\n', b'public-key = "' + b"\xff" * 40 + b'"\n'])
def test_a_missing_or_damaged_key_is_named(keys, name, content):
    (keys / name).unlink() if content is None else (keys / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        Server("tcp://127.0.0.1:0", Command, keys=keys)


@pytest.mark.parametrize(
    ("text", "local"),
    [
        *((f"tcp://{host}:1", True) for host in ["127.0.0.1", "127.8.0.1", "LocalHost", "[::1]"]),
        *((f"tcp://{host}:1", False) for host in ["*", "0.0.0.0", "[::]", "eth0", "127.0.0.1.example", "10.0.0.2"]),
        ("ipc:///run/policy", True),
    ],
)
def test_what_counts_as_loopback(text, local):
    assert Address.parse(text, "tcp", "ipc").is_local == local


@pytest.mark.parametrize("protocol", serve.DEFAULT_ADDRESS)
def test_no_server_binds_beyond_loopback_without_keys(protocol):
    with pytest.raises(InputError, match="twoam-keys"):
        serve.bind(protocol, "tcp://0.0.0.0:0")


def test_no_client_connects_beyond_loopback_without_keys(monkeypatch):
    monkeypatch.setattr(Client, "_open", lambda _: pytest.fail("it tried to connect"))
    with pytest.raises(InputError, match="twoam-keys"):
        Client("tcp://robot.invalid:5555", Command)
