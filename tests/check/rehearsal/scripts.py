"""Pieces of scripts for the rehearsal's tests."""

# A join that needs no torch, as in a script that waits for its master by itself.
JOIN = """
import os, socket
socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
open("ran", "w")
"""
SHOW = """
import json, os, sys
if os.environ.get("RANK", os.environ.get("PMIX_RANK", os.environ.get("SLURM_PROCID", "0"))) == "0":
    with open("shown.json", "w") as file:
        json.dump({"argv": sys.argv, "path": sys.path[0], "variables": dict(os.environ)}, file)
"""


def place(finding):
    return finding["location"]["file"], finding["location"]["line"]
