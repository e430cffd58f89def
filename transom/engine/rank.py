"""One rank's work: running steps and moving its own heads' KV, each on a thread of its own."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from transom.engine.balance import ExpertMeter
from transom.engine.build import Engine
from transom.kernels.device import use_in_this_thread
from transom.kv.layout import POOLS, PoolName, Tier
from transom.settings.engine import EngineConfig
from transom.settings.role import WorkerRole
from transom.settings.service import ServiceSettings
from transom.transport.agent import Agent
from transom.transport.reader import PageReader
from transom.transport.store.client import StoreClient
from transom.transport.store.select import open_store
from transom.vital import start_vital_queue, start_vital_thread
from transom.wire.outcome import Outcome
from transom.wire.status import ExpertUse, Region
from transom.wire.work import Compile, Copy, Introduce, Launch, Read, StoreCall, Work

Report = Callable[[Outcome], None]


class Rank:
    def __init__(
        self,
        engine: Engine,
        role: WorkerRole,
        config: EngineConfig,
        worker_id: str,
        number: int,
        service: ServiceSettings,
    ) -> None:
        self._runner = runner = engine.runner
        pools: dict[Tier, dict[PoolName, Tensor]] = {"device": runner.pools, "host": runner.host.pools}
        store = open_store(config, service.host, config.ranks)
        self.store_identity = store.identity if store else ""
        self._store = StoreClient(store, pools, engine.heads, config.store_timeout) if store else None

        regions: dict[Region, Tensor] = {name: runner.pools[name] for name in POOLS}
        regions["embeddings"] = runner.embeddings
        host: dict[Region, Tensor] = {
            name: runner.host.pools[name] for name in POOLS if "host" in role.nixl_tiers
        }
        heads: dict[Region, range] = {name: heads.kv for name, heads in engine.heads.items()}
        self.agent = Agent(
            f"{worker_id}-{number}", regions, host, heads, number // config.tp, backend=service.nixl_backend
        )
        self._reader = PageReader(self.agent, number, is_source=True)
        start_vital_thread(self._reader.run)

        self._launch, self._wait, self._save, self._load, self._compile = (
            start_vital_queue(partial(use_in_this_thread, runner.device)) for _ in range(5)
        )
        self._experts = ExpertMeter(runner.model.mixtures) if runner.model.mixtures else None
        self._has_stepped = False

    def submit(self, work: Work | Introduce, report: Report) -> None:
        match work:
            case Launch():
                self._has_stepped = True
                self._launch(partial(self._run_step, work, report))
            case Copy():
                queue = self._load if work.upward else self._save
                queue(lambda: report(Outcome(seconds=self._runner.host.copy(work).seconds)))
            case Read():
                self._reader.submit(work, report)
            case StoreCall() if self._store:
                self._store.submit(work, report)
            case Compile():
                self._compile(partial(self._prepare_grammar, work, report))
            case Introduce():
                self._reader.introduce(work)

    @property
    def expert_use(self) -> ExpertUse | None:
        return self._experts.use if self._experts else None

    def measure_experts(self) -> None:
        if (meter := self._experts) and self._has_stepped:
            self._has_stepped = False
            self._launch(lambda: self._wait(meter.measure()))

    def _prepare_grammar(self, work: Compile, report: Report) -> None:
        if self._runner.guides:
            self._runner.guides.prepare(work.grammar)
        report(Outcome())

    def _run_step(self, launch: Launch, report: Report) -> None:
        result = self._runner.launch(launch.step, launch.outlines)
        self._wait(lambda: report(Outcome(step=result())))
