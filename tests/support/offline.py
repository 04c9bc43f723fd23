"""Runs commands inside a new network namespace, and prints what the kernel counted, native code's traffic included."""

import fcntl
import json
import re
import socket
import struct
import subprocess
import sys
import urllib.request
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def counters():
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    found = {
        names[0] + n: v
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for n, v in zip(names, values, strict=True)
    }
    if Path("/proc/net/snmp6").exists():
        found |= dict(line.split() for line in Path("/proc/net/snmp6").read_text().splitlines())
    kinds = {"unroutable": ("Ip:OutNoRoutes", "Ip6OutNoRoutes"), "datagrams": ("Udp:OutDatagrams", "Udp6OutDatagrams")}
    kinds["connections"] = ("Tcp:ActiveOpens",)
    return {kind: sum(int(found.get(name, 0)) for name in names) for kind, names in kinds.items()}


def run(command):
    said = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            said += line
            if page := re.search(r"The page is at (\S+)", line):
                said += urllib.request.urlopen(page[1]).read().decode()
    return {"status": process.returncode, "said": said}


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    results = {"runs": [run(command) for command in json.loads(sys.argv[1])], "counted": counters()}
    socket.socket().connect_ex(("192.0.2.1", 80))  # It leads nowhere here, and shows that an attempt is counted.
    print(json.dumps(results | {"with_one_attempt": counters()}))
