"""Hosts named alpha, beta, host3 and so on: network namespaces on a switch, each with a real sshd.

They have no route to anywhere else, and this machine's own interfaces and files stay as they are.
"""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack

HOSTS = ["alpha", "beta", *(f"host{number}" for number in range(3, 17))]
ADDRESSES = {host: f"10.213.0.{number}" for number, host in enumerate(HOSTS, 1)}
_IPV6_ADDRESSES = {host: f"fd13::{number}" for number, host in enumerate(HOSTS, 1)}
CABLE = "cable"  # each host's interface
SSH_PORT = 2222

_BOOT = """
hostname "$1"
ip link set lo up
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir /run/sshd
mount --bind hosts /etc/hosts
mount --bind ssh_config /etc/ssh/ssh_config
exec "$2" -D -e -f sshd_config
"""


def obstacle():
    """Why the hosts cannot be made here, if they cannot."""
    if os.geteuid():
        return "network namespaces need root, so run the tests as root"
    if missing := [name for name in ("sshd", "ssh", "ip", "tc") if not _find(name)]:
        return f"install openssh-server and iproute2, for {', '.join(missing)}"
    if subprocess.call(["unshare", "--net", "--uts", "--mount", "true"]):
        return "network namespaces are forbidden, so give the container CAP_SYS_ADMIN"
    return None


def _find(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")


class Network(ExitStack):
    def __init__(self, folder, count, only_ipv6=False):
        super().__init__()
        self._addresses = _IPV6_ADDRESSES if only_ipv6 else ADDRESSES
        self._subnet = "/64 nodad" if only_ipv6 else "/24"
        self.hosts = HOSTS[:count]
        self.ssh_flags = ["-p", str(SSH_PORT), "-i", str(folder / "key")]
        self.sshds = {}
        self._folder = folder

    def __enter__(self):
        try:
            self._write_files()
            for host in ["switch", *self.hosts]:
                self._boot(host)
            self._lay_cables()
        except BaseException:
            self.close()
            raise
        return self

    def _write_files(self):
        folder = self._folder
        subprocess.run(
            ["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", folder / "key"], check=True
        )
        names = "".join(f"{self._addresses[host]} {host}\n" for host in self.hosts)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "ssh_config").write_text(
            f"UserKnownHostsFile {folder}/known_hosts\nStrictHostKeyChecking accept-new\n"
        )
        (folder / "sshd_config").write_text(
            f"Port {SSH_PORT}\nHostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\n"
            "StrictModes no\nUsePAM yes\nPasswordAuthentication no\nPidFile /run/sshd.pid\n"
        )

    def _boot(self, host):
        log = self._folder / f"{host}.log"
        isolated = ["unshare", "--net", "--uts", "--mount"]
        with log.open("w") as file:
            command = [*isolated, "sh", "-ec", _BOOT, "boot", host, _find("sshd")]
            sshd = self.enter_context(subprocess.Popen(command, cwd=self._folder, stderr=file))
        self.sshds[host] = sshd
        self.callback(sshd.kill)
        while "listening" not in log.read_text():
            assert sshd.poll() is None, log.read_text()
            time.sleep(0.01)

    def _lay_cables(self):
        self.run("switch", "ip link add name switch up type bridge")
        for host in self.hosts:
            far_end = f"peer name {CABLE} netns {self.sshds[host].pid}"
            self.run("switch", f"ip link add name {host} up master switch type veth {far_end}")
            self.run(host, f"ip address add {self._addresses[host]}{self._subnet} dev {CABLE}")
            self.run(host, f"ip link set {CABLE} up")

    def on(self, host):
        """What to put before a command so that it runs there."""
        return ["nsenter", f"--target={self.sshds[host].pid}", "-n", "-u", "-m", "--wd=."]

    def run(self, host, command):
        program, *arguments = command.split()
        return subprocess.check_output([*self.on(host), _find(program), *arguments], text=True)

    def shape(self, discipline):
        """Puts a queueing discipline on each host's cable, and returns what takes it off again."""
        undo = ExitStack()
        for host in self.hosts:
            self.run(host, f"tc qdisc add dev {CABLE} root {discipline}")
            undo.callback(self.run, host, f"tc qdisc del dev {CABLE} root")
        return undo

    def cut(self):
        """Packets then vanish, and no host is told."""
        return self.shape("pfifo limit 0")

    def bytes_sent(self):
        counter = f"cat /sys/class/net/{CABLE}/statistics/tx_bytes"
        return sum(int(self.run(host, counter)) for host in self.hosts)
