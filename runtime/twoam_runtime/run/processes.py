"""The other processes of a run: started and supervised here, or reached at the addresses that were given."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, get_args

import msgspec

from twoam.operator import ConsoleAccess
from twoam.steering import AgentView, Decision
from twoam.wire import Client
from twoam_runtime.control import Rules
from twoam_runtime.control.signals import Peer
from twoam_runtime.control.step import PEER_NAMES
from twoam_runtime.operator.console_link import ConsoleLink
from twoam_runtime.policy import Policy
from twoam_runtime.run.config import Config
from twoam_runtime.run.loop import Peers
from twoam_runtime.supervisor import Child
from twoam_runtime.workers import ThreadWorker

LOCKSTEP_TIMEOUT_S = 60.0
LEDGER_AGENTS = ("vlm", "local")
TASK_AGENTS = (*LEDGER_AGENTS, "instruction")


def agent_environment(options: Mapping[str, Any]) -> dict[str, str]:
    """twoam-agent's `--options` travel here. They may hold a password, and any user can read a command line."""
    return {"TWOAM_AGENT_OPTIONS": msgspec.json.encode(options).decode()}


class RemoteAgent:
    def __init__(self, address: str, keys: str | None, timeout_s: float) -> None:
        self.client, self._timeout_s = Client[Decision](address, Decision, keys=keys), timeout_s

    def decide(self, view: AgentView) -> Decision:
        return self.client.call(view, self._timeout_s)


class Processes:
    """The `start_` methods return at once, so the children load side by side, and while the robot opens."""

    def __init__(self, config: Config, log: Callable[[str], None], stack: ExitStack) -> None:
        self._config, self._log, self._stack = config, log, stack
        # Only this user can enter the folder, so nobody else on the machine can talk to the children.
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="twoam-"))
        self._children: dict[Peer, Child] = {}
        self._agent: RemoteAgent | None = None
        self._console: tuple[Child, ConsoleAccess] | None = None

    def start_policy(self) -> None:
        policy = self._config.policy
        if policy.bundle is not None:
            threads = [] if policy.threads is None else [f"--threads={policy.threads}"]
            arguments = ["twoam_runtime.cli.serve", f"--bundle={policy.bundle}", f"--engine={policy.engine}", *threads]
            self._children["policy"] = self._start("the policy server", "policy", arguments)

    def start_console(self) -> None:
        port = self._config.console.port
        access = ConsoleAccess() if port is None else ConsoleAccess(port)
        arguments = ["twoam_runtime.operator.console", f"--port={access.port}"]
        self._console = self._start("the console", "console", arguments, access.environment), access

    def start_agent(self, name: str, relay: Sequence[str], options: dict[str, Any]) -> None:
        agent = self._config.agent
        if "://" in name:
            self._agent = RemoteAgent(name, agent.keys, agent.timeout_s)
            self._log(f"the Agent is expected at {self._agent.client.address}")
            return
        if name in LEDGER_AGENTS:  # They keep their memory on disk, so that a restarted one carries on.
            options = options | {"memory": self._folder, "hints": agent.hints}
        options = options | agent.options
        if name in TASK_AGENTS:  # It would outrank the task of each trial, which comes with every view.
            options.pop("instruction", None)
        arguments = ["twoam_agent.cli", *(relay or [f"--plugin={name}"])]
        self._children["agent"] = self._start("the Agent", "agent", arguments, agent_environment(options))
        self._agent = RemoteAgent(self._address("agent"), None, agent.timeout_s)

    def connect_policy(self, lockstep: bool, chunk_age_s: float) -> Policy:
        """In real time, an answer that takes longer than a chunk may live is no use, so the wait ends soon after."""
        for child in reversed(self._children.values()):  # The quickest to find a mistake comes first.
            child.wait_until_ready()
        policy = self._config.policy
        options: dict[str, Any] = {
            "urgent": True,
            "timeout_s": policy.timeout_s or (LOCKSTEP_TIMEOUT_S if lockstep else 2 * chunk_age_s),
        }
        if policy.address is None:
            own = Policy.connect(self._address("policy"), **options)
            own.description = own.description.removesuffix(f", at {self._address('policy')}")
            return own
        if policy.address.lower().startswith("openpi"):
            options["declaration"] = policy.openpi
        return Policy.connect(policy.address, keys=policy.keys, **options)

    def peers(self, policy: Policy | None) -> Peers:
        """This takes over closing `policy`."""
        links: dict[Peer, Policy | Client[Decision]] = {} if policy is None else {"policy": policy}
        if self._agent is not None:
            links["agent"] = self._agent.client
        workers = {peer: self._worker(peer, links.get(peer)) for peer in get_args(Peer)}
        remote = [peer for peer in links if peer not in self._children]

        def outages() -> dict[Peer, str]:
            down = {peer: why for peer, child in self._children.items() if (why := child.outage)}
            for peer in remote:  # Between requests, only a broken connection shows that one of these is gone.
                if not workers[peer].busy and links[peer].dropped():
                    down[peer] = f"the connection to {PEER_NAMES[peer]} broke"
            return down

        return Peers(policy, workers["policy"], self._agent, workers["agent"], outages)

    def connect_console(self, rules: Rules, view_period_s: float) -> ConsoleLink | None:
        if self._console is None:
            return None
        child, access = self._console
        child.wait_until_ready()
        self._log(f"console: {access.url}")
        link = ConsoleLink(child, self._address("console"), rules, view_period_s)
        return self._stack.enter_context(closing(link))

    def _worker(self, peer: Peer, link: Policy | Client[Decision] | None) -> ThreadWorker:
        child = self._children.get(peer)
        worker = ThreadWorker(peer, nullcontext if child is None else child.expected_to_answer)
        self._stack.callback(worker.close, None if link is None else link.close)
        return worker

    def _address(self, link: str) -> str:
        return f"ipc://{self._folder}/{link}"

    def _start(self, name: str, link: str, arguments: list[str], env: dict[str, str] | None = None) -> Child:
        child = Child(name, [*arguments, f"--bind={self._address(link)}"], self._log, env)
        return self._stack.enter_context(closing(child))
