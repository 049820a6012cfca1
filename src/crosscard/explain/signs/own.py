"""crosscard's own errors. A traceback shows their class; a command and a server's log show only their text."""

from crosscard.explain.signs.sign import Clue, Sign, near, preceded_by

_ANY = r"(?:errors\.)?"
_IN_CROSSCARD = near("crosscard", 4000, 1000)
_NEXT_STEP = "The evidence gives the next step. `crosscard doctor` tests a sync on this host."

_DEADLINE = (
    "One side of a sync waited for the other until its deadline.",
    "Read the other side's log with `crosscard explain`: it is stuck, not started, or at another address. If it is "
    "only slow, raise `timeout`.",
)
_PEER_LOST = (
    "The other side of a sync ended, or gave the sync up.",
    "The cause is in the other side's log: pass both logs to `crosscard explain`, and `dmesg` if that one just stops. "
    "The next sync reconnects.",
)
_CHECKSUM = (
    "Weights arrived different from those sent, and could not be repaired.",
    "Do not generate from this server. `crosscard doctor` tests the copies to and between the cards.",
)
_PROTOCOL = (
    "One side of a sync refused the other, or could not understand it.",
    "Run the same crosscard on both sides, as one user or with one `CROSSCARD_TOKEN`. `crosscard run` sets both up.",
)
_SERVER = ("The server answered a request of the sync with an error.", "Pass its own log to `crosscard explain`.")
_RESOURCE = ("A sync lacked memory, on the host or a card, or file descriptors.", _NEXT_STEP)
_DESCRIPTORS = (
    "A process of the sync has as many files and sockets open as it may.",
    "Raise `ulimit -n` before starting it. If the count in /proc/PID/fd grows with each step, something leaks them.",
)
_PAUSE = (
    "The server did not pause for a sync in time. Its requests run for longer than the deadline, or it is stuck.",
    "Raise `timeout`, or pass pause='abort' or 'keep'. If no request was running, explain the server's log.",
)
_TOO_FEW = (
    "Fewer servers answer than `min_servers` asks for.",
    "Explain the log of the server that the evidence names. Once it runs again, the next sync brings it back in.",
)
_APART = (
    "The server's workers did not reach the trainer.",
    "Give both the same `CROSSCARD_ADDRESS`, as `crosscard run` does. If they have it, explain the server's log.",
)
_REPLY = ("The server's reply was not the one that crosscard asked for.", "Check its URL, and explain its log.")
_MISMATCH = ("The server's model cannot take the trainer's weights as they are.", "The evidence gives the next step.")
_OTHER = ("A sync failed.", _NEXT_STEP)


def _failed(advice: tuple[str, str], phrase: str, then: str = "") -> Sign:
    return Sign("sync-failed", phrase, then, aftermath=True, cause=advice[0], remedy=advice[1])


def _raised(advice: tuple[str, str], name: str) -> Sign:
    return _failed(advice, "crosscard.", f"{_ANY}{name}error")


def _missing(phrase: str) -> Sign:
    return Sign(
        "sync-name-mismatch",
        phrase,
        cause="The receiving model has a tensor that the trainer did not send, or sent under another name.",
        remedy="Send every weight, the frozen ones too. Check `exclude` and `rename`, and that both hold one model.",
    )


_OTHER_POLICY = "but does not run the trainer's policy"
_INERT = "holds an adapter, but does not compute with it"

BY_TEXT = (
    Sign("sync-name-mismatch", "The receiving model has no place for"),
    _missing("The sender's weights lack"),
    _missing("No tensor from the trainer feeds the server's"),
    Sign("sync-name-mismatch", "That is a PEFT name"),
    Sign("sync-name-mismatch", "The prefix is DistributedDataParallel's"),
    Sign("sync-shape-mismatch", "was sent with shape"),
    Sign("sync-shape-mismatch", "is larger than its place in the server"),
    Sign("sync-shape-mismatch", "The workers of one replica hold"),
    Sign("sync-policy-mismatch", "would compute another policy from"),
    Sign("sync-policy-mismatch", "and the server ties them"),
    Sign("sync-policy-mismatch", "a copy of its weights that even"),
    Sign("sync-policy-mismatch", "its graphs would go on reading those copies"),
    Sign("sync-policy-mismatch", _INERT, where=preceded_by(r"mismatcherror:theserverat.{1,150}")),
    # Under check="warn" this one is only logged, and the run goes on to whatever ends it.
    Sign("sync-policy-mismatch", _OTHER_POLICY, where=preceded_by(r"mismatcherror:theserverat.{1,150}")),
    Sign("sync-policy-mismatch", _OTHER_POLICY, warning=True),
    Sign("weights-not-finite", "holds a NaN or an infinity in the server's dtype"),
    Sign("sync-same-device", "overlap: both have"),
    Sign("no-xpu-backend", "was built without", r"xccl"),
    Sign("triton-toolchain", "Triton kernels do not work on", warning=True),
    Sign("card-copy-wrong", "A known pattern arrived wrong between host memory and"),
    _failed(_CHECKSUM, "A known pattern arrived wrong through"),
    _failed(_CHECKSUM, "failed the checksum,", r"(?!andhadtobesentagain)"),
    _failed(_PROTOCOL, "has another token"),
    _failed(_PROTOCOL, "of crosscard's control protocol"),
    _failed(_DESCRIPTORS, "has run out of file descriptors, of which it may have"),
    _failed(_TOO_FEW, "of min_servers=", r"\w{1,6} answer"),
    _failed(_PAUSE, "did not pause within"),
    _failed(_APART, "The server's workers find no trainer at"),
    _failed(_APART, "Check `workers` and the server's CROSSCARD_ADDRESS"),
    _failed(_REPLY, "gave no log-probabilities for a prompt"),
    _failed(_REPLY, "with JSON. Check that it is"),
    _failed(_DEADLINE, "or raise `timeout`"),
    _failed(_PEER_LOST, "The next sync reconnects"),
    _failed(_PEER_LOST, "gave up the sync"),
    Sign("patch-missing", "crosscard refuses to sync."),
    Sign("patch-missing", "Use a release that crosscard supports."),
    Sign(
        "patch-missing",
        "crosscard's plugin was not loaded",
        where=near("crosscardrefusestosync", 400),
        cause="vLLM did not load crosscard's plugin, which holds the patches that a safe sync rests on.",
        remedy="Unset `VLLM_PLUGINS`, or add `crosscard` to it, and restart the server.",
    ),
    Sign(
        "bad-usage",
        "has been freed or shrunk, as offloading does",
        cause="The weights were offloaded when the sync began, so their storage was gone.",
        remedy="Load them back before the sync, and offload them once it has returned.",
    ),
    Sign("bad-usage", "does not use crosscard"),
    Sign(Clue.STALL, "or raise `timeout`"),
)

SIGNS = (
    *BY_TEXT,
    # The server's loader refused a tensor, and crosscard passes its error on.
    Sign(
        "sync-name-mismatch", "cannot load", r".{1,240}? \((?:keyerror|valueerror:thereisnomodule)", where=_IN_CROSSCARD
    ),
    Sign(
        "sync-shape-mismatch",
        "cannot load",
        r".{1,240}? \((?:assertionerror | runtimeerror:.{0,120}?(?:size|shape))",
        where=_IN_CROSSCARD,
    ),
    Sign("sync-shape-mismatch", "of shape (", r"[\d,]{0,80}\)intoits", where=near("cannotload", 400)),
    _failed(_PROTOCOL, "crosscard.", r"[\w.]{1,60}\.versionerror"),
    _failed(_SERVER, "crosscard.", r"[\w.]{1,60}\.errorreply"),
    _failed(_MISMATCH, "crosscard.", r"[\w.]{1,60}\.notadapted"),
    _raised(_CHECKSUM, "checksum"),
    _raised(_PROTOCOL, "protocol"),
    _raised(_RESOURCE, "resource"),
    _raised(_MISMATCH, "mismatch"),
    _raised(_DEADLINE, "deadline"),
    _raised(_PEER_LOST, "peerlost"),
    _raised(_OTHER, "crosscard"),
    _failed(_OTHER, "crosscard sync failed:"),
    Sign("bad-usage", "crosscard.", f"{_ANY}usageerror", aftermath=True),
    Sign(Clue.STALL, "crosscard.", f"{_ANY}deadlineerror"),
)
