"""crosscard's own errors. A traceback shows their class; a command and a server's log show only their text."""

from crosscard.doctor.explain.signs.sign import Clue, Sign, near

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
_RESOURCE = ("The host or a card has too little memory left for a sync.", _NEXT_STEP)
_MISMATCH = ("The trainer's tensors do not fit the server's.", _NEXT_STEP)
_SERVER = ("The server answered a request of the sync with an error.", "Pass its own log to `crosscard explain`.")
_OTHER = ("A sync failed.", _NEXT_STEP)


def _failed(advice: tuple[str, str], phrase: str, then: str = "") -> Sign:
    return Sign("sync-failed", phrase, then, aftermath=True, cause=advice[0], remedy=advice[1])


def _raised(advice: tuple[str, str], name: str) -> Sign:
    return _failed(advice, "crosscard.", f"{_ANY}{name}error")


BY_TEXT = (
    Sign("sync-name-mismatch", "The receiving model has no place for"),
    Sign("sync-name-mismatch", "The sender's weights lack"),
    Sign("sync-name-mismatch", "No tensor from the trainer feeds the server's"),
    Sign("sync-name-mismatch", "That is a PEFT name"),
    Sign("sync-name-mismatch", "The prefix is DistributedDataParallel's"),
    Sign("sync-shape-mismatch", "was sent with shape"),
    Sign("sync-shape-mismatch", "is larger than its place in the server"),
    Sign("sync-shape-mismatch", "The workers of one replica hold"),
    Sign("sync-same-device", "overlap: both have"),
    Sign("no-xpu-backend", "was built without", r"xccl"),
    Sign("triton-toolchain", "Triton kernels do not work on", warning=True),
    Sign("card-copy-wrong", "A known pattern arrived wrong between host memory and"),
    _failed(_CHECKSUM, "A known pattern arrived wrong through"),
    _failed(_CHECKSUM, "failed the checksum,", r"(?!andhadtobesentagain)"),
    _failed(_PROTOCOL, "has another token"),
    _failed(_PROTOCOL, "of crosscard's control protocol"),
    _failed(_DEADLINE, "or raise `timeout`"),
    _failed(_PEER_LOST, "The next sync reconnects"),
    _failed(_PEER_LOST, "gave up the sync"),
    Sign("patch-missing", "crosscard refuses to sync."),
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
