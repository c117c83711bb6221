"""Made-up /proc and /sys trees, which stand in for hardware."""

from firstfault.check.node.machine import Machine

DEVICE_FILE = {"/dev/infiniband/uverbs0": ""}
EMPTY = "0000:" * 7 + "0000"


def machine(root, files=None, **environment):
    for name, text in (files or {}).items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())
    return Machine("node01", environment, root)


def port(device="mlx5_0", gids=(), **changes):
    files = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "200 Gb/sec (4X HDR)"}
    files |= {"link_layer": "Ethernet" if gids else "InfiniBand", "gids/9": EMPTY, **changes}
    for index, (gid, kind) in enumerate(gids):
        files |= {f"gids/{index}": gid, f"gid_attrs/types/{index}": kind}
    return {f"/sys/class/infiniband/{device}/ports/1/{name}": text for name, text in files.items()}
