"""A role that allocates as torch would, on every card it sees. `python role.py server|trainer FOLDER`"""

import sys
import time
from pathlib import Path

from crosscard.cards import take_inventory
from crosscard.cards.child import Job, run_children

name, folder = sys.argv[1], Path(sys.argv[2])
inventory = take_inventory("xpu")
shown = [card.uuid for card in inventory.together]
[outcome] = run_children([Job("doctor.probes.level_zero:allocate", inventory.env, {"shown": shown, "index": 0})], 20)
if outcome.status != "ok":
    sys.exit(outcome.detail)
# The PCI bus and the tile plus 1, as the UUID holds them.
(folder / f"{name}.part").write_text(" ".join(f"{card.uuid[19:21]}/{card.uuid[-1]}" for card in inventory.visible))
(folder / f"{name}.part").rename(folder / name)
while name == "server" or not (folder / "server").exists():
    time.sleep(0.05)
