import pytest

from crosscard import UsageError
from crosscard.cards import Card, Inventory
from crosscard.placement.host import Host
from crosscard.placement.names import Layout, Transport
from crosscard.placement.plan import Choice, default_choice, plan
from crosscard.placement.request import read_request
from crosscard.placement.server import EXTENSION
from crosscard.placement.sharing import fit_cards
from crosscard.placement.vllm_install import VllmInstall

MASK = "ZE_AFFINITY_MASK"
OFFSET = "VLLM_XPU_DEVICE_OFFSET"
SERVE = "vllm serve M"
CURRENT = VllmInstall("0.31.0", has_transfer_api=True, has_plugin=True)
OLD = VllmInstall("0.14.1.dev0+xpu", has_transfer_api=False, has_plugin=True)
INTELS = VllmInstall("0.21.1.dev0+gad7125a43.xpu", has_transfer_api=False, has_plugin=True)
A770 = "Intel(R) Arc(TM) A770 Graphics"
BACKEND = '{"backend": "crosscard"}'


def planned(
    server=SERVE,
    server_cards=None,
    trainer="python t.py",
    trainer_cards=None,
    *,
    device="xpu",
    visible="0123",
    environ=None,
    install=CURRENT,
    choice=None,
    name="B580",
    **options,
):
    environ = {"PYTHONUNBUFFERED": "1"} | (environ or {})
    cards = tuple(Card(int(n), name, n, device=device, index=at, mask_entry=n) for at, n in enumerate(visible))
    inventory = None if device == "cpu" else Inventory(device, cards, env=environ)
    servers = [server] if isinstance(server, str) else server
    request = read_request(trainer, trainer_cards, servers, [server_cards] if server_cards else [], **options)
    installs = {role.name: install for role in (*request.servers, *request.services)}
    host = Host(environ, inventory, "/tmp/private", installs, sglang=installs, new_key="a-new-key")
    return plan(fit_cards(request, host), host, choice or default_choice(request))


def added(server=SERVE, **options):
    return " ".join(planned(server, **options).roles["server"].command).removeprefix(server.replace("'", "")).strip()


def test_the_whole_default_plan():
    result = planned()
    assert (result.layout, result.transport, result.folder, result.notes) == ("mask", "shm", "/tmp/private", ())
    server, trainer = result.roles["server"], result.roles["trainer"]
    assert server.env == {MASK: "1", "CROSSCARD_ADDRESS": "/tmp/private/sync"}
    assert server.command == (
        *("vllm", "serve", "M", "--host", "127.0.0.1", "--weight-transfer-config", BACKEND),
        *("--logprobs-mode", "processed_logprobs", "--max-logprobs", "-1", "--enable-scale-out"),
    )
    assert trainer.command == ("python", "t.py")
    assert trainer.env == {
        MASK: "0",
        "CROSSCARD_ADDRESS": "/tmp/private/sync",
        "CROSSCARD_SERVER_URL": "http://127.0.0.1:8000",
        "CROSSCARD_TRANSPORT": "shm",
    }


@pytest.mark.parametrize(("text", "cards"), [("3", (3,)), ("3,1", (1, 3)), (" 1, 2,", (1, 2)), ("1-3", (1, 2, 3))])
def test_cards_as_typed(text, cards):
    assert planned(server_cards=text).roles["server"].cards == cards


def test_cards_left_out_are_the_lowest_free_ones():
    roles = planned(f"{SERVE} -tp 2", trainer_cards="1").roles
    assert (roles["server"].env[MASK], roles["trainer"].env[MASK]) == ("0,2", "1")


def test_cards_count_within_the_mask_and_stale_variables_go():
    environ = {MASK: "4,5,7", "ONEAPI_DEVICE_SELECTOR": "level_zero:1,2", OFFSET: "1"}
    env = planned(visible="57", environ=environ).roles["server"].env
    assert (env[MASK], env["ONEAPI_DEVICE_SELECTOR"], env[OFFSET]) == ("7", None, None)


def test_a_command_may_set_what_does_not_move_it():
    typed = f"{MASK}=1 ONEAPI_DEVICE_SELECTOR=level_zero:gpu CUDA_VISIBLE_DEVICES= VLLM_SERVER_DEV_MODE=1"
    assert planned(f"{typed} {SERVE}").roles["server"].env[MASK] == "1"


def test_index_sets_no_mask():
    roles = planned(f"{SERVE} -tp 2", "2,3", trainer_cards="0,1", layout=Layout.INDEX).roles
    assert (roles["server"].env[OFFSET], roles["trainer"].env["CROSSCARD_TRAINER_CARDS"]) == ("2", "2")
    assert not any(MASK in role.env for role in roles.values())


def test_index_on_cuda_shows_every_card_with_the_servers_first():
    roles = planned(server_cards="2", device="cuda", visible="7531", layout=Layout.INDEX).roles
    assert roles["server"].env["CUDA_VISIBLE_DEVICES"] == "3,7,5,1"
    assert "CUDA_VISIBLE_DEVICES" not in roles["trainer"].env


def test_index_cannot_reach_a_card_of_another_family():
    cards = tuple(Card(at, "Arc", str(at), index=at, mask_entry=str(at), family=at) for at in range(2))
    host = Host({}, Inventory("xpu", cards), "/tmp/private")
    request = read_request("python t.py", None, [SERVE], layout=Layout.INDEX)
    with pytest.raises(UsageError, match="cannot reach xpu:1"):
        plan(request, host, default_choice(request))


def test_worker_mask_shows_no_server_process_two_cards():
    env = planned(f"{SERVE} -tp 2", visible="246", layout=Layout.WORKER_MASK).roles["server"].env
    assert (env[MASK], env["CROSSCARD_WORKER_MASKS"]) == ("4", "4,6")


def test_xccl_takes_index_unless_masks_are_known_to_work():
    assert planned(transport=Transport.XCCL).layout == "index"
    assert "CROSSCARD_ALLOW_HIDDEN_PEERS" not in planned(transport=Transport.XCCL).roles["trainer"].env
    probed = Choice(Layout.MASK, Transport.XCCL, "probed", {"trainer": {"REMEDY": "1"}}, hidden_peers_work=True)
    roles = planned(choice=probed).roles
    assert roles["trainer"].env.items() >= {"CROSSCARD_ALLOW_HIDDEN_PEERS": "1", "REMEDY": "1"}.items()
    assert "REMEDY" not in roles["server"].env


def test_a_server_alone_gets_no_sync_unless_asked():
    result = planned(trainer=None)
    assert (result.roles["server"].env, result.folder) == ({MASK: "0"}, None)
    assert added(trainer=None) == "--host 127.0.0.1"
    asked = planned(trainer=None, sync=True)
    assert "--weight-transfer-config" in asked.roles["server"].command
    assert "start the trainer with CROSSCARD_ADDRESS=/tmp/private/sync" in asked.notes


@pytest.mark.parametrize(
    ("flags", "opened"),
    [("", False), ("--enable-sleep-mode", True), ("""--weight-transfer-config '{"backend": "ipc"}'""", True)],
)
def test_development_mode_is_on_only_where_a_flag_needs_its_routes(flags, opened):
    assert ("VLLM_SERVER_DEV_MODE" in planned(f"{SERVE} {flags}").roles["server"].env) == opened


def test_a_trainer_alone_keeps_the_users_address():
    assert planned([]).roles["trainer"].env == {MASK: "0", "CROSSCARD_TRANSPORT": "shm"}
    result = planned([], environ={"CROSSCARD_ADDRESS": "tcp://a:1"}, server_url="b:8001")
    env = result.roles["trainer"].env
    assert (env["CROSSCARD_ADDRESS"], env["CROSSCARD_TRANSPORT"], result.folder) == ("tcp://a:1", "auto", None)
    assert env["CROSSCARD_SERVER_URL"] == "http://b:8001"


def test_flags_that_the_user_gave_are_not_repeated():
    given = "--host=localhost --max_logprobs 5 --logprobs-mode raw_logprobs --no-enable-scale-out"
    assert added(f"{SERVE} {given} --weight-transfer-config.backend crosscard") == ""
    assert added(f"{SERVE} {given} --weight_transfer_config '{BACKEND}'") == ""


def test_flags_follow_the_servers_vllm():
    trl = "--logprobs-mode processed_logprobs --max-logprobs"
    assert added(install=OLD) == f"--host 127.0.0.1 --worker-extension-cls {EXTENSION} {trl} -1"
    assert added(install=None) == f"--host 127.0.0.1 --weight-transfer-config {BACKEND} {trl} -1"
    assert f"{trl} 100" in added(install=VllmInstall("0.35.0", has_transfer_api=True, has_plugin=True))


@pytest.mark.parametrize(
    ("flags", "name", "adds"),
    [("", A770, True), ("--dtype=auto", A770, True), ("--dtype float32", A770, False), ("", "Arc A750", False)],
)
def test_an_a770_serves_float16_unless_told_otherwise(flags, name, adds):
    assert added(f"{SERVE} {flags}", name=name, trainer=None).endswith("--dtype float16") == adds


TOP_K = "python t.py --top_p 0.9 --top_k 512"


@pytest.mark.parametrize(
    ("options", "adds", "note"),
    [
        ({}, True, "refuses greedy"),
        ({"trainer": "accelerate launch t.py --top-k=8"}, True, "for top_k 8"),
        ({"device": "cpu", "install": VllmInstall("0.36.0", True, True)}, True, "refuses greedy"),
        *(({"trainer": f"python t.py {flags}"}, False, None) for flags in ("", "--top_k 0", "--top_k -1", "--top_k")),
        ({"trainer": f"{TOP_K} --temperature 0"}, False, None),
        ({"server": f"{SERVE} --return-sampling-mask"}, False, None),
        ({"server": f"{SERVE} --no-return-sampling-mask"}, False, None),
        ({"install": INTELS}, False, "lacks it"),
        ({"install": None}, False, "is unknown"),
        ({"install": VllmInstall("0.28.0", True, True)}, False, "Model Runner V2"),
        ({"device": "cpu"}, False, "Model Runner V2"),
        ({"server": f"VLLM_USE_V2_MODEL_RUNNER=0 {SERVE}"}, False, "Model Runner V2"),
        ({"server": f"{SERVE} -sc.method ngram"}, False, "--speculative-config.method"),
        ({"server": f"{SERVE} --logits_processors a.B"}, False, "--logits-processors"),
        ({"server": f"{SERVE} --logprobs-mode raw_logprobs"}, False, "needs --logprobs-mode"),
    ],
)
def test_sampling_masks_are_added_where_they_are_needed_and_work(options, adds, note):
    options = {"trainer": TOP_K} | options
    assert ("--return-sampling-mask" in added(**options)) == adds
    notes = [each for each in planned(**options).notes if "sampling-mask" in each]
    assert [note in each for each in notes] == ([True] if note else [])


@pytest.mark.parametrize(("text", "adds"), [("top_k: 50\n", True), ("top_k: null\n", False), ("[a]\nb = 1\n", False)])
def test_top_k_is_read_from_the_trainers_config(tmp_path, text, adds):
    (tmp_path / "grpo").write_text(text)
    assert ("--return-sampling-mask" in added(trainer=f"trl grpo --config {tmp_path}/grpo")) == adds


@pytest.mark.parametrize(
    ("indices", "asked", "advice"),
    [
        ((0, 1, 2), "2", "For a discrete card, give --server-cards an index from 0,1"),
        ((None, None, 0), "0", f"The host has discrete cards, but none within {MASK}=2"),
    ],
)
def test_a_role_on_the_integrated_gpu_is_warned_of(indices, asked, advice):
    cards = tuple(
        Card(at, "UHD" if at == 2 else "B60", str(at), index=index, mask_entry=str(at), integrated=at == 2)
        for at, index in enumerate(indices)
    )
    host = Host({MASK: "2"} if None in indices else {}, Inventory("xpu", cards), "/tmp/private")
    request = read_request(None, None, [SERVE], [asked])
    warning = f"warning: server is on an integrated GPU, card(s) 2 (xpu:{asked}, UHD). {advice}"
    assert plan(request, host, default_choice(request)).notes == (warning,)


@pytest.mark.parametrize(
    ("flags", "url", "warns"),
    [
        ("--port=8001", "http://127.0.0.1:8001", False),
        ("--host 0.0.0.0", "http://127.0.0.1:8000", True),
        ("--host ::", "http://[::1]:8000", True),
        ("--host node7 --ssl-certfile c.pem", "https://node7:8000", True),
    ],
)
def test_the_trainer_is_told_the_url(flags, url, warns):
    result = planned(f"{SERVE} {flags}")
    assert result.roles["trainer"].env["CROSSCARD_SERVER_URL"] == url
    for more, open_to_all in ("", False), ("--enable-sleep-mode", warns), ("--enable-sleep-mode --api-key k", False):
        assert any("anyone who can reach" in note for note in planned(f"{SERVE} {flags} {more}").notes) == open_to_all


def test_replicas_get_cards_and_ports_of_their_own():
    roles = planned([SERVE, f"{SERVE} --port 8000"]).roles
    assert [(name, role.cards) for name, role in roles.items()] == [
        ("server", (1,)),
        ("server2", (2,)),
        ("trainer", (0,)),
    ]
    assert "--port 8001" in " ".join(roles["server"].command)
    assert roles["trainer"].env["CROSSCARD_SERVER_URL"] == "http://127.0.0.1:8001,http://127.0.0.1:8000"


def test_the_users_environment_cannot_shut_out_the_plugin_or_the_server():
    roles = planned(environ={"VLLM_PLUGINS": "lora", "HTTP_PROXY": "http://p", "NO_PROXY": ".corp"}).roles
    assert roles["server"].env["VLLM_PLUGINS"] == "lora,crosscard"
    assert roles["trainer"].env["no_proxy"] == ".corp,127.0.0.1"


def test_an_unknown_server_gets_variables_but_no_flags():
    server = planned("A=1 ./serve.sh --port 9000", device="cpu").roles["server"]
    assert (server.command, server.endpoint.url) == (("./serve.sh", "--port", "9000"), "http://127.0.0.1:9000")
    assert server.env.keys() == {"A", "CROSSCARD_ADDRESS"}


INDEX = {"layout": Layout.INDEX}
NO_PLUGIN = VllmInstall("0.31.0", has_transfer_api=True, has_plugin=False)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"server": [], "trainer": None}, "Nothing to run"),
        ({"trainer": None, "trainer_cards": "0"}, "no --trainer"),
        ({"server": [SERVE, SERVE], "server_cards": "1"}, "2 --server and 1 --server-cards"),
        ({"server_cards": "0,1", "trainer_cards": "1"}, "overlap: both have index 1"),
        ({"server_cards": "1,1"}, "twice"),
        *(({"server_cards": text}, "Give indices") for text in ("-1", "xpu:1", "3-1", "1,,2", "9" * 5000)),
        ({"server_cards": "2", "visible": "23", "environ": {MASK: "2,3"}}, f"2 xpu card.* within {MASK}=2,3"),
        ({"server": f"{SERVE} -tp 2", "server_cards": "1"}, "starts 2 workers, but has 1 card"),
        ({"server": f"{SERVE} -tp two"}, "--tensor-parallel-size is 'two'"),
        ({"server": f"{SERVE} --port 70000"}, "--port is 70000"),
        ({"server": [f"{SERVE} --port 1"] * 2}, "both have --port 1"),
        ({"server": f"{SERVE} --uds /tmp/s"}, "HTTP port"),
        ({"server": f"{SERVE} --config=c.yaml"}, "would ignore"),
        ({"server_url": "ftp://a"}, "not a server's URL"),
        ({"server_url": "127.0.0.1:9"}, "names port 9"),
        ({"server_cards": "0", "trainer_cards": "1", **INDEX}, "trainer must start at index 0"),
        ({"server_cards": "1,3", **INDEX}, "server must be consecutive"),
        ({"server": f"{SERVE} -dp 2", "install": OLD, **INDEX}, "masks each data-parallel engine"),
        ({"server": f"{SERVE} -dp 2", "install": INTELS, **INDEX}, "0.21.* masks each data-parallel engine"),
        ({"server": f"{SERVE} --weight-transfer-config '{BACKEND}'", "install": INTELS}, "takes no plugin's backend"),
        ({"server": f"{SERVE} --dtype bfloat16", "name": A770}, "Use --dtype float16"),
        ({"server": f"{SERVE} -dp 2 -dpn 1", **INDEX}, "--data-parallel-rank"),
        ({"server": f"{SERVE} --distributed-executor-backend ray", **INDEX}, "Ray"),
        ({"server": f"{SERVE} -dp 2 -dpb ray", "layout": Layout.WORKER_MASK}, "Ray"),
        ({"device": "cuda", "layout": Layout.WORKER_MASK}, "for Intel cards"),
        ({"server": f"{MASK}=0 {SERVE}"}, f"sets {MASK}=0"),
        ({"trainer": f"env -u {MASK} python t.py"}, f"sets {MASK}"),
        ({"server": f"ZE_ENABLE_PCI_ID_DEVICE_ORDER=1 {SERVE}"}, "holds for every role"),
        ({"trainer": "CROSSCARD_TRANSPORT=gloo python t.py"}, "Use --transport"),
        ({"server": f"CROSSCARD_ADDRESS=/a {SERVE}", "trainer": "CROSSCARD_ADDRESS=/b t"}, "the same one"),
        ({"server": f"{SERVE} --device-ids 1"}, "--device-ids"),
        ({"transport": Transport.NCCL}, "nccl needs cuda"),
        ({"transport": Transport.XCCL, "device": "cpu"}, "xccl needs xpu"),
        ({"transport": Transport.XCCL, "layout": Layout.MASK}, "can hang"),
        ({"server": f"""{SERVE} --weight-transfer-config '{{"backend": "nccl"}}'"""}, "cannot run on xpu"),
        ({"server": f"{SERVE} --weight-transfer-config {{backend:nccl}}"}, "not a JSON object"),
        ({"server": f"{SERVE} --worker-extension-cls a.B", "install": OLD}, "only one such class"),
        ({"install": NO_PLUGIN}, "lacks crosscard"),
        ({"install": NO_PLUGIN, "trainer": None, "server_cards": "1", **INDEX}, "lacks crosscard"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(options, reason):
    with pytest.raises(UsageError, match=reason):
        planned(**options)
