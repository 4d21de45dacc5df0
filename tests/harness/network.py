"""Two hosts, alpha and beta: network namespaces joined by a cable, each with a real sshd.

They have no route to anywhere else, and this machine's own interfaces and files stay as they are.
"""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack

ADDRESSES = {"alpha": "10.213.0.1", "beta": "10.213.0.2"}
CABLE = "cable"  # its name at both ends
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
        return "network namespaces need root"
    if missing := [name for name in ("sshd", "ssh", "ip", "tc") if not _find(name)]:
        return f"install openssh-server and iproute2, for {', '.join(missing)}"
    if subprocess.call(["unshare", "--net", "--uts", "--mount", "true"]):
        return "this machine does not allow network namespaces"
    return None


def _find(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.ssh_flags = ["-p", str(SSH_PORT), "-i", str(folder / "key")]
        self.sshds = {}
        self._folder = folder

    def __enter__(self):
        try:
            self._write_files()
            for host in ADDRESSES:
                self._boot(host)
            self._lay_cable()
        except BaseException:
            self.close()
            raise
        return self

    def _write_files(self):
        folder = self._folder
        subprocess.run(
            ["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", folder / "key"], check=True
        )
        names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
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

    def _lay_cable(self):
        far_end = f"peer name {CABLE} netns {self.sshds['beta'].pid}"
        self.run("alpha", f"ip link add {CABLE} type veth {far_end}")
        for host, address in ADDRESSES.items():
            self.run(host, f"ip address add {address}/24 dev {CABLE}")
            self.run(host, f"ip link set {CABLE} up")

    def on(self, host):
        """What to put before a command so that it runs there."""
        return ["nsenter", f"--target={self.sshds[host].pid}", "-n", "-u", "-m", "--wd=."]

    def run(self, host, command):
        program, *arguments = command.split()
        return subprocess.check_output([*self.on(host), _find(program), *arguments], text=True)

    def shape(self, discipline):
        """Puts a queueing discipline on both ends, and returns what takes it off again."""
        undo = ExitStack()
        for host in ADDRESSES:
            self.run(host, f"tc qdisc add dev {CABLE} root {discipline}")
            undo.callback(self.run, host, f"tc qdisc del dev {CABLE} root")
        return undo

    def cut(self):
        """Packets then vanish, and neither end is told."""
        return self.shape("pfifo limit 0")

    def bytes_sent(self):
        counter = f"cat /sys/class/net/{CABLE}/statistics/tx_bytes"
        return sum(int(self.run(host, counter)) for host in ADDRESSES)
