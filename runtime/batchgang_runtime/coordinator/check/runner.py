"""The check's course: what is tried, in which order, and what is tried when that fails."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from batchgang_runtime.coordinator.check.session import CheckEndedError, Session
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.check import network, pairing, transport
from batchgang_runtime.diagnosis.check import nodes as node_findings
from batchgang_runtime.diagnosis.check.findings import with_warnings
from batchgang_runtime.diagnosis.check.pairing import Standings
from batchgang_runtime.diagnosis.check.trial import TrialRecord
from batchgang_runtime.diagnosis.efa_errors import SECURITY_GROUP, SECURITY_GROUP_FIX
from batchgang_runtime.model.check_summary import (
    BAD_NODE,
    EFA,
    FAILED,
    MISCONFIGURED,
    PASSED,
    TCP,
    UNPROVED,
    WARNING,
    CheckSummary,
    Finding,
    PairRate,
    describe_figures,
)
from batchgang_runtime.model.fleet import Fleet
from batchgang_runtime.protocol import check
from batchgang_runtime.system.network.interfaces import is_loopback
from batchgang_runtime.system.tasks import now

# Paths grow with the square of the nodes, so a larger gang's are tried only when it fails.
_MOST_NODES_TO_TRY_PATHS = 64
_P2P = "p2p"
_SMALL_TRIAL_TIMEOUT_S = {"gloo": 15.0, "nccl": 60.0}  # or a quarter of a raised --check-timeout


class CheckRunner:
    """Runs one check, and keeps its findings. `thorough` goes on past those that stop a job."""

    def __init__(
        self, gang: Gang, session: Session, fleet: Fleet, *, thorough: bool, all_pairs: bool = False
    ) -> None:
        own, nodes = gang.own, len(session.everyone)
        self.findings: list[Finding] = []
        self.p2p_limit: str | None = None  # without which NCCL hangs inside a node
        self.seconds = 0.0
        self.rates: list[PairRate] = []
        self.trial: TrialRecord | None = None  # the whole gang's
        self.transport = "none" if nodes == 1 else UNPROVED if own.gpus else TCP
        self.over_loopback = is_loopback(gang.roster.main_address)
        self.expected = network.expected_bandwidth(fleet) if nodes > 1 else None
        # Every GPU is checked. On CPUs one process fills a link; a lone node needs two to talk.
        self.procs = own.gpus or (1 if nodes > 1 else min(own.ranks_per_node, 2))
        # The gang's rate when pairs last showed that none of its nodes is slow.
        self.proved_gb_s: float | None = None
        self._nodes = sorted(session.everyone)
        self._gang = gang
        self._session = session
        self._fleet = fleet
        self._thorough = thorough
        self._all_pairs = all_pairs
        self._small_timeout_s = max(_SMALL_TRIAL_TIMEOUT_S[session.backend], session.timeout_s / 4)

    @property
    def efas(self) -> int:
        facts = self._session.facts.values() if len(self._nodes) > 1 else ()
        return max((each.expected_efas for each in facts), default=0)

    def keep_p2p_limit(self, limit: str, earlier: CheckSummary) -> None:
        """After a restart the hosts are the same, so the limit stays, and its warning too."""
        self.p2p_limit = self._session.p2p_limit = limit
        self.findings += [each for each in earlier.findings if each.kind == _P2P]

    async def run(self) -> bool:
        """Returns whether the check reached its end."""
        self._gang.say(f"checking with a timed all_reduce ({self._session.backend})")
        started_at, reached_its_end = now(), False
        try:
            await self._run()
            reached_its_end = True
        except CheckEndedError as ended:
            self.findings += filter(None, [ended.finding])
        self.seconds = now() - started_at
        if not self._gang.troubled and (summary := self.summary()).status != FAILED:
            self._gang.say(describe_figures(summary, self.over_loopback))
        return reached_its_end

    def summary(self) -> CheckSummary:
        session, trial, expected = self._session, self.trial, self.expected
        nodes = len(session.everyone)
        figures = trial.figures if trial and trial.passed and trial.ranks > 1 else None
        status = PASSED
        if any(each.stops for each in self.findings):
            status = FAILED
        elif self.efas and self.transport != EFA:
            status = UNPROVED
        over_efa = trial.endings if self.efas and trial and trial.passed else None
        sent_bytes = transport.sent_bytes(over_efa) if over_efa else None
        return CheckSummary(
            passed=status == PASSED,
            status=status,
            backend=session.backend,
            transport=self.transport,
            ranks=nodes * self.procs,
            seconds=round(self.seconds, 3),
            message_bytes=figures.message_bytes if figures else None,
            busbw_gb_s=figures.busbw_gb_s if figures else None,
            network_gb_s=figures.network_gb_s if figures and nodes > 1 else None,
            line_rate_gb_s=self._fleet.line_rate_gb_s,
            expected_gb_s=expected.gb_s if expected else None,
            expected_source=expected.source if expected else None,
            findings=tuple(self.findings),
            nodes=tuple(session.names.nodes),
            pairs=tuple(self.rates),
            efa_counters_read=sent_bytes is not None if over_efa else None,
            efa_sent_bytes=sent_bytes,
            gpudirect=transport.uses_gpudirect(over_efa) if over_efa else None,
        )

    async def _run(self) -> None:
        """Raises CheckEndedError when there is no point in going on."""
        session, nodes = self._session, len(self._nodes)
        await session.open()
        names, backend = session.names, session.backend
        health = node_findings.judge_health(session.health, names)
        self._note(
            [*node_findings.judge_facts(session.facts, self._fleet, backend, names), *health]
        )
        if 1 < nodes <= _MOST_NODES_TO_TRY_PATHS:
            await self._try_paths()

        trial = await self._try_gang()
        if trial.hung and self._gang.own.gpus > 1 and await self._limit_p2p(trial):
            trial = await self._try_gang()
        if failure := trial.failure(names):
            raise CheckEndedError(await self._explain(failure, trial))
        self._note(node_findings.judge_speeds(trial.gflop_s, backend, names))
        if nodes > 1:
            await self._judge_network(trial)

    def _note(self, findings: Iterable[Finding]) -> None:
        self.findings += findings
        if not self._thorough and any(each.stops for each in self.findings):
            raise CheckEndedError

    async def _try_gang(self) -> TrialRecord:
        session = self._session
        [self.trial] = await session.run_trials([session.everyone], check.GANG, self.procs)
        health = node_findings.judge_health(session.health, session.names)
        self._note([each for each in health if each not in self.findings])
        return self.trial

    async def _try_paths(self) -> None:
        if blocked := network.blocked_paths(await self._session.try_paths(), self._session.names):
            raise CheckEndedError(blocked)

    async def _judge_network(self, trial: TrialRecord) -> None:
        assert trial.figures
        names, nodes = self._session.names, len(self._nodes)
        if self.efas:
            self.transport, found = transport.prove_efa(
                trial.endings, self.procs, self.efas, trial.figures.message_bytes, names
            )
            self._note(found)
            if self.transport == EFA:
                self._note(transport.gaps_in_proof(trial.endings, self._fleet.instance_type, names))
        elif self._gang.own.gpus:
            self.transport = transport.seen_transport(trial.endings)
        no_culprit, rate = network.why_no_culprit(nodes, None), trial.figures.network_gb_s
        least = self._gang.options.min_bandwidth
        if nodes == 2:
            self.rates = [PairRate(self._nodes[0], self._nodes[1], 0, rate)]
        elif rate < (least or 0) or not network.is_as_fast_as_before(rate, self.proved_gb_s):
            standings = await self._measure_pairs()
            no_culprit = network.why_no_culprit(nodes, standings)
            self.proved_gb_s = None if standings.suspects else rate
            if outlier := network.outliers(standings, names, self.over_loopback):
                no_culprit = ""
                self._note([outlier])
            else:
                self._note(network.failed_pairs(self.rates, names))
        self._note(network.judge_bandwidth(rate, least, self.expected, no_culprit))

    async def _explain(self, failure: Finding, trial: TrialRecord) -> Finding:
        """The best account of why the whole gang's trial failed."""
        names, nodes = self._session.names, len(self._nodes)
        error = self._efa_error(trial)
        failure = transport.more_telling(failure, error)
        if (failure is error or failure.kind == "crash") and 0 < len(failure.nodes) < nodes:
            return await self._failure_alone() or failure
        if failure.nodes or nodes == 1:
            return failure
        if nodes > _MOST_NODES_TO_TRY_PATHS:
            await self._try_paths()
        standings = await self._measure_pairs() if nodes > 2 else None
        if standings and (outlier := network.outliers(standings, names, over_loopback=False)):
            summary = f"{failure.summary}; {outlier.summary}"
            return replace(outlier, kind=failure.kind, summary=summary, evidence=failure.evidence)
        advice = f"{network.why_no_culprit(nodes, standings)} {failure.advice}"
        if standings and failure.kind == f"efa-{SECURITY_GROUP}":
            # The set-up is at fault only if no two nodes work together.
            failure = replace(failure, severity=BAD_NODE if standings.good else MISCONFIGURED)
        if self.efas and not error and trial.hung and not (standings and standings.good):
            advice = f"Plain TCP works between the nodes. {SECURITY_GROUP_FIX} {advice}"
        return replace(failure, advice=advice)

    def _efa_error(self, trial: TrialRecord) -> Finding | None:
        return transport.known_error(trial.endings, self._session.names) if self.efas else None

    async def _failure_alone(self) -> Finding | None:
        """The first node to crash ends a gang's trial, so the others may have the same fault."""
        everyone = self._session.everyone
        merged = TrialRecord(everyone, self.procs, 0.0, 0.0)
        for trial in await self._try_alone(everyone):
            if trial.problems:
                merged.problems |= trial.problems
                merged.endings |= trial.endings
        if not merged.problems:
            return None
        failure = merged.failure(self._session.names)
        return failure and transport.more_telling(failure, self._efa_error(merged))

    async def _measure_pairs(self) -> Standings:
        nodes = len(self._nodes)
        first = nodes + nodes % 2 - 1 if self._all_pairs else pairing.first_rounds(nodes)
        for turn, pairs in enumerate(itertools.islice(pairing.all_rounds(self._nodes), first)):
            await self._measure(pairs, turn, check.PAIR)
        while pairs := (standings := Standings(self._nodes, self.rates, first)).next_round():
            await self._measure(pairs, standings.rounds, check.PAIR_EACH_WAY)
        return standings

    async def _measure(self, pairs: Sequence[pairing.Pair], turn: int, task: str) -> None:
        timeout_s = self._small_timeout_s
        for trial in await self._session.run_trials(pairs, task, self.procs, timeout_s=timeout_s):
            (a, b), seen = trial.nodes, trial.figures
            if trial.passed and seen:
                ways = seen.forward_gb_s, seen.backward_gb_s
                self.rates.append(PairRate(a, b, turn, seen.network_gb_s, *ways))
                continue
            self.rates.append(PairRate(a, b, turn, 0.0))
            failure = trial.failure(self._session.names)
            # Corruption that comes and goes is corruption all the same.
            if failure and failure.kind == "wrong-sums" and self.trial and self.trial.passed:
                raise CheckEndedError(replace(failure, nodes=failure.nodes or (a, b)))

    async def _limit_p2p(self, hung: TrialRecord) -> bool:
        """Whether NCCL hangs inside some node, and a limit on peer-to-peer has cured that."""
        session, names = self._session, self._session.names
        if self._efa_error(hung):
            return False
        stuck = (
            await self._stuck_inside(session.everyone) if len(hung.nodes) > 1 else session.everyone
        )
        if not stuck:
            return False
        for limit, variables in check.P2P_LIMITS.items():
            session.p2p_limit = limit
            if not await self._stuck_inside(stuck):
                self.p2p_limit = limit
                self.findings = [each for each in self.findings if each.kind != _P2P]
                setting = " ".join(f"{name}={value}" for name, value in variables.items())
                summary = (
                    f"NCCL HANGS INSIDE {names.briefly(stuck)} unless peer-to-peer copies are "
                    f"limited, so this job runs with {setting} and may be slower"
                )
                advice = (
                    'ACS or the IOMMU is the likely cause. On a .metal type, set iommu = "off" '
                    "for the fleet; otherwise replace the host."
                )
                self._note([Finding(_P2P, WARNING, summary, stuck, advice)])
                return True
        summary = f"the check hung inside {names.briefly(stuck)}, also with peer-to-peer off"
        finding = Finding("hang", BAD_NODE, summary, stuck, "A GPU or its bus is bad.")
        raise CheckEndedError(with_warnings(finding, hung.endings))

    async def _stuck_inside(self, nodes: Sequence[int]) -> tuple[int, ...]:
        return tuple(each.nodes[0] for each in await self._try_alone(nodes) if not each.passed)

    async def _try_alone(self, nodes: Sequence[int]) -> list[TrialRecord]:
        alone = [[node] for node in sorted(nodes)]
        return await self._session.run_trials(
            alone, check.GANG, self.procs, timeout_s=self._small_timeout_s
        )
