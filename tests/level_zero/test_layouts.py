"""The ctypes bindings, checked by a C compiler against Level Zero's own headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import crosscard
from crosscard.cards import ze_types
from tests.level_zero.hosts import HEADERS, require_headers


def claims():
    """C expressions, with the values that the bindings take them to have."""
    for name, value in vars(ze_types).items():
        if name.startswith("ZE_"):
            yield name, value
        elif re.fullmatch(r"zes?_\w+_t", name):
            yield f"sizeof({name})", ctypes.sizeof(value)
            yield f"_Alignof({name})", ctypes.alignment(value)
            for field, _ in [field for base in value.__mro__ for field in vars(base).get("_fields_", ())]:
                yield f"offsetof({name}, {field})", getattr(value, field).offset
                yield f"sizeof((({name} *)0)->{field})", getattr(value, field).size
            if issubclass(value, ze_types.Tagged):
                prefix, rest = name.removesuffix("_t").upper().split("_", 1)
                yield f"{prefix}_STRUCTURE_TYPE_{rest}", value().stype
    for result in ze_types.Result:
        yield result.name, result.value


def compile_claims(pairs, *options):
    require_headers()
    source = "#include <stddef.h>\n#include <level_zero/zes_api.h>\n"
    source += "".join(f'_Static_assert({expression} == {value}, "{expression}");\n' for expression, value in pairs)
    return subprocess.run(["cc", "-fsyntax-only", *options, "-xc", "-"], input=source, capture_output=True, text=True)


def test_structures_and_constants_match_the_headers():
    # Debian 12's headers lack that extension. tests/intel checks it against newer ones.
    pairs = [pair for pair in claims() if "usablemem" not in pair[0].lower()]
    assert ("offsetof(ze_device_properties_t, uuid)", 96) in pairs
    compiled = compile_claims(pairs)
    assert compiled.returncode == 0, compiled.stderr


def test_a_wrong_claim_would_be_caught():
    assert compile_claims([("sizeof(ze_context_desc_t)", 20)]).returncode != 0


def test_every_function_called_is_in_the_headers():
    require_headers()
    source = "".join(path.read_text() for path in Path(crosscard.__file__).parent.rglob("*level_zero.py"))
    called = set(re.findall(r'"(zes?[A-Z]\w+)"', source))
    declared = set(re.findall(r"^(zes?[A-Z]\w+)\(", "".join(h.read_text() for h in HEADERS.glob("*_api.h")), re.M))
    newer_than_debian_12 = {"zesInit", "zesDriverGet", "zesDeviceGet"}
    assert "zeMemAllocDevice" in called
    assert called - declared <= newer_than_debian_12
