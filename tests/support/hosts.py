"""Hosts of our own: network namespaces on a bridge, with no route to anything else."""

import subprocess
from pathlib import Path

from support.sandbox import wait_for


class Host:
    def __init__(self, name, folder, hosts_file):
        self.name = name
        (folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n{hosts_file}\n")
        (folder / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
        script = f"""set -e
            hostname {name}
            mount --bind {folder}/{name}.hosts /etc/hosts
            mount --bind {folder}/nsswitch /etc/nsswitch.conf
            ip link set lo up
            exec cat"""
        # It lives until its input closes, and its namespaces with it.
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE)
        wait_for(lambda: Path(f"/proc/{self.holder.pid}/comm").read_text() == "cat\n", timeout=20)
        self.enter = [
            "nsenter",
            f"--target={self.holder.pid}",
            "--net",
            "--uts",
            "--mount",
            "--wd=.",
        ]

    def run(self, command, input=None):
        subprocess.run([*self.enter, "sh", "-ec", command], check=True, input=input, text=True)

    def cut_off(self):
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname != "lo" drop; }
            chain out { type filter hook postrouting priority 0; oifname != "lo" drop; }
        }\n"""
        self.run("nft -f -", rules)

    def reconnect(self):
        self.run("nft delete table inet cut")


class Network:
    def __init__(self, folder):
        self._folder = folder
        self._switch = Host("switch", folder, "")
        self._switch.run("ip link add bridge0 type bridge mcast_snooping 0; ip link set bridge0 up")
        self._hosts = [self._switch]

    def add(self, name, address, hosts_file=""):
        """Its first interface leads nowhere, as a management or container network often does."""
        host = Host(name, self._folder, hosts_file)
        self._hosts.append(host)
        host.run(
            "ip link add decoy type veth peer name dead-end; ip link set decoy up;"
            "ip link set dead-end up; ip addr add 192.0.2.1/24 dev decoy"
        )
        self._switch.run(
            f"ip link add to-{name} type veth peer name fabric netns {host.holder.pid};"
            f"ip link set to-{name} master bridge0 up"
        )
        suffix = "/64 nodad" if ":" in address else "/24"
        host.run(f"ip addr add {address}{suffix} dev fabric; ip link set fabric up")
        return host

    def close(self):
        for host in self._hosts:
            host.holder.communicate()
