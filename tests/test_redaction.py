"""What is hidden, and what must stay readable."""

import pytest

from crosscard.redaction import Secrets, hide
from tests.commands import crosscard
from tests.ports import free_port


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://me:pw@host:8000/v1 now", "at http://me:***@host:8000/v1 now"),
        ("http://me:p/w@#1@one,https://:word@two", "http://me:***@one,https://:***@two"),
        ("GET /x?a=1&access_token=abc123xyz&b=2", "GET /x?a=1&access_token=***&b=2"),
        ("{'api_key': ['k3y-k3y'], 'port': 8000}", "{'api_key': ['***'], 'port': 8000}"),
        ("Authorization: Bearer abc.def-123", "Authorization: Bearer ***"),
        ("HF_TOKEN=hf_abcdefghijklmnopqrst!", "HF_TOKEN=***"),
        ("401 for hf_abcdefghijklmnopqrst.", "401 for ***."),
    ],
)
def test_a_secret_shows_by_its_shape(text, shown):
    assert Secrets().hide(text) == shown


def test_a_trainers_own_words_stay():
    command = "train --max-tokens 512 --eos_token END --tokenizer gpt2 --input_key prompt --use_auth_token True"
    environ = {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/run/hf-token", "SORT_KEY": "loss"}
    environ |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "SSH_AUTH_SOCK": "/run/agent", "GIT_AUTHOR_NAME": "Somebody"}
    text = f"""{command} {environ} hf_hub_download() {{"token": "because"}} decoded_token='x1y2z3' the bearer of news
    export CROSSCARD_TOKEN=$(openssl rand -hex 32)
    as a bearer token, at http://host:8000/@me or http://[::1]:80/a@b from image:v1@sha256:00"""
    assert Secrets.of([command, "image:v1@sha256:00"], environ).hide(text) == text


def test_a_short_secret_is_hidden_only_as_a_word():
    assert Secrets(["x"]).hide("max 'api_key': ['x']") == "max 'api_key': ['***']"


def test_a_process_hides_what_its_own_arguments_and_environment_hold(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--hub_token", "first"])
    monkeypatch.setenv("CROSSCARD_TOKEN", "second\n")
    assert hide("first, second, third") == "***, ***, third"


@pytest.mark.parametrize("url", ["http://me:s3cret@127.0.0.1:{}", "me:s3cret@127.0.0.1:{}0000", "ftp://me:s3cret@x"])
def test_no_error_shows_a_urls_password(url, monkeypatch):
    url = url.format(free_port())
    ended = [crosscard("status", "--server", url)]
    monkeypatch.setenv("CROSSCARD_SERVER_URL", url)
    for status, _, error in *ended, crosscard("status"):
        assert (status, "s3cret" in error) == (2, False)
